"""Short summaries of running jobs' curves, for the scheduler. Only new points are ever read."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from sqlalchemy import func, select

from shoal.schedulers.snapshot import Curve
from shoal.service.active.rows import Live
from shoal.service.coordinator.metrics.curves import LOSS
from shoal.service.db import tables

_MAX_POINTS = 64


class Thinned:
    """Means over stretches of equal length, which double whenever there are too many."""

    def __init__(self) -> None:
        self._width = 1
        self._sums: dict[int, tuple[float, float, int]] = {}

    def add(self, samples: int, value: float) -> None:
        if math.isfinite(value):
            self._merge(samples // self._width, (samples, value, 1))
        while len(self._sums) > _MAX_POINTS:
            finer, self._sums, self._width = self._sums, {}, self._width * 2
            for stretch, sums in finer.items():
                self._merge(stretch // 2, sums)

    def curve(self) -> Curve:
        return tuple(
            sorted((samples / count, value / count) for samples, value, count in self._sums.values())
        )

    def _merge(self, stretch: int, sums: tuple[float, float, int]) -> None:
        samples, value, count = self._sums.get(stretch, (0, 0, 0))
        self._sums[stretch] = (samples + sums[0], value + sums[1], count + sums[2])


@dataclass
class _Known:
    rollbacks: int
    through: int = 0
    curves: dict[str, Thinned] = field(default_factory=lambda: defaultdict(Thinned))


class Curves:
    """A cache, rebuilt from the stored points after a restart or a rollback."""

    def __init__(self) -> None:
        self._jobs: dict[str, _Known] = {}

    def refresh(self, live: Live) -> None:
        earlier, self._jobs = self._jobs, {}
        for job in live.jobs.values():
            if job.metrics:
                known = earlier.get(job.id)
                if known is None or known.rollbacks != job.rollbacks:
                    known = _Known(job.rollbacks)
                if job.id in live.attempts or not known.through:
                    _read_on(live, job, known)
                self._jobs[job.id] = known

    def of(self, job: tables.Job, metric: str) -> Curve:
        return self._jobs[job.id].curves[metric].curve() if job.id in self._jobs else ()


def _read_on(live: Live, job: tables.Job, known: _Known) -> None:
    table = tables.MetricPoint
    names = {LOSS, job.spec.stop.metric} if job.spec.stop else {LOSS}
    query = select(table.id, table.name, table.samples, table.value).filter_by(
        job_id=job.id, rolled_back=False
    )
    if known.through:
        # The names are sifted below, so that the database reads by id and not through all of a name's points.
        query = query.where(table.id > known.through)
    else:
        # A new leader must not read all that the job has ever reported.
        query = query.where(table.name.in_(names))
        known.through = live.session.scalar(select(func.max(table.id)).filter_by(job_id=job.id)) or 0
    for point_id, name, samples, value in live.session.execute(query):
        known.through = max(known.through, point_id)
        if name in names:
            known.curves[name].add(samples, value)
