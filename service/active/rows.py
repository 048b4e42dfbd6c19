"""The rows of all that is unfinished, and the few changes that every step of a turn makes to them."""

from collections import defaultdict

from sqlalchemy import select
from sqlalchemy.orm import Session

from shoal.service.db import tables
from shoal.service.db.job_state import UNFINISHED, record
from shoal.service.limits import Limits
from shoal.service.reconciler import accounting

# Jobs and assignments are sorted afterwards: an ORDER BY would tempt the database to walk the finished ones.
_JOBS = select(tables.Job).where(tables.Job.state.in_(UNFINISHED))
_LOCKED_JOBS = _JOBS.with_for_update()
_CLUSTER = select(tables.Cluster)
_NODES = select(tables.Node).order_by(tables.Node.id)
_TENANTS = select(tables.Tenant)
_BLOCKS = select(tables.Block).order_by(tables.Block.id)
_ATTEMPTS = select(tables.Attempt).filter_by(ended_at=None)
_ASSIGNMENTS = select(tables.Assignment).filter_by(ended_at=None)


class Live:
    """Loaded anew in each transaction, with the jobs locked if it may write. It reads no finished job."""

    def __init__(self, session: Session, now: float, limits: Limits, *, lock: bool = True) -> None:
        self.session = session
        self.now = now
        self.limits = limits
        self.unsettled = False
        """Whether something changed that the next turn should follow up at once."""

        jobs = session.scalars(_LOCKED_JOBS if lock else _JOBS)
        self.jobs = {job.id: job for job in sorted(jobs, key=lambda job: job.number)}
        self.cluster = session.scalars(_CLUSTER).one()
        self.nodes = {node.id: node for node in session.scalars(_NODES)}
        self.tenants = {tenant.name: tenant for tenant in session.scalars(_TENANTS)}
        self.blocks = {block.id: block for block in session.scalars(_BLOCKS)}
        self.attempts = {attempt.job_id: attempt for attempt in session.scalars(_ATTEMPTS)}
        self._assignments: dict[str, list[tables.Assignment]] = defaultdict(list)
        for assignment in sorted(session.scalars(_ASSIGNMENTS), key=lambda assignment: assignment.id):
            self._assignments[assignment.job_id].append(assignment)

    def assignments(self, job: tables.Job, *phases: tables.Phase) -> list[tables.Assignment]:
        """A job's open assignments: those in the given phases, or all."""
        return [one for one in self._assignments[job.id] if not phases or one.phase in phases]

    def all_assignments(self) -> list[tables.Assignment]:
        return [one for job in self.jobs.values() for one in self._assignments[job.id]]

    def block_of(self, assignment: tables.Assignment) -> tables.Block | None:
        """None while it waits for a block, and once that block has gone."""
        return None if assignment.block_id is None else self.blocks.get(assignment.block_id)

    def may_grow(self, job: tables.Job) -> bool:
        attempt = self.attempts.get(job.id)
        return job.wanted == "run" and job.retry_at <= self.now and not (attempt and attempt.concluding)

    def record(self, job: tables.Job, kind: str, message: str) -> None:
        record(self.session, job, kind, message, self.now)

    def add_assignment(self, job: tables.Job, nodes: list[str]) -> None:
        assignment = tables.Assignment(job_id=job.id, attempt=job.attempts, nodes=nodes, phase_at=self.now)
        self.session.add(assignment)
        self.session.flush()
        self._assignments[job.id].append(assignment)

    def set_phase(self, assignment: tables.Assignment, phase: tables.Phase, reason: str) -> None:
        if assignment.phase != phase:
            assignment.phase, assignment.phase_at, assignment.reason = phase, self.now, reason
            self.unsettled = True

    def retire(self, assignment: tables.Assignment, reason: str) -> None:
        """Has a block leave at a round's edge. One that has not called in has nothing to hand over."""
        if assignment.standing is None:
            self.kill(assignment, reason)
        elif assignment.phase != "dead":
            self.set_phase(assignment, "retiring", reason)

    def kill(self, assignment: tables.Assignment, reason: str) -> None:
        """Ends a block's work at once. A coordinator that knows it goes first, to collect its output."""
        self.set_phase(assignment, "dead", reason)
        assignment.working = False
        if assignment.standing is None:
            self.end_assignment(assignment, sound=False)

    def end_assignment(self, assignment: tables.Assignment, *, sound: bool) -> None:
        """A sound block waits for its tenant's next job; any other is stopped."""
        job = self.jobs[assignment.job_id]
        assignment.ended_at, assignment.working = self.now, False
        self._assignments[job.id].remove(assignment)
        self.unsettled = True
        if block := self.block_of(assignment):
            accounting.charge(self, assignment, block, last=True)
            if sound and job.wanted != "cancel":
                block.idle_since = self.now
            else:
                self.stop(block)

    def stop(self, block: tables.Block) -> None:
        if block.stopping_since is None:
            block.stopping_since = self.now
            self.unsettled = True
