"""A search's place among its user's jobs: it counts as one of them, and its trials share what it gets."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from shoal.schedulers import Holdings, Job, Resources, Snapshot
from shoal.schedulers.resources import ROUNDING
from shoal.search_spec import Search

_MOST_BY_DEFAULT = 16

Predictions = Mapping[str, float | None]
"""For each open trial of a search, by job id: its predicted final value, signed so that higher is better."""


def max_open_trials(
    search: Search, trial: Job, situation: Snapshot, other_jobs: Collection[Job], searches: Mapping[str, int]
) -> int:
    """How many trials may be open, given the tenant's other jobs and its running `searches` by user."""
    pools = [pool for pool in situation.pools if trial.accepts(pool)]
    nodes = [node for node in situation.nodes if trial.accepts(node) and node.pool is None]
    worker = trial.worker
    if trial.shares_gpu:  # What its trials leave over on one GPU is of no use on another.
        worker = worker._replace(gpus=1 / Resources(gpus=1).fits(Resources(gpus=worker.gpus)))
    room = sum(node.capacity.fits(worker) for node in nodes)
    room += sum(pool.capacity.fits(worker) * pool.max_nodes for pool in pools)
    ceilings = Holdings({tenant.id: tenant for tenant in situation.tenants})
    room, most_for_a_user = min(room, ceilings.allowed_by_tenant(trial)), ceilings.allowed_by_user(trial)

    demands = defaultdict(list, {user: [room] for user in searches if user != trial.user})
    for job in other_jobs:
        demand = Resources().plus(job.worker, job.most_workers).fits(trial.worker)
        if demand and job.priority >= trial.priority:
            demands[job.user].append(demand)
    own_demands, own_searches = demands.pop(trial.user, []), searches.get(trial.user, 1)
    of_other_users = [min(sum(theirs), most_for_a_user) for theirs in demands.values()]
    share = _share(min(_share(room, 1, of_other_users), most_for_a_user), own_searches, own_demands)
    fitting = share // trial.min_workers
    # With nobody to get in the way of, one more waits in the queue, ready for the next block to be freed.
    fitting += not (of_other_users or own_demands) and own_searches == 1
    return max(1, min(fitting, search.parallel or _MOST_BY_DEFAULT))


def _share(room: int, takers: int, demands: list[int]) -> int:
    """For each of the takers: what the others' demands leave, or an equal part if that is more."""
    return max((room - sum(demands)) // takers, room // (takers + len(demands)))


def weigh(situation: Snapshot, searches: Collection[Predictions], unsaved: Collection[str]) -> Snapshot:
    """Gives each search's trials a weight of 1 between them, and has them make way for a job that waits.

    Those with the `unsaved` ids have no checkpoint to go on from, so they keep the workers that they have.
    """
    jobs = {job.id: job for job in situation.jobs}
    # A search that has a trial running is not waiting, however many more it has.
    served = {
        job_id
        for predictions in searches
        if any(jobs[one].blocks for one in predictions if one in jobs)
        for job_id in predictions
    }
    waiting = [job for job in situation.jobs if not job.blocks and job.id not in served]
    balance = _Balance(situation)
    for predictions in searches:
        weights = _weights({job_id: score for job_id, score in predictions.items() if job_id in jobs})
        trials = sorted((jobs[job_id] for job_id in weights), key=lambda trial: -weights[trial.id])
        rivals = [job for job in waiting if job.id not in predictions]
        # One trial keeps its place in the queue, as an ordinary job would.
        senior = next((one for one in trials if one.blocks and _is_oldest(one, _peers(one, rivals))), None)
        for trial in reversed(trials):
            stays = trial is senior or (trial.id in unsaved and trial.blocks)
            yields = not stays and balance.takes_from(trial, _peers(trial, rivals))
            jobs[trial.id] = replace(
                trial, weight=weights[trial.id], priority=trial.priority - yields, gives_way=yields
            )
    return replace(situation, jobs=tuple(jobs.values()))


class _Balance:
    """Picks the trials that make way, so that one user's long queue does not empty another's search."""

    def __init__(self, situation: Snapshot) -> None:
        self._capacity, self._holdings = situation.capacity, Holdings(situation.tenants_by_id)
        for job in situation.jobs:
            self._holdings.add(job, job.workers)
        self._given_up: dict[tuple[str, str], float] = defaultdict(float)  # Shares, by tenant and user.

    def takes_from(self, trial: Job, waiting: list[Job]) -> bool:
        """Whether the trial makes way for any of these jobs. Ask about the least promising trial first."""
        own = [job for job in waiting if job.user == trial.user]
        others = [
            job
            for job in waiting
            if job.user != trial.user and self._holdings.allowed_by_user(job) >= job.min_workers
        ]
        if not others:
            return bool(own)
        neediest = min(others, key=self._held)
        lead = self._held(trial) - self._held(neediest)
        if not trial.blocks:
            return bool(own) or lead > 0

        # Its user's next job gets room, and so does a user who has none. Beyond that, the two are levelled.
        first = own[:1] if self._held(neediest) else [*own[:1], neediest]
        needed = sum(self._share(job, job.min_workers) for job in first)
        before = self._given_up[trial.tenant, trial.user]
        after = before + self._share(trial, trial.workers)
        if makes_way := before < needed - ROUNDING or 2 * after <= lead + ROUNDING:
            self._given_up[trial.tenant, trial.user] = after
        return makes_way

    def _held(self, job: Job) -> float:
        return self._holdings.of_user(job).dominant_share(self._capacity)

    def _share(self, job: Job, workers: int) -> float:
        return workers * job.worker.dominant_share(self._capacity)


def _peers(trial: Job, jobs: list[Job]) -> list[Job]:
    return [job for job in jobs if (job.tenant, job.priority) == (trial.tenant, trial.priority)]


def _is_oldest(trial: Job, jobs: list[Job]) -> bool:
    return all(trial.submitted_at_s <= job.submitted_at_s for job in jobs if job.user == trial.user)


def _weights(predictions: Predictions) -> dict[str, float]:
    """Each place in the ranking halves the weight. A trial that has not reported is put in the middle."""
    scores = [score for score in predictions.values() if score is not None]
    places = {
        job_id: max(len(scores) - 1, 0) / 2 if score is None else sum(other > score for other in scores)
        for job_id, score in predictions.items()
    }
    total = sum(0.5**place for place in places.values())
    return {job_id: 0.5**place / total for job_id, place in places.items()}
