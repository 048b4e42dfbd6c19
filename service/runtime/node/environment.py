"""The environment variables of a job's command, and the worker's placement from which they follow."""

import ipaddress
import os
import socket
from dataclasses import dataclass, replace
from pathlib import Path

from shoal.service.runtime.interface import Assignment
from shoal.service.runtime.node.gpu_memory import with_memory_limit

# The server's settings and tokens, its database, and whatever would let a command act as a Ray worker.
_WITHHELD_PREFIXES = ("SHOAL_", "RAY_")
_WITHHELD = {"DATABASE_URL", "PGPASSWORD", "PGPASSFILE", "PYTHONBREAKPOINT"}
_FOR_COMMANDS = {"SHOAL_DATA_CACHE_GB"}

MALLOC_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
"""The limits to which glibc raises these by itself, but only once it has freed a block of 32 MiB.

Until then it hands each step's temporary tensors back to the kernel, and the next step faults them in again.
"""


@dataclass(frozen=True)
class WorkerPlacement:
    """A worker's place in its block."""

    rank: int
    nodes: list[str]
    """The node of each of the block's workers, by rank."""
    cpus: int
    gpus: list[list[str]]
    """The devices of each of the block's workers, by rank."""
    master: str
    """A host and port that are kept free for the first worker, should the job's script want to listen."""
    folder: Path
    """Scratch space, which the block's workers on a node share."""
    fork_server: Path | None = None

    @property
    def local_ranks(self) -> list[int]:
        """The ranks on this worker's node, its own included."""
        return [rank for rank, node in enumerate(self.nodes) if node == self.nodes[self.rank]]


def reserve_port(host: str) -> socket.socket:
    """A socket whose port is handed to nobody else while it is open, yet on which a script can listen."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    return holder


def without_credentials() -> dict[str, str]:
    """This process's environment, less what only the server and Ray should know."""
    return {
        name: value
        for name, value in os.environ.items()
        if name in _FOR_COMMANDS or not (name.startswith(_WITHHELD_PREFIXES) or name in _WITHHELD)
    }


def base_environment(cpus: int) -> dict[str, str]:
    """What every command of a worker starts from."""
    inherited = MALLOC_SETTINGS | without_credentials()
    return inherited | {
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": str(cpus),
        # Otherwise `list(set(names))` has another order on each worker, and so gives it other labels.
        "PYTHONHASHSEED": "0",
    }


def command_environment(placement: WorkerPlacement, assignment: Assignment) -> dict[str, str]:
    """A command's variables. The job's `env` overrides the defaults, but not ranks and addresses."""
    defaults = base_environment(placement.cpus) | _about_the_job(assignment)
    if _is_loopback(placement.master.rpartition(":")[0]):
        # Left alone, Gloo and NCCL look the machine's name up and listen on its outward address.
        loopback = socket.if_indextoname(1)
        defaults = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback} | defaults
    if assignment.spec.sync.transport == "nccl":
        # torch reads it only once, and by default waits 30 minutes for a block that died while connecting.
        defaults = {"TORCH_NCCL_NONBLOCKING_TIMEOUT": "60"} | defaults
    if missing := [name for name in assignment.spec.secrets if name not in assignment.secrets]:
        raise LookupError(f"the secret {missing[0]} has been removed, or was stored under another key")
    if not assignment.block_is_world:
        # To torch.distributed each worker is alone, so that a DDP script's set-up can stay as it is.
        placement = replace(
            placement, rank=0, nodes=[""], gpus=[placement.gpus[placement.rank]], master="127.0.0.1:0"
        )
    ranks = _as_torchrun(placement, assignment)
    if not assignment.spec.torchrun_env:
        # The node's own environment may have some of them, as under another launcher.
        defaults, ranks = {name: value for name, value in defaults.items() if name not in ranks}, {}
    # A torchrun script takes the device `cuda:LOCAL_RANK`, so it sees the GPUs of all its node's workers.
    gpus = ",".join(gpu for rank in placement.local_ranks for gpu in placement.gpus[rank])
    env = defaults | assignment.spec.env | assignment.secrets | ranks | {"CUDA_VISIBLE_DEVICES": gpus}
    return with_memory_limit(env, assignment.spec.workers.gpus or 0)


def _about_the_job(assignment: Assignment) -> dict[str, str]:
    """What a script needs to name its run in an experiment tracker."""
    values = {
        "SHOAL_JOB_ID": assignment.job_id,
        "SHOAL_JOB_NAME": assignment.job_name,
        "SHOAL_TENANT": assignment.spec.tenant,
        "SHOAL_ATTEMPT": assignment.attempt,
        "SHOAL_SEARCH_ID": assignment.search_id,
        "SHOAL_SITE": assignment.site,
    }
    return {name: str(value) for name, value in values.items() if value is not None}


def _as_torchrun(placement: WorkerPlacement, assignment: Assignment) -> dict[str, str]:
    host, _, port = placement.master.rpartition(":")
    nodes = list(dict.fromkeys(placement.nodes))
    values = {
        "RANK": placement.rank,
        "WORLD_SIZE": len(placement.nodes),
        "LOCAL_RANK": placement.local_ranks.index(placement.rank),
        "LOCAL_WORLD_SIZE": len(placement.local_ranks),
        "GROUP_RANK": nodes.index(placement.nodes[placement.rank]),
        "GROUP_WORLD_SIZE": len(nodes),
        "ROLE_NAME": "default",
        "ROLE_RANK": placement.rank,
        "ROLE_WORLD_SIZE": len(placement.nodes),
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": assignment.job_id,
        "TORCHELASTIC_RESTART_COUNT": max(assignment.attempt - 1, 0),
        "TORCHELASTIC_MAX_RESTARTS": assignment.spec.retries,
    }
    return {name: str(value) for name, value in values.items()}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
