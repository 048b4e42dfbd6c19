"""A replay on a cluster that starts empty, and has only the nodes that the policy buys from a `Cloud`."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from shoal.schedulers.autoscaling import nodes_wanted
from shoal.schedulers.pools.risk import off_risky_nodes
from shoal.schedulers.simulator.cloud import Cloud
from shoal.schedulers.simulator.engine import TICK_S, Setup, Simulation
from shoal.schedulers.simulator.jobs import ProfiledJob
from shoal.schedulers.simulator.workloads import Submission
from shoal.schedulers.snapshot import Snapshot


@dataclass(frozen=True)
class Bill:
    """What a replay cost. With unfinished jobs, the cost and the time are only what had accrued by then."""

    cost: float
    mean_jct_s: float
    unfinished: int


def replay_buying(
    submissions: Sequence[Submission], policy: str, setup: Setup, cloud: Cloud, until_s: float
) -> Bill:
    """`setup.nodes` caps the cluster. `until_s` ends the replay, since a job may be preempted for ever."""
    return _Market(submissions, policy, setup, cloud).bill(until_s)


class _Market(Simulation):
    def __init__(self, submissions: Sequence[Submission], policy: str, setup: Setup, cloud: Cloud) -> None:
        super().__init__(submissions, policy, setup)
        self._cloud = cloud

    def bill(self, until_s: float) -> Bill:
        now_s = 0.0
        while (self._arrivals or self._active) and now_s < until_s:
            self._train(now_s, now_s + TICK_S)
            now_s += TICK_S
            self._change_nodes(now_s)
            self._admit(now_s)
            self._decide(now_s)
        jobs = self._result.jobs
        mean_jct_s = fmean((job.finished_at_s or now_s) - job.submission.time_s for job in jobs)
        return Bill(self._cloud.cost, mean_jct_s, len(self._active) + len(self._arrivals))

    def _change_nodes(self, now_s: float) -> None:
        blocks = (block for job in self._active.values() for block in job.report(now_s).blocks)
        for node in self._cloud.advance(now_s, in_use={node for block in blocks for node in block.layout}):
            for job in self._active.values():
                job.lose_node(node)

    def _admit(self, now_s: float) -> None:
        """No job goes into the backlog, since each one that waits adds to the demand."""
        while self._arrivals and self._arrivals[0].time_s <= now_s:
            job = self._simulated(self._arrivals.popleft())
            self._result.jobs.append(job)
            self._active[job.submitted.id] = job

    def _decide(self, now_s: float) -> None:
        jobs = tuple(job.report(now_s) for job in self._active.values())
        nodes, pools = tuple(self._cloud.nodes.values()), self._cloud.pools()
        snapshot = off_risky_nodes(Snapshot(now_s, nodes, jobs, self._tenants, pools, self._setup.nodes))
        policy = self._policy(snapshot)
        allocation, placed = policy.lay_out()
        sizes = {job_id: blocks.workers for job_id, blocks in placed.items()}
        self._cloud.order(nodes_wanted(snapshot, policy.eligible, allocation, sizes, {}, policy.forecast))
        for reported in policy.snapshot.jobs:
            job = self._active[reported.id]
            job.move(placed[reported.id], now_s)
            if isinstance(job, ProfiledJob) and reported.batch_bounds:
                job.use_batch(policy.batch(reported, job.workers))
