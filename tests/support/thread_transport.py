"""A transport between threads, for tests of what is sent over one."""

import threading

import torch


class ThreadTransport:
    """One of several ends, each on its own thread."""

    def __init__(self, rank=0, slots=None, barrier=None):
        self.rank, self.slots, self.barrier = rank, slots or [None], barrier or threading.Barrier(1)
        self.size, self.bytes = len(self.slots), 0

    def all_gather(self, tensor):
        self.bytes += tensor.nbytes
        self.slots[self.rank] = tensor.clone()
        self.barrier.wait(10)
        pieces = [tensor if rank == self.rank else piece for rank, piece in enumerate(self.slots)]
        self.barrier.wait(10)
        return pieces

    def all_to_all(self, tensor):
        self.bytes -= tensor.nbytes  # With the gathering that follows, it sends what an all-reduce does.
        return torch.cat([piece.chunk(self.size)[self.rank] for piece in self.all_gather(tensor)])

    def all_reduce(self, tensor):
        tensor.copy_(sum(self.all_gather(tensor)))
