"""Polls all coordinators at once, without letting a silent one hold up the turn."""

import logging
import time
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from shoal.protocol.version import ProtocolMismatch
from shoal.service.coordinator.control import DesiredState, Poll, Rung, Status, poll
from shoal.service.db import tables
from shoal.service.reconciler import inside

Requests = dict[str, tuple[str, Poll]]
"""The address of each coordinator and the poll to send there, by the coordinator's name."""

SILENCE_S = 3.0
"""After this long without an answer from its coordinator, a job is no longer said to be running."""
_WAIT_S = 0.5
_UNDECODABLE = "Its replies cannot be decoded, so it may run another release of Shoal."
_log = logging.getLogger(__name__)
_ASSIGNMENTS = select(tables.Assignment).filter_by(ended_at=None)
_ATTEMPTS = (
    select(tables.Attempt, tables.Job.spec, tables.Job.planned_batch, tables.Job.stop)
    .filter_by(ended_at=None)
    .join(tables.Job)
)


@dataclass(frozen=True)
class PollResult:
    """What a turn has learnt from one coordinator."""

    status: Status | None = None
    after: int = 0
    """The acknowledgement that the status's records follow."""
    fresh: bool = False
    """Whether the poll was sent in this turn, and so after the cluster was observed."""
    answering_s: float = 0
    silent_s: float = 0
    """How long the coordinator has been answering, or failing to, without a break."""
    in_doubt: bool = False
    """The coordinator has not been understood for a while, or ever since this server started."""
    mismatch: str | None = None
    """Why the coordinator's answers are of no use. That is not silence, so it is never given up for it."""


class PollResults(dict[str, PollResult]):
    """A turn's results, by the coordinator's name."""

    def of(self, attempt: tables.Attempt | None) -> PollResult:
        return (attempt and self.get(attempt.coordinator)) or PollResult()

    @property
    def have_more_records(self) -> bool:
        return any(result.status and result.status.records.more for result in self.values())


def read_requests(session: Session, rungs: Mapping[str, Rung], now: float) -> Requests:
    """What the rows have to say to each coordinator whose address is known."""
    phases: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for assignment in session.scalars(_ASSIGNMENTS):
        phases[assignment.job_id, assignment.phase][assignment.name] = assignment.reason
    requests, asked = {}, inside.read_open(session, now)
    for attempt, spec, batch, stop in session.execute(_ATTEMPTS):
        if attempt.address:
            retire, dead, wanted = (phases[attempt.job_id, phase] for phase in ("retiring", "dead", "wanted"))
            rung = rungs.get(attempt.job_id)
            desired = DesiredState(spec.size.min, retire, dead, batch, stop, rung, list(wanted))
            requests[attempt.coordinator] = (
                attempt.address,
                Poll(attempt.secret, desired, attempt.acknowledged, asked[attempt.job_id, attempt.number]),
            )
    return requests


@dataclass
class _PollState:
    """One coordinator's poll under way, if any, and since when it has been answering or silent."""

    since: float
    answering: bool = True
    ever_answered: bool = False
    mismatch: str | None = None
    pending: tuple[Future[Status], int] | None = None


class Poller:
    """A poll that is not answered within a turn is left to run, and its answer is taken in a later one."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(32, "poll")
        self._states: dict[str, _PollState] = {}

    def poll_all(self, requests: Requests) -> PollResults:
        self._states = {name: self._states.get(name) or _PollState(time.monotonic()) for name in requests}
        sent = {}
        for name, (address, request) in requests.items():
            if self._states[name].pending is None:
                sent[name] = self._threads.submit(poll, address, request)
                self._states[name].pending = sent[name], request.acknowledged
        wait(sent.values(), _WAIT_S)
        return PollResults(
            {name: _collect(state, fresh=name in sent) for name, state in self._states.items()}
        )

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def _collect(state: _PollState, *, fresh: bool) -> PollResult:
    now, status, after = time.monotonic(), None, 0
    if state.pending and state.pending[0].done():
        (answer, after), state.pending = state.pending, None
        try:
            status, state.mismatch = answer.result(), None
        except (ProtocolMismatch, ValueError) as error:
            if state.mismatch is None:
                _log.warning("A coordinator's reply cannot be used: %s", error)
            cause = error if isinstance(error, ProtocolMismatch) else _UNDECODABLE
            state.mismatch, state.since = f"Its coordinator cannot be understood. {cause}", now
        except OSError:
            state.mismatch = None
        if state.answering != (status is not None):
            state.answering, state.since = status is not None, now
    state.ever_answered |= status is not None
    elapsed_s = now - state.since
    if state.mismatch:
        return PollResult(in_doubt=True, mismatch=state.mismatch)
    if state.answering:
        return PollResult(status, after, fresh, answering_s=elapsed_s)
    return PollResult(silent_s=elapsed_s, in_doubt=elapsed_s > SILENCE_S or not state.ever_answered)
