"""Where a search judges its trials. Positions are counted in grace periods."""

from itertools import count

from shoal.search_spec import Search


def next_judged(search: Search, passed: int) -> int:
    """The next rung of a trial that has passed so many periods."""
    if search.early_stopping == "asha":
        return next(rung for power in count() if (rung := int(search.reduction_factor**power)) > passed)
    return next_kept(passed)


def next_kept(periods: int) -> int:
    """Past a hundred periods results are thinned, so that a short period does not keep every point."""
    return periods * 101 // 100 + 1
