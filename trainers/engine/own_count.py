"""Notices a learning rate that follows the script's own count of batches, where that is not the job's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch.optim.lr_scheduler import LRScheduler

from shoal.protocol import messages as m
from shoal.trainers.engine.round_trainer import RoundTrainer
from shoal.trainers.state.worker_state import WorkerState

_ADVICE = (
    "The script moves the learning rate once for each of its own batches, but workers take different numbers "
    "of batches, so the schedule is wrong. Pass it as lr_scheduler, or set the rate from loop.global_step."
)


@dataclass
class OwnCount:
    """A block that is late or slow takes fewer batches than the job takes steps, and the others take more."""

    trainer: RoundTrainer
    state: WorkerState
    is_off: bool = False
    _warned: bool = False

    def note_order(self, order: m.Train) -> None:
        """An epoch's short last batch may leave a worker one step out, which is not worth a warning."""
        steps = order.global_steps[-1] - order.global_steps[0]
        self.is_off |= order.discipline == "late" or abs(sum(map(bool, order.steps)) - steps) > 1

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wraps the body of the batch loop. Hooks run outside it, and do see each of the job's steps."""
        counts, rates = self._counts(), self.trainer.stepper.rates
        yield
        set_by_hand = rates != self.trainer.stepper.rates and not self.trainer.clock.was_read
        if (set_by_hand or counts != self._counts()) and not self._warned:
            self._warned = True
            self.trainer.coordinator.send(m.Warned(_ADVICE))

    def _counts(self) -> list[int]:
        return [one.last_epoch for one in self.state.registered.values() if isinstance(one, LRScheduler)]
