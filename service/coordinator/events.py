"""Records the events of a job's training."""

from collections import Counter
from collections.abc import Callable, Hashable

from shoal.protocol.messages import Skipped
from shoal.service.coordinator.control import Event
from shoal.service.coordinator.outbox import Outbox

_EVERY_ONE_UP_TO = 10
_MOST_ONCE_ONLY = 100


def _is_recorded(occurrence: int) -> bool:
    return occurrence <= _EVERY_ONE_UP_TO or occurrence.bit_count() == 1


class EventRecorder:
    """Each event is at the job's present position. Events that recur are thinned out."""

    def __init__(self, outbox: Outbox, position: Callable[[], int]) -> None:
        self._outbox = outbox
        self._position = position
        self._recorded: set[Hashable] = set()
        self._counts: Counter[str] = Counter()
        self._skipped_steps: set[int] = set()

    def add(self, kind: str, message: str, cost_s: float = 0, cost_samples: int = 0) -> None:
        self._outbox.add(Event(self._outbox.clock(), kind, message, self._position(), cost_s, cost_samples))

    def once(self, kind: str, message: str) -> None:
        if (kind, message) not in self._recorded and len(self._recorded) < _MOST_ONCE_ONLY:
            self._recorded.add((kind, message))
            self.add(kind, message)

    def thinned(self, kind: str, message: str, cost_samples: int = 0) -> None:
        """Records the first few of a kind, and after that ever fewer."""
        self._counts[kind] += 1
        if _is_recorded(number := self._counts[kind]):
            so_far = f" ({number} such events so far)" * (number > _EVERY_ONE_UP_TO)
            self.add(kind, message + so_far, cost_samples=cost_samples)

    def skipped(self, step: Skipped) -> None:
        if step.position in self._skipped_steps:
            return
        self._skipped_steps.add(step.position)
        number = len(self._skipped_steps)
        if _is_recorded(number):
            so_far = f" ({number} such steps so far)" * (number > 1)
            message = f"The step at sample {step.position:,} was skipped: its gradient is not finite{so_far}"
            self.add("skipped", message)
