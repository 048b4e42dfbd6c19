"""What the policy is told, and what is passed on of its answer."""

import time
from dataclasses import replace

import pytest

from shoal.service.coordinator.control import StepTiming
from shoal.service.reconciler.curve_cache import DownsampledCurve
from tests.support.cluster import settle, submit


def test_the_policy_sees_a_jobs_budget_curves_and_speeds_and_a_rerun_inherits_the_speeds(service, spy):
    fields = {"workers": {"min": 4}, "stop": {"metric": "accuracy", "mode": "max", "patience": 3}}
    job = settle(service, submit(service, **fields)).id
    coordinator = service.runtime.coordinator(job)
    coordinator.progress(200)
    coordinator.report(100, loss=2.0, accuracy=0.5)
    coordinator.report(200, loss=1.0)
    for steps, step_s in [(10, 0.1), (30, 0.2)]:
        coordinator.spool.add(
            StepTiming(time.time(), list(coordinator.blocks), 10, 2, 4, steps, step_s, 0.01)
        )
    settle(service)
    rerun, other = submit(service, **fields), submit(service, params={"depth": 50})
    settle(service)

    seen = spy.jobs[job]
    assert (seen.done_samples, seen.budget_samples, seen.losses) == (200, 1000, ((100, 2), (200, 1)))
    assert (seen.stop.curve, seen.stop.patience_samples) == (((100, 0.5),), 300)
    (timing,) = seen.timings
    assert (timing.workers, timing.nodes, timing.step_s) == (4, 2, pytest.approx(0.175))
    assert (spy.jobs[rerun].timings, spy.jobs[other].timings) == ((replace(timing, earlier_run=True),), ())

    coordinator.tell("restored", 100)
    settle(service)
    assert spy.jobs[job].losses == ((100, 2),)


def test_the_chosen_batch_and_the_estimates_are_passed_on(service, spy):
    job = settle(service, submit(service, adaptive_batch={"max": 80})).id
    coordinator = service.runtime.coordinator(job)
    coordinator.progress(100)
    spy.amendments = {"batch": 40, "finishes_at_s": time.time() + 100}
    settle(service)
    assert settle(service, job).estimated_finish_at.timestamp() == pytest.approx(
        spy.amendments["finishes_at_s"]
    )
    assert (spy.jobs[job].batch_bounds, coordinator.desired.batch_size) == ((10, 80), 40)
    spy.amendments = {"finishes_at_s": 1e300}
    assert settle(service, job).estimated_finish_at is None


@pytest.mark.parametrize(("most", "bounds"), [(80, (10, 80)), (5, (10, 10))])
def test_a_budget_in_effective_samples_is_declared_and_keeps_the_scripts_batch(service, spy, most, bounds):
    effective = submit(service, adaptive_batch={"min": 2, "max": most, "effective_samples": True})
    raw = submit(service, adaptive_batch={"min": 2, "max": most})
    settle(service)
    for job in (effective, raw):
        service.runtime.coordinator(job).progress(100, raw_samples=150 if job == effective else None)
    settle(service)
    assert [settle(service, job).raw_samples for job in (effective, raw)] == [150, None]
    assert (spy.jobs[effective].discounts_samples, spy.jobs[effective].batch_bounds) == (True, bounds)
    assert (spy.jobs[raw].discounts_samples, spy.jobs[raw].batch_bounds) == (False, (2, most))


def test_a_long_curve_is_thinned_to_means_that_lie_on_it():
    thinned = DownsampledCurve()
    for samples in range(10_000):
        thinned.add(samples, 5 - samples / 1000)
    thinned.add(10_000, float("nan"))
    curve = thinned.curve()
    assert 32 <= len(curve) <= 64
    assert [value for _, value in curve] == pytest.approx([5 - samples / 1000 for samples, _ in curve])
    assert curve[0][0] < 300 < 9700 < curve[-1][0]
