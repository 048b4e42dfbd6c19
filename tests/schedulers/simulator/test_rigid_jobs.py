import random
from dataclasses import replace

import pytest

from shoal.schedulers.policies.base import Policy
from shoal.schedulers.policies.reservations import PATIENCE, RESERVE_AFTER_S
from shoal.schedulers.simulator import backlog, engine
from shoal.schedulers.simulator.engine import Setup, replay
from shoal.schedulers.simulator.measures import completion_times_s, summarise
from shoal.schedulers.simulator.workloads import NodeChange, Submission, _fixed_duration

ONE_NODE = Setup(nodes=1)
SETUPS = [ONE_NODE, replace(ONE_NODE, time_limits=True), replace(ONE_NODE, resumable=True)]


def rigid(name, time_s, duration_s, gpus=1, tenant="default"):
    return Submission(name, time_s, _fixed_duration(duration_s), gpus, 1, tenant, rigid=True)


def busy_hours(seed):
    rng = random.Random(seed)
    return [
        rigid(
            f"j{i}",
            i * 40,
            rng.choice([50, 500, 2000, 20_000]),
            rng.choice([1, 1, 1, 2, 4]),
            rng.choice("aab"),
        )
        for i in range(50)
    ]


def test_a_stopped_job_starts_over_unless_it_is_resumable():
    trace = [NodeChange(0, True, "x"), NodeChange(600, False, "x")]
    jobs, setup = [rigid("a", 60, 60, gpus=4), rigid("b", 60, 1000, gpus=4)], Setup(1, spot_trace=trace)
    assert completion_times_s(replay(jobs, "drf", setup))[1] == 540 + 30 + 1000
    assert completion_times_s(replay(jobs, "drf", replace(setup, resumable=True)))[1] == 30 + 30 + 1000


@pytest.mark.parametrize(("duration_s", "limit_s"), [(0, 64), (3, 64), (4, 256), (963.5, 1024), (964, 4096)])
def test_a_declared_limit_is_the_next_power_of_4_above_the_duration_and_a_minute(duration_s, limit_s):
    (job,) = replay([rigid("a", 0, duration_s)], "shoal", Setup(time_limits=True)).jobs
    assert job.submitted.time_limit_s == limit_s


def test_quiet_time_costs_no_decisions(monkeypatch):
    times_s, lay_out = [], Policy.lay_out
    monkeypatch.setattr(Policy, "lay_out", lambda self: times_s.append(self.snapshot.now_s) or lay_out(self))
    replay([rigid("a", 0, 1e7), rigid("b", 5000, 100)], "shoal", ONE_NODE)
    assert times_s == [60, 5040, 5220]


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("policy", ["shoal", "drf", "fifo", "tiresias"])
def test_hiding_the_back_of_the_queue_changes_nothing(monkeypatch, policy, setup):
    quick = completion_times_s(replay(busy_hours(0), policy, setup))
    monkeypatch.setattr(backlog, "DEPTH", 1000)
    assert completion_times_s(replay(busy_hours(0), policy, setup)).tolist() == quick.tolist()


def test_skipping_ticks_changes_nothing_where_a_policy_ignores_the_clock(monkeypatch):
    quick = summarise(replay(busy_hours(1), "drf", ONE_NODE))
    monkeypatch.setattr(engine, "LONGEST_SKIP_S", engine.TICK_S)
    assert summarise(replay(busy_hours(1), "drf", ONE_NODE)) == quick


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("every_s", [100, 400, 700])
def test_the_oldest_job_starts_within_the_stated_bound_however_long_small_jobs_keep_coming(every_s, setup):
    rng, longest_s = random.Random(every_s), 1500
    stream = [rigid(f"s{at_s}", at_s, rng.uniform(900, longest_s)) for at_s in range(0, 15_000, every_s)]
    jobs = [*stream, rigid("large", 70, 100, gpus=4)]
    late_s = 4 * engine.TICK_S  # Each job's start, and the ticks at which the policy learns of things.
    wait_s = summarise(replay(jobs, "shoal", setup)).largest_jobs_wait_s
    assert wait_s <= RESERVE_AFTER_S + (PATIENCE + 1) * longest_s + late_s
    assert summarise(replay(jobs, "drf", setup)).largest_jobs_wait_s > 15_000
