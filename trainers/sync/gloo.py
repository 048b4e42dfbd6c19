"""Gloo between blocks. It works anywhere, and a lost peer holds up only the link's own thread."""

import torch
from torch import Tensor

from shoal.trainers.sync.block_group import gloo_group
from shoal.trainers.sync.rendezvous import LINK_TIMEOUT, Rendezvous

_SWAPPED_BYTES = 1 << 20
"""For more, the turns matter less than that in a ring each block adds up only half."""


class GlooTransport:
    """A device's tensors go through pinned memory, so that Gloo never holds a stream up."""

    def __init__(self, store: Rendezvous, rank: int, size: int, host: str) -> None:
        self._store, self._rank, self.size = store, rank, size  # The group does not keep its store alive.
        self._group = gloo_group(store, rank, size, host, LINK_TIMEOUT)
        self.sent_bytes = 0

    def all_reduce(self, tensor: Tensor) -> None:
        staged = _on_host(tensor)
        if self.size == 2 and 0 < staged.nbytes <= _SWAPPED_BYTES:
            staged += self._swap(staged)
        else:
            self._group.allreduce([staged]).wait()
        if staged is not tensor:
            tensor.copy_(staged, non_blocking=True)
        self.sent_bytes += 2 * tensor.nbytes * (self.size - 1) // self.size  # Gloo sums in a ring.

    def _swap(self, tensor: Tensor) -> Tensor:
        """Sends no more than a ring of two, in one turn and without a hand-over to Gloo's own threads."""
        theirs, other = torch.empty_like(tensor), 1 - self._rank
        for work in [self._group.recv([theirs], other, 0), self._group.send([tensor], other, 0)]:
            work.wait()
        return theirs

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
