"""A worker's part in giving the job's state to other workers, and in taking it from them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from shoal.protocol import messages as m
from shoal.trainers.engine.leader_role import LeaderRole
from shoal.trainers.engine.round_trainer import RoundTrainer
from shoal.trainers.engine.script import LoopCursor, LoopEvent
from shoal.trainers.state.encoding import Tree, from_bytes, to_bytes
from shoal.trainers.state.worker_state import WorkerState
from shoal.trainers.sync.block_group import BlockGroup


@dataclass
class StateCopier:
    block: BlockGroup
    trainer: RoundTrainer
    state: WorkerState
    role: LeaderRole
    cursor: LoopCursor
    start_epoch: Callable[[], Iterator[LoopEvent]]
    restart_may_be_meant: bool = True
    """Whether the script may really mean a hand-set schedule to begin again on this worker."""

    def obey(self, order: m.CopyState | m.LoadState) -> Iterator[LoopEvent]:
        match order:
            case m.CopyState():
                if self.role.has_unstored_files:
                    self.role.store_files()
                self.trainer.exchanger.copy_state(order, self.state)
            case m.LoadState(None):
                yield from self.load(self._from_first_worker(self.trainer.exchanger.take_state()))
            case m.LoadState(parts):
                self._load_leaders_parts(parts)

    def spread_in_block(self, tree: Tree) -> None:
        """On a block's first worker, while the others call `load_from_first_worker`."""
        self.block.broadcast_bytes(to_bytes(tree))

    def load_from_first_worker(self) -> Iterator[LoopEvent]:
        yield from self.load(self._from_first_worker(None))

    def load(self, tree: Tree) -> Iterator[LoopEvent]:
        """Mid-epoch, the script's code before the batches runs again. A second load undoes its effects."""
        optimizers = self.trainer.stepper.optimizers
        late = tree.get("place", {}).get("in_epoch", False) and not self.cursor.in_epoch
        self.restart_may_be_meant = not late or bool(self.state.registered)
        optimizers.awaits_groups = late
        self.state.load(tree)
        if late:
            yield from self.start_epoch()
            optimizers.awaits_groups = False
            self.state.load(tree)

    def _load_leaders_parts(self, parts: list[str] | None) -> None:
        if not self.role.leads:
            self.state.load(self._from_first_worker(self.trainer.exchanger.take_state()), whole=False)
        elif self.block.size > 1:
            self.block.broadcast_bytes(to_bytes(self.state.capture(only=parts)))

    def _from_first_worker(self, content: torch.Tensor | None) -> Tree:
        return from_bytes(self.block.broadcast_bytes(content))
