"""Gloo between blocks. It works anywhere, and a lost peer holds up only the link's own thread."""

import torch
from torch import Tensor

from shoal.trainers.sync.block_group import gloo_group
from shoal.trainers.sync.rendezvous import LINK_TIMEOUT, Rendezvous


class GlooTransport:
    """A device's tensors go through pinned memory, so that Gloo never holds a stream up."""

    def __init__(self, store: Rendezvous, rank: int, size: int, host: str) -> None:
        self._store, self._rank, self.size = store, rank, size  # The group does not keep its store alive.
        self._group = gloo_group(store, rank, size, host, LINK_TIMEOUT)
        self.sent_bytes = 0

    def all_reduce(self, tensor: Tensor) -> None:
        self._group.allreduce([staged := _on_host(tensor)]).wait()
        if staged is not tensor:
            tensor.copy_(staged, non_blocking=True)
        self.sent_bytes += 2 * tensor.nbytes * (self.size - 1) // self.size  # Gloo sums in a ring.

    def all_to_all(self, tensor: Tensor) -> Tensor:
        received = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        self._group.alltoall_base(received, _on_host(tensor), [], []).wait()
        self.sent_bytes += tensor.nbytes * (self.size - 1) // self.size
        return received.to(tensor.device, non_blocking=True)

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        pieces = [torch.empty_like(tensor, device="cpu") for _ in range(self.size)]
        self._group.allgather([pieces], [_on_host(tensor)]).wait()
        self.sent_bytes += tensor.nbytes * (self.size - 1)
        pieces[self._rank] = tensor
        return pieces

    def close(self) -> None:
        del self._group


def _on_host(tensor: Tensor) -> Tensor:
    if not tensor.is_cuda:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)
