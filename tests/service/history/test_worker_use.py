import time

import pytest

from shoal.service.coordinator.control import WorkerUse
from shoal.service.coordinator.supervision import GpuUse, Used
from shoal.service.history import expiry, history, worker_use
from tests.support.cluster import ADMIN, settle
from tests.support.served import start_job


def points(service, job_id, **which):
    return worker_use.points(service, ADMIN, job_id, limit=10_000, **which).items


def test_use_is_kept_apart_from_metrics_and_expires_with_them(service):
    job_id, coordinator = start_job(service)
    now, gpus = time.time(), [GpuUse(1, 300), GpuUse(0.5, 100), GpuUse(None, None)]
    for ago_s, block, rank in [(60, "b1", 0), (15, "b2", 0), (14, "b2", 1), (5, "b2", 0)]:
        coordinator.spool.add(WorkerUse(now - ago_s, block, rank, Used(10, ago_s, 1000, gpus)))
    coordinator.finish()
    assert (settle(service, job_id).metrics, history.metrics(service, ADMIN, job_id).items) == ({}, [])
    assert [point.cpus for point in points(service, job_id, latest=True)] == [14, 5]
    assert [point.cpus for point in points(service, job_id, worker="b2/0")] == [15, 5]
    (left,) = points(service, job_id, worker="b1", latest=True)
    assert (left.cpus, left.gpu_busy, left.gpu_memory_bytes) == (60, 0.75, 400)
    expiry.expire(service, days=0)
    assert points(service, job_id) == []


def test_a_block_that_left_long_ago_still_has_its_last_points(service):
    job_id, coordinator = start_job(service)
    now = time.time()
    for ago_s, block, rank in [(9000, "b1", 0), (4001, "b1", 0), (4000, "b1", 1), (5, "b2", 0)]:
        coordinator.spool.add(WorkerUse(now - ago_s, block, rank, Used(10, ago_s, 1000, [])))
    settle(service)
    worker_use.thin(service, now)
    assert [point.cpus for point in points(service, job_id, worker="b1", latest=True)] == [4001, 4000]
    assert [point.cpus for point in points(service, job_id, latest=True)] == [5]


@pytest.mark.slow
def test_weeks_of_points_are_thinned_to_hundreds_that_keep_the_mean_and_the_peak(service):
    job_id, coordinator = start_job(service)
    now = time.time()
    # Few enough to be quick: a point an hour for 60 days, and one every 10 s for the last 7 hours.
    ages = [*((age_s, 3600) for age_s in range(60 * 86400, 7 * 3600, -3600))]
    ages += [(age_s, 10) for age_s in range(7 * 3600, 0, -10)]
    for number, (age_s, seconds) in enumerate(ages):
        used = Used(seconds, number % 5, 999 if number == 77 else 1, [])
        coordinator.spool.add(WorkerUse(now - age_s, "b1", 0, used))
        if not number % 4:
            coordinator.spool.add(WorkerUse(now - age_s, "b1", 1, Used(seconds, 9, 2, [GpuUse(0.25, 5)])))
    settle(service)
    before = points(service, job_id, worker="b1/0")
    for moment in (now - 4000, now):
        worker_use.thin(service, moment)
    after = points(service, job_id, worker="b1/0")

    assert len(after) < 800 < len(ages) == len(before)
    assert after[-170:] == before[-170:]
    assert [point.at for point in after] == sorted(point.at for point in after)
    assert sum(p.cpus * p.seconds for p in after) == pytest.approx(sum(p.cpus * p.seconds for p in before))
    assert {(point.memory_bytes, point.gpu_busy) for point in after} == {(1, None), (999, None)}
    assert {(point.cpus, point.gpu_busy) for point in points(service, job_id, worker="b1/1")} == {(9, 0.25)}
