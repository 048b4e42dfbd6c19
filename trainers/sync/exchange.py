"""When a worker's work is averaged: within its block during a round, and over all blocks at its end."""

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
class _Round:
    """A round that this worker has begun, and that is not yet committed."""

    exact: bool
    position: int
    samples: int = 0
    recent: int = 0
    """Samples since the block last averaged."""
    membership: m.Membership | None = None
    """That of its latest exchange."""
    contribution: Tensor | None = None
    """The block's sum. It is kept until the commit, so that the exchange can be repeated."""


class Exchanger:
    def __init__(
        self,
        coordinator: CoordinatorClient,
        block: BlockGroup,
        averager: Averager,
        stepper: Stepper,
        seeds: Seeds,
        stopwatch: Stopwatch,
    ) -> None:
        self._coordinator = coordinator
        self._block = block
        self._averager = averager
        self._stepper = stepper
        self._open: list[_Round] = []
        self._seeds = seeds
        self._stopwatch = stopwatch
        self._link: TransportThread | None = None
        self._summing: GradientSum | None = None
        self._sends_early: bool | None = None
        """Decided by a first backward pass that is only watched."""
        self._residual: Tensor | None = None

    def begin(self, order: m.Train) -> None:
        if not self._open:
            self.lay_out(order)
        self._open.append(_Round(order.exact, order.positions[0]))

    def lay_out(self, order: m.Train) -> None:
        """Takes in what the script has frozen or thawed."""
        if not self.alone(order.membership, order.exact):
            layout = self._averager.layout
            self._averager.begin(exact=order.exact)
            if self._averager.layout is not layout:
                self._residual = None

    @contextmanager
    def last_backward(self, order: m.Train) -> Iterator[None]:
        """Where a step's gradients are to be averaged, they start on their way as they are computed."""
        sharing = (
            order.membership.workers if order.exact else self._block.size if order.local_steps == 1 else 1
        )
        if sharing == 1 or self._sends_early is False:
            yield
            return
        self._summing = self._gradient_sum(order.membership if order.exact else None)
        with self._summing.watching(send=bool(self._sends_early)):
            yield
        self._sends_early = not self._summing.repeated

    def step(self, order: m.Train, step: int) -> None:
        """Takes one of a round's local steps, and averages in the block if that is due."""
        round, stepper, averager = self._open[-1], self._stepper, self._averager
        round.samples += stepper.samples
        round.recent += stepper.samples
        if self._block.size == 1:
            stepper.step_alone(may_wait=False)
        elif order.local_steps == 1:
            # Only the mean of gradients, not that of weights, makes Adam take the whole block's step.
            with self._averaging("block_averaging"):
                gradient = averager.take_gradients(self._sum_gradients(None))
            stepper.step(gradient)
        else:
            stepper.step_alone(may_wait=False)
            if (step + 1) % order.local_steps == 0 and step + 1 < len(order.steps):
                with self._averaging("block_averaging"):
                    averager.sum_weights(self._scratch(), round.recent)
                round.recent = 0

    def exchange(self, order: m.Exchange) -> None:
        """Starts the sum over all blocks. The coordinator hears when this block has it."""
        round, layout = self._open[0], self._averager.layout
        round.membership = order.membership
        if round.exact or round.contribution is None:
            with self._averaging("block_averaging" if self._block.size > 1 else "global_averaging"):
                round.contribution = (
                    None if self.alone(order.membership, round.exact) else self._contribute(round)
                )
        if self._block.rank:
            return
        if round.contribution is None or len(order.membership.blocks) == 1:
            self._unlink()
            self._residual = None  # It would be stale by the time that another block came.
            self._coordinator.send(m.Exchanged(order.membership.number, order.round))
            return
        link = self._link_for(order.membership)
        if round.exact:
            pass  # Its buckets have gone to the link one by one.
        elif self._coordinator.welcome.sync.compression == "none":
            link.sum(layout, round.contribution)
        else:
            seed = self._seeds.of(Purpose.COMPRESSION, round.position)
            link.sum_compressed(layout, round.contribution, self._residual, seed)
        link.announce(order.round)

    @property
    def commits_gradients(self) -> bool:
        """Whether the next commit takes an optimiser step."""
        return self._open[0].exact

    def commit(self) -> bool:
        """Applies the oldest open round. Returns whether that leaves this worker with the anchor itself."""
        round, averager = self._open.pop(0), self._averager
        assert round.membership is not None
        if round.contribution is None:
            averager.forget(buffers=True)
            if round.exact:
                with self._stopwatch.during("compute"):
                    self._stepper.step_alone(may_wait=True)
        elif round.exact:
            gradient = averager.take_gradients(self._sum(round, round.contribution), commit=True)
            with self._stopwatch.during("compute"):
                self._stepper.step(gradient)
        else:
            if self._link:
                self._residual = self._link.residual
            sent = round.contribution if self._open else None
            averager.commit_weights(self._sum(round, round.contribution), len(round.membership.blocks), sent)
        return not self._open

    def regroup(self, order: m.CopyState, state: WorkerState) -> None:
        # The script may have changed the weights since the last commit, and newcomers get them as they are.
        self._averager.forget(buffers=False)
        if self._block.rank:
            return
        done = m.StateCopied(order.membership.number)
        if not order.receivers:
            self._coordinator.send(done)
            return
        link = self._link_for(order.membership)
        if self._block.name == order.membership.first:
            tree = state.capture(only=order.parts)
            link.send(lambda: to_bytes(tree), order.receivers)
        elif self._block.name in order.receivers:
            link.receive()
        link.confirm(done)

    def take_state(self) -> Tensor | None:
        """What a block's first worker has received."""
        if self._link is None:
            return None
        received, self._link.received = self._link.received, None
        return received

    def _averaging(self, activity: m.Activity) -> AbstractContextManager[None]:
        if self._block.device.type == "cuda" and self._coordinator.welcome.sync.auto:
            torch.cuda.current_stream().synchronize()  # Or the step's own kernels would count as averaging.
        return self._stopwatch.during(activity)

    def alone(self, membership: m.Membership, exact: bool) -> bool:
        """A job's only worker has nothing to average. In a check it does so anyway, to try the memory."""
        needless = membership.workers == 1 and (exact or self._averager.outer.plain)
        return needless and not self._coordinator.welcome.check

    def _contribute(self, round: _Round) -> Tensor:
        if round.exact:
            return self._sum_gradients(round.membership)
        vector = self._averager.vector("contribution")
        self._averager.sum_weights(vector, round.samples)
        return vector

    def _gradient_sum(self, membership: m.Membership | None) -> GradientSum:
        """Over the block, and on over the other blocks of a membership."""
        layout, vector, relay = self._averager.layout, self._scratch(), None
        if membership and len(membership.blocks) > 1 and self._block.rank == 0:
            relay = partial(self._link_for(membership).sum, layout, vector)
        return GradientSum(layout, self._block, vector, self._stepper.unit, relay)

    def _sum_gradients(self, membership: m.Membership | None) -> Tensor:
        summing, self._summing = self._summing or self._gradient_sum(membership), None
        return self._averager.sum_gradients(summing, self._stepper.samples)

    def _sum(self, round: _Round, contribution: Tensor) -> Tensor:
        """Gives every worker of the block the sum over all blocks."""
        assert round.membership is not None
        if len(round.membership.blocks) == 1:
            return contribution.clone() if self._open else contribution
        if self._block.rank:
            summed = self._averager.vector("spare") if self._open else contribution
        else:
            assert self._link is not None
            assert self._link.received is not None
            summed = self._link.received.to(self._block.device)
        self._block.broadcast(summed)
        return summed

    def _scratch(self) -> Tensor:
        return self._averager.vector("spare" if len(self._open) > 1 else "contribution")

    def _link_for(self, membership: m.Membership) -> TransportThread:
        if self._link is None or self._link.membership != membership:
            self._unlink()
            self._link = TransportThread(self._coordinator, membership, self._block.name)
        return self._link

    def _unlink(self) -> None:
        if self._link:
            self._link.abandon()
        self._link = None
