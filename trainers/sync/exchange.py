"""Moves a worker's vectors and state: within its block, and through its first worker to other blocks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from shoal.protocol import messages as m
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.seeds import Purpose, Seeds
from shoal.trainers.state.encoding import to_bytes
from shoal.trainers.state.worker_state import WorkerState
from shoal.trainers.step.stepper import Stepper
from shoal.trainers.stopwatch import Stopwatch
from shoal.trainers.sync.averaging import Averager
from shoal.trainers.sync.block_group import BlockGroup
from shoal.trainers.sync.buckets import GradientSum
from shoal.trainers.sync.transport_thread import TransportThread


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
    _thread: TransportThread | None = None
    _summing: GradientSum | None = None
    _sends_early: bool | None = None
    """Whether buckets may leave during a backward pass. The first pass is only watched, to find out."""
    _residual: Tensor | None = None

    def is_alone(self, membership: m.Membership) -> bool:
        """A job's only worker has nothing to average. A check averages anyway, to test its memory use."""
        return membership.workers == 1 and not self.coordinator.welcome.check

    def update_layout(self) -> None:
        if self.averager.update_layout():
            self._residual = None

    def timing(self, activity: m.Activity) -> AbstractContextManager[None]:
        if self.block.device.type == "cuda" and self.coordinator.welcome.sync.auto:
            torch.cuda.current_stream().synchronize()  # Or the step's own kernels would count as averaging.
        return self.stopwatch.during(activity)

    # Gradients are summed over the block and, if a membership is given, over its other blocks too.

    @contextmanager
    def sending_gradients(self, vector: Tensor, membership: m.Membership | None) -> Iterator[None]:
        """Wraps a step's last backward pass, so that gradients start on their way as they are computed."""
        if self._sends_early is False:
            yield
            return
        self._summing = self._gradient_sum(vector, membership)
        with self._summing.watching(send=bool(self._sends_early)):
            yield
        self._sends_early = not self._summing.repeated

    def sum_gradients(self, vector: Tensor, membership: m.Membership | None) -> Tensor:
        """Sends the gradients that have not left yet, and returns the block's sum."""
        summing, self._summing = self._summing or self._gradient_sum(vector, membership), None
        return self.averager.sum_gradients(summing, self.stepper.tally)

    def _gradient_sum(self, vector: Tensor, membership: m.Membership | None) -> GradientSum:
        layout, relay = self.averager.layout, None
        if membership and len(membership.blocks) > 1 and self.block.rank == 0:
            relay = partial(self._thread_for(membership).sum, layout, vector)
        return GradientSum(layout, self.block, vector, self.stepper.unit, relay)

    # Between blocks.

    def send_deltas(self, vector: Tensor, membership: m.Membership, position: int) -> None:
        if self.block.rank or len(membership.blocks) == 1:
            return
        thread, layout = self._thread_for(membership), self.averager.layout
        if self.coordinator.welcome.sync.compression == "none":
            thread.sum(layout, vector)
        else:
            seed = self.seeds.of(Purpose.COMPRESSION, position)
            thread.sum_compressed(layout, vector, self._residual, seed)

    def announce(self, order: m.Exchange) -> None:
        """Has the coordinator told as soon as this block holds the sum of what all blocks have sent."""
        self.blocks = len(order.membership.blocks)
        if self.block.rank:
            return
        if self.blocks > 1:
            self._thread_for(order.membership).announce(order.round)
        else:
            self._abandon_thread()
            self._residual = None  # It would be stale by the time that another block came.
            self.coordinator.send(m.Exchanged(order.membership.number, order.round))

    def take_sum(self, contribution: Tensor, *, keep_contribution: bool = False) -> Tensor:
        """At a commit, gives every worker of the block the sum over all blocks."""
        if self.blocks == 1:
            return contribution.clone() if keep_contribution else contribution
        if self.block.rank:
            summed = self.averager.vector("spare") if keep_contribution else contribution
        else:
            assert self._thread is not None
            assert self._thread.received is not None
            summed, self._residual = self._thread.received.to(self.block.device), self._thread.residual
        self.block.broadcast(summed)
        return summed

    def copy_state(self, order: m.CopyState, state: WorkerState) -> None:
        # The script may have changed the weights since the last commit, and newcomers get them as they are.
        self.averager.forget(buffers=False)
        if self.block.rank:
            return
        done = m.StateCopied(order.membership.number)
        if not order.receivers:
            self.coordinator.send(done)
            return
        thread = self._thread_for(order.membership)
        if self.block.name == order.membership.first:
            tree = state.capture(only=order.parts)
            thread.send(lambda: to_bytes(tree), order.receivers)
        elif self.block.name in order.receivers:
            thread.receive()
        thread.confirm(done)

    def take_state(self) -> Tensor | None:
        """The state that the leader has sent. Only a block's first worker has it."""
        if self._thread is None:
            return None
        received, self._thread.received = self._thread.received, None
        return received

    def _thread_for(self, membership: m.Membership) -> TransportThread:
        if self._thread is None or self._thread.membership != membership:
            self._abandon_thread()
            self._thread = TransportThread(self.coordinator, membership, self.block.name)
        return self._thread

    def _abandon_thread(self) -> None:
        if self._thread:
            self._thread.abandon()
        self._thread = None
