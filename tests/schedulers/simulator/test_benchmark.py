"""The simulator against the published figures of the Pollux benchmark."""

import pytest
import scipy.interpolate  # noqa: F401  Loads the BLAS that `one_blas_thread` limits.
from threadpoolctl import threadpool_limits

from benchmarks.scheduling import PUBLISHED
from shoal.schedulers.simulator.engine import Setup, replay
from shoal.schedulers.simulator.measures import summarise
from shoal.schedulers.simulator.profiles import read_application
from shoal.schedulers.simulator.workloads import read_spot_trace, read_workload
from tests.support.traces import trace_folder

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True, scope="module")
def one_blas_thread():
    """Interpolating a profile solves thousands of tiny systems, between which more threads only spin."""
    with threadpool_limits(1, user_api="blas"):
        yield


def summary(workload, policy, **setup):
    folder = trace_folder("pollux")
    jobs = read_workload(folder / "workloads" / f"workload-{workload}.csv", folder / "traces")
    return summarise(replay(jobs, policy, Setup(**setup)))


def test_profiles_are_interpolated_as_the_benchmark_does():
    app = read_application(trace_folder("pollux") / "traces", "cifar10")
    assert app.micro_step((4, 2), 342) == pytest.approx((0.26877741, 0.02007607))
    assert app.micro_step((1,), 128) == pytest.approx((0.10311532, 0.00052534), abs=1e-8)
    assert app.micro_step((4,) * 5, 200) == pytest.approx((0.21298596, 0.05081524))
    assert (app.run_at(2052).grad_sqr[0], app.run_at(2052).grad_var[0]) == pytest.approx(
        (10.740173, 5.498315)
    )
    assert app.epoch_ends[0] == pytest.approx(390.714386)


@pytest.mark.parametrize(("policy", "workload"), [("tiresias", 1), ("tiresias", 7), ("optimus-oracle", 3)])
def test_baselines_reproduce_their_published_means(policy, workload):
    assert summary(workload, policy).mean_jct_s == pytest.approx(PUBLISHED[policy][workload - 1][0], rel=0.01)


def test_shoal_beats_the_published_schedulers_on_a_workload_it_was_not_tuned_on():
    adaptive = summary(6, "shoal", adaptive_batch=True)
    assert adaptive.mean_jct_s < 0.95 * PUBLISHED["pollux"][5][0]
    assert adaptive.fair_fraction >= 0.99
    assert summary(6, "shoal").mean_jct_s < 0.9 * PUBLISHED["tiresias"][5][0]


def test_the_philly_and_bamboo_traces_are_read_whole():
    jobs = read_workload(trace_folder("philly") / "philly.csv")
    assert (len(jobs), len({job.tenant for job in jobs})) == (82_247, 15)
    assert [job.time_s for job in jobs] == sorted(job.time_s for job in jobs)
    assert len(read_spot_trace(trace_folder("bamboo") / "p3-trace.csv")) == 344
