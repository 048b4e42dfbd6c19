"""The simulation's loop, as in the Pollux benchmark: train for a tick, ask the policy, and repeat.

Ticks in which no job comes, ends or reports are skipped.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from shoal.errors import Invalid
from shoal.schedulers.allocation.fair_share import decayed_usage
from shoal.schedulers.allocation.feasibility import refusal
from shoal.schedulers.policies import POLICY_NAMES, policy_named
from shoal.schedulers.policies.base import Policy
from shoal.schedulers.policies.optimus import OptimusOracle
from shoal.schedulers.resources import Resources
from shoal.schedulers.simulator.applications import packed
from shoal.schedulers.simulator.backlog import Backlog
from shoal.schedulers.simulator.jobs import ProfiledJob, RigidJob, SimulatedJob
from shoal.schedulers.simulator.workloads import NodeChange, Submission, tenants_by_demand
from shoal.schedulers.snapshot import Job, MoveCosts, Node, Snapshot, Tenant

TICK_S = 60
LONGEST_SKIP_S = 600  # While a job waits, the passing of time alone can change a plan.
BENCHMARK_COSTS = MoveCosts(start_s=30, retire_s=30, restart_s=30, always_restarts=True)
ORACLE = "optimus-oracle"
SIMULATED_POLICIES = (*POLICY_NAMES, ORACLE)


@dataclass(frozen=True)
class Setup:
    """The cluster and the rules. The defaults are the Pollux benchmark's."""

    nodes: int = 16
    gpus_per_node: int = 4
    adaptive_batch: bool = False
    costs: MoveCosts = BENCHMARK_COSTS
    history: bool = False  # A job starts with the timings of the last finished job of its application.
    spot_trace: Sequence[NodeChange] = ()
    time_limits: bool = False  # A rigid job's limit is the next power of 4 s above its duration and a minute.
    resumable: bool = False  # A rigid job keeps its work when it is stopped.
    guarantees: bool = True  # Each tenant is guaranteed its part of the GPU time asked for.

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node


@dataclass
class Replay:
    """The record of one simulation, from which `measures` works out the figures."""

    setup: Setup
    jobs: list[SimulatedJob] = field(default_factory=list)
    capacity: list[tuple[float, int]] = field(default_factory=list)  # (time, GPUs) at each change.
    owed_s: float = 0.0  # The time in which a tenant with a guarantee had jobs, summed over tenants.
    short_s: float = 0.0  # The part of that in which a job waited that the guarantee had room for.


def policies_named(names: Sequence[str]) -> list[str]:
    """Checks the names, and spells out `all`."""
    for name in names:
        if name not in (*SIMULATED_POLICIES, "all"):
            raise Invalid(f"There is no policy {name!r}; choose from {', '.join(SIMULATED_POLICIES)} or all.")
    return list(SIMULATED_POLICIES if "all" in names else dict.fromkeys(names))


def replay(submissions: Sequence[Submission], policy: str, setup: Setup) -> Replay:
    """Runs every job to its end."""
    return Simulation(submissions, policy, setup).run()


class Simulation:
    def __init__(self, submissions: Sequence[Submission], policy: str, setup: Setup) -> None:
        self._setup, self._policy = setup, OptimusOracle if policy == ORACLE else policy_named(policy)
        self._adapts = setup.adaptive_batch and self._policy.chooses_sizes and policy != ORACLE
        self._arrivals = deque(sorted(submissions, key=lambda submission: submission.time_s))
        self._changes = deque(setup.spot_trace)
        self._capacity = Resources(gpus=setup.gpus_per_node)
        self._nodes = {f"node-{i}": Node(f"node-{i}", self._capacity) for i in range(setup.nodes)}
        self._active: dict[str, SimulatedJob] = {}  # The unfinished jobs that are not in the backlog.
        self._backlog = Backlog()
        self._places = {submission.name: place for place, submission in enumerate(self._arrivals)}
        self._last_finished: dict[str, ProfiledJob] = {}
        self._moved = False  # Whether the last plan changed any job's blocks.
        self._short: set[str] = set()  # The tenants that are now below their guarantee.
        self._result = Replay(setup, capacity=[(0.0, setup.gpus)])
        for job in map(self._as_submitted, submissions):
            if reason := refusal(job, Tenant("default"), list(self._nodes.values())):
                raise Invalid(f"{job.id} can never run. {reason}")
        self._tenants = tenants_by_demand(submissions, setup.gpus, setup.gpus_per_node)
        if not setup.guarantees:
            self._tenants = tuple(Tenant(tenant.id) for tenant in self._tenants)

    def run(self) -> Replay:
        now_s = 0.0
        while self._arrivals or self._active or self._backlog.front():
            next_s = max(now_s + TICK_S, math.ceil(self._next_event_s(now_s) / TICK_S) * TICK_S)
            self._train(now_s, next_s)
            now_s = next_s
            self._change_nodes(now_s)
            self._admit(now_s)
            self._fill_backlog()
            if self._active or self._backlog.front():
                self._decide(now_s)
        return self._result

    def _next_event_s(self, now_s: float) -> float:
        times_s = [job.quiet_until_s(now_s) for job in self._active.values()]
        times_s += [queue[0].time_s for queue in (self._arrivals, self._changes) if queue]
        if self._backlog.front():
            # A move changes who is first in each queue, and so may lead to another.
            times_s.append(now_s if self._moved else now_s + LONGEST_SKIP_S)
        return min(times_s)

    def _train(self, from_s: float, to_s: float) -> None:
        """Advances every job and every tenant's usage."""
        used = Counter({job.submitted.tenant: 0 for job in self._backlog.front()})
        for name, job in list(self._active.items()):
            used[job.submitted.tenant] += job.workers
            if job.workers:
                job.advance(from_s, to_s)
            if job.finished_at_s is not None:
                del self._active[name]
                if isinstance(job, ProfiledJob):
                    self._last_finished[job.submission.application.name] = job
        elapsed_s, gpus = to_s - from_s, self._result.capacity[-1][1]
        self._result.owed_s += elapsed_s * sum(t.id in used and bool(t.guarantee.gpus) for t in self._tenants)
        self._result.short_s += elapsed_s * len(self._short & used.keys())
        self._tenants = tuple(
            replace(t, usage=decayed_usage(t.usage, used[t.id] / gpus, elapsed_s)) for t in self._tenants
        )

    def _change_nodes(self, now_s: float) -> None:
        while self._changes and self._changes[0].time_s <= now_s:
            change = self._changes.popleft()
            node = f"spot-{change.node}"
            if change.added:
                self._nodes[node] = Node(node, self._capacity, spot=True)
            elif self._nodes.pop(node, None):
                for job in self._active.values():
                    job.lose_node(node)
            self._result.capacity.append((change.time_s, len(self._nodes) * self._setup.gpus_per_node))

    def _admit(self, now_s: float) -> None:
        while self._arrivals and self._arrivals[0].time_s <= now_s:
            job = self._simulated(self._arrivals.popleft())
            self._result.jobs.append(job)
            self._active[job.submitted.id] = job

    def _fill_backlog(self) -> None:
        for name, job in list(self._active.items()):
            if not job.workers and isinstance(job, RigidJob):
                self._backlog.add(job)
                del self._active[name]

    def _simulated(self, submission: Submission) -> SimulatedJob:
        submitted, setup = self._as_submitted(submission), self._setup
        if submission.rigid:
            duration_s = submission.duration_s(setup.gpus_per_node)
            limit_s = _next_power_of_4(duration_s + 60) if setup.time_limits else None
            submitted = replace(submitted, time_limit_s=limit_s, resumable=setup.resumable)
            return RigidJob(submission, submitted, duration_s)
        if setup.history and (earlier := self._last_finished.get(submission.application.name)):
            timings = tuple(replace(timing, earlier_run=True) for timing in earlier.timings.values())
            submitted = replace(submitted, timings=timings)
        return ProfiledJob(submission, submitted)

    def _as_submitted(self, submission: Submission) -> Job:
        """The job as a policy first sees it. Its id only tells it apart: no policy reads anything into it."""
        app, setup = submission.application, self._setup
        job = Job(
            submission.name,
            submission.tenant,
            submitted_at_s=submission.time_s,
            min_workers=submission.gpus,
            max_workers=submission.gpus,
            worker=Resources(gpus=1),
            elastic=False,
            costs=setup.costs,
            min_worker_batch=app.worker_batches[0],
            discounts_samples=True,
        )
        if submission.shards > 1:
            job = replace(job, sharded=True, per_block=submission.shards, elastic=True)
        if not (self._policy.chooses_sizes and app.scales):
            return job
        bounds = (app.base_batch, app.max_batch) if self._adapts else None
        most = (app.max_batch if bounds else submission.batch) // app.worker_batches[0]
        most = max(job.stride, job.usable(min(most, app.max_gpus)))
        return replace(job, elastic=True, min_workers=job.stride, max_workers=most, batch_bounds=bounds)

    def _decide(self, now_s: float) -> None:
        while True:
            policy = self._policy_at(now_s)
            _, placed = policy.lay_out()
            starting = [job for job in self._backlog.front() if placed[job.submitted.id].start]
            if not self._backlog.deepen(starting):
                break
        for waited in starting:
            self._backlog.remove(waited)
            self._active[waited.submitted.id] = waited
        self._moved = False
        for reported in policy.snapshot.jobs:
            if job := self._active.get(reported.id):
                self._moved |= job.move(placed[reported.id], now_s)
                if isinstance(job, ProfiledJob) and reported.batch_bounds:
                    job.use_batch(policy.batch(reported, job.workers))
        self._fill_backlog()
        self._short = self._below_guarantee()

    def _policy_at(self, now_s: float) -> Policy:
        # Policies break ties by the order of the snapshot, which must not depend on what is hidden.
        jobs = sorted((job.report(now_s) for job in self._shown()), key=lambda job: self._places[job.id])
        snapshot = Snapshot(now_s, tuple(self._nodes.values()), tuple(jobs), self._tenants)
        if self._policy is OptimusOracle:
            return OptimusOracle(snapshot, self._true_time_left_s)
        return self._policy(snapshot)

    def _shown(self) -> list[SimulatedJob]:
        return [*self._active.values(), *self._backlog.front()]

    def _below_guarantee(self) -> set[str]:
        left = {tenant.id: tenant.guarantee.gpus or 0 for tenant in self._tenants}
        lacks: dict[str, float] = {}  # The fewest more GPUs that one of the tenant's jobs could use.
        for job in self._shown():
            if (tenant := job.submitted.tenant) in left:
                left[tenant] -= job.workers
                if not job.workers:
                    lacks[tenant] = min(lacks.get(tenant, math.inf), job.submitted.min_workers)
        return {tenant for tenant, gpus in lacks.items() if gpus <= left[tenant]}

    def _true_time_left_s(self, job: Job, gpus: int) -> float:
        simulated = self._result.jobs[self._places[job.id]]
        epoch = len(simulated.epoch_ended_at_s)
        app, batch = simulated.submission.application, simulated.submission.batch
        iteration = app.run_at(batch).iteration
        steps = float(iteration[-1] - iteration[epoch]) or 1.0
        step = app.global_step(packed(gpus, self._setup.gpus_per_node), batch, always_split=True)
        return steps * step.step_s


def _next_power_of_4(seconds: float) -> float:
    return float(4 ** ((int(seconds).bit_length() + 1) // 2))
