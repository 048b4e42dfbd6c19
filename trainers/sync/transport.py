"""The transport: how blocks reach each other. A new one is a file beside this, and a case in `connect`."""

from typing import Protocol

import torch
from torch import Tensor

from shoal.protocol.lanes import Lane
from shoal.protocol.messages import Membership
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.sync.gloo import GlooTransport
from shoal.trainers.sync.nccl import NcclTransport
from shoal.trainers.sync.rendezvous import Rendezvous


class Transport(Protocol):
    """Blocking calls between one lane's carriers. A block's rank is its place in the membership.

    Tensors may be on the worker's device or on the host.
    """

    size: int
    sent_bytes: int
    """A running count of what this block has sent in collectives."""

    def all_reduce(self, tensor: Tensor) -> None:
        """Replaces the tensor with its sum over all blocks."""

    def all_to_all(self, tensor: Tensor) -> Tensor:
        """Sends each block one of the tensor's equal parts, and returns those received, in one tensor."""

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Every block's tensor, by rank, on any device. This block's own is the very object passed."""

    def close(self) -> None:
        """It may block, so only the transport's own thread calls it."""


def connect(
    coordinator: CoordinatorClient, membership: Membership, lane: Lane, rank: int, device: torch.device
) -> Transport:
    """Returns when the lane's carrier in every block of the membership has called it."""
    store, size = Rendezvous(coordinator, membership.number, lane.number), len(membership.blocks)
    if membership.transport == "nccl":
        return NcclTransport(store, rank, size, device)
    return GlooTransport(store, rank, size, coordinator.host)
