"""The transport: how blocks reach each other. A new one is a class here, and a case in `connect`."""

from datetime import timedelta
from typing import Any, Protocol

import torch
from torch import Tensor

from shoal.protocol.lanes import Lane
from shoal.protocol.messages import Membership, PeerAddress
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.sync.block_group import dist, gloo_group

# Only a link that breaks while both ends still reach the coordinator waits this long. Running out is harmless
# when a peer is merely slow: the exchange is repeated.
_TIMEOUT = timedelta(seconds=120)


class Transport(Protocol):
    """Blocking calls between one lane's carriers. A block's rank is its place in the membership."""

    size: int
    sent_bytes: int
    """A running count of what this block has sent in collectives."""

    def all_reduce(self, tensor: Tensor) -> None:
        """Replaces the tensor with its sum over all blocks."""

    def all_to_all(self, tensor: Tensor) -> Tensor:
        """Sends each block one of the tensor's equal parts, and returns those received, in one tensor."""

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Every block's tensor, by rank, on any device. This block's own is the very object passed."""


def connect(coordinator: CoordinatorClient, membership: Membership, lane: Lane, rank: int) -> Transport:
    """Returns when the lane's carrier in every block of the membership has called it."""
    return GlooTransport(coordinator, membership, lane, rank)


class GlooTransport:
    """A device's tensors go through pinned memory, so that Gloo never holds a stream up."""

    def __init__(self, coordinator: CoordinatorClient, membership: Membership, lane: Lane, rank: int) -> None:
        self._rank, self.size = rank, len(membership.blocks)
        self._store = _Rendezvous(coordinator, membership.number, lane.number)
        self._group = gloo_group(self._store, rank, self.size, coordinator.host, _TIMEOUT)
        self.sent_bytes = 0

    def all_reduce(self, tensor: Tensor) -> None:
        self._group.allreduce([staged := _on_host(tensor)]).wait()
        if staged is not tensor:
            tensor.copy_(staged, non_blocking=True)
        self.sent_bytes += 2 * tensor.nbytes * (self.size - 1) // self.size  # Gloo sums in a ring.

    def all_to_all(self, tensor: Tensor) -> Tensor:
        received = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
        self._group.alltoall_base(received, _on_host(tensor), [], []).wait()
        self.sent_bytes += tensor.nbytes * (self.size - 1) // self.size
        return received.to(tensor.device, non_blocking=True)

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        pieces = [torch.empty_like(tensor, device="cpu") for _ in range(self.size)]
        self._group.allgather([pieces], [_on_host(tensor)]).wait()
        self.sent_bytes += tensor.nbytes * (self.size - 1)
        pieces[self._rank] = tensor
        return pieces


def _on_host(tensor: Tensor) -> Tensor:
    if not tensor.is_cuda:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)


class _Rendezvous(dist.Store):  # type: ignore[misc]
    """Lets Gloo swap addresses through the coordinator, which spares an open port without a password."""

    def __init__(self, coordinator: CoordinatorClient, membership: int, lane: int) -> None:
        super().__init__()
        self._coordinator = coordinator
        self._membership = membership
        self._lane = lane

    def set(self, key: str, value: Any) -> None:
        address = PeerAddress(self._membership, f"{self._lane}/{key}", bytes(value).hex(), self._lane)
        self._coordinator.addresses.post(address)
        self._coordinator.send(address)

    def get(self, key: str) -> bytes:
        return self._coordinator.addresses.read(self._membership, f"{self._lane}/{key}")

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)
