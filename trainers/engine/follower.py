"""A newcomer's part in the rounds that it follows: it is dealt no samples, and takes each commit.

That keeps up the slices of the state that it has so far. The rest of its state is wrong, so its script does
not run. Nothing rests on following being right, because the copy that ends it sends whatever differs.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from shoal.protocol import messages as m
from shoal.trainers.engine.round_trainer import RoundTrainer
from shoal.trainers.step.stepper import Update


@dataclass
class Follower:
    trainer: RoundTrainer
    update: Update
    """The optimiser step, without any of the script's callbacks."""

    def obey(self, order: m.Train | m.Exchange | m.Commit) -> None:
        with self._without_script():
            match order:
                case m.Train():
                    for _ in self.trainer.train(order, self.trainer.coordinator.send):
                        raise AssertionError("a follower was dealt samples")
                case m.Exchange():
                    self.trainer.exchange(order)
                case m.Commit():
                    self.trainer.commit(order)

    @contextmanager
    def _without_script(self) -> Iterator[None]:
        clock, stepper, averager = self.trainer.clock, self.trainer.stepper, self.trainer.exchanger.averager
        hooks, clock.hooks = clock.hooks, []
        update, stepper.update = stepper.update, self._try_update
        averager.following = True
        try:
            yield
        finally:
            clock.hooks, stepper.update, averager.following = hooks, update, False

    def _try_update(self, optimizers: list[Optimizer], parameters: list[Tensor]) -> None:
        """An optimiser may refuse state that has not all arrived, or need its framework to call it."""
        with suppress(Exception):
            self.update(optimizers, parameters)
        for parameter in parameters:
            parameter.grad = None
