import math
from dataclasses import replace

import pytest

from shoal.schedulers import Job, StepTiming
from shoal.schedulers.estimates.forecast import NOISE_AHEAD, Forecast


def forecast(*timings, **fields):
    fields = {"max_workers": 16, "base_batch": 64, "per_block": 4, "budget_samples": 6400} | fields
    return Forecast(Job("a", timings=timings, **fields), per_node=4, most=16)


def test_what_was_measured_is_predicted():
    timings = [
        StepTiming(1, 1, 64, 1.0),
        StepTiming(4, 1, 64, 0.35, 0.05),
        StepTiming(8, 2, 64, 0.6, 0.4, blocks=2),
    ]
    model = forecast(*timings)
    assert [model.time_left_s(p.workers) for p in timings] == pytest.approx([100 * p.step_s for p in timings])


def test_compute_is_extrapolated_along_its_line():
    model = forecast(StepTiming(1, 1, 64, 0.1 + 0.64), StepTiming(2, 1, 64, 0.1 + 0.32))
    assert model.best_step(4)[1] == pytest.approx(0.1 + 0.16)


def test_longer_periods_make_a_slow_link_worth_crossing():
    timings = StepTiming(4, 1, 64, 1.0), StepTiming(8, 2, 64, 2.5, 2.0, blocks=2)
    exact, local = forecast(*timings), forecast(*timings, local_steps=4, block_rounds=8)
    assert exact.goodput(8) < exact.goodput(4)
    assert local.goodput(8) > 1.8 * local.goodput(4)


def test_an_earlier_run_counts_until_this_one_has_measured_the_same_size():
    earlier = StepTiming(2, 1, 64, 9.0, earlier_run=True)
    assert forecast(earlier).time_left_s(2) == pytest.approx(900)
    assert forecast(earlier, StepTiming(2, 1, 64, 1.0)).time_left_s(2) == pytest.approx(100)


def test_no_finish_is_promised_without_a_timing_and_a_budget():
    assert forecast().time_left_s(1) is None
    assert forecast(StepTiming(1, 1, 64, math.nan)).time_left_s(1) is None
    assert forecast(StepTiming(1, 1, 64, 1.0), budget_samples=None).time_left_s(1) is None


@pytest.mark.parametrize("noise_scale", [1e3, 1e4])
def test_the_batch_is_near_the_optimum_of_goodput(noise_scale):
    # With steps of α + β·M, goodput peaks at M = √(φ·α/β).
    fixed_s, per_sample_s = 0.1, 0.001
    timings = [StepTiming(1, 1, batch, fixed_s + per_sample_s * batch) for batch in (64, 4096)]
    chosen = forecast(*timings, batch_bounds=(64, 4096), noise_scale=noise_scale).batch(1)
    assert chosen == pytest.approx(math.sqrt(NOISE_AHEAD * noise_scale * fixed_s / per_sample_s), rel=0.2)


def test_the_batch_stays_in_bounds_and_is_left_alone_unless_asked_for():
    timing = StepTiming(1, 1, 64, 1.0)
    assert forecast(timing, batch_bounds=(64, 256), noise_scale=1e9).batch(4) == 256
    assert forecast(timing, batch_bounds=(64, 256), noise_scale=0.0).batch(1) == 64
    assert forecast(timing, noise_scale=1e9).batch(4) is None
    assert forecast(replace(timing, batch=128), batch_bounds=(64, 256)).batch(4) is None
