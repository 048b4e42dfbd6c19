"""What each tenant and each of its users holds, and how much more their ceilings allow."""

from collections import defaultdict
from collections.abc import Mapping

from shoal.schedulers.resources import UNLIMITED, Quota, Resources
from shoal.schedulers.snapshot import Job, Tenant

_NO_LIMIT = Quota()


class Holdings:
    """Starts empty. `add` the workers that should count, then ask what is `allowed`."""

    def __init__(self, tenants: Mapping[str, Tenant]) -> None:
        self._tenants = tenants
        self._of_tenant = dict.fromkeys(tenants, Resources())
        self._of_user: dict[tuple[str, str], Resources] = defaultdict(Resources)

    def add(self, job: Job, workers: int) -> None:
        """Counts more workers of the job. A negative number gives them back."""
        self._of_tenant[job.tenant] = self.of_tenant(job).plus(job.worker, workers)
        self._of_user[job.tenant, job.user] = self.of_user(job).plus(job.worker, workers)

    def of_tenant(self, job: Job) -> Resources:
        return self._of_tenant[job.tenant]

    def of_user(self, job: Job) -> Resources:
        """What the job's user holds in the job's tenant."""
        return self._of_user[job.tenant, job.user]

    def allowed(self, job: Job) -> int:
        """How many more workers the job may have, under both its tenant's ceiling and its user's."""
        return min(self.allowed_by_tenant(job), self.allowed_by_user(job))

    def allowed_by_tenant(self, job: Job) -> int:
        ceiling = self._tenants[job.tenant].ceiling
        return UNLIMITED if ceiling == _NO_LIMIT else ceiling.left(self.of_tenant(job)).fits(job.worker)

    def allowed_by_user(self, job: Job) -> int:
        ceiling = self._tenants[job.tenant].user_ceiling
        return UNLIMITED if ceiling == _NO_LIMIT else ceiling.left(self.of_user(job)).fits(job.worker)
