"""What lies behind a step's gradients, and so what they must be divided by."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

SAME_ORDER = (
    "Every part of a batch must step the same optimisers, in the same order. Decide which of them step by "
    "loop.global_step, and not by a count of batches, the samples or their loss"
)
_MEMORY = 0.99


@dataclass
class Tally:
    """It is one worker's, or the sum of several."""

    samples: int = 0
    weight: float = 0
    """The sum of the losses' weights. A loss that was given none weighs as much as its samples."""
    weighted: bool = False
    optimizers: Counter[int] = field(default_factory=Counter)
    """For each optimiser that was given a loss, the samples behind that."""

    def divisor(self) -> float:
        """Unless the script gives weights, a batch that it gave no loss for counts as a gradient of zero."""
        return self.weight if self.weighted else self.samples

    def check_turn(self, optimizers: int) -> None:
        """An optimiser that has a turn of its own must have been given a loss for all of the samples."""
        if len(self.optimizers) < optimizers and any(own != self.samples for own in self.optimizers.values()):
            raise RuntimeError(SAME_ORDER)


class BatchWeightEstimate:
    """Under local SGD, estimates the weight of the global batch from that of this worker's earlier parts.

    If each worker divided by its own weight, a part with few tokens would count as much as one with many.
    """

    def __init__(self) -> None:
        self._sums: defaultdict[frozenset[int], tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))

    def divisor(self, batch_size: int, part: Tally) -> float:
        """The part's share of that weight, so that the mean of all parts' gradients is the batch's."""
        if not part.weighted or part.samples >= batch_size:
            return part.divisor()
        weight, samples = self._sums[turn := frozenset(part.optimizers)]
        weight, samples = self._sums[turn] = _MEMORY * weight + part.weight, _MEMORY * samples + part.samples
        return (part.weight + (batch_size - part.samples) * weight / samples) * part.samples / batch_size
