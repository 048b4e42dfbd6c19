"""The worker's half of the round: it carries out the coordinator's orders, one after another."""

import time
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from shoal.protocol import messages as m
from shoal.protocol.progress import Budget, Progress
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.data.source import SampleSource
from shoal.trainers.engine.follower import Follower
from shoal.trainers.engine.leader_role import LeaderRole
from shoal.trainers.engine.own_count import OwnCount
from shoal.trainers.engine.restoration import Restoration
from shoal.trainers.engine.round_trainer import Answer, RoundTrainer
from shoal.trainers.engine.script import LoopCursor, LoopEvent, MicroBatch
from shoal.trainers.engine.state_copier import StateCopier
from shoal.trainers.engine.stint import StintTaker
from shoal.trainers.engine.warm_up import WarmUp
from shoal.trainers.engine.watchdog import Watchdog
from shoal.trainers.state.checkpointing import Checkpointer
from shoal.trainers.state.continuing.fitting import declare
from shoal.trainers.state.worker_state import WorkerState
from shoal.trainers.step import hand_set_rates
from shoal.trainers.stopwatch import Stopwatch
from shoal.trainers.sync.block_group import BlockGroup

_ACTIVITIES: dict[type, m.Activity] = {
    m.Scout: "input",
    m.Train: "compute",
    m.Stint: "compute",
    m.Resupply: "global_averaging",
    m.Exchange: "global_averaging",
    m.Commit: "global_averaging",
    m.Settle: "global_averaging",
    m.CloseEpoch: "evaluation",
    m.Save: "checkpoint",
    m.SaveBest: "checkpoint",
}
_WithMembership = m.Scout | m.Train | m.Stint | m.Settle | m.CloseEpoch | m.Finish | m.GiveState | m.TakeState
"""An `Exchange` is left out, because it leaves out late blocks, of which the leader may be one."""
_NOT_AVERAGED = (
    "The registered {name!r} trains a network that is not the loop's, so workers do not average it: all get "
    "the leader's after each epoch. Give Loop both networks in a ModuleDict, and a list of their optimisers."
)


@dataclass
class Worker:
    coordinator: CoordinatorClient
    block: BlockGroup
    source: SampleSource
    trainer: RoundTrainer
    state: WorkerState
    role: LeaderRole
    budget: Budget
    cursor: LoopCursor
    stopwatch: Stopwatch
    follower: Follower
    warm_up: WarmUp
    checkpointer: Checkpointer | None = None
    watchdog: Watchdog | None = None
    start: Progress | None = None
    """Where a job without a checkpoint begins, if the script has resumed from a file of its own."""
    workers: int = 1
    """In the job, as of the last order. A sharded block counts as one."""
    closing_epoch: bool = False
    """Whether the coordinator is waiting for the code that follows an epoch's batches."""

    def __post_init__(self) -> None:
        self.stints = StintTaker(self.trainer, self.budget)
        self._own_count = OwnCount(self.trainer, self.state)
        self._copier = StateCopier(
            self.coordinator, self.block, self.trainer, self.state, self.role, self.cursor, self._start_epoch
        )

    def run(self) -> Generator[MicroBatch | LoopEvent, None, None]:
        """Yields whenever the script must run. Raises `SystemExit` when the block retires."""
        if self.checkpointer:
            self.state.register_schedules()
            self.state.capture()  # What cannot be saved fails the job now, not at its first checkpoint.
            declare(self.state, self.budget)
        self.block.connect(self.coordinator.host)
        if self.checkpointer:
            self._copier.prepare(self.warm_up)
        self.coordinator.send(m.Ready())
        while True:
            order = self.coordinator.next_order()
            if isinstance(order, m.GiveState | m.TakeState | m.TakeSlice):
                self.stopwatch.rename("resize")  # It may have been waiting for workers for hours.
            if isinstance(order, m.Leave | m.Finish):
                self._copier.close()
                self.trainer.exchanger.close()
            if isinstance(order, m.Settle | m.Leave | m.Finish):
                yield LoopEvent.ROUND_BOUNDARY
            if isinstance(order, _WithMembership):
                self.role.note_first_block(order.membership.first)
                self.workers = order.membership.replicas
            self.stopwatch.switch(_ACTIVITIES.get(type(order), "resize"))
            if isinstance(order, m.Finish):
                self.cursor.position = order.samples
                self.role.await_files()
                return
            yield from self._obey(order)
            if isinstance(order, m.Train):
                self._copier.note_trained(order.round)
            if not isinstance(order, m.Restore | m.CopyOrder):
                self.stopwatch.switch("waiting")

    def _obey(self, order: m.Order) -> Iterator[MicroBatch | LoopEvent]:
        match order:
            case m.Scout(_, epoch, position, spans, still_open):
                yield from self._enter_epoch(epoch, position)
                reached = self.source.scout(self.trainer.exchanger.seeds.order, spans, still_open)
                self.coordinator.send(m.Scouted(reached))
            case m.Train() | m.Exchange() | m.Commit() if self._copier.is_following:
                self.follower.obey(order)
            case m.Train():
                yield from self._train(order, self.coordinator.send)
            case m.Stint():
                yield from self.stints.take(order, self._train)
            case m.Resupply():
                self.trainer.exchanger.resupply(order)
            case m.Exchange():
                self.trainer.exchange(order)
            case m.Commit():
                self._copier.note_commit(order)
                self.trainer.commit(order)
            case m.Settle(membership, compare):
                self._settle(membership, compare)
            case m.CloseEpoch(membership):
                self.role.await_files()
                self.closing_epoch = True
                yield LoopEvent.EPOCH_END
                self.closing_epoch = self.cursor.in_epoch = False
                self._settle(membership, "everything")
            case m.Restore() if self.checkpointer:
                restoration = Restoration(
                    self.coordinator,
                    self.block,
                    self.state,
                    self.role,
                    self.cursor,
                    self._copier,
                    self.checkpointer,
                )
                yield from restoration.run(order, self.budget, self.start)
            case m.GiveSlice() | m.TakeSlice() | m.GiveState() | m.TakeState() | m.LoadParts():
                yield from self._copier.obey(order)
            case m.Save(name) if self.checkpointer and self.checkpointer.saves:
                started = time.monotonic()
                self.role.store_files()
                self.checkpointer.save(name, started)
            case m.SaveBest(name) if self.checkpointer and self.checkpointer.saves:
                self.checkpointer.save_held(name)
            case m.Leave():
                # A leader that has not got the files never will, so its SIGTERM handler must not wait.
                if not self.coordinator.may_take_files.is_set():
                    self.role.note_first_block(None)
                if self.watchdog:
                    self.watchdog.pass_sigterm_on()
                self.role.note_first_block(None)
                raise SystemExit(0)

    def _train(self, order: m.Train, answer: Answer) -> Iterator[MicroBatch | LoopEvent]:
        if self.checkpointer:
            self.checkpointer.best_score = order.plan.best_score
        yield from self._enter_epoch(order.epoch, order.positions[0])
        self._own_count.note_order(order)
        for event in self.trainer.train(order, answer):
            with (
                self.warm_up.watching() if self.checkpointer else nullcontext(),
                self._own_count.watching() if self._own_count.is_off else nullcontext(),
            ):
                yield event
        if beginning := self.trainer.accumulator.hand_set_rates.restarted:
            # Workers take the oldest one's rates, which mends a restarted schedule unless this one leads.
            may_be_meant = self._copier.restart_may_be_meant or self.trainer.clock.was_read
            if self.role.leads and beginning == "job" and not may_be_meant:
                raise RuntimeError(hand_set_rates.ADVICE)
            self.coordinator.send(m.Warned(f"{hand_set_rates.ADVICE}."))

    def _enter_epoch(self, epoch: int, position: int) -> Iterator[LoopEvent]:
        if not self.cursor.in_epoch:
            self.cursor.epoch, self.cursor.position = epoch, position
            self.trainer.accumulator.hand_set_rates.begin_epoch()
            yield from self._start_epoch()

    def _start_epoch(self) -> Iterator[LoopEvent]:
        self.cursor.in_epoch = True
        with self.stopwatch.during("evaluation"):
            self.role.await_files()
            yield LoopEvent.EPOCH_START

    def _settle(self, membership: m.Membership, compare: m.Comparison) -> None:
        if self.checkpointer:
            self.state.check()
        digests = self.state.digests(compare) if membership.replicas > 1 else {}
        apart = self.state.unaveraged_optimizers() if digests else []
        for name in apart:
            self.coordinator.send(m.Warned(_NOT_AVERAGED.format(name=name)))
        # Under local SGD, an average that a hook keeps has followed this worker's own steps.
        follows = digests and self.trainer.has_taken_local_steps and self.trainer.clock.hooks and not apart
        following = self.state.following + (self.state.networks() if follows else [])
        self.coordinator.send(m.Settled(digests, self.stopwatch.take(), following))
