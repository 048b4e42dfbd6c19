from dataclasses import replace

import numpy as np
import pytest

from shoal.errors import Invalid
from shoal.schedulers import MoveCosts
from shoal.schedulers.policies.shoal_policy import ShoalPolicy
from shoal.schedulers.simulator.applications import ConvergenceRun, FormulaApplication
from shoal.schedulers.simulator.engine import Setup, replay
from shoal.schedulers.simulator.measures import completion_times_s, finish_time_fairness, summarise
from shoal.schedulers.simulator.workloads import NodeChange, Submission, generated

SMALL_JOBS = [job for job in generated(jobs=5) if job.application.name == "small"]


def linear(name, time_s, gpu_s, gpus=4, **fields):
    """A job of one epoch that scales perfectly to 8 GPUs."""
    steps, one = np.array([gpu_s / 8]), np.ones(1)
    app = FormulaApplication(
        "linear", {8: ConvergenceRun(steps, steps, one, one, one)}, (1, 8), scales=not fields.get("rigid")
    )
    return Submission(name, time_s, app, gpus, 8, **fields)


def test_a_job_waits_for_a_tick_and_for_its_start_and_frees_its_gpus_at_the_next_tick():
    result = replay([linear("a", 10, 400), linear("b", 20, 400)], "fifo", Setup(nodes=1))
    assert completion_times_s(result).tolist() == [60 + 30 + 100 - 10, 240 + 30 + 100 - 20]
    assert summarise(result).makespan_s == 360


def test_fairness_compares_a_job_with_itself_alone_on_its_share():
    result = replay([linear("a", 60, 1200), linear("b", 60, 1200)], "fifo", Setup(nodes=1))
    # a lives 330 s beside b: its share is 2 GPUs. b lives 690 s, alone for 360: 4 / 1.48, so 2 GPUs again.
    assert finish_time_fairness(result) == pytest.approx([330 / 630, 690 / 630])


def test_a_lost_spot_node_stops_a_job_unless_it_has_blocks():
    trace = [NodeChange(0, True, "x"), NodeChange(180, False, "x")]
    setup = Setup(nodes=1, spot_trace=trace)
    whole = replay([linear("a", 60, 4000)], "drf", setup)
    assert completion_times_s(whole)[0] == 120 + 30 + (4000 - 8 * 90) / 4
    blocks = replay([linear("a", 60, 4000)], "drf", replace(setup, costs=MoveCosts()))
    assert completion_times_s(blocks)[0] == 120 + (4000 - 8 * 100) / 4


def test_time_below_guarantee_counts_a_tenant_kept_waiting_by_a_borrower():
    jobs = [linear(f"a{i}", 60, 1200, 2, tenant="a", rigid=True) for i in range(2)]
    jobs.append(linear("b", 120, 2400, 2, tenant="b", rigid=True))
    assert summarise(replay(jobs, "fifo", Setup(nodes=1))).below_guarantee_fraction > 0.1
    assert summarise(replay(jobs, "shoal", Setup(nodes=1))).below_guarantee_fraction == 0


def test_a_policy_sees_nothing_of_a_job_before_it_has_run_and_only_sizes_it_has_run(monkeypatch):
    held, lay_out, reports = {}, ShoalPolicy.lay_out, []

    def watching(policy):
        for job in policy.snapshot.jobs:
            held.setdefault(job.id, set()).add(job.workers)
            assert {timing.workers for timing in job.timings} <= held[job.id]
            assert job.service_s or (job.budget_samples, job.noise_scale, job.losses) == (None, None, ())
            reports.extend(job.timings)
        return lay_out(policy)

    monkeypatch.setattr(ShoalPolicy, "lay_out", watching)
    replay(SMALL_JOBS, "shoal", Setup(adaptive_batch=True))
    assert reports


def test_job_names_do_not_change_the_outcome():
    jobs = SMALL_JOBS
    renamed = [replace(job, name=f"x{9 - i}") for i, job in enumerate(jobs)]
    assert summarise(replay(jobs, "shoal", Setup(nodes=2))) == summarise(
        replay(renamed, "shoal", Setup(nodes=2))
    )


def test_a_job_larger_than_the_cluster_is_refused_and_not_waited_for():
    with pytest.raises(Invalid, match=r"a can never run.*room for 4"):
        replay([linear("a", 0, 100, gpus=8)], "fifo", Setup(nodes=1))


def test_a_sharded_job_trains_on_whole_blocks_alone():
    setup = Setup(nodes=3, gpus_per_node=2, costs=MoveCosts())
    trace = [NodeChange(0, True, "x"), NodeChange(180, False, "x")]
    result = replay([linear("a", 60, 4000, shards=4)], "drf", replace(setup, spot_trace=trace))
    # The lost node takes its block's other node out of use too.
    assert completion_times_s(result)[0] == 120 + (4000 - 8 * 100) / 4
