"""The rows of all that is unfinished, as one transaction sees them, and the changes that it can make."""

import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from sqlalchemy import select
from sqlalchemy.orm import Session

from shoal.service.active.failures import Row, StepFailures
from shoal.service.db import job_state, pricing, scheduler_inputs, stored, tables
from shoal.service.jobs import submission
from shoal.service.limits import Limits
from shoal.service.tenants import usage
from shoal.spec import JobSpec
from shoal.wire import JobState

Result = TypeVar("Result")

_LONGEST_LAST_CHARGE_S = 10.0
"""The most that is charged for a block that left at some unknown time, while the service was away."""

# Jobs and assignments are sorted afterwards: an ORDER BY would tempt the database to walk the finished ones.
_JOBS = select(tables.Job).where(tables.Job.state.in_(job_state.UNFINISHED))
_LOCKED_JOBS = _JOBS.with_for_update()
_CLUSTER = select(tables.Cluster)
_NODES = select(tables.Node).order_by(tables.Node.id)
_TENANTS = select(tables.Tenant)
_BLOCKS = select(tables.Block).order_by(tables.Block.id)
_ATTEMPTS = select(tables.Attempt).filter_by(ended_at=None)
_ASSIGNMENTS = select(tables.Assignment).filter_by(ended_at=None)


class ActiveRows:
    """Loaded anew in each transaction. Without `failures` it is for reading only, and locks no job.

    Only the methods add a row to the mappings or take one out. They replace a mapping and never edit it, so
    a loop over one is not disturbed, and a savepoint that is rolled back can put the old one back.
    """

    def __init__(self, session: Session, now: float, limits: Limits, failures: StepFailures | None) -> None:
        self.session = session
        self.now = now
        self.limits = limits
        self.needs_follow_up = False
        """Whether something has changed that the next turn should act on at once."""
        self._failures = failures
        self._not_to_grow: set[str] = set()

        jobs = sorted(session.scalars(_LOCKED_JOBS if failures else _JOBS), key=lambda job: job.number)
        self.jobs: Mapping[str, tables.Job] = {job.id: job for job in jobs}
        self.cluster = session.scalars(_CLUSTER).one()
        self.nodes: Mapping[str, tables.Node] = {node.id: node for node in session.scalars(_NODES)}
        self.tenants: Mapping[str, tables.Tenant] = {one.name: one for one in session.scalars(_TENANTS)}
        self.blocks: Mapping[int, tables.Block] = {block.id: block for block in session.scalars(_BLOCKS)}
        self.attempts: Mapping[str, tables.Attempt] = {one.job_id: one for one in session.scalars(_ATTEMPTS)}
        self._assignments: dict[str, list[tables.Assignment]] = {}
        for assignment in sorted(session.scalars(_ASSIGNMENTS), key=lambda assignment: assignment.id):
            self._assignments.setdefault(assignment.job_id, []).append(assignment)

    # Reading.

    def jobs_with_attempts(self) -> list[tables.Job]:
        return [job for job_id, job in self.jobs.items() if job_id in self.attempts]

    def assignments(self, job: tables.Job, *phases: tables.Phase) -> list[tables.Assignment]:
        """A job's open assignments: those in the given phases, or all."""
        return [one for one in self._assignments.get(job.id, ()) if not phases or one.phase in phases]

    def all_assignments(self) -> list[tables.Assignment]:
        return [one for job_id in self.jobs for one in self._assignments.get(job_id, ())]

    def block_of(self, assignment: tables.Assignment) -> tables.Block | None:
        """None while the assignment waits for a block, and once that block has gone."""
        return None if assignment.block_id is None else self.blocks.get(assignment.block_id)

    def closed_nodes(self) -> dict[str, str]:
        return scheduler_inputs.closed_nodes(self.nodes.values(), self.now)

    def is_concluding(self, job: tables.Job) -> bool:
        return job.id in self.attempts and self.attempts[job.id].concluding

    def may_grow(self, job: tables.Job) -> bool:
        held_back = job.retry_at > self.now or job.id in self._not_to_grow or job.is_held or job.out_of_time
        return job.wanted == "run" and not held_back and not self.is_concluding(job)

    def has_failed(self, row: tables.Submitted) -> bool:
        return self._failures is not None and self._failures.has_failed(row)

    # Running a step of the turn.

    def for_each(
        self, rows: Collection[Row], purpose: str, step: Callable[[Row], Result]
    ) -> dict[str, Result]:
        """Runs `step` on each job or search, and returns the results by id, without those that failed."""
        results: dict[str, Result] = {}
        failed = self.for_all(rows, purpose, lambda some: results.update({row.id: step(row) for row in some}))
        return {row_id: result for row_id, result in results.items() if row_id not in failed}

    def for_all(self, rows: Collection[Row], purpose: str, step: Callable[[list[Row]], object]) -> set[str]:
        """Runs `step` on the jobs or searches together, and returns the ids of those that made it fail.

        After a failure the step is undone and run again for one row at a time, so whatever it changes
        outside the database must be safe to repeat. `purpose` completes "Shoal could not ..." in the reason.
        """
        if self._failures is None:
            step(list(rows))
            return set()
        self.session.flush()  # An earlier change that the database refuses is not the fault of these rows.
        return self._failures.isolate(self._savepoint, rows, purpose, step)

    @contextmanager
    def _savepoint(self) -> Iterator[None]:
        before = vars(self).copy()
        try:
            with self.session.begin_nested():
                yield
        except Exception:
            vars(self).update(before)
            raise

    # Changing jobs and their attempts.

    def add_job(self, spec: JobSpec, submitter: str, owner: str | None) -> tables.Job:
        job = submission.add(self.session, spec, submitter, owner, self.now)
        self.jobs, self.needs_follow_up = {**self.jobs, job.id: job}, True
        return job

    def add_event(self, job: tables.Job, kind: str, message: str) -> None:
        job_state.add_event(self.session, job, kind, message, self.now)

    def set_state(self, job: tables.Job, state: JobState, reason: str) -> None:
        job_state.set_state(self.session, job, state, reason, self.now)
        if state.final:
            self.jobs = {job_id: other for job_id, other in self.jobs.items() if other is not job}

    def set_wanted(self, job: tables.Job, wanted: tables.Wanted, message: str) -> None:
        job_state.set_wanted(self.session, job, wanted, message, self.now)
        self.needs_follow_up = True

    def stop_training(self, job: tables.Job, reason: str) -> None:
        """Has the job's coordinator end training, as it would under a stop rule."""
        job.stop, self.needs_follow_up = reason, True

    def forbid_growth(self, job: tables.Job) -> None:
        """Has `may_grow` say no for the rest of this transaction."""
        self._not_to_grow.add(job.id)

    def begin_attempt(self, job: tables.Job) -> None:
        job.attempts += 1
        job.training = job.training and job.training.for_next_attempt()
        secret = secrets.token_urlsafe(32)
        attempt = tables.Attempt(job_id=job.id, number=job.attempts, secret=secret, started_at=self.now)
        self.session.add(attempt)
        self.attempts = {**self.attempts, job.id: attempt}

    def end_attempt(self, job: tables.Job, ending: str) -> None:
        """From now on no row accounts for the attempt's coordinator, and so it is stopped."""
        for assignment in self.assignments(job):
            # A supervisor kills its command when the coordinator goes, which leaves the block fit for more.
            self.end_assignment(assignment, keep_block=assignment.called_in and assignment.phase != "dead")
        attempt = self.attempts[job.id]
        attempt.ended_at, attempt.ending, job.clean_up_at = self.now, ending, self.now
        self.attempts = {job_id: other for job_id, other in self.attempts.items() if other is not attempt}
        self.needs_follow_up = True

    # Changing assignments.

    def add_assignment(self, job: tables.Job, nodes: list[str], device: int = 0) -> None:
        job.first_workers = job.first_workers or job.spec.workers.min
        hosts = {node: host for node in nodes if node in self.nodes and (host := self.nodes[node].offer.host)}
        assignment = tables.Assignment(
            job_id=job.id, attempt=job.attempts, nodes=nodes, hosts=hosts, device=device, phase_at=self.now
        )
        self.session.add(assignment)
        self.session.flush()
        self._assignments = self._assignments | {job.id: [*self.assignments(job), assignment]}

    def set_phase(self, assignment: tables.Assignment, phase: tables.Phase, reason: str) -> None:
        if assignment.phase != phase:
            assignment.phase, assignment.phase_at, assignment.reason = phase, self.now, reason
            self.needs_follow_up = True

    def retire(self, assignment: tables.Assignment, reason: str) -> None:
        """Has a block leave at a round boundary. One that has not called in has nothing to hand over."""
        if not assignment.called_in:
            self.kill(assignment, reason)
        elif assignment.phase != "dead":
            self.set_phase(assignment, "retiring", reason)

    def kill(self, assignment: tables.Assignment, reason: str) -> None:
        """Ends a block's work at once. If it has called in, its coordinator first collects its output."""
        self.set_phase(assignment, "dead", reason)
        assignment.working = False
        if not assignment.called_in:
            self.end_assignment(assignment, keep_block=False)

    def end_assignment(self, assignment: tables.Assignment, *, keep_block: bool) -> None:
        """A block that is kept waits for its tenant's next job. Any other is stopped."""
        job = self.jobs[assignment.job_id]
        assignment.ended_at, assignment.working = self.now, False
        others = [one for one in self.assignments(job) if one is not assignment]
        self._assignments, self.needs_follow_up = self._assignments | {job.id: others}, True
        if block := self.block_of(assignment):
            self.charge(assignment, block)
            if keep_block and job.wanted != "cancel":
                block.idle_since = self.now
            else:
                self.stop_block(block)

    def charge(self, assignment: tables.Assignment, block: tables.Block) -> None:
        """Charges the job and its tenant for the block, since it was last charged for."""
        since, assignment.charged_at = assignment.charged_at or self.now, self.now
        until = min(self.now, since + _LONGEST_LAST_CHARGE_S) if assignment.ended_at else self.now
        nodes = [self.nodes[node].offer for node in block.nodes if node in self.nodes]
        price = sum(pricing.hourly_price(self.cluster.prices, block.worker, node) for node in nodes)
        usage.charge(self.session, self.jobs[assignment.job_id], block, price, since, until)

    # Changing blocks and nodes.

    def add_block(self, job: tables.Job, nodes: list[str], device: int = 0) -> tables.Block:
        worker = scheduler_inputs.worker_shape(job.spec)
        block = tables.Block(tenant=job.tenant, nodes=nodes, worker=worker, device=device)
        self.session.add(block)
        self.session.flush()
        self.blocks = {**self.blocks, block.id: block}
        return block

    def stop_block(self, block: tables.Block) -> None:
        if block.stopping_since is None:
            block.stopping_since, self.needs_follow_up = self.now, True

    def remove_block(self, block: tables.Block) -> None:
        self.session.delete(block)
        self.blocks = {block_id: other for block_id, other in self.blocks.items() if other is not block}

    def replace_nodes(self, offers: Mapping[str, stored.Node]) -> None:
        """Makes these the cluster's nodes. One that is known already keeps its record of failures."""
        for gone in self.nodes.keys() - offers.keys():
            self.session.delete(self.nodes[gone])
        nodes = {node_id: node for node_id, node in self.nodes.items() if node_id in offers}
        for node_id, offer in offers.items():
            if node_id not in nodes:
                nodes[node_id] = tables.Node(id=node_id, losses=[], avoided_until=0, faults=[])
                self.session.add(nodes[node_id])
            nodes[node_id].offer = offer
        self.nodes = nodes
