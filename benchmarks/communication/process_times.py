"""The CPU time of each process under `shoal serve`, which the machine's other work hardly disturbs."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import psutil

WORKERS = "the job's workers"
# The first of these that a command line holds gives the process its name. A raylet's holds its agents' too.
_NAMES = {
    "raylet/raylet": "Ray's raylets",
    "gcs_server": "Ray's GCS",
    "DashboardAgent": "Ray's dashboard agents",
    "dashboard/agent.py": "Ray's dashboard agents",
    "RuntimeEnvAgent": "Ray's runtime environment agents",
    "runtime_env/agent": "Ray's runtime environment agents",
    "ray_internals": "`ray start`",
    "ray_connection": "the service's connection to Ray",
    "AutoscalingCoordinator": "Ray Train's autoscaling actor",
    "CoordinatorActor": "the coordinator",
    "BlockActor": "the blocks' actors",
    "RayTrainWorker": "the supervisors",
    "TrainController": "Ray Train's controllers",
    "fork_server": WORKERS,
    "on_shoal.py": WORKERS,
    "shoal serve": "the service and its reconciler",
}


@dataclass(frozen=True)
class Reading:
    at: float
    cpu_s: dict[tuple[int, str], float]
    """By process id and name."""


def read() -> Reading:
    """Reads all that descends from this process."""
    cpu_s = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            line, times = " ".join(process.cmdline()), process.cpu_times()
            name = next((name for part, name in _NAMES.items() if part in line), "the rest")
            cpu_s[process.pid, name] = times.user + times.system
    return Reading(time.monotonic(), cpu_s)


def cores(first: Reading, last: Reading) -> dict[str, float]:
    """How much of a core the processes of each name took between two readings."""
    used: Counter[str] = Counter()
    for (pid, name), cpu_s in last.cpu_s.items():
        used[name] += (cpu_s - first.cpu_s.get((pid, name), 0)) / (last.at - first.at)
    return dict(used)
