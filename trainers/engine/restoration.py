"""Carries out a `Restore`: a block takes the job's state from storage, when no block holds it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from shoal.protocol import messages as m
from shoal.protocol.progress import Budget, Progress
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.engine.leader_role import LeaderRole
from shoal.trainers.engine.script import LoopCursor, LoopEvent
from shoal.trainers.engine.state_copier import StateCopier
from shoal.trainers.state.checkpointing import Checkpointer
from shoal.trainers.state.peers import CheckpointsUnreachable
from shoal.trainers.state.worker_state import WorkerState
from shoal.trainers.sync.block_group import BlockGroup


@dataclass
class Restoration:
    coordinator: CoordinatorClient
    block: BlockGroup
    state: WorkerState
    role: LeaderRole
    cursor: LoopCursor
    copier: StateCopier
    checkpointer: Checkpointer

    def run(self, order: m.Restore, budget: Budget, start: Progress | None) -> Iterator[LoopEvent]:
        """`start` is where a job without a checkpoint begins, if the script has resumed by itself."""
        answers = self.block.rank == 0
        if not (answers or self.block.sharded):
            yield from self.copier.load(None)
            return
        try:
            restored, tree = self.checkpointer.reader.restore(order, budget, has_resumed=bool(start))
        except CheckpointsUnreachable as error:
            if answers:
                self.coordinator.send(m.NodeUnfit(str(error)))
            return
        if restored.refusal:
            if answers:
                self.coordinator.send(restored)
            return
        if start and tree is None:
            restored = replace(restored, progress=start)
            self.cursor.position, self.cursor.global_step = start.samples, start.steps or 0
        if self.cursor.epoch < 0:  # Otherwise this is a check, whose members are only trying a restore.
            self.role.note_first_block(self.block.name)
        if answers:
            self.coordinator.send(restored)
        yield from self.copier.load(tree)
