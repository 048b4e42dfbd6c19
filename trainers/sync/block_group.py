"""The process group inside a block: NCCL on GPUs, and Gloo otherwise."""

import os
import sys
from datetime import timedelta
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from shoal.protocol.worker_settings import EXIT_CUT_OFF, WorkerSettings
from shoal.trainers.network import check_nccl_interface

# torch's type stubs leave out most of its stores and process groups.
dist: Any = torch.distributed
Pending = Any
"""A collective that has been started, or None where there was nothing to do."""

# A sibling may evaluate for hours. It is the supervisors' heartbeats that tell whether it is alive.
_TIMEOUT = timedelta(days=30)


def gloo_group(store: Any, rank: int, size: int, host: str, timeout: timedelta) -> Any:
    """A group that listens on `host` alone. torch has no public way to choose the address."""
    gloo = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=host)]
    options._timeout = timeout
    return gloo(store, rank, size, options)


class BlockGroup:
    """The workers of one block. They fail together, so a failed collective ends this process."""

    def __init__(self, device: torch.device, settings: WorkerSettings | None) -> None:
        self.device = device
        self.name = settings.block if settings else ""
        self.rank = settings.rank if settings else 0
        self.size = settings.size if settings else 1
        self.sharded = bool(settings and settings.sharded)
        self.replicas = 1 if self.sharded else self.size
        """The copies of the model that the block holds."""
        place = 0 if self.sharded else self.rank
        self.share = Fraction(place, self.replicas), Fraction(place + 1, self.replicas)
        """Where the part of a vector that this worker carries between blocks begins and ends."""
        self._settings = settings
        self._group: Any = None
        self._on_host: Any = None
        self._store: Any = None
        self._host = "127.0.0.1"

    def connect(self, host: str) -> None:
        if self._settings is None or self.size == 1:
            return
        if int(os.environ.get("GROUP_WORLD_SIZE", 1)) > 1:  # Not elastic, and on several nodes.
            address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            shared = dist.TCPStore(address, port, None, self.rank == 0, _TIMEOUT, False, multi_tenant=True)
            self._store, self._host = dist.PrefixStore("shoal", shared), host
        else:
            self._store = dist.FileStore(str(self._settings.block_dir / "rendezvous"), self.size)
            self._store.set_timeout(_TIMEOUT)
        if self.device.type == "cuda":
            check_nccl_interface()
            self._group = dist.ProcessGroupNCCL(self._store, self.rank, self.size, _TIMEOUT)
            # NCCL connects at its first collective, which must not be one that the job waits for.
            self.wait(self.start_sum(torch.zeros(1, device=self.device)))
            torch.cuda.synchronize(self.device)
            self._on_host = self.host_group("block")
        else:
            self._group = self._on_host = self.host_group("block")

    def host_group(self, purpose: str) -> Any:
        """A new Gloo group of the block's workers, or None in a block of one. All must ask for it."""
        if self._store is None:
            return None
        return gloo_group(dist.PrefixStore(purpose, self._store), self.rank, self.size, self._host, _TIMEOUT)

    def sum_over_shards(self, tensor: Tensor) -> Tensor:
        """Completes, in place, a sum of which each worker of a sharded block has a part."""
        if self.sharded:
            self.wait(self.start_sum(tensor))
        return tensor

    def sum_on_host(self, tensor: Tensor) -> Tensor:
        """Sums a host tensor over the block's replicas in place, with no wait for their devices."""
        if self.replicas > 1:
            self.wait(self._on_host.allreduce([tensor]))
        return tensor

    def start_sum_over_replicas(self, tensor: Tensor) -> Pending:
        return None if self.sharded else self.start_sum(tensor)

    def start_sum(self, tensor: Tensor) -> Pending:
        return self._group.allreduce([tensor]) if self._group else None

    def broadcast(self, tensor: Tensor) -> None:
        """Copies the first worker's tensor to the others."""
        if self._group:
            self.wait(self._group.broadcast([tensor]))

    def wait(self, pending: Pending) -> None:
        try:
            if pending:
                pending.wait()
        except RuntimeError as error:
            print(f"[shoal] Another worker of this block is gone: {error}", file=sys.stderr)
            raise SystemExit(EXIT_CUT_OFF) from None
