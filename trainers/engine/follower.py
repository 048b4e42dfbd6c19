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
from shoal.trainers.sharding.tensors import local
from shoal.trainers.step.stepper import Update


@dataclass
class Follower:
    trainer: RoundTrainer
    update: Update
    """The optimiser step, without any of the script's callbacks."""
    _is_finite: bool = False

    def obey(self, order: m.Train | m.Exchange | m.Commit) -> None:
        with self._without_script():
            match order:
                case m.Train():
                    self._keep_finite(order.discipline)
                    for _ in self.trainer.train(order):
                        raise AssertionError("a follower was dealt samples")
                case m.Exchange():
                    self.trainer.exchange(order)
                case m.Commit():
                    self.trainer.commit(order)

    def _keep_finite(self, discipline: m.Discipline) -> None:
        """An idle worker contributes its weights less its anchor, which is zero only if both are finite."""
        if discipline != "exact" and not self._is_finite:
            for parameter in self.trainer.stepper.trained():
                local(parameter).detach().nan_to_num_(0, 0, 0)
        self._is_finite = discipline != "exact"

    @contextmanager
    def _without_script(self) -> Iterator[None]:
        clock, stepper = self.trainer.clock, self.trainer.stepper
        hooks, clock.hooks = clock.hooks, []
        update, stepper.update = stepper.update, self._try_update
        try:
            yield
        finally:
            clock.hooks, stepper.update = hooks, update

    def _try_update(self, optimizers: list[Optimizer], parameters: list[Tensor]) -> None:
        """An optimiser may refuse state that has not all arrived, or need its framework to call it."""
        with suppress(Exception):
            self.update(optimizers, parameters)
        for parameter in parameters:
            parameter.grad = None
