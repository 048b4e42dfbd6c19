"""The positions at which a search judges its trials, counted in grace periods."""

from itertools import count

from shoal.search_spec import Search


def next_judged(search: Search, passed: int) -> int:
    """The next rung of a trial whose latest result, after `passed` periods, did not stop it."""
    if search.early_stopping == "asha":
        return next(rung for power in count() if (rung := int(search.reduction_factor**power)) > passed)
    return next_kept(passed)


def next_kept(periods: int) -> int:
    """The position of the next result to store. Past 100 periods, stored results lie about 1% apart."""
    return periods * 101 // 100 + 1
