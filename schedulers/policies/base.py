"""What all policies share. A policy says how jobs bid; the rest of a decision is the same for all."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace

from shoal.schedulers.allocation.capacity import Suitability
from shoal.schedulers.allocation.fair_share import Bid, Shares, Sharing, Stage, share_out
from shoal.schedulers.allocation.placement import Placed, place
from shoal.schedulers.autoscaling import nodes_wanted
from shoal.schedulers.estimates.forecast import Forecast
from shoal.schedulers.estimates.work import Work
from shoal.schedulers.explanations import Explainer, duration, turns
from shoal.schedulers.plan import Cause, JobPlan, Plan
from shoal.schedulers.resources import Resources
from shoal.schedulers.snapshot import Job, Snapshot

# Optimus and SLAQ move workers for any gain at all. Blocks take many seconds to start, so here a worker
# that a job already holds bids this much higher, or noise in the estimates would keep them all starting.
HELD_WORKER_BONUS = 1.25


class Decision(ABC):
    """One decision of one policy. It is thrown away afterwards, so a restart loses nothing."""

    sharing = Sharing.GUARANTEES
    rivalry = Cause.CAPACITY  # Why a job loses workers to its own tenant's other jobs.
    best_fit = True

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = _without_lost_blocks(snapshot)
        self.suitability = Suitability(self.snapshot)
        self.capacity = snapshot.capacity
        self._closed = {node.id for node in snapshot.nodes if node.closed}
        self._forecasts: dict[str, Forecast] = {}

    @classmethod
    def plan(cls, snapshot: Snapshot) -> Plan:
        return cls(snapshot).decide()

    @abstractmethod
    def bid(self, job: Job, has: int, most: int) -> Bid | None:
        """The job's next bid, for more than it `has` won and no more than `most`."""

    def placing_order(self, shares: Shares) -> Iterable[Job]:
        """The largest first, while there are whole nodes to be had."""
        awards = shares.awards
        return sorted(
            self.snapshot.jobs, key=lambda job: Resources().plus(job.worker, -awards[job.id].workers)
        )

    def outlook(self, job: Job, workers: int) -> tuple[float | None, str]:
        """The job's time left at this size, and a sentence on what the policy makes of its progress."""
        if job.budget_samples is None:
            return None, ""
        forecast = self.forecast(job)
        return outlook_from(forecast.time_left_s(workers), forecast.work)

    def forecast(self, job: Job) -> Forecast:
        if job.id not in self._forecasts:
            most = self.suitability.total(job)
            most += sum(block.workers for block in job.blocks if not self._closed.isdisjoint(block.layout))
            for pool in filter(job.accepts, self.snapshot.pools):
                most += pool.max_nodes * pool.capacity.fits(job.worker)
            self._forecasts[job.id] = Forecast(job, self.suitability.per_node(job), most)
        return self._forecasts[job.id]

    def decide(self) -> Plan:
        snapshot = self.snapshot
        shares = share_out(snapshot, self.suitability, self._next_bid, self.sharing)
        placed = place(snapshot, self.suitability, shares, self.placing_order(shares), self.best_fit)
        sizes = {job_id: blocks.workers for job_id, blocks in placed.items()}
        explainer = Explainer(snapshot, self.suitability, shares.awards, sizes, self.sharing, self.rivalry)
        plans = {job.id: self._job_plan(job, placed[job.id], explainer) for job in snapshot.jobs}

        for job, start_s, finish_s in turns(snapshot, plans, lambda j: self.outlook(j, j.min_workers)[0]):
            plans[job.id] = replace(plans[job.id], starts_at_s=start_s, finishes_at_s=finish_s)
        return Plan(plans, nodes_wanted(snapshot, shares, sizes, self.forecast))

    def _next_bid(self, job: Job, has: int, most: int) -> Bid | None:
        """The policy's bid, or one for the job's preferred size if that would be served sooner."""
        bid = self.bid(job, has, most)
        preferred = min(job.preferred_workers, most)
        if not 0 < has < preferred:
            return bid
        # Last in its stage: a running job passes those that wait, a new one passes only others' growth.
        stage = Stage.BACKFILL if job.blocks else Stage.START
        return bid if bid and bid.stage <= stage else Bid(stage, (math.inf,), preferred)

    def _job_plan(self, job: Job, placed: Placed, explainer: Explainer) -> JobPlan:
        cause, reason = explainer.explain(job)
        if not (workers := placed.workers):
            return JobPlan(0, (), (), None, cause, reason)
        left_s, outlook = self.outlook(job, workers)
        trains = any(not block.starting for block in placed.keep)
        trains_at_s = self.snapshot.now_s + (0 if trains else job.costs.start_s)
        return JobPlan(
            workers,
            keep=tuple(block.id for block in placed.keep),
            start=tuple(placed.start),
            batch=self.forecast(job).batch(workers) if job.batch_bounds else None,
            cause=cause,
            reason=f"{reason} {outlook}".strip(),
            starts_at_s=None if trains else trains_at_s,
            finishes_at_s=None if left_s is None else trains_at_s + left_s,
        )


def outlook_from(left_s: float | None, work: Work | None) -> tuple[float | None, str]:
    if left_s is None or work is None:
        return None, ""
    return left_s, f"About {duration(left_s)} to go, {work.basis}."


def minimum_in_turn(job: Job) -> Bid:
    """The plain bid for a job's minimum: running jobs keep theirs, the others queue."""
    stage = Stage.KEEP if job.blocks else Stage.START
    return Bid(stage, (-job.priority, job.submitted_at_s), job.min_workers, insists=bool(job.blocks))


def _without_lost_blocks(snapshot: Snapshot) -> Snapshot:
    """Drops the blocks that lie on a node which has gone, or which the job may no longer use."""
    nodes = {node.id: node for node in snapshot.nodes}
    jobs = []
    for job in snapshot.jobs:
        blocks = tuple(b for b in job.blocks if all(n in nodes and job.accepts(nodes[n]) for n in b.layout))
        jobs.append(job if len(blocks) == len(job.blocks) else replace(job, blocks=blocks))
    return replace(snapshot, jobs=tuple(jobs))
