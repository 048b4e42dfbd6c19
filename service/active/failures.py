"""Keeps a failure in the work on one job, or on one search, from stopping the reconciler's turn for all."""

import logging
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import TypeVar

from shoal.service.db import tables
from shoal.service.db.database import is_outage
from shoal.service.telemetry import prometheus

Row = TypeVar("Row", bound=tables.Submitted)
Savepoint = Callable[[], AbstractContextManager[None]]

_log = logging.getLogger(__name__)


class StepFailures:
    """Runs the steps of a turn in savepoints, and remembers on which jobs and searches they have failed.

    A savepoint for every job in every step would multiply a turn's statements. So all rows share one, and
    only if that fails is the step repeated with a savepoint for each row. A row that has failed keeps a
    savepoint of its own until it has come through a whole turn.
    """

    def __init__(self) -> None:
        self._this_turn: dict[str, set[str]] = {}
        self._last_turn: dict[str, set[str]] = {}
        """The purposes of the steps that failed, by the id of the job or search."""

    def begin_turn(self) -> None:
        self._last_turn, self._this_turn = self._this_turn, {}

    def has_failed(self, row: tables.Submitted) -> bool:
        """Whether a step of this turn has failed on the row. If so, the row's reason says which."""
        return row.id in self._this_turn

    def isolate(
        self, savepoint: Savepoint, rows: Collection[Row], purpose: str, step: Callable[[list[Row]], object]
    ) -> set[str]:
        """Runs `step` on the rows. Returns the ids of those on which it failed, and was undone."""
        suspects = self._this_turn.keys() | self._last_turn.keys()
        together = [row for row in rows if row.id not in suspects]
        alone = [row for row in rows if row.id in suspects]
        if together and _try(savepoint, step, together):
            alone = list(rows)
        failed = set()
        for row in alone:
            if error := _try(savepoint, step, [row]):
                failed.add(row.id)
                self._report(savepoint, row, purpose, error)
        return failed

    def _report(self, savepoint: Savepoint, row: Row, purpose: str, error: Exception) -> None:
        prometheus.failures.labels(row.kind()).inc()
        if purpose not in self._last_turn.get(row.id, ()):
            _log.error("Could not %s, for %s %s.", purpose, row.kind(), row.id, exc_info=error)
        self._this_turn.setdefault(row.id, set()).add(purpose)
        # The error's own text is for admins only, since it may quote the rows of another tenant.
        reason = (
            f"Shoal could not {purpose} ({type(error).__name__}), and keeps trying. See the server's log."
        )
        _try(savepoint, lambda _: setattr(row, "reason", reason), [row])


def _try(savepoint: Savepoint, step: Callable[[list[Row]], object], rows: list[Row]) -> Exception | None:
    try:
        with savepoint():
            step(rows)
    except Exception as error:
        if is_outage(error):
            raise
        return error
    return None
