"""The thread on which a block's first worker uses the transport. Each membership gets a new one."""

import queue
import threading
import time
from collections.abc import Callable

import torch
from torch import Tensor

from shoal.protocol.messages import Exchanged, Membership, TransportFailed
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.sync.block_group import Pending
from shoal.trainers.sync.compression import Compressor, compressor_for
from shoal.trainers.sync.layout import VectorLayout
from shoal.trainers.sync.transport import Transport, connect


class TransportThread:
    """Each method queues a task and returns at once. The thread does the tasks in order.

    Nothing interrupts a Gloo collective whose peer has frozen. So the training thread never waits for one: it
    waits for the coordinator, and on a new membership it abandons this thread and its scratch space.
    """

    def __init__(self, coordinator: CoordinatorClient, membership: Membership, block: str) -> None:
        self.membership = membership
        self.received: Tensor | None = None
        """The latest sum over all blocks, or the state that the leader has sent."""
        self.residual: Tensor | None = None
        """What compression left out of this block's part of the latest sum."""
        self._coordinator = coordinator
        self._ranks = {name: rank for rank, name in enumerate(membership.blocks)}
        self._rank = self._ranks[block]
        self._layout: VectorLayout | None = None
        self._scratch = torch.empty(0)
        self._compressor: Compressor | None = None
        self._busy_s = 0.0
        self._tasks: queue.SimpleQueue[Callable[[Transport], object] | None] = queue.SimpleQueue()
        coordinator.addresses.retire_before(membership.number)
        threading.Thread(target=self._work, name=f"transport-{membership.number}", daemon=True).start()

    def sum(
        self, layout: VectorLayout, vector: Tensor, span: slice = slice(None), pending: Pending = None
    ) -> None:
        """Sums a copy of a span of the vector over all blocks, once `pending` has filled it."""
        scratch = self._scratch_for(layout, vector)

        def task(transport: Transport) -> None:
            if pending:
                pending.wait()
            scratch[span].copy_(vector[span])
            if self._rank and not span.start:
                layout.split(scratch).integers.zero_()  # Integer buffers are copied from the first block.
            transport.all_reduce(scratch[span])

        self._tasks.put(task)

    def sum_compressed(
        self, layout: VectorLayout, vector: Tensor, residual: Tensor | None, seed: int
    ) -> None:
        """Like `sum`, for the whole vector. Only the parameters' deltas are compressed."""
        self.sum(layout, vector, layout.head)
        parts = layout.split(self._scratch)
        sync, shapes = self._coordinator.welcome.sync, [parameter.shape for parameter in layout.parameters]
        compressor = self._compressor = self._compressor or compressor_for(sync, shapes)

        def task(transport: Transport) -> None:
            # Taken as a share of the mean, a residual is worth as much in a short round as in a long one.
            samples = parts.samples.item()
            share = parts.parameters.copy_(layout.split(vector).parameters).div_(samples)
            if residual is not None:
                share += residual
            compressor.random.manual_seed(seed + self._rank)  # Blocks must round differently.
            mean, sent = compressor.sum(share, transport)
            self.residual = share - sent if compressor.feedback else None
            torch.mul(mean, samples, out=parts.parameters)

        self._tasks.put(task)

    def announce(self, round: int) -> None:
        """Tells the coordinator when the sums that have been queued are here."""

        def task(transport: Transport) -> None:
            number = self.membership.number
            self._coordinator.send(Exchanged(number, round, self._busy_s, transport.sent_bytes))
            self._busy_s, transport.sent_bytes = 0, 0

        self._tasks.put(task)

    def send(self, payload: Callable[[], Tensor], blocks: list[str]) -> None:
        ranks = [self._ranks[block] for block in blocks]
        self._tasks.put(lambda transport: transport.send_bytes(payload(), ranks))

    def receive(self) -> None:
        """Puts what the first block sends in `received`."""

        def task(transport: Transport) -> None:
            self.received = transport.receive_bytes(0)

        self._tasks.put(task)

    def confirm(self, done: object) -> None:
        """Sends the coordinator a message once the blocks are connected and the earlier tasks are done."""
        self._tasks.put(lambda _: self._coordinator.send(done))

    def abandon(self) -> None:
        self._tasks.put(None)

    def _scratch_for(self, layout: VectorLayout, vector: Tensor) -> Tensor:
        if layout is not self._layout:
            self._layout, self._compressor = layout, None
            self._scratch = torch.empty(vector.shape, dtype=vector.dtype, pin_memory=vector.is_cuda)
        self.received = self._scratch
        return self._scratch

    def _work(self) -> None:
        """The transport lives and dies on this thread, because letting go of one can block."""
        try:
            transport = connect(self._coordinator, self.membership, self._rank)
            while task := self._tasks.get():
                started = time.monotonic()
                task(transport)
                self._busy_s += time.monotonic() - started
        except Exception as error:  # Without an answer the job would wait for this block for ever.
            self._coordinator.send(TransportFailed(self.membership.number, str(error)[:300]))
