"""A search's leaderboard as CSV."""

from shoal import spreadsheet
from shoal.search_wire import Search


def to_csv(search: Search) -> str:
    """A row for each trial, the best first."""
    goal = search.spec.search
    columns = ["rank", "trial", "job", "state", "stopped_early", goal.metric, "samples", "worker_hours"]
    rows = []
    for trial in search.leaderboard:
        facts = [trial.rank, trial.number, trial.id, trial.state, trial.stopped_early, trial.value]
        rows.append(
            [*facts, trial.samples, trial.worker_hours, *(trial.settings[name] for name in goal.space)]
        )
    return spreadsheet.to_csv([*columns, *goal.space], rows)
