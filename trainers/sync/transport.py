"""The transport: how blocks reach each other. A new one is a class here, and a case in `connect`."""

from datetime import timedelta
from typing import Any, Protocol

import torch
from torch import Tensor

from shoal.protocol.messages import Membership, PeerAddress
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.sync.block_group import dist, gloo_group

# Only a link that breaks while both ends still reach the coordinator waits this long. Running out is harmless
# when a peer is merely slow: the exchange is repeated.
_TIMEOUT = timedelta(seconds=120)


class Transport(Protocol):
    """Blocking calls between the blocks of one membership. A block's rank is its place in the membership."""

    sent_bytes: int
    """A running count of what this block has sent in collectives."""

    def all_reduce(self, tensor: Tensor) -> None:
        """Replaces the tensor with its sum over all blocks."""

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Every block's tensor, by rank. This block's own is the very object that was passed."""

    def send_bytes(self, payload: Tensor, ranks: list[int]) -> None: ...

    def receive_bytes(self, rank: int) -> Tensor: ...


def connect(coordinator: CoordinatorClient, membership: Membership, rank: int) -> Transport:
    """Returns when every block of the membership has called it."""
    return GlooTransport(coordinator, membership, rank)


class GlooTransport:
    def __init__(self, coordinator: CoordinatorClient, membership: Membership, rank: int) -> None:
        self._rank, self._size = rank, len(membership.blocks)
        self._store = _Rendezvous(coordinator, membership.number)
        self._group = gloo_group(self._store, rank, self._size, coordinator.host, _TIMEOUT)
        self.sent_bytes = 0

    def all_reduce(self, tensor: Tensor) -> None:
        self._group.allreduce([tensor]).wait()
        self.sent_bytes += 2 * tensor.nbytes * (self._size - 1) // self._size  # Gloo sums in a ring.

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        pieces = [torch.empty_like(tensor) for _ in range(self._size)]
        self._group.allgather([pieces], [tensor]).wait()
        self.sent_bytes += tensor.nbytes * (self._size - 1)
        pieces[self._rank] = tensor
        return pieces

    def send_bytes(self, payload: Tensor, ranks: list[int]) -> None:
        for tag, tensor in enumerate([torch.tensor([len(payload)]), payload]):
            for work in [self._group.send([tensor], rank, tag) for rank in ranks]:
                work.wait()

    def receive_bytes(self, rank: int) -> Tensor:
        size = torch.tensor([0])
        self._group.recv([size], rank, 0).wait()
        payload = torch.empty(int(size.item()), dtype=torch.uint8)
        self._group.recv([payload], rank, 1).wait()
        return payload


class _Rendezvous(dist.Store):  # type: ignore[misc]
    """Lets Gloo swap addresses through the coordinator, which spares an open port without a password."""

    def __init__(self, coordinator: CoordinatorClient, membership: int) -> None:
        super().__init__()
        self._coordinator = coordinator
        self._membership = membership

    def set(self, key: str, value: Any) -> None:
        address = PeerAddress(self._membership, key, bytes(value).hex())
        self._coordinator.addresses.post(address)
        self._coordinator.send(address)

    def get(self, key: str) -> bytes:
        return self._coordinator.addresses.read(self._membership, key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)
