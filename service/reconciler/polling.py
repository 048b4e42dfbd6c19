"""Asks all coordinators at once how they stand, without letting a silent one hold up the turn."""

import time
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from shoal.service.coordinator.control import DesiredState, Poll, Rung, Status, poll
from shoal.service.db import tables

SILENCE_S = 3.0
"""After this long without an answer from its coordinator, a job is no longer said to be running."""
_PATIENCE_S = 0.5
_ASSIGNMENTS = select(tables.Assignment).filter_by(ended_at=None)
_ATTEMPTS = (
    select(tables.Attempt, tables.Job.spec, tables.Job.planned_batch, tables.Job.stop)
    .filter_by(ended_at=None)
    .join(tables.Job)
)


@dataclass(frozen=True)
class Call:
    address: str
    request: Poll


@dataclass(frozen=True)
class Contact:
    """What came of a turn's call to one coordinator."""

    status: Status | None = None
    after: int = 0
    """The acknowledgement that the status's records follow."""
    fresh: bool = False
    """Whether it was asked in this turn, and so after the cluster was observed."""
    heard_s: float = 0
    silent_s: float = 0
    """How long it has been answering, or failing to, without a break."""
    in_doubt: bool = False
    """It has been silent for a while, or ever since this server started."""


def calls(session: Session, rungs: Mapping[str, Rung]) -> dict[str, Call]:
    """What the rows have to say to each coordinator whose address is known, by its name."""
    phases: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for assignment in session.scalars(_ASSIGNMENTS):
        phases[assignment.job_id, assignment.phase][assignment.name] = assignment.reason
    found = {}
    for attempt, spec, batch, stop in session.execute(_ATTEMPTS):
        if attempt.address:
            retire, dead, wanted = (phases[attempt.job_id, phase] for phase in ("retiring", "dead", "wanted"))
            desired = DesiredState(
                spec.size.min, retire, dead, batch, stop, rungs.get(attempt.job_id), list(wanted)
            )
            request = Poll(attempt.secret, desired, attempt.acknowledged)
            found[attempt.coordinator] = Call(attempt.address, request)
    return found


@dataclass
class _Line:
    """One coordinator's call under way, if any, and its run of answers or silences."""

    since: float
    answering: bool = True
    ever_heard: bool = False
    call: tuple[Future[Status], int] | None = None


class Poller:
    """A call that is not answered within a turn is left to run, and its answer taken in a later one."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(32, "poll")
        self._lines: dict[str, _Line] = {}

    def ask(self, wanted: dict[str, Call]) -> dict[str, Contact]:
        self._lines = {name: self._lines.get(name) or _Line(time.monotonic()) for name in wanted}
        asked = {}
        for name, line in self._lines.items():
            if line.call is None:
                asked[name] = self._threads.submit(poll, wanted[name].address, wanted[name].request)
                line.call = asked[name], wanted[name].request.acknowledged
        wait(asked.values(), _PATIENCE_S)
        return {name: _collect(line, fresh=name in asked) for name, line in self._lines.items()}

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def _collect(line: _Line, *, fresh: bool) -> Contact:
    now, status, after = time.monotonic(), None, 0
    if line.call and line.call[0].done():
        (answer, after), line.call = line.call, None
        with suppress(OSError, ValueError):
            status = answer.result()
        if line.answering != (status is not None):
            line.answering, line.since = status is not None, now
    line.ever_heard |= status is not None
    run_s = now - line.since
    if line.answering:
        return Contact(status, after, fresh, heard_s=run_s)
    return Contact(silent_s=run_s, in_doubt=run_s > SILENCE_S or not line.ever_heard)
