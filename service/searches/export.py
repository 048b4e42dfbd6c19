"""A search's leaderboard as CSV."""

from shoal import spreadsheet
from shoal.search_space import Space
from shoal.search_spec import SEED
from shoal.search_wire import Search


def to_csv(search: Search) -> str:
    """A row for each trial, the best first."""
    goal, space = search.spec.search, Space(search.spec.search)
    facts = {
        "rank": "rank",
        "trial": "number",
        "job": "id",
        "state": "state",
        "stopped_early": "stopped_early",
    }
    values = {goal.metric: "value"} if goal.metric else {}
    if goal.metric and goal.repeats > 1:
        values |= {f"{goal.metric} mean": "mean", f"{goal.metric} spread": "spread"}
    fields = [*facts.items(), *values.items(), ("samples", "samples"), ("worker_hours", "worker_hours")]
    seed = [SEED] if goal.repeats > 1 else []
    rows = []
    for trial in search.leaderboard:
        cells = space.cells(trial.settings) | trial.settings
        row = [*(getattr(trial, name) for _, name in fields), *map(cells.get, space.columns)]
        rows.append(row + [trial.spec.params.get("seed") for _ in seed])
    return spreadsheet.to_csv([*(title for title, _ in fields), *space.columns, *seed], rows)
