"""A worker's half of saving checkpoints: snapshot to memory, and write in the background."""

import math
import queue
import threading
import time
from dataclasses import replace

import torch

from shoal.protocol import messages as m
from shoal.protocol.worker_settings import WorkerSettings
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.state.peers import Block, Peers
from shoal.trainers.state.restoring import CheckpointReader
from shoal.trainers.state.sharded.writing import ShardWriter
from shoal.trainers.state.snapshots import HostCopies, Write
from shoal.trainers.state.worker_state import WorkerState
from shoal.trainers.state.writing import CheckpointWriter

_REPORTS_DIFFER = (
    "checkpoints.best leaves out values of {metric} from the middle of an epoch, because the block's workers "
    "did not all report the same. Each holds only a part of the model, so each must report the value. "
    "After an epoch's batches, the leader's report is enough."
)


class Checkpointer:
    """A block's first worker saves for it. In a sharded block all do, and the first answers for them."""

    def __init__(
        self, state: WorkerState, settings: WorkerSettings, coordinator: CoordinatorClient, block: Block
    ) -> None:
        self._coordinator = coordinator
        self._peers = peers = Peers(block, "saving")
        self._writer = (
            ShardWriter(state, settings, peers) if block.sharded else CheckpointWriter(state, settings)
        )
        self.reader = CheckpointReader(state, settings, coordinator, block)
        self.saves = block.sharded or block.rank == 0
        self._copies = HostCopies(reuse=True)
        self._snapshots: queue.SimpleQueue[tuple[m.Saved, Write | None]] = queue.SimpleQueue()
        self._held: tuple[m.Report, Write] | None = None
        self._reports_differ = False
        self.best_score: float | None = None
        """The job's best score, as of the last round."""
        threading.Thread(target=self._write_snapshots, name="checkpoints", daemon=True).start()

    def save(self, name: str, started: float) -> None:
        """Pauses training only to copy the state. No save is ordered while another is being written."""
        write = self._writer.snapshot(self._copies, whole=True)
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
        self._snapshots.put((m.Saved(name, pause_s=time.monotonic() - started), write))

    def hold_if_best(self, report: m.Report) -> bool:
        """Copies weights that are the best so far: mid-epoch they change before the coordinator can ask.

        A script may report on one worker only, so this cannot wait for the block's others.
        """
        goal = self._coordinator.welcome.best
        if goal is None or not self.saves or self._reports_differ:
            return False
        if not math.isfinite(value := report.values.get(goal.metric, math.nan)):
            return False
        rivals = [self.best_score, self._held and goal.score(self._held[0].values[goal.metric])]
        if any(isinstance(rival, float) and goal.score(value) <= rival for rival in rivals):
            return False
        self._held = report, self._writer.snapshot(HostCopies(reuse=False), whole=False)
        return self._peers.rank == 0

    def save_held(self, name: str) -> None:
        report, write = self._held or (None, None)
        self._snapshots.put((m.Saved(name, held=report), write))

    def _write_snapshots(self) -> None:
        while True:
            saved, write = self._snapshots.get()
            try:
                if self._peers_hold_the_same(saved.held) and write:
                    saved = write(saved)
                else:
                    saved = self._refuse_held(saved)
            except Exception as error:  # Without an answer the job would wait for ever.
                saved = replace(saved, error=str(error) or repr(error))
            except SystemExit:  # It would end only this thread.
                saved = replace(saved, error="the block's workers cannot reach each other")
            if self._peers.rank == 0:
                self._coordinator.send(saved)

    def _peers_hold_the_same(self, held: m.Report | None) -> bool:
        goal = self._coordinator.welcome.best
        own = (held.samples, held.values[goal.metric]) if held and goal else None
        return len(set(self._peers.each(lambda: own))) == 1

    def _refuse_held(self, saved: m.Saved) -> m.Saved:
        """The parts that the workers hold are from different steps, and together are no model."""
        goal = self._coordinator.welcome.best
        assert goal is not None
        self._reports_differ = True
        return replace(saved, error=_REPORTS_DIFFER.format(metric=goal.metric), refused=True)
