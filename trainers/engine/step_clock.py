"""Moves a worker's counts of samples and steps, and with them the schedules and the script's hooks."""

from collections.abc import Callable
from dataclasses import dataclass, field

from shoal.protocol.progress import BatchOrder, Budget, SiteOrder
from shoal.trainers.engine.script import LoopCursor
from shoal.trainers.step.schedules import Schedules
from shoal.trainers.stopwatch import Stopwatch


@dataclass
class StepClock:
    """`global_step` never goes back, so the hooks see each of its values once."""

    cursor: LoopCursor
    budget: Budget
    schedules: Schedules
    stopwatch: Stopwatch
    hooks: list[Callable[[], object]] = field(default_factory=list)
    was_read: bool = False
    """Whether the script has asked for `global_step`."""

    def move_to(self, position: int, global_step: int | None) -> None:
        cursor = self.cursor
        cursor.position = position
        while global_step is not None and cursor.global_step < global_step:
            cursor.global_step += 1
            for hook in self.hooks:
                with self.stopwatch.during("compute"):
                    hook()
        by_steps = isinstance(self.budget.order, BatchOrder | SiteOrder)
        self.schedules.move_to(cursor.global_step if by_steps else position // self.budget.batch_size)
