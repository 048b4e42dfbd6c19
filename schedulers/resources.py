"""Amounts of GPU, CPU and memory, and limits on them."""

import math
import sys
from typing import NamedTuple

from shoal.text import counted

UNLIMITED = sys.maxsize
ROUNDING = 1e-9  # Ten workers of 0.1 CPU must fit in one.
_UNITS = ("GPU", "CPU", "GB of memory")


class Resources(NamedTuple):
    """What a node has, a worker needs or a tenant uses."""

    gpus: float = 0
    cpus: float = 0
    memory_gb: float = 0

    def plus(self, other: "Resources", times: float = 1) -> "Resources":
        """These resources with `other` added `times` times. A negative `times` subtracts."""
        return Resources(self[0] + other[0] * times, self[1] + other[1] * times, self[2] + other[2] * times)

    def fits(self, worker: "Resources") -> int:
        """How many such workers there is room for."""
        count = float(UNLIMITED)  # There is no loop, since a decision calls this tens of thousands of times.
        if worker.gpus and self.gpus < count * worker.gpus:
            count = self.gpus / worker.gpus
        if worker.cpus and self.cpus < count * worker.cpus:
            count = self.cpus / worker.cpus
        if worker.memory_gb and self.memory_gb < count * worker.memory_gb:
            count = self.memory_gb / worker.memory_gb
        return int(count + ROUNDING) if count > 0 else 0

    def dominant_share(self, total: "Resources") -> float:
        """The largest fraction of any one resource that this is of the total."""
        return max(
            self.gpus / total.gpus if total.gpus else 0.0,
            self.cpus / total.cpus if total.cpus else 0.0,
            self.memory_gb / total.memory_gb if total.memory_gb else 0.0,
        )


class Quota(NamedTuple):
    """A guarantee or a ceiling. A resource that is `None` is neither promised nor limited."""

    gpus: float | None = None
    cpus: float | None = None
    memory_gb: float | None = None

    @property
    def devices(self) -> float:
        """The most GPUs that a tenant with this ceiling may take, however little of each it uses."""
        return math.inf if self.gpus is None or self.gpus == math.inf else math.ceil(self.gpus)

    def left(self, used: Resources) -> Resources:
        """What remains of the quota after `used`. A resource that it does not name is infinite."""
        return Resources(
            math.inf if self.gpus is None else self.gpus - used.gpus,
            math.inf if self.cpus is None else self.cpus - used.cpus,
            math.inf if self.memory_gb is None else self.memory_gb - used.memory_gb,
        )

    def covers(self, worker: Resources) -> bool:
        """Whether the quota names a resource that the worker uses."""
        return any(q is not None and need > 0 for q, need in zip(self, worker, strict=True))


def describe(amounts: Resources | Quota) -> str:
    """'2 GPUs and 8 CPUs'. Zeroes are left out of resources, and kept in a quota, where they matter."""
    keep_zero = isinstance(amounts, Quota)
    parts = [
        counted(amount, unit)
        for amount, unit in zip(amounts, _UNITS, strict=True)
        if amount is not None and (amount or keep_zero)
    ]
    return " and ".join(parts) or "nothing"
