"""A worker's part in giving the job's state to other workers, and in taking it from them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch

from shoal.protocol import messages as m
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.copying import spreading
from shoal.trainers.copying.fetching import CopyError
from shoal.trainers.copying.giving import Giver
from shoal.trainers.copying.taking import Taker
from shoal.trainers.engine.leader_role import LeaderRole
from shoal.trainers.engine.round_trainer import RoundTrainer
from shoal.trainers.engine.script import LoopCursor, LoopEvent
from shoal.trainers.engine.warm_up import WarmUp
from shoal.trainers.sharding.tensors import local
from shoal.trainers.state.encoding import Tree, from_bytes, to_bytes
from shoal.trainers.state.worker_state import WorkerState
from shoal.trainers.sync.block_group import BlockGroup


@dataclass
class StateCopier:
    coordinator: CoordinatorClient
    block: BlockGroup
    trainer: RoundTrainer
    state: WorkerState
    role: LeaderRole
    cursor: LoopCursor
    start_epoch: Callable[[], Iterator[LoopEvent]]
    restart_may_be_meant: bool = True
    """Whether the script may really mean a hand-set schedule to begin again on this worker."""
    is_following: bool = False
    _leaders_parts: Tree | None = None
    _giver: Giver | None = None
    _taker: Taker = field(init=False)

    def __post_init__(self) -> None:
        self._taker = Taker(self.block, self.state, lambda copy: copy <= self.coordinator.cancelled_copy)

    def prepare(self, warm_up: WarmUp) -> None:
        """Does all that it can before the job has to wait for this worker."""
        from_bytes(to_bytes({"imports": torch.zeros(1)}))
        sources: list[str] = []
        if self._taker.fetches:
            self._giver = Giver(self.state, self.coordinator.host, lambda: warm_up.example)
            trained_bytes = sum(local(one).nbytes for one in self.trainer.stepper.trained())
            self.coordinator.send(m.Listening(self._giver.address, trained_bytes))
            order = self.coordinator.next_order()
            assert isinstance(order, m.Prepare)
            sources = order.sources
        if (example := self._taker.approach(sources)) is not None:
            warm_up.run(example)
        if sources and self.block.device.type == "cpu":
            self._touch_memory()

    def _touch_memory(self) -> None:
        """The first use of a page of host memory costs several times what copying it does."""
        averager, sync = self.trainer.exchanger.averager, self.coordinator.welcome.sync
        averager.vector.zero_()
        if sync.local_steps * sync.block_rounds > 1:
            averager.hold_anchor()
            averager.refresh()

    def close(self) -> None:
        self._taker.finish()
        if self._giver:
            self._giver.close()

    def obey(self, order: m.CopyOrder) -> Iterator[LoopEvent]:
        averager = self.trainer.exchanger.averager
        if isinstance(order, m.GiveSlice):
            self.trainer.exchanger.has_followers = True
            # An anchor can be more precise than the weights, from which a follower makes its own.
            if any(one.dtype != averager.layout.dtype for one in averager.layout.parameters):
                averager.refresh()
            if self._giver and order.place < order.givers:
                self._giver.offer_slice(order)
            return
        if self.is_following:
            self.trainer.abandon_rounds()
        self.is_following = isinstance(order, m.TakeSlice)
        # The script may have changed the weights since the last commit, and others get them as they are.
        averager.refresh()
        try:
            match order:
                case m.GiveState():
                    self._give(order)
                case m.TakeSlice():
                    self._take_slice(order)
                case m.TakeState():
                    yield from self._take(order)
                case m.LoadParts(parts):
                    self._load_parts(parts)
        except CopyError as error:
            assert isinstance(order, m.TakeSlice | m.TakeState)
            if str(error):
                self.coordinator.send(m.CopyFailed(order.copy, str(error)))

    def note_trained(self, round: int) -> None:
        """Vectors that are cut differently must never meet in an exchange: that could end all its workers."""
        if self.is_following or self.trainer.exchanger.has_followers:
            self.coordinator.send(m.LaidOut(round, str(self.trainer.exchanger.averager.layout.digest)))

    def note_commit(self, order: m.Commit) -> None:
        self.trainer.exchanger.has_followers &= not order.ends_step
        if self._giver:
            self._giver.withdraw()

    def load(self, tree: Tree | None) -> Iterator[LoopEvent]:
        """All of a block's workers call it. Those of an unsharded one get their first worker's state."""
        yield from self._load(lambda: tree, adopt=False)

    def _give(self, order: m.GiveState) -> None:
        self._leaders_parts = None  # They are from a leader that has been lost.
        if self.role.has_unstored_files:
            self.role.store_files()
        if self._giver:
            self._giver.offer_state(order, leads=order.membership.first == self.block.name)

    def _take_slice(self, order: m.TakeSlice) -> None:
        tree, optimizers = self._taker.slice(order), self.trainer.stepper.optimizers
        optimizers.awaits_groups = True
        self.state.load(tree, whole=False, adopt=True)
        optimizers.awaits_groups = False

    def _take(self, order: m.TakeState) -> Iterator[LoopEvent]:
        if order.parts is None:
            yield from self._load(partial(self._taker.state, order), adopt=True)
        else:  # A member keeps its own parts until all have the leader's, in case the leader is lost.
            self._leaders_parts = None
            self._leaders_parts = self._taker.state(order)
        self.coordinator.send(m.StateTaken(order.copy))
        self._taker.finish()

    def _load_parts(self, parts: list[str]) -> None:
        tree, self._leaders_parts = self._leaders_parts, None
        if tree is not None:
            self.state.load(tree, whole=False, adopt=True)
        if (tree := spreading.spread(self.block, self.state, parts)) is not None:
            self.state.load(tree, whole=False, adopt=True)

    def _load(self, bring: Callable[[], Tree | None], *, adopt: bool) -> Iterator[LoopEvent]:
        """Mid-epoch, the script's code before the batches runs again. A second load undoes its effects."""
        entered = self.cursor.in_epoch
        self._load_in_block(bring(), adopt=adopt)
        if self.cursor.in_epoch and not entered:
            self.restart_may_be_meant = bool(self.state.registered)
            yield from self.start_epoch()
            self._load_in_block(bring(), adopt=adopt)

    def _load_in_block(self, tree: Tree | None, *, adopt: bool) -> None:
        if tree is not None:
            self._load_whole(tree, adopt=adopt)
        if (tree := spreading.spread(self.block, self.state)) is not None:
            self._load_whole(tree, adopt=True)

    def _load_whole(self, tree: Tree, *, adopt: bool) -> None:
        optimizers = self.trainer.stepper.optimizers
        optimizers.awaits_groups = tree.get("place", {}).get("in_epoch", False) and not self.cursor.in_epoch
        self.state.load(tree, adopt=adopt)
        optimizers.awaits_groups = False
