"""Moves a worker's vectors: within its block, and its share of them to the other blocks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from shoal.protocol import messages as m
from shoal.sync_spec import Compression
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.seeds import Purpose, Seeds
from shoal.trainers.step.stepper import Stepper
from shoal.trainers.stopwatch import Stopwatch
from shoal.trainers.sync.averaging import Averager
from shoal.trainers.sync.block_group import BlockGroup, Pending
from shoal.trainers.sync.buckets import GradientSum
from shoal.trainers.sync.counts import Ballot
from shoal.trainers.sync.kept_sums import KeptSums
from shoal.trainers.sync.link_stream import LinkStream
from shoal.trainers.sync.transport_thread import Deltas, Stretch, TransportThread

_NO_BALLOT = Ballot()


@dataclass
class Exchanger:
    """It lasts as long as the worker. Each round's `SyncStrategy` decides what it moves, and when."""

    coordinator: CoordinatorClient
    block: BlockGroup
    averager: Averager
    stepper: Stepper
    seeds: Seeds
    stopwatch: Stopwatch
    blocks: int = 1
    """The number of blocks in the latest exchange."""
    has_followers: bool = False
    """Whether newcomers follow the present step."""
    _thread: TransportThread | None = None
    _summing: GradientSum | None = None
    _sends_early: bool | None = None
    """Whether buckets may leave during a backward pass. The first pass is only watched, to find out."""
    _own_counts: Tensor | None = None
    _residual: Stretch | None = None
    _on_host: dict[str, Stretch] = field(default_factory=dict)
    _shared_spans: list[slice] = field(default_factory=list)
    """The spans of the vector of which only this worker's share will hold the sum over all blocks."""
    _summed: Stretch | None = None
    """Where that share will be, if not in the vector."""

    def __post_init__(self) -> None:
        self._stream = LinkStream(self.block.device)
        self.kept = KeptSums(self.block, self.averager)

    def is_alone(self, membership: m.Membership) -> bool:
        """A job's only replica has nothing to average. A check averages anyway, to test its memory use."""
        return membership.replicas == 1 and not self.coordinator.welcome.check

    def update_layout(self) -> None:
        if self.averager.update_layout():
            self._residual = None
            self._on_host.clear()

    def summing(self) -> AbstractContextManager[None]:
        """Wraps the making of the block's contribution to a round."""
        return self.stopwatch.during("block_averaging" if self.block.replicas > 1 else "global_averaging")

    def use(self, membership: m.Membership) -> None:
        """Call it before the vector is written: it takes that back from an earlier membership's exchange."""
        if self._thread and self._thread.membership.number != membership.number:
            self.disconnect()

    def close(self) -> None:
        """At exit, torch would shut an NCCL link down together with its peers, which may train on."""
        if self._thread and self._thread.membership.transport == "nccl":
            self.disconnect()

    def disconnect(self) -> None:
        thread, self._thread = self._thread, None
        if thread:
            thread.abandon()

    # Gradients are summed over the block and, if a membership is given, over its other blocks too.

    @contextmanager
    def sending_gradients(self, membership: m.Membership | None) -> Iterator[None]:
        """Wraps a step's last backward pass, so that gradients start on their way as they are computed."""
        # A shard's gradient is complete only when the pass is over.
        if self._sends_early is False or self.block.sharded:
            yield
            return
        self._summing = self._gradient_sum(membership)
        with self._summing.watching(send=bool(self._sends_early)):
            yield
        self._sends_early = not self._summing.repeated

    def sum_gradients(
        self, membership: m.Membership | None, ballot: Ballot = _NO_BALLOT, *, finite: bool = True
    ) -> None:
        """Sends the gradients that have not left yet. `finite` tells of this replica's own."""
        summing, self._summing = self._summing or self._gradient_sum(membership), None
        self._own_counts = self.averager.sum_gradients(summing, self.stepper.tally, ballot, finite=finite)
        if membership and self._shared_spans and self._takes_turns(membership):
            for span in self._shared_spans:
                self._relay(membership, span, None)

    def _relay(self, membership: m.Membership, span: slice, pending: Pending) -> None:
        layout, vector = self.averager.layout, self.averager.vector
        kept = self.kept.place_for(span)
        self.thread_for(membership).sum_bucket(layout, vector, span, pending, kept)

    def await_sum(self, stint: int, order: m.Train) -> m.Exchanged | None:
        """In a stint, takes the place of `announce`. None means that the stint has been halted."""
        self.blocks = len(order.membership.blocks)
        if self.blocks == 1:
            return m.Exchanged(order.membership.number, order.round)
        self.thread_for(order.membership).announce(order.round, self.coordinator.in_stint.put)
        if (exchanged := self.coordinator.await_sum(stint, order)) is None:
            self.kept.abandon_next()
        return exchanged

    def resupply(self, order: m.Resupply) -> None:
        """Afterwards the takers stand where they would if the halted exchange had gone through."""
        self.use(order.membership)
        thread, name = self.thread_for(order.membership), self.block.name
        if name in order.takers:
            thread.take_again(self.averager.layout, self.averager.vector)
        else:
            assert self.kept.last is not None
            thread.give_again(self.kept.last, gives=name == order.giver)
        thread.announce(order.round, self.coordinator.send)

    def take_counts(self, *, held: bool = True) -> Tensor:
        """At an exact round's commit: the counts of the whole job, with no wait for the device."""
        counts = self._own_counts
        assert counts is not None
        if not self._thread and self.averager.vector.is_cpu:  # The block's own sum has brought them.
            return self.averager.vector[self.averager.layout.counts_span]
        if self._thread:
            linked = self._thread.counts if held else None
            counts = torch.zeros_like(counts) if linked is None else linked
        counts = counts.clone()  # The device may have yet to read the original.
        if not held:
            Ballot.veto(counts)
        return self.block.sum_on_host(counts)

    def _gradient_sum(self, membership: m.Membership | None) -> GradientSum:
        layout, vector, relay = self.averager.layout, self.averager.vector, None
        if membership:
            several = len(membership.blocks) > 1
            self._shared_spans, self._summed = [bucket.span for bucket in layout.buckets if several], None
            if several and not self._takes_turns(membership):
                relay = partial(self._relay, membership)
        checks = membership is not None and self.checks_buckets
        return GradientSum(layout, self.block, vector, self.stepper.unit, relay, checks=checks)

    @property
    def checks_buckets(self) -> bool:
        """A CPU finds out whether an exact step's gradients are finite while it has them in its cache."""
        return self.averager.vector.is_cpu and not self.block.sharded

    def _takes_turns(self, membership: m.Membership) -> bool:
        """Two NCCL communicators at work on one GPU can deadlock, so the link waits for the block's.

        Followers enter an exchange only after the pass, in which cuDNN's tuning, say, waits for every kernel.
        """
        return membership.transport == "nccl" and (self.block.size > 1 or self.has_followers)

    # Between blocks.

    def deltas(self) -> Deltas:
        """The block's sum, which the vector holds."""
        vector = self.averager.vector
        return Deltas(Stretch(vector), self.averager.layout.split(vector).samples.clone())

    def lasting_deltas(self) -> Deltas:
        """Like `deltas`, but out of the way of the sums that the block makes in the next round."""
        deltas = self.deltas()
        if self.block.replicas == 1:
            return deltas
        kept = self._host_share("sent")
        kept.values.copy_(deltas.share.at(kept.span), non_blocking=True)
        return deltas._replace(share=kept)

    def send_deltas(
        self,
        deltas: Deltas,
        membership: m.Membership,
        position: int,
        compression: Compression,
        *,
        keep: bool = False,
    ) -> None:
        """Unless the deltas are to be kept, the sum takes their place."""
        self.kept.clear()  # A job never returns to exact rounds.
        layout, several = self.averager.layout, len(membership.blocks) > 1
        target = self._host_share("summed") if keep and several else deltas.share
        self._summed = None if target.values is self.averager.vector else target
        self._shared_spans = [layout.whole] if several or self._summed else []
        if several:
            seed = self.seeds.of(Purpose.COMPRESSION, position)
            self.thread_for(membership).sum_deltas(layout, deltas, target, compression, self._residual, seed)

    def drop_residual(self) -> None:
        self._residual = None

    def announce(self, order: m.Exchange) -> None:
        """Has the coordinator told as soon as this worker holds its share of the sum over all blocks."""
        self.blocks = len(order.membership.blocks)
        if self.blocks > 1:
            self.thread_for(order.membership).announce(order.round, self.coordinator.send)
        else:
            self._residual = None  # It would be stale by the time that another block came.
            self.coordinator.send(m.Exchanged(order.membership.number, order.round))

    def take_sum(self) -> None:
        """At a commit, fills the vector of every worker of the block with the sum over all blocks."""
        layout, vector = self.averager.layout, self.averager.vector
        if self._thread:
            self._residual = self._thread.residual
        if self._summed:
            vector[self._summed.span].copy_(self._summed.values, non_blocking=True)
        if self._shared_spans and self.block.replicas > 1:
            # Shares differ in size, so they are gathered by one sum, to which the others add zeros.
            for span in self._shared_spans:
                own = layout.cut(span, *self.block.share)
                vector[span.start : own.start].zero_()
                vector[own.stop : span.stop].zero_()
            self.block.wait(self.block.start_sum(vector))

    def _host_share(self, role: str) -> Stretch:
        if role not in self._on_host:
            layout = self.averager.layout
            span = layout.cut(layout.whole, *self.block.share)
            self._on_host[role] = Stretch.on_host(span, layout.dtype, pinned=self.block.device.type == "cuda")
        return self._on_host[role]

    def thread_for(self, membership: m.Membership) -> TransportThread:
        if self._thread is None:
            self._thread = TransportThread(self.coordinator, membership, self.block, self._stream)
        return self._thread
