"""The process group between blocks. It is formed anew for each membership, and can be abandoned."""

import queue
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from shoal.protocol.messages import Exchanged, Membership, PeerAddress, TransportFailed
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.sync.block_group import Pending, dist, gloo_group
from shoal.trainers.sync.compression import Compressor, PackedCompressor, compressor_for
from shoal.trainers.sync.layout import VectorLayout

# Only a link that breaks while both ends still reach the coordinator waits this long. Running out is harmless
# when a peer is merely slow: the exchange is repeated.
_TIMEOUT = timedelta(seconds=120)


class _Rendezvous(dist.Store):  # type: ignore[misc]
    """Lets Gloo swap addresses through the coordinator, which spares an open port without a password."""

    def __init__(self, coordinator: CoordinatorClient, membership: int) -> None:
        super().__init__()
        self._coordinator = coordinator
        self._membership = membership

    def set(self, key: str, value: Any) -> None:
        publish = PeerAddress(self._membership, key, bytes(value).hex())
        self._coordinator.addresses.post(publish)
        self._coordinator.send(publish)

    def get(self, key: str) -> bytes:
        return self._coordinator.addresses.read(self._membership, key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class _Wire:
    """Gloo's collectives, with a count of the bytes that this block sends in them."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.sent_bytes = 0

    def add(self, tensor: Tensor) -> None:
        self.group.allreduce([tensor]).wait()
        self.sent_bytes += 2 * tensor.nbytes * (self.group.size() - 1) // self.group.size()  # In a ring.

    def gather(self, tensor: Tensor) -> list[Tensor]:
        pieces = [torch.empty_like(tensor) for _ in range(self.group.size())]
        self.group.allgather([pieces], [tensor]).wait()
        self.sent_bytes += tensor.nbytes * (self.group.size() - 1)
        pieces[self.group.rank()] = tensor
        return pieces


class TransportThread:
    """A block's first worker holds one, and gives it jobs to do on a thread of its own.

    Nothing interrupts a Gloo collective whose peer has frozen. So the training thread never waits for one: it
    waits for the coordinator, and on a new membership it leaves this link, and its scratch space, behind.
    """

    def __init__(self, coordinator: CoordinatorClient, membership: Membership, block: str) -> None:
        self.membership = membership
        self.received: Tensor | None = None
        """The result of the last jobs."""
        self.residual: Tensor | None = None
        """What compression left out of it."""
        self._coordinator = coordinator
        self._ranks = {name: rank for rank, name in enumerate(membership.blocks)}
        self._rank = self._ranks[block]
        self._layout: VectorLayout | None = None
        self._scratch = torch.empty(0)
        self._compressor: Compressor | None = None
        self._busy_s = 0.0
        self._jobs: queue.SimpleQueue[Callable[[_Wire], object] | None] = queue.SimpleQueue()
        coordinator.addresses.retire_before(membership.number)
        threading.Thread(target=self._work, name=f"link-{membership.number}", daemon=True).start()

    def sum(
        self, layout: VectorLayout, vector: Tensor, span: slice = slice(None), pending: Pending = None
    ) -> None:
        """Sums a copy of a span of the vector over all blocks, once `pending` has filled it."""
        scratch = self._scratch_for(layout, vector)

        def job(transport: _Wire) -> None:
            if pending:
                pending.wait()
            scratch[span].copy_(vector[span])
            if self._rank and not span.start:
                layout.split(scratch).integers.zero_()  # They are copied from the first block.
            transport.add(scratch[span])

        self._jobs.put(job)

    def sum_compressed(
        self, layout: VectorLayout, vector: Tensor, residual: Tensor | None, seed: int
    ) -> None:
        """As `sum`, for the whole vector. Only the parameters' deltas are compressed."""
        self.sum(layout, vector, layout.head)
        parts = layout.split(self._scratch)
        shapes = [parameter.shape for parameter in layout.parameters]
        compressor = self._compressor = self._compressor or compressor_for(
            self._coordinator.welcome.sync, shapes
        )

        def job(transport: _Wire) -> None:
            # Taken as a share of the mean, a residual is worth as much in a short round as in a long one.
            samples = parts.samples.item()
            share = parts.parameters.copy_(layout.split(vector).parameters).div_(samples)
            if residual is not None:
                share += residual
            if isinstance(compressor, PackedCompressor):
                compressor.random.manual_seed(seed + self._rank)  # Blocks must round differently.
            mean, sent = compressor.sum(share, transport)
            self.residual = share - sent if compressor.feedback else None
            torch.mul(mean, samples, out=parts.parameters)

        self._jobs.put(job)

    def announce(self, round: int) -> None:
        """Tells the coordinator when the sums that were asked for are here."""

        def job(transport: _Wire) -> None:
            self._coordinator.send(
                Exchanged(self.membership.number, round, self._busy_s, transport.sent_bytes)
            )
            self._busy_s, transport.sent_bytes = 0, 0

        self._jobs.put(job)

    def send(self, payload: Callable[[], Tensor], blocks: list[str]) -> None:
        def job(transport: _Wire) -> None:
            content = payload()
            for tag, tensor in enumerate([torch.tensor([len(content)]), content]):
                for work in [transport.group.send([tensor], self._ranks[block], tag) for block in blocks]:
                    work.wait()

        self._jobs.put(job)

    def receive(self) -> None:
        """Takes what the first block sends."""

        def job(transport: _Wire) -> None:
            size = torch.tensor([0])
            transport.group.recv([size], 0, 0).wait()
            self.received = torch.empty(int(size.item()), dtype=torch.uint8)
            transport.group.recv([self.received], 0, 1).wait()

        self._jobs.put(job)

    def confirm(self, done: object) -> None:
        """Sends a message once the group is formed and the jobs before it are done."""
        self._jobs.put(lambda _: self._coordinator.send(done))

    def abandon(self) -> None:
        self._jobs.put(None)

    def _scratch_for(self, layout: VectorLayout, vector: Tensor) -> Tensor:
        if layout is not self._layout:
            self._layout, self._compressor = layout, None
            self._scratch = torch.empty(vector.shape, dtype=vector.dtype, pin_memory=vector.is_cuda)
        self.received = self._scratch
        return self._scratch

    def _work(self) -> None:
        """The group lives and dies on this thread, because letting go of one can block."""
        number = self.membership.number
        try:
            store = _Rendezvous(self._coordinator, number)
            transport = _Wire(
                gloo_group(store, self._rank, len(self._ranks), self._coordinator.host, _TIMEOUT)
            )
            while job := self._jobs.get():
                started = time.monotonic()
                job(transport)
                self._busy_s += time.monotonic() - started
        except Exception as error:  # Unanswered, the job would wait for this link for ever.
            self._coordinator.send(TransportFailed(number, str(error)[:300]))
