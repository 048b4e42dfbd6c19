"""How the command line and the web pages both write names, numbers, times and lines of a log."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime

from shoal.wire import Job, JobState, LogLine

_USUAL_DIGITS = 4
_MOST_DIGITS = 17  # These tell any two floats apart.


def short_id(node: str) -> str:
    """The start of a node's id. Ray's ids have 56 digits, and the first 12 tell nodes apart."""
    return node[:12]


def format_log(line: LogLine) -> str:
    return f"[{line.block}/{line.rank}] {line.text}"


def shortened(text: str, most: int) -> str:
    """Leaves out the middle of a long name, since the names in a series tend to differ at their ends."""
    if len(text) <= most:
        return text
    kept = (most - 1) // 2
    return f"{text[:kept]}…{text[-kept:]}"


def distinct_names(jobs: Sequence[Job], most: int = 48) -> list[str]:
    """A short name for each job, followed by its id if another would be called the same."""
    names = [shortened(job.name, most) for job in jobs]
    uses = Counter(names)
    return [f"{name} ({job.id})" if uses[name] > 1 else name for name, job in zip(names, jobs, strict=True)]


def format_number(value: float, digits: int = _USUAL_DIGITS) -> str:
    """So many digits that matter, but a large count in full. A score just short of 1 is not rounded to it."""
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.{max(0, digits - len(str(int(abs(value)))))}f}"
    while value < 1 and f"{value:.{digits}g}" == "1":
        digits += 1
    return f"{value:.{digits}g}".replace("nan", "NaN")


def format_among(values: Iterable[float]) -> Callable[[float], str]:
    """A `format_number` with as many digits as it takes for these values to look different."""
    different = set(filter(math.isfinite, values))
    for digits in range(_USUAL_DIGITS, _MOST_DIGITS + 1):
        if len({format_number(value, digits) for value in different}) == len(different):
            break
    return lambda value: format_number(value, digits)


def metric_formats(each: Sequence[Mapping[str, float]]) -> dict[str, Callable[[float], str]]:
    """A `format_among` for each metric that any of these has."""
    names = {name for metrics in each for name in metrics}
    return {name: format_among(metrics[name] for metrics in each if name in metrics) for name in names}


def time_left_s(job: Job) -> float | None:
    """The scheduler's estimate, which the job's reason also gives, or else its budget at its present speed.

    The two differ if a stop rule should end the job early, or if its size is about to change.
    """
    if job.state == JobState.RUNNING and job.estimated_finish_at:
        left_s = (job.estimated_finish_at - datetime.now(UTC)).total_seconds()
        if left_s > 0:
            return left_s
    return job.time_left_s
