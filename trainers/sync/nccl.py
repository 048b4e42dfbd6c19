"""NCCL between blocks. A lost peer leaves a kernel spinning, so collectives are polled, and aborted."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shoal.trainers.network import check_nccl_interface
from shoal.trainers.sync.block_group import dist
from shoal.trainers.sync.rendezvous import LINK_TIMEOUT, Rendezvous

_POLL_S = 0.0001
_NO_WATCHDOG = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
"""A group that is made under these has no watchdog, which would end this process when a peer dies."""
_changing_environment = threading.Lock()


class NcclUnusable(Exception):
    """Trying again would not help."""


def check_usable(device: torch.device) -> None:
    if device.type != "cuda":
        raise NcclUnusable("a worker has no GPU")
    if not dist.is_nccl_available():
        raise NcclUnusable("a worker's torch was built without it")
    try:
        check_nccl_interface()
    except ValueError as error:
        raise NcclUnusable(str(error)) from None


class NcclTransport:
    """One communicator, for one lane of one membership. NCCL allows no two calls on it at once."""

    def __init__(self, store: Rendezvous, rank: int, size: int, device: torch.device) -> None:
        check_usable(device)
        self._store, self._rank, self.size, self._device = store, rank, size, device
        # Connecting cannot be interrupted, so it begins only when every block has got this far.
        store.set(f"here/{rank}", b"")
        store.wait([f"here/{other}" for other in range(size)])
        options = dist.ProcessGroupNCCL.Options()
        options.config.blocking = 0  # Only such a communicator can always be aborted.
        options._timeout = LINK_TIMEOUT
        with _changing_environment, _environment(_NO_WATCHDOG):
            self._group = dist.ProcessGroupNCCL(store, rank, size, options)
        self.sent_bytes = 0
        try:
            self._run(self._group.allreduce, [torch.zeros(1, device=device)])
        except BaseException:
            self.close()
            raise

    def all_reduce(self, tensor: Tensor) -> None:
        self._run(self._group.allreduce, [staged := tensor.to(self._device)])
        if staged is not tensor:
            tensor.copy_(staged)
        self.sent_bytes += 2 * tensor.nbytes * (self.size - 1) // self.size

    def all_to_all(self, tensor: Tensor) -> Tensor:
        sent = tensor.to(self._device)
        self._run(self._group.alltoall_base, received := torch.empty_like(sent), sent, [], [])
        self.sent_bytes += tensor.nbytes * (self.size - 1) // self.size
        return received.to(tensor.device)

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        sent = tensor.to(self._device)
        self._run(self._group._allgather_base, received := sent.new_empty(self.size * len(sent)), sent)
        self.sent_bytes += tensor.nbytes * (self.size - 1)
        pieces = [piece.clone() for piece in received.chunk(self.size)]  # So that each is aligned.
        pieces[self._rank] = tensor
        return pieces

    def close(self) -> None:
        """Shutting down politely would wait for the peers."""
        self._group.abort()

    def _run(self, collective: Callable[..., Any], *arguments: object) -> None:
        """No stream is made to wait for a collective that is unfinished, since it may never finish."""
        self._store.raise_if_over()
        work, deadline = collective(*arguments), time.monotonic() + LINK_TIMEOUT.total_seconds()
        while not work.is_completed():
            self._store.raise_if_over()
            if time.monotonic() > deadline:
                raise TimeoutError(f"NCCL had no answer for {LINK_TIMEOUT.total_seconds():g} s")
            time.sleep(_POLL_S)
        work.wait()  # One that has failed counts as completed, and raises its error here.


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """The script's own groups, and the block's, keep their watchdogs."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
