"""What the REST API takes and returns for searches, apart from their spec."""

from datetime import datetime

from pydantic import Field

from shoal.search_spec import SearchSpec, Settings, TrialCount, WorkerHours
from shoal.spec import Priority
from shoal.spec_fields import Seconds
from shoal.wire import Job, JobState, NamingPatch, Reply


class Trial(Job):
    """A job that a search has made."""

    number: int = Field(description="From 1, in the order in which they were made.")
    settings: Settings = Field(description="Its value for each key of the space whose `when` it meets.")
    value: float | None = Field(
        description="Its last or best value of the metric, as the search's `rank_by` says. "
        "Null if it is not finite, or the trial failed or was cancelled."
    )
    rank: int | None = Field(description="By `value`, or with repeats by `mean`; 1 is the best.")
    mean: float | None = Field(None, description="With repeats, the mean `value` of its setting's trials.")
    spread: float | None = Field(None, description="With repeats, the standard deviation of those values.")
    predicted: float | None = Field(description="The value that its curve points to, while it trains.")
    stopped_early: str | None = Field(description="Why the search ended it before its last epoch.")


class SearchSummary(Reply):
    """A search as it stands, without its trials."""

    id: str
    name: str
    tenant: str
    owner: str | None = Field(None, description="Who submitted it.")
    state: JobState
    reason: str
    trials_ended: int
    trials_wanted: int
    best: Trial | None = Field(description="The best trial so far. Submit its `spec` to run it again.")
    best_checkpoint: str | None = Field(description="The checkpoint that has the best trial's value.")
    worker_hours: float
    submitted_at: datetime
    finished_at: datetime | None
    spec: SearchSpec


class Search(SearchSummary):
    """A search as it stands."""

    trials: list[Trial] = Field(description="The trials, in the order of their numbers.")

    @property
    def leaderboard(self) -> list[Trial]:
        """The trials, the best first and those without a value last."""
        score = self.spec.search.score
        return sorted(
            self.trials, key=lambda one: (not one.rank, one.rank, -score(one.value or 0), one.number)
        )


class SearchPatch(NamingPatch):
    """A name, labels, a priority or new totals. A null lifts any budget but `trials`."""

    trials: TrialCount | None = None
    worker_hours: WorkerHours | None = None
    time_s: Seconds | None = None
    target: float | None = None
    priority: Priority | None = Field(None, description="For the open trials, and those still to come.")
