"""When a job saves, and the life of each checkpoint from the order to the manifest."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from shoal.events import SAVED
from shoal.protocol.messages import Restored, Save, SaveBest, Saved
from shoal.protocol.progress import Progress, SiteOrder, Verdicts
from shoal.service.coordinator.block import BlockHandle
from shoal.service.coordinator.boundary.best_weights import BestWeights
from shoal.service.coordinator.control import AttemptSettings, Damaged, Event
from shoal.service.coordinator.events import EventRecorder
from shoal.service.coordinator.outbox import Outbox
from shoal.service.coordinator.state import TrainingState
from shoal.storage.checkpoints import FORMAT, FrozenPart, Manifest, checkpoint_name

_ASSUMED_UPTIME_S = 3600
_SHORTEST_S, _LONGEST_S = 30, 1800
_LONGEST_RETRY_S = 30

Seal = Callable[[Manifest], None]
"""Starts to store a manifest, which must lead to a call of `note_sealed`."""


def young_daly_s(cost_s: float, uptime_s: float, failures: int) -> float:
    """The interval that balances time spent saving against work lost: √(2 · cost · time between failures).

    One failure an hour is assumed at first, and gives way to what is seen.
    """
    between_failures_s = (uptime_s + _ASSUMED_UPTIME_S) / (failures + 1)
    return min(max(math.sqrt(2 * cost_s * between_failures_s), _SHORTEST_S), _LONGEST_S)


@dataclass
class _PendingCheckpoint:
    manifest: Manifest
    """It lacks the size and the checksums until the files are saved."""
    writer: BlockHandle
    order: Save | SaveBest
    saved: Saved | None = None


class CheckpointSaver:
    """Has the leader write one checkpoint at a time."""

    def __init__(self, settings: AttemptSettings, outbox: Outbox, events: EventRecorder, seal: Seal) -> None:
        self._settings = settings
        self._clock = outbox.clock
        self._outbox = outbox
        self._events = events
        self._seal = seal
        self._started_at = self._saved_at = outbox.clock()
        self._number = 0
        self._cost_s = 0.0
        self._failures = 0
        self._pending: _PendingCheckpoint | None = None
        self._latest: tuple[Progress, Verdicts] | None = None
        self._retry_at = 0.0
        self._errors = 0
        self.best = BestWeights(settings.spec.checkpoints.best, settings.best_value)
        self.newest = settings.newest_checkpoint
        self.error: str | None = None

    @property
    def may_exist(self) -> bool:
        """Whether storage may hold a checkpoint of this job."""
        return self._settings.attempt > 1 or self._number > 0 or self.newest is not None

    @property
    def busy(self) -> bool:
        return self._pending is not None

    @property
    def can_save(self) -> bool:
        return not self.busy and self._clock() >= self._retry_at

    @property
    def due(self) -> bool:
        now = self._clock()
        every_s = self._settings.spec.checkpoints.every_s
        every_s = every_s or young_daly_s(self._cost_s, now - self._started_at, self._failures)
        return self.can_save and now - self._saved_at >= every_s

    @property
    def held_due(self) -> bool:
        return self.best.held is not None and self.can_save

    def ensure_saved(self, leader: BlockHandle, state: TrainingState, script_exiting: bool) -> bool:
        """Returns whether storage holds the present state and the best weights. If not, orders a save."""
        stored = self._latest == (state.progress(), state.verdicts)
        if self.can_save and not stored:
            manifest = self._order_state(leader, state)
            manifest.resume_from = (self.newest or "") if script_exiting else None
        self.order_held(state)
        return stored and not self.best.unstored

    def secure_best(self, leader: BlockHandle, state: TrainingState) -> bool:
        """Saves an epoch's weights if they are the best, and returns whether training may go on.

        Training waits for an earlier save to finish, but not for an outage to end.
        """
        if state.between_epochs and self.best.claim(state.curves.at(state.ledger.samples)):
            if not self.can_save:
                return self.error is not None
            self._order_state(leader, state)
        return True

    def order_held(self, state: TrainingState) -> None:
        """Saves the best weights that a leader holds, if there are any and storage is free."""
        if (held := self.best.held) and self.can_save:
            progress = Progress(held.epoch, held.report.samples, state.ledger.budget.dataset_size, [])
            self._order(held.leader, SaveBest, progress, Verdicts(), held.report.values)

    def _order_state(self, leader: BlockHandle, state: TrainingState) -> Manifest:
        metrics = state.curves.at(state.ledger.samples)
        manifest = self._order(leader, Save, state.progress(), state.verdicts, metrics)
        if isinstance(state.ledger.budget.order, SiteOrder) or manifest.progress.effective:
            manifest.format = FORMAT
        return manifest

    def _order(
        self,
        writer: BlockHandle,
        kind: type[Save | SaveBest],
        progress: Progress,
        verdicts: Verdicts,
        metrics: dict[str, float],
    ) -> Manifest:
        self._number += 1
        order = kind(checkpoint_name(self._settings.attempt, self._number))
        manifest = Manifest(
            name=order.name,
            created_at=self._clock(),
            progress=progress,
            verdicts=verdicts,
            metrics=metrics,
            size_bytes=0,
            sha256={},
        )
        self._pending, self.best.being_written = _PendingCheckpoint(manifest, writer, order), metrics
        writer.send(order)
        return manifest

    def note_saved(self, saved: Saved) -> None:
        if not self._pending or self._pending.order.name != saved.name:
            return
        if saved.error and saved.refused:
            self.best.forget(self._pending.writer)
            self._end()
            self._events.once("warning", saved.error)
            return
        if saved.error:
            self._fail(saved.error)
            return
        self._pending.saved, manifest = saved, self._pending.manifest
        manifest.size_bytes, manifest.sha256, manifest.shards = saved.size_bytes, saved.sha256, saved.shards
        manifest.format = max(manifest.format, saved.format)
        if saved.frozen is not None:
            manifest.frozen = FrozenPart(tenant=self._settings.spec.tenant, in_weights=saved.frozen)
        if saved.held:  # The leader may have found better weights since the order was sent.
            manifest.progress = replace(manifest.progress, samples=saved.held.samples)
            manifest.metrics = self.best.being_written = saved.held.values
        self._seal(manifest)

    def note_sealed(self, manifest: Manifest, error: str | None) -> None:
        pending, now = self._pending, self._clock()
        assert pending is not None
        assert pending.saved is not None
        if error:
            self._fail(error)
            return
        samples = manifest.progress.samples
        if self.error:
            self._outbox.add(Event(now, "storage", "Storage works again", samples))
        # The whole write counts as the cost: it competes with training although it does not stop it.
        cost_s = now - manifest.created_at
        if isinstance(pending.order, Save):
            self._cost_s, self._saved_at = cost_s, now
            self._latest, self.newest = (manifest.progress, manifest.verdicts), manifest.name
        self._end()
        self.error, self._errors = None, 0
        self.best.note_stored(manifest.metrics)
        self._outbox.add(manifest)
        message = f"{SAVED} {manifest.name} in {cost_s:.2f} s"
        self._outbox.add(Event(now, "checkpoint", message, samples, cost_s=pending.saved.pause_s))

    def note_restored(self, restored: Restored, state: TrainingState) -> None:
        self._latest, self.newest = (state.progress(), state.verdicts), restored.checkpoint
        self._saved_at, self.error = self._clock(), None
        for name in restored.damaged:
            self._outbox.add(Damaged(name))
        for problem in restored.problems:
            self._events.add("checkpoint", problem)

    def note_changed(self) -> None:
        """Notes that the script has run code, and perhaps reported, without the ledger moving."""
        self._latest = None

    def note_failure(self) -> None:
        """Notes that a block has been lost, so it pays to save more often."""
        self._failures += 1

    def note_trouble(self, message: str) -> None:
        if self.error is None:
            self._events.add("storage", message)
        self.error = message

    def forget(self, writer: BlockHandle) -> None:
        """Gives up on what a departed block has yet to store."""
        self.best.forget(writer)
        if self._pending and self._pending.writer is writer and not self._pending.saved:
            self._end()

    def _fail(self, error: str) -> None:
        self._end()
        self._errors += 1
        self._retry_at = self._clock() + min(2 ** min(self._errors - 1, 10), _LONGEST_RETRY_S)
        self.note_trouble(f"A checkpoint could not be saved, and will be retried: {error}")

    def _end(self) -> None:
        self._pending, self.best.being_written = None, {}
