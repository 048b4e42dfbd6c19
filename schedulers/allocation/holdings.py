"""What each tenant and each of its users holds, and how much more their ceilings allow."""

from collections import defaultdict
from collections.abc import Mapping

from shoal.schedulers.allocation.devices import Device
from shoal.schedulers.resources import UNLIMITED, Quota, Resources
from shoal.schedulers.snapshot import Job, Tenant

_NO_LIMIT = Quota()


class Holdings:
    """Starts empty. `add` the workers that should count, then ask what is `allowed`."""

    def __init__(self, tenants: Mapping[str, Tenant]) -> None:
        self._tenants = tenants
        self._of_tenant = dict.fromkeys(tenants, Resources())
        self._of_user: dict[tuple[str, str], Resources] = defaultdict(Resources)
        self._devices: set[Device] = set()
        self._unfilled: dict[str, float] = {}  # By tenant: the part of its shared GPUs that no job uses.

    def add(self, job: Job, workers: int, device: Device | None = None) -> None:
        """Counts more workers of the job, on the GPU that it shares, if any."""
        if device:
            opened = device not in self._devices
            self._unfilled[job.tenant] = self._unfilled.get(job.tenant, 0.0) + opened - job.worker.gpus
            self._devices.add(device)
        self._of_tenant[job.tenant] = self.of_tenant(job).plus(job.worker, workers)
        self._of_user[job.tenant, job.user] = self.of_user(job).plus(job.worker, workers)

    def of_tenant(self, job: Job) -> Resources:
        return self._of_tenant[job.tenant]

    def taken(self, job: Job) -> Resources:
        """What the job's tenant keeps from other tenants. A GPU that its jobs share counts whole."""
        used = self._of_tenant[job.tenant]
        if job.tenant not in self._unfilled:
            return used
        return Resources(round(used.gpus + self._unfilled[job.tenant]), used.cpus, used.memory_gb)

    def of_user(self, job: Job) -> Resources:
        """What the job's user holds in the job's tenant."""
        return self._of_user[job.tenant, job.user]

    def allowed(self, job: Job) -> int:
        """How many more workers the job may have, under both its tenant's ceiling and its user's."""
        return min(self.allowed_by_tenant(job), self.allowed_by_user(job))

    def allowed_by_tenant(self, job: Job) -> int:
        """For a job that shares a GPU, `devices_left` limits where it may go as well."""
        ceiling = self._tenants[job.tenant].ceiling
        if ceiling == _NO_LIMIT:
            return UNLIMITED
        left = ceiling.left(self.of_tenant(job))
        if job.tenant in self._unfilled and not job.shares_gpu:
            left = left._replace(gpus=min(left.gpus, self.devices_left(job)))
        return left.fits(job.worker)

    def devices_left(self, job: Job) -> float:
        """How many further GPUs the job's tenant may take."""
        return self._tenants[job.tenant].ceiling.devices - self.taken(job).gpus

    def allowed_by_user(self, job: Job) -> int:
        ceiling = self._tenants[job.tenant].user_ceiling
        return UNLIMITED if ceiling == _NO_LIMIT else ceiling.left(self.of_user(job)).fits(job.worker)
