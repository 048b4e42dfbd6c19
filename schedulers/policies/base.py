"""The base class of all policies. A policy says what each job requests; `decide` does the rest for all."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace

from shoal.schedulers.allocation.capacity import EligibleNodes
from shoal.schedulers.allocation.fair_share import (
    Allocation,
    Fairness,
    SizeGrant,
    SizeRequest,
    Tier,
    allocate,
)
from shoal.schedulers.allocation.placement import PlacedBlocks, place
from shoal.schedulers.autoscaling import nodes_wanted
from shoal.schedulers.estimates.forecast import Forecast
from shoal.schedulers.explanations import NO_ESTIMATE, Explainer, describe_time_left, estimate_starts
from shoal.schedulers.plan import JobPlan, Plan
from shoal.schedulers.resources import Resources
from shoal.schedulers.snapshot import Job, Snapshot

# Optimus and SLAQ move workers for any gain at all. Blocks take many seconds to start, so here the gain from
# a worker that a job already holds counts this much more, or noise in the estimates would keep moving them.
HELD_WORKER_BONUS = 1.25


class Policy(ABC):
    """Call `plan` on the class. Each decision gets a new instance, so a policy remembers nothing."""

    fairness = Fairness.GUARANTEES
    ranks_by_progress = False  # Whether a job's reason may say that its tenant's other jobs gain more.
    chooses_sizes = True  # If not, the simulator gives it each job at the size that its user asked for.
    best_fit = True  # See `place`.

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = _without_lost_blocks(snapshot)
        self.eligible = EligibleNodes(self.snapshot)
        self.capacity = snapshot.capacity
        self._closed = {node.id for node in snapshot.nodes if node.closed}
        self._forecasts: dict[str, Forecast] = {}

    @classmethod
    def plan(cls, snapshot: Snapshot) -> Plan:
        """The same snapshot always gives the same plan."""
        return cls(snapshot).decide()

    @abstractmethod
    def request(self, job: Job, granted: int, at_most: int) -> SizeRequest | None:
        """The job's next request, for more workers than `granted` and no more than `at_most`, or None."""

    def placing_order(self, grants: Mapping[str, SizeGrant]) -> Iterable[Job]:
        """The largest jobs are placed first, while there are whole nodes to be had."""
        return sorted(self.snapshot.jobs, key=lambda j: Resources().plus(j.worker, -grants[j.id].workers))

    def queue_rank(self, job: Job) -> tuple[float, ...]:
        """Waiting jobs are expected to start in this order."""
        return -job.priority, job.submitted_at_s

    def time_left_s(self, job: Job, workers: int) -> float | None:
        """How long the job would still take at this size, or None if that is not known."""
        return None if job.budget_samples is None else self.forecast(job).time_left_s(workers)

    def describe_progress(self, job: Job, left_s: float | None) -> str:
        """The sentence that ends a running job's reason."""
        return "" if left_s is None else describe_time_left(left_s, self.forecast(job).work)

    def forecast(self, job: Job) -> Forecast:
        """The job's forecast, up to the largest size that the nodes and the pools could give it."""
        if job.id not in self._forecasts:
            most = self.eligible.total(job)
            closed = self._closed | job.avoided if job.avoided else self._closed
            most += sum(block.workers for block in job.blocks if not closed.isdisjoint(block.layout))
            for pool in filter(job.accepts, self.snapshot.pools):
                most += pool.max_nodes * pool.capacity.fits(job.worker)
            self._forecasts[job.id] = Forecast(job, self.eligible.per_node(job), most)
        return self._forecasts[job.id]

    def batch(self, job: Job, workers: int) -> int | None:
        """The batch that the job should use at this size, if that is the scheduler's to choose."""
        return self.forecast(job).batch(workers) if job.batch_bounds else None

    def lay_out(self) -> tuple[Allocation, dict[str, PlacedBlocks]]:
        """Sizes the jobs and places their blocks."""
        snapshot, eligible = self.snapshot, self.eligible
        allocation = allocate(snapshot, eligible, self._request_or_preferred_size, self.fairness)
        order = self.placing_order(allocation.grants)
        return allocation, place(snapshot, eligible, allocation, order, self.best_fit)

    def decide(self) -> Plan:
        """Lays the jobs out, explains their sizes, and asks for more nodes."""
        snapshot, eligible = self.snapshot, self.eligible
        allocation, placed = self.lay_out()
        sizes = {job_id: blocks.workers for job_id, blocks in placed.items()}
        devices = {job_id: blocks.device for job_id, blocks in placed.items() if blocks.device}
        explainer = Explainer(
            snapshot, eligible, allocation, sizes, devices, self.fairness, self.ranks_by_progress
        )
        plans = {job.id: self._job_plan(job, placed[job.id], explainer) for job in snapshot.jobs}

        for job, start_s, finish_s in estimate_starts(snapshot, plans, self.time_left_s, self.queue_rank):
            plans[job.id] = replace(plans[job.id], starts_at_s=start_s, finishes_at_s=finish_s)
        for job in self._behind_unknown_ends(plans):
            plans[job.id] = replace(plans[job.id], reason=f"{plans[job.id].reason} {NO_ESTIMATE}")
        return Plan(plans, nodes_wanted(snapshot, eligible, allocation, sizes, devices, self.forecast))

    def _behind_unknown_ends(self, plans: Mapping[str, JobPlan]) -> list[Job]:
        """The waiting jobs that the nodes could hold, and whose start hangs on an end that is not known."""
        ahead = (plan for plan in plans.values() if plan.workers or plan.starts_at_s is not None)
        if all(plan.finishes_at_s is not None for plan in ahead):
            return []
        return [
            job
            for job in self.snapshot.jobs
            if not plans[job.id].workers
            and plans[job.id].starts_at_s is None
            and self.eligible.total(job) >= job.min_workers
        ]

    def _request_or_preferred_size(self, job: Job, granted: int, at_most: int) -> SizeRequest | None:
        """The policy's request, or one for the job's preferred size if that would be served sooner."""
        request = self.request(job, granted, at_most)
        preferred = min(job.preferred_workers, at_most)
        if not 0 < granted < preferred:
            return request
        # Ranked last in its tier, a running job passes waiting jobs, and a new one only others' growth.
        tier = Tier.BACKFILL if job.blocks else Tier.START
        return request if request and request.tier <= tier else SizeRequest(tier, (math.inf,), preferred)

    def _job_plan(self, job: Job, placed: PlacedBlocks, explainer: Explainer) -> JobPlan:
        cause, reason = explainer.explain(job)
        if not (workers := placed.workers):
            return JobPlan(0, (), (), None, cause, reason)
        left_s = self.time_left_s(job, workers)
        trains = any(not block.starting for block in placed.keep)
        trains_at_s = self.snapshot.now_s + (0 if trains else job.costs.start_s)
        return JobPlan(
            workers,
            keep=tuple(block.id for block in placed.keep),
            start=tuple(placed.start),
            batch=self.batch(job, workers),
            cause=cause,
            reason=f"{reason} {self.describe_progress(job, left_s)}".strip(),
            starts_at_s=None if trains else trains_at_s,
            finishes_at_s=None if left_s is None else trains_at_s + left_s,
            device=placed.device.number if placed.device else 0,
        )


def request_minimum(job: Job) -> SizeRequest:
    """The usual request for a job's minimum: running jobs keep theirs, and the others queue."""
    tier, rank = Tier.KEEP if job.blocks else Tier.START, (-job.priority, job.submitted_at_s)
    return SizeRequest(tier, rank, job.min_workers, holds_up_guarantee=bool(job.blocks))


def _without_lost_blocks(snapshot: Snapshot) -> Snapshot:
    """Drops the blocks that lie on a node which has gone, or which the job may no longer use."""
    nodes = {node.id: node for node in snapshot.nodes}
    jobs = []
    for job in snapshot.jobs:
        blocks = tuple(b for b in job.blocks if all(n in nodes and job.accepts(nodes[n]) for n in b.layout))
        jobs.append(job if len(blocks) == len(job.blocks) else replace(job, blocks=blocks))
    return replace(snapshot, jobs=tuple(jobs))
