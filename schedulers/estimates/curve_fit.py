"""Fits to falling curves, in the families of Optimus and SLAQ.

Each family is a floor plus a term that a transform makes linear. So a fit tries many floors, solves a
weighted linear least squares for each, and keeps the closest: no starting guess, and no failure to converge.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from shoal.schedulers.estimates.speed import Floats
from shoal.schedulers.snapshot import Curve

MIN_POINTS = 4
SLAQ_MEMORY = 0.02  # The weight of the oldest point against the newest.


@dataclass(frozen=True)
class CurveFit:
    """floor + 1/p(x), or floor + exp(−p(x)), with p a polynomial in x = samples / `unit_samples`."""

    floor: float
    coefficients: tuple[float, ...]  # Those of p, starting with its constant term.
    exponential: bool
    unit_samples: float
    error: float  # The root mean square of the residuals.

    def at(self, samples: float) -> float:
        x = samples / self.unit_samples
        p = sum(c * x**power for power, c in enumerate(self.coefficients))
        return self.floor + (math.exp(-p) if self.exponential else 1 / max(p, 1e-300))


def finite(curve: Curve) -> Curve:
    """The points that are numbers of a sane size, with samples strictly rising."""
    points: list[tuple[float, float]] = []
    for samples, value in curve:
        if 0 <= samples < 1e30 and abs(value) < 1e30 and (not points or samples > points[-1][0]):
            points.append((samples, value))
    return tuple(points)


@lru_cache(maxsize=16384)
def fit_optimus(curve: Curve) -> CurveFit | None:
    """Fits 1/(b0·x + b1) + b2 with every b ≥ 0, except that b2 may be negative if the curve is."""
    return _fit(curve, degree=1, exponential=False, memory=1.0)


@lru_cache(maxsize=16384)
def fit_slaq(curve: Curve) -> CurveFit | None:
    """Fits 1/(a·x² + b·x + c) + d and μ^(x − b) + c, recent points weighing most, and keeps the closer."""
    families = ((1, False), (2, False), (1, True))
    fits = [_fit(curve, degree, exponential, SLAQ_MEMORY) for degree, exponential in families]
    return min((fit for fit in fits if fit), key=lambda fit: fit.error, default=None)


def _fit(curve: Curve, degree: int, exponential: bool, memory: float) -> CurveFit | None:
    """Fits one family. Returns None when there are too few points, or they do not fall."""
    if len(curve) < MIN_POINTS:
        return None
    samples, values = np.array(curve, dtype=float).T
    x, low, span = samples / samples[-1], values.min(), np.ptp(values)
    if span <= 1e-12 * max(abs(low), 1e-12):
        return None
    powers = x[:, None] ** np.arange(degree + 1)
    weights = memory ** (1 - x)
    deepest = min(low, 30 * span) if low > 0 else 30 * span

    best, (near, far) = None, (math.log(min(1e-4 * span, deepest / 2)), math.log(deepest))
    for _ in range(2):  # Searches for the floor's depth on a coarse grid, then on a fine one.
        depths = np.linspace(near, far, 24)
        floors = low - np.exp(depths)
        coefficients, errors = _solve(powers, values - floors[:, None], weights, exponential)
        i = int(errors.argmin())
        if errors[i] == math.inf:
            break
        best = CurveFit(
            float(floors[i]), tuple(coefficients[i].tolist()), exponential, curve[-1][0], float(errors[i])
        )
        near, far = depths[max(i - 1, 0)], depths[min(i + 1, len(depths) - 1)]
    return best


def _solve(powers: Floats, heights: Floats, weights: Floats, exponential: bool) -> tuple[Floats, Floats]:
    """For each row of heights above a floor: the coefficients, and the error, infinite if it would rise."""
    with np.errstate(all="ignore"):
        # The transform stretches small heights. Weighting by its inverse slope undoes that, to first order.
        targets, slopes = (-np.log(heights), heights) if exponential else (1 / heights, heights**2)
        w = weights * (slopes / slopes.max(axis=1, keepdims=True)) ** 2
        normal = (powers.T * w[:, None, :]) @ powers + 1e-14 * np.eye(powers.shape[1])
        coefficients = np.linalg.solve(normal, ((w * targets) @ powers)[..., None])[..., 0]
        if not exponential:
            coefficients[:, 0] = np.maximum(coefficients[:, 0], 0.0)
        p = coefficients @ powers.T
        fitted = np.exp(-p) if exponential else 1 / p
        errors = np.sqrt((fitted - heights) ** 2 @ weights / weights.sum())
    falls = (coefficients[:, 1:] >= 0).all(axis=1) & np.isfinite(errors)
    return coefficients, np.where(falls, errors, math.inf)
