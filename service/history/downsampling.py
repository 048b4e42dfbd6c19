"""Curves of any length, cut down by the database to what a chart can show."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import BigInteger, ColumnElement, cast, literal, select
from sqlalchemy.orm import Session

from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.identity.auth import Caller, find_job

MOST_SAMPLES = 2**62

_point = tables.MetricPoint


@dataclass(frozen=True)
class Curve:
    """Points as they were reported, in order of samples."""

    samples: list[int]
    values: list[float]


def curve(
    context: Context,
    caller: Caller,
    job_id: str,
    metric: str,
    *,
    start: int = 0,
    end: int = MOST_SAMPLES,
    buckets: int = 500,
) -> Curve:
    """A metric from `start` to `end` samples, and one point beyond each so that the line reaches both ends.

    A long curve is cut into equal buckets, and only the lowest and the highest point of each are kept.
    Unlike a mean or every nth point, that loses no spike. A NaN counts as the lowest.
    """
    of_curve = (_point.job_id == job_id) & (_point.name == metric) & ~_point.rolled_back
    positions = select(_point.samples).where(of_curve)
    points = select(_point.samples, _point.value).where(of_curve).order_by(_point.samples)
    with context.database.read() as session:
        find_job(session, caller, job_id)
        before = positions.where(_point.samples <= start).order_by(_point.samples.desc())
        after = positions.where(_point.samples >= end).order_by(_point.samples)
        first, last = session.scalar(before.limit(1)), session.scalar(after.limit(1))
        within = _point.samples.between(start if first is None else first, end if last is None else last)

        rows = session.execute(points.where(within).limit(2 * buckets + 1)).all()
        if len(rows) > 2 * buckets:
            first = rows[0].samples
            last = session.scalars(positions.where(within).order_by(_point.samples.desc()).limit(1)).one()
            kept = _extremes(session, of_curve, max(first, start), min(last, end), buckets)
            rows = session.execute(points.where(_point.samples.in_([first, *kept, last]))).all()
    return Curve([row.samples for row in rows], [row.value for row in rows])


def _extremes(
    session: Session, of_curve: ColumnElement[bool], first: int, last: int, buckets: int
) -> Sequence[int]:
    """Where each bucket is lowest and highest. Each is a run along the index; GROUP BY would sort it all."""
    width = max(1, math.ceil((last - first + 1) / buckets))
    starts = select(cast(literal(first), BigInteger).label("at")).cte("starts", recursive=True)
    starts = starts.union_all(select(starts.c.at + width).where(starts.c.at + width <= last))
    bucket = select(_point.samples).where(
        of_curve, _point.samples >= starts.c.at, _point.samples < starts.c.at + width
    )
    lowest = bucket.order_by(_point.value.asc().nulls_first()).limit(1).scalar_subquery()
    highest = bucket.order_by(_point.value.desc().nulls_last()).limit(1).scalar_subquery()
    found = session.execute(select(lowest, highest).select_from(starts))
    return [samples for pair in found for samples in pair if samples is not None and samples <= last]
