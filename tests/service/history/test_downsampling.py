import math

import numpy as np
import pytest
from sqlalchemy import insert

from shoal.service.db import tables
from shoal.service.history import downsampling
from tests.support.cluster import submit


def store(service, job_id, points, name="loss", rolled_back=False):
    shared = {"job_id": job_id, "at": 0, "attempt": 1, "name": name, "rolled_back": rolled_back}
    with service.database.write() as session:
        session.execute(
            insert(tables.MetricPoint), [shared | {"samples": at, "value": y} for at, y in points]
        )


@pytest.mark.parametrize("offset", [0, 2**40])
def test_each_stretch_keeps_its_lowest_and_highest_point(service, admin, offset):
    job_id, values = submit(service), np.random.default_rng(0).normal(size=1000)
    store(service, job_id, enumerate(values.tolist(), offset))
    store(service, job_id, [(offset + 5, 99)], rolled_back=True)
    store(service, job_id, [(offset + 5, 99)], name="other")

    curve = downsampling.curve(service, admin, job_id, "loss", buckets=20)

    stretches, starts = values.reshape(20, 50), np.arange(0, 1000, 50)
    kept = sorted({0, 999, *(starts + stretches.argmin(1)), *(starts + stretches.argmax(1))})
    assert curve == downsampling.Curve([offset + at for at in kept], values[kept].tolist())


def test_what_is_not_finite_is_kept_beside_a_spike(service, admin):
    job_id = submit(service)
    store(service, job_id, (dict.fromkeys(range(200), 1.0) | {70: math.nan, 71: 9.0, 150: math.inf}).items())
    curve = downsampling.curve(service, admin, job_id, "loss", buckets=4)
    points = dict(zip(curve.samples, curve.values, strict=True))
    assert (math.isnan(points[70]), points[71], points[150]) == (True, 9, math.inf)


def test_a_range_is_whole_and_reaches_its_edges(service, admin):
    job_id = submit(service)
    store(service, job_id, [(at, at) for at in range(0, 1000, 10)])

    def shown(metric="loss", **bounds):
        return downsampling.curve(service, admin, job_id, metric, buckets=5, **bounds).samples

    assert shown(start=105, end=135) == [100, 110, 120, 130, 140]
    assert (shown(start=5000), shown(start=500, end=100), shown("absent")) == ([990], [], [])
    thinned = shown(start=105, end=795)
    assert (thinned[0], thinned[-1], len(thinned)) == (100, 800, 12)
