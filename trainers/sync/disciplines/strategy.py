"""What all disciplines have in common on a worker."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from shoal.protocol import messages as m
from shoal.trainers.sync.catch_up import CatchUp
from shoal.trainers.sync.exchange import Exchanger


class SyncStrategy(ABC):
    """A worker's part in one round, from `Train` to `Commit`. The methods are called in this order."""

    def __init__(self, exchanger: Exchanger, order: m.Train, open_rounds: list["SyncStrategy"]) -> None:
        self._exchanger = exchanger
        self._block, self._averager, self._stepper = exchanger.block, exchanger.averager, exchanger.stepper
        self._position, self._plan = order.positions[0], order.plan
        self._open_rounds = open_rounds
        """The worker's uncommitted rounds, oldest first, with this one among them."""
        self._contributed = False
        """It stays False on a worker that has nobody to average with."""
        self.catch_up: CatchUp | None = None
        """Set if late blocks take part in the round's exchange."""

    @abstractmethod
    def begin(self, order: m.Train) -> None: ...

    def before_first_backward(self, order: m.Train) -> None:  # noqa: B027
        """Called in each step in which this worker has samples."""

    @abstractmethod
    def during_last_backward(self, order: m.Train) -> AbstractContextManager[None]: ...

    def end_stage(self, order: m.Train, step: int, stage: int) -> bool:
        """Called when each batch has given its loss. Returns whether some optimiser has now had its turn."""
        return False

    def end_step(self, order: m.Train, step: int) -> bool:
        """Returns whether the step is done with, and not left for the commit."""
        self._exchanger.stopwatch.lap()
        return False

    def commits_own_gradient(self, order: m.Train) -> bool:
        """If so, the gradient's norm is read along with the losses, which saves a wait for the device."""
        return False

    @abstractmethod
    def exchange(self, order: m.Exchange) -> None:
        """Starts the sum over all blocks. It is called again if a block is lost."""

    @abstractmethod
    def commit(self, order: m.Commit) -> None: ...
