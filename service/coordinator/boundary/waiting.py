"""Decides whether a job has the workers to train, and keeps why it is not training and since when."""

from collections.abc import Iterable

from shoal.service.coordinator.block import BlockHandle
from shoal.service.coordinator.events import EventRecorder
from shoal.service.coordinator.outbox import Clock
from shoal.service.coordinator.rounds.pacing import Pacing
from shoal.service.coordinator.rounds.transaction import Rounds
from shoal.spec import Federated
from shoal.text import counted

_GATHER_S = 5.0
"""How long the first round waits for blocks whose scripts have started but are not ready."""


class WorkerWait:
    def __init__(
        self, rounds: Rounds, pacing: Pacing, events: EventRecorder, clock: Clock, federated: Federated | None
    ) -> None:
        self._sites = federated.sites if federated else []
        self._rounds = rounds
        self._pacing = pacing
        self._events = events
        self._clock = clock
        self.reason: str | None = None
        """What holds up the members, for the job's status."""
        self.since: float | None = clock()
        """The time since which the job has lacked the workers to train."""
        self._restored_at = clock()

    def note_no_members(self) -> None:
        self.reason, self.since = None, self._clock()

    def note_restored(self) -> None:
        self.since = self._restored_at = self._clock()

    def note_training(self) -> None:
        self.reason = self.since = None

    def short_of_workers(self, minimum: int) -> bool:
        """A minimum that is raised during training applies only once it has been reached."""
        if self._sites:
            return bool(self._vacant_sites())
        workers = self._rounds.membership.workers
        if minimum <= max(workers, self._pacing.min_workers) or not self._rounds.dealt:
            self._pacing.min_workers = minimum
        return workers < self._pacing.min_workers

    def wait_for_minimum(self) -> None:
        workers = counted(self._rounds.membership.workers, "worker")
        reason = f"waiting with {workers} for the minimum of {self._pacing.min_workers}"
        if vacant := self._vacant_sites():
            others = f" and {counted(len(vacant) - 1, 'other')}" if vacant[1:] else ""
            reason = f"waiting for site {vacant[0]}{others}"
        if self._rounds.dealt and reason != self.reason:
            self._events.add("waiting", f"Training is {reason}")
        self.reason, self.since = reason, self.since or self._clock()

    def _vacant_sites(self) -> list[str]:
        held = {block.site.name for block in self._rounds.members if block.site}
        return [site for site in self._sites if site not in held]

    def gathering(self, blocks: dict[str, BlockHandle], required: Iterable[str] | None) -> bool:
        """Whether the first round waits for more blocks: briefly, or without limit if some are `required`."""
        if self._rounds.dealt:
            return False
        starting = any(block.out is None and not block.ready for block in blocks.values())
        if required is not None:
            return starting or not blocks.keys() >= set(required)
        return starting and self._clock() - self._restored_at < _GATHER_S
