import random
from dataclasses import replace

import pytest

from shoal.schedulers import Cause, Job, MoveCosts, StepTiming, StopRule
from tests.support.snapshots import carried_out, cpu_nodes, decide, holding, measured, moves, sizes

FALLING = tuple((1000.0 * k, 1 / (1 + 0.5 * k)) for k in range(1, 11))
FLAT = tuple((1000.0 * k, 0.1 + 0.1**k) for k in range(1, 11))


def sharing(first, second):
    """Two jobs with two workers each."""
    return replace(first, blocks=holding({"n0": 1}, {"n0": 1})), replace(
        second, blocks=holding({"n1": 1}, {"n1": 1})
    )


def test_shoal_favours_the_job_nearer_its_end_and_optimus_the_longer():
    jobs = measured("short", 600), measured("long", 60_000)
    plan = decide(jobs)
    assert (sizes(plan), plan.jobs["long"].cause) == ({"short": 3, "long": 1}, Cause.PROGRESS)
    assert sizes(decide(jobs, policy="optimus")) == {"short": 1, "long": 3}


@pytest.mark.parametrize(("policy", "size"), [("shoal", 3), ("optimus", 1)])
def test_a_curve_that_nears_its_target_changes_the_estimate_and_the_size(policy, size):
    job, other = sharing(measured("a", 3000, done_samples=10_000), measured("b", 3000))
    before = decide([job, other], policy=policy).jobs["a"]
    after = decide([replace(job, stop=StopRule(FALLING, target=0.05)), other], policy=policy).jobs["a"]
    assert (before.workers, after.workers) == (2, size)
    assert after.finishes_at_s < before.finishes_at_s / 3
    assert "by its declared budget" in before.reason
    assert "its curve nears the target of 0.05" in after.reason


@pytest.mark.parametrize("policy", ["slaq", "slaq-fair"])
def test_slaq_moves_workers_from_a_flat_loss_to_a_falling_one(policy):
    plan = decide(
        sharing(measured("flat", 100, losses=FLAT), measured("falling", 100, losses=FALLING)), policy=policy
    )
    assert sizes(plan) == {"flat": 1, "falling": 3}
    assert "has flattened" in plan.jobs["flat"].reason
    assert "still falls" in plan.jobs["falling"].reason


def test_slaqs_two_objectives_differ_on_a_job_that_is_far_from_done_but_slow():
    slow = measured("slow", 1e4, losses=FALLING[:5], timings=(StepTiming(1, 1, 100, step_s=100.0),))
    jobs = slow, measured("quick", 1e4, losses=FALLING)
    assert sizes(decide(jobs, policy="slaq")) == {"slow": 1, "quick": 3}
    assert sizes(decide(jobs, policy="slaq-fair")) == {"slow": 3, "quick": 1}


@pytest.mark.parametrize("policy", ["shoal", "optimus", "slaq"])
@pytest.mark.parametrize("count", [1, 2])
def test_noisy_step_times_move_nothing(policy, count):
    rng = random.Random(0)
    jobs = [measured(f"j{i}", 400, losses=FALLING) for i in range(count)]
    jobs = carried_out(jobs, decide(jobs, policy=policy))
    for _ in range(50):
        noisy = [
            replace(
                job,
                timings=(StepTiming(job.workers, len(job.blocks), 100, 0.1 * rng.uniform(0.85, 1.15), 0.02),),
            )
            for job in jobs
        ]
        assert not moves(noisy, decide(noisy, policy=policy))


def test_idle_workers_are_lent_unless_they_clearly_slow_the_job():
    def size(step_at_four_s):
        timings = (
            StepTiming(4, 2, 100, step_at_four_s, step_at_four_s - 0.5, blocks=2),
            StepTiming(2, 1, 100, 0.5),
        )
        decided = decide([measured("a", 1e4, timings=timings, blocks=holding({"n0": 2}))]).jobs["a"]
        return decided.workers, decided.cause

    assert size(0.55) == (4, Cause.FULL)
    assert size(2.0) == (2, Cause.NO_GAIN)


def test_a_move_is_made_only_if_it_pays_for_itself():
    def size(left_s, restart_s):
        costs = MoveCosts(restart_s=restart_s, always_restarts=True)
        return decide([measured("a", left_s, costs=costs, blocks=holding({"n0": 2}))]).jobs["a"].workers

    assert (size(1000, 10), size(1000, 300), size(30, 10)) == (4, 2, 2)


def test_weights_divide_a_tenants_workers():
    jobs = measured("light", 1e4, max_workers=8, weight=0.25), measured("heavy", 1e4, max_workers=8)
    result = sizes(decide(jobs, cpu_nodes(1, 8)))
    assert result["heavy"] > 2 * result["light"]


def test_a_waiting_job_is_told_when_it_should_start_and_finish():
    running = measured(
        "running",
        400,
        min_workers=4,
        blocks=holding({"n0": 2}, {"n1": 2}),
        timings=(StepTiming(4, 2, 100, 0.25),),
    )
    plan = decide(
        [running, measured("next", 50, max_workers=1), Job("last", min_workers=4, max_workers=4)], now_s=7
    )
    assert plan.jobs["running"].finishes_at_s == pytest.approx(107)
    assert plan.jobs["next"].starts_at_s == pytest.approx(107)
    assert plan.jobs["next"].finishes_at_s == pytest.approx(107 + 20 + 50)
    assert plan.jobs["next"].reason.endswith("but other jobs hold 4 CPUs.")
    assert plan.jobs["last"].starts_at_s == pytest.approx(177)
