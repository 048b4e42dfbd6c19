"""A search's place among its tenant's jobs: it counts as one of them, and its trials share what it gets."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from shoal.schedulers import Job, Resources, Snapshot
from shoal.search_spec import Search

_MOST_BY_DEFAULT = 16

Predictions = Mapping[str, float | None]
"""For each open trial of a search, by job id: its predicted final value, signed so that higher is better."""


def max_open_trials(
    search: Search, trial: Job, situation: Snapshot, other_jobs: Collection[Job], searches: int
) -> int:
    """How many trials may be open, given the tenant's other jobs and its number of running `searches`."""
    pools = [pool for pool in situation.pools if trial.accepts(pool)]
    nodes = [node for node in situation.nodes if trial.accepts(node) and node.pool is None]
    room = sum(node.capacity.fits(trial.worker) for node in nodes)
    room += sum(pool.capacity.fits(trial.worker) * pool.max_nodes for pool in pools)
    ceiling = next(tenant.ceiling for tenant in situation.tenants if tenant.id == trial.tenant)
    room = min(room, ceiling.left(Resources()).fits(trial.worker))

    demands = [
        Resources().plus(job.worker, job.most_workers).fits(trial.worker)
        for job in other_jobs
        if job.priority >= trial.priority
    ]
    demands = [demand for demand in demands if demand]
    share = max((room - sum(demands)) // searches, room // (searches + len(demands)))
    fitting = share // trial.min_workers
    # With nobody to get in the way of, one more waits in the queue, ready for the next block to be freed.
    fitting += not demands and searches == 1
    return max(1, min(fitting, search.parallel or _MOST_BY_DEFAULT))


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
    for predictions in searches:
        weights = _weights({job_id: score for job_id, score in predictions.items() if job_id in jobs})
        trials = sorted((jobs[job_id] for job_id in weights), key=lambda trial: -weights[trial.id])
        rivals = [job for job in waiting if job.id not in predictions]
        # One trial keeps its place in the queue, as an ordinary job would.
        senior = next((one for one in trials if one.blocks and _is_oldest(one, _peers(one, rivals))), None)
        for trial in trials:
            stays = trial is senior or (trial.id in unsaved and trial.blocks)
            yields = not stays and bool(_peers(trial, rivals))
            jobs[trial.id] = replace(
                trial, weight=weights[trial.id], priority=trial.priority - yields, gives_way=yields
            )
    return replace(situation, jobs=tuple(jobs.values()))


def _peers(trial: Job, jobs: list[Job]) -> list[Job]:
    return [job for job in jobs if (job.tenant, job.priority) == (trial.tenant, trial.priority)]


def _is_oldest(trial: Job, jobs: list[Job]) -> bool:
    return all(trial.submitted_at_s <= job.submitted_at_s for job in jobs)


def _weights(predictions: Predictions) -> dict[str, float]:
    """Each place in the ranking halves the weight. A trial that has not reported is put in the middle."""
    scores = [score for score in predictions.values() if score is not None]
    places = {
        job_id: max(len(scores) - 1, 0) / 2 if score is None else sum(other > score for other in scores)
        for job_id, score in predictions.items()
    }
    total = sum(0.5**place for place in places.values())
    return {job_id: 0.5**place / total for job_id, place in places.items()}
