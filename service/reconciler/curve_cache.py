"""Short summaries of running jobs' curves, for the scheduler. Only new points are ever read."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from sqlalchemy import func, select

from shoal.schedulers.snapshot import Curve
from shoal.service.active.rows import ActiveRows
from shoal.service.coordinator.metrics.curves import LOSS
from shoal.service.db import tables

_MAX_POINTS = 64


class DownsampledCurve:
    """A curve as the means of buckets of equal width. The width doubles whenever there are too many."""

    def __init__(self) -> None:
        self._width = 1
        self._sums: dict[int, tuple[float, float, int]] = {}

    def add(self, samples: int, value: float) -> None:
        if math.isfinite(value):
            self._merge(samples // self._width, (samples, value, 1))
        while len(self._sums) > _MAX_POINTS:
            finer, self._sums, self._width = self._sums, {}, self._width * 2
            for bucket, sums in finer.items():
                self._merge(bucket // 2, sums)

    def curve(self) -> Curve:
        return tuple(
            sorted((samples / count, value / count) for samples, value, count in self._sums.values())
        )

    def _merge(self, bucket: int, sums: tuple[float, float, int]) -> None:
        samples, value, count = self._sums.get(bucket, (0, 0, 0))
        self._sums[bucket] = (samples + sums[0], value + sums[1], count + sums[2])


@dataclass
class _JobCurves:
    rollbacks: int
    through: int = 0
    curves: dict[str, DownsampledCurve] = field(default_factory=lambda: defaultdict(DownsampledCurve))


class CurveCache:
    """The jobs' curves, which are rebuilt from the stored points after a restart or a rollback."""

    def __init__(self) -> None:
        self._jobs: dict[str, _JobCurves] = {}

    def refresh(self, rows: ActiveRows) -> None:
        jobs = [job for job in rows.jobs.values() if job.metrics]
        self._jobs = rows.for_each(jobs, "read its metrics", lambda job: self._refreshed(rows, job))

    def of(self, job: tables.Job, metric: str) -> Curve:
        return self._jobs[job.id].curves[metric].curve() if job.id in self._jobs else ()

    def _refreshed(self, rows: ActiveRows, job: tables.Job) -> _JobCurves:
        cached = self._jobs.get(job.id)
        if cached is None or cached.rollbacks != job.rollbacks:
            cached = _JobCurves(job.rollbacks)
        if job.id in rows.attempts or not cached.through:
            _read_new_points(rows, job, cached)
        return cached


def _read_new_points(rows: ActiveRows, job: tables.Job, cached: _JobCurves) -> None:
    table = tables.MetricPoint
    names = {LOSS, job.spec.stop.metric} if job.spec.stop else {LOSS}
    query = select(table.id, table.name, table.samples, table.value).filter_by(
        job_id=job.id, rolled_back=False
    )
    if cached.through:
        # Names are filtered below, so that the database reads by id, not through all of a name's points.
        query = query.where(table.id > cached.through)
    else:
        # A new leader must not read all that the job has ever reported.
        query = query.where(table.name.in_(names))
        cached.through = rows.session.scalar(select(func.max(table.id)).filter_by(job_id=job.id)) or 0
    for point_id, name, samples, value in rows.session.execute(query):
        cached.through = max(cached.through, point_id)
        if name in names:
            cached.curves[name].add(samples, value)
