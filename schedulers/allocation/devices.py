"""The GPUs that jobs share, each job with one worker on a part of one.

A shared device is taken out of its node as one whole GPU, and belongs to one tenant for as long as any job
lies on it. A node's free GPUs are therefore always whole, and other jobs need know nothing of devices.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from itertools import count
from typing import NamedTuple

from shoal.schedulers.resources import ROUNDING, Resources
from shoal.schedulers.snapshot import Job


class Device(NamedTuple):
    """A shared GPU. The number only tells a tenant's devices on a node apart; it is not CUDA's index."""

    tenant: str
    node: str
    number: int


class SharedDevices:
    """Which jobs lie on which device. It starts empty."""

    def __init__(self) -> None:
        self.of_job: dict[str, Device] = {}
        self.jobs_on: dict[Device, list[Job]] = {}
        self.by_tenant: Counter[str] = Counter()
        self._with_room: dict[str, dict[Device, float]] = defaultdict(dict)  # By tenant; none that is full.

    def cost(self, job: Job, device: Device | None) -> Resources:
        """What the job would take from the node: no GPU if the device is in use already, or else one."""
        return Resources(0 if device in self.jobs_on else 1, job.worker.cpus, job.worker.memory_gb)

    def has_room(self, job: Job, device: Device) -> bool:
        room = self._with_room[job.tenant].get(device, 0.0) if device in self.jobs_on else 1.0
        return job.worker.gpus <= room + ROUNDING

    def with_room(self, job: Job) -> list[Device]:
        """The devices of the job's tenant that it could join, the fullest first."""
        rooms, least = self._with_room[job.tenant], job.worker.gpus - ROUNDING
        return sorted((device for device, room in rooms.items() if room >= least), key=rooms.__getitem__)

    def unused(self, job: Job, node: str, reserved: Container[Device] = ()) -> Device:
        """A further device. It has the lowest free number, on which an idle block is likeliest to wait."""
        devices = (Device(job.tenant, node, number) for number in count())
        return next(device for device in devices if device not in self.jobs_on and device not in reserved)

    def add(self, job: Job, device: Device) -> Resources:
        """Puts the job on the device, and returns its cost."""
        cost = self.cost(job, device)
        self.by_tenant[job.tenant] += device not in self.jobs_on
        self.of_job[job.id] = device
        self.jobs_on.setdefault(device, []).append(job)
        self._update_room(device)
        return cost

    def remove(self, job: Job) -> Resources:
        """Takes the job off its device, and returns what its node gets back."""
        device = self.of_job.pop(job.id)
        self.jobs_on[device] = [other for other in self.jobs_on[device] if other is not job]
        self._update_room(device)
        if not self.jobs_on[device]:
            del self.jobs_on[device], self._with_room[job.tenant][device]
            self.by_tenant[job.tenant] -= 1
        return self.cost(job, device)

    def _update_room(self, device: Device) -> None:
        room = 1 - sum(job.worker.gpus for job in self.jobs_on[device])
        if room > ROUNDING:
            self._with_room[device.tenant][device] = room
        else:
            self._with_room[device.tenant].pop(device, None)


def present_devices(jobs: Iterable[Job]) -> dict[str, Device]:
    """The device of each running job that shares one, by the job's id."""
    return {
        job.id: Device(job.tenant, node, job.blocks[0].device)
        for job in jobs
        if job.blocks and job.shares_gpu
        for node in job.blocks[0].layout
    }
