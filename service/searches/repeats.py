"""What a driver is told of a search's trials. To Tune, the repeats of one setting are a single trial."""

import math
from bisect import bisect_left
from itertools import groupby

from shoal.search_spec import Search
from shoal.service.searches.trials import Trial
from shoal.service.tuning.protocol import Result, SearchUpdate, TrialRecord


def driver_update(goal: Search, trials: list[Trial], max_open_trials: int) -> SearchUpdate:
    """`trials` are in order, and include all the repeats that have been made of each of their settings."""
    by_setting = groupby(trials, lambda trial: goal.setting_of(trial.row.number))
    records = [_merged(goal, number, list(repeats)) for number, repeats in by_setting]
    open_trials = [trial.row.number for trial in trials if not trial.row.ended]
    room = math.ceil((max_open_trials - len(open_trials)) / goal.repeats)
    return SearchUpdate(goal, len(set(map(goal.setting_of, open_trials))) + room, records)


def _merged(goal: Search, number: int, repeats: list[Trial]) -> TrialRecord:
    records = [trial.record(goal) for trial in repeats]
    if len(records) < goal.repeats:
        return TrialRecord(number, records[0].settings, [], None, over=False)
    values = [record.value for record in records if record.value is not None]
    # A repeat that has crashed says nothing more about its setting, and must not hold up the verdict.
    judged = [record for trial, record in zip(repeats, records, strict=True) if not trial.crashed]
    return TrialRecord(
        number,
        records[0].settings,
        records[0].results if len(records) == 1 else _mean_results(judged),
        _mean(values) if len(values) == len(records) else None,
        over=all(record.over for record in records),
        diverged=any(record.diverged for record in records),
    )


def _mean_results(records: list[TrialRecord]) -> list[Result]:
    """The mean at each position that all the repeats have reached. One that is over keeps its last value."""
    reach = min(
        (one.results[-1].periods if one.results else 0 for one in records if not one.over), default=None
    )
    curves = [one for one in records if one.results]
    means = []
    for periods in sorted({result.periods for one in curves for result in one.results}):
        if reach is not None and periods > reach:
            break
        there = [_result_at(one, periods) for one in curves]
        order, samples = max(one.order for one in there), max(one.samples for one in there)
        means.append(Result(order, periods, samples, _mean([one.value for one in there])))
    return means


def _result_at(record: TrialRecord, periods: int) -> Result:
    index = bisect_left(record.results, periods, key=lambda result: result.periods)
    if index < len(record.results):
        return record.results[index]
    return record.results[-1]._replace(value=math.nan) if record.diverged else record.results[-1]


def _mean(values: list[float]) -> float:
    return sum(value / len(values) for value in values)
