"""A worker's part in giving the job's state to other workers, and in taking it from them."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from shoal.protocol import messages as m
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.copying import spreading
from shoal.trainers.copying.fetching import CopyError, Fetcher
from shoal.trainers.copying.landing import Landing
from shoal.trainers.copying.outline import CutState
from shoal.trainers.copying.serving import Offer, StateServer
from shoal.trainers.engine.leader_role import LeaderRole
from shoal.trainers.engine.round_trainer import RoundTrainer
from shoal.trainers.engine.script import LoopCursor, LoopEvent
from shoal.trainers.state.encoding import Tree, from_bytes, to_bytes
from shoal.trainers.state.worker_state import WorkerState
from shoal.trainers.sync.block_group import BlockGroup


@dataclass
class StateCopier:
    """In a sharded block each worker copies from the same rank of other blocks. In any other only the first
    does, and then spreads what it has through its block."""

    coordinator: CoordinatorClient
    block: BlockGroup
    trainer: RoundTrainer
    state: WorkerState
    role: LeaderRole
    cursor: LoopCursor
    start_epoch: Callable[[], Iterator[LoopEvent]]
    restart_may_be_meant: bool = True
    """Whether the script may really mean a hand-set schedule to begin again on this worker."""
    _server: StateServer | None = None
    _leaders_parts: Tree | None = None

    def __post_init__(self) -> None:
        self._carries = self.block.sharded or self.block.rank == 0
        self._fetcher = Fetcher(self.block.device, lambda copy: copy <= self.coordinator.cancelled_copy)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Wraps a worker's time in a job."""
        from_bytes(to_bytes({"warm": self.cursor.state_dict()}))  # Or the job would wait for its imports.
        if self._carries:
            self._server = StateServer(self.coordinator.host, self.block.device)
            self.coordinator.send(m.Listening(self._server.address))
        try:
            yield
        finally:
            self._fetcher.close()
            if self._server:
                self._server.close()

    def obey(self, order: m.GiveState | m.TakeState | m.LoadParts) -> Iterator[LoopEvent]:
        # The script may have changed the weights since the last commit, and others get them as they are.
        self.trainer.exchanger.averager.forget(buffers=False)
        match order:
            case m.GiveState():
                self._give(order)
            case m.TakeState():
                try:
                    yield from self._take(order)
                    self.coordinator.send(m.StateTaken(order.copy))
                except CopyError as error:
                    if str(error):
                        self.coordinator.send(m.CopyFailed(order.copy, str(error)))
                self._fetcher.close()
            case m.LoadParts(parts):
                if (tree := self._leaders_parts) is not None:
                    self.state.load(tree, whole=False, adopt=True)
                self._leaders_parts = None
                if (tree := self._spread(parts)) is not None:
                    self.state.load(tree, whole=False, adopt=True)

    def withdraw(self) -> None:
        """Lets go of what was offered, once the takers have no more use for it."""
        if self._server:
            self._server.withdraw()

    def load(self, tree: Tree | None) -> Iterator[LoopEvent]:
        """All of a block's workers call it. Those of an unsharded one get their first worker's state."""
        yield from self._load(lambda: tree, adopt=False)

    def _give(self, order: m.GiveState) -> None:
        self._leaders_parts = None  # They are from a leader that has been lost.
        if self.role.has_unstored_files:
            self.role.store_files()
        if self._server:
            state = CutState(self.state.capture(only=order.parts))
            leads = order.membership.first == self.block.name
            self._server.offer(
                order.copy, Offer(state.pieces, state.with_checksums().to_bytes() if leads else None)
            )

    def _take(self, order: m.TakeState) -> Iterator[LoopEvent]:
        if order.parts is None:
            yield from self._load(partial(self._fetch, order), adopt=True)
        else:  # A member keeps its own parts until all have the leader's, in case the leader is lost.
            self._leaders_parts = None
            self._leaders_parts = self._fetch(order)

    def _fetch(self, order: m.TakeState) -> Tree | None:
        """If it fails on one of a block's workers it does on all, and only that one says why."""
        tree, error = None, ""
        try:
            if self._carries:
                outline = self._fetcher.outline(order.copy, order.sources[0])
                landing = Landing(outline, self.state, in_place=order.parts is None)
                filled = self._fetcher.fill(
                    order.copy, order.sources, landing.missing, landing.pieces, outline
                )
                if len(filled) < len(landing.missing):
                    raise CopyError("the leader no longer offers its state")
                tree = landing.tree
        except CopyError as failure:
            error = str(failure)
        if spreading.on_any_worker(self.block, bool(error)):
            raise CopyError(error)
        return tree

    def _load(self, bring: Callable[[], Tree | None], *, adopt: bool) -> Generator[LoopEvent, None, None]:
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
        if (tree := self._spread()) is not None:
            self._load_whole(tree, adopt=True)

    def _load_whole(self, tree: Tree, *, adopt: bool) -> None:
        optimizers = self.trainer.stepper.optimizers
        optimizers.awaits_groups = tree.get("place", {}).get("in_epoch", False) and not self.cursor.in_epoch
        self.state.load(tree, adopt=adopt)
        optimizers.awaits_groups = False

    def _spread(self, parts: list[str] | None = None) -> Tree | None:
        """Returns the first worker's state to the other workers of an unsharded block."""
        if not self._carries:
            return spreading.take(self.block, lambda outline: Landing(outline, self.state)).tree
        if self.block.replicas > 1:
            state = CutState(self.state.capture(only=parts))
            spreading.give(self.block, state.with_checksums(), state.pieces)
        return None
