import numpy as np
import pytest
from scipy.optimize import curve_fit

from shoal.schedulers import Job, StopRule
from shoal.schedulers.estimates.curve_fit import fit_optimus, fit_slaq
from shoal.schedulers.estimates.work import work_left

K = np.arange(1.0, 31)


def curve(values):
    return tuple(zip(K.tolist(), values.tolist(), strict=True))


def optimus(k, b0, b1, b2):
    return 1 / (b0 * k + b1) + b2


@pytest.mark.parametrize("seed", range(5))
def test_the_optimus_fit_agrees_with_scipys_on_noisy_losses(seed):
    losses = optimus(K, 0.2, 0.4, 0.3) + np.random.default_rng(seed).normal(0, 0.005, len(K))
    best, _ = curve_fit(optimus, K, losses, bounds=(0, np.inf))
    fit = fit_optimus(curve(losses))
    assert [fit.at(k) for k in (5, 30, 300)] == pytest.approx(
        optimus(np.array([5, 30, 300]), *best), abs=0.01
    )


@pytest.mark.parametrize(
    "truth", [lambda k: 1 / (0.01 * k**2 + 0.1 * k + 1) + 0.2, lambda k: 0.9 ** (k - 3) + 0.5]
)
def test_the_slaq_fit_extrapolates_both_of_its_families(truth):
    assert fit_slaq(curve(truth(K))).at(45) == pytest.approx(truth(45), rel=0.01)


def test_flat_rising_and_short_curves_have_no_fit():
    for points in (curve(K * 0 + 1), curve(K), curve(1 / K)[:3]):
        assert fit_optimus(points) is None


def left(budget=200, **rule):
    return work_left(
        Job("a", budget_samples=budget, done_samples=30, stop=StopRule(**rule) if rule else None)
    )


def test_a_target_cuts_the_work_to_where_the_curve_crosses_it():
    losses = optimus(K, 0.2, 0.4, 0.3)
    assert left().samples == 170
    assert left(curve=curve(losses), target=optimus(80, 0.2, 0.4, 0.3)).samples == pytest.approx(50, rel=0.1)
    accuracy = left(curve=curve(2 - losses), mode="max", target=2 - optimus(80, 0.2, 0.4, 0.3))
    assert accuracy.samples == pytest.approx(50, rel=0.1)
    assert "target" in accuracy.basis


def test_a_curve_neither_raises_the_budget_nor_cuts_it_past_a_tenth():
    losses = curve(optimus(K, 0.2, 0.4, 0.3))
    assert left(curve=losses, target=0.0) == (170, "by its declared budget")
    assert left(curve=losses, target=100.0).samples == pytest.approx(17)


def test_a_plateau_is_expected_a_patience_after_the_last_improvement():
    stalled = curve(np.maximum(2 - 0.1 * K, 1.0))  # Last improved at 10.
    assert left(60, curve=stalled, patience_samples=25, min_delta=0.3).samples < 15
    still_falling = curve(optimus(K, 0.01, 0.4, 0.0))
    assert left(60, curve=still_falling, patience_samples=5, min_delta=0.001).samples == 30
