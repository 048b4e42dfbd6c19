"""The gradient noise scale, from the workers' estimates, and what it says that a larger batch is worth."""

import math

_MEMORY = 0.98
_FEWEST_ESTIMATES = 8
_LARGEST_SCALE = 1e6


def efficiency(batch: int, base_batch: int, noise_scale: float) -> float:
    """E = (φ + M0) / (φ + M): what a sample teaches at batch M, against one at the script's batch M0.

    With a noise scale φ of 1,000, a step at 512 in place of 64 counts 512 × 1,064 / 1,512 = 360 samples.
    """
    return (noise_scale + base_batch) / (noise_scale + batch)


class NoiseScale:
    """The gradient's variance over its squared norm. Each is smoothed apart, or the ratio is biased."""

    def __init__(self) -> None:
        self._variance, self._squared_norm, self._estimates = 0.0, 0.0, 0

    @property
    def value(self) -> float | None:
        if self._estimates < _FEWEST_ESTIMATES or self._variance <= 0:
            return None
        # A norm that the noise hides altogether means a scale too large to measure.
        hidden = self._squared_norm <= self._variance / _LARGEST_SCALE
        return _LARGEST_SCALE if hidden else self._variance / self._squared_norm

    def note(self, variance: float, squared_norm: float) -> None:
        """An estimate that would leave a sum infinite or NaN for good is passed over."""
        sums = _MEMORY * self._variance + variance, _MEMORY * self._squared_norm + squared_norm
        if all(map(math.isfinite, sums)):
            self._variance, self._squared_norm = sums
            self._estimates += 1
