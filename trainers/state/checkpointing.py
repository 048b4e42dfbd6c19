"""A worker's half of checkpoints: snapshot to memory, write in the background, and restore."""

import math
import queue
import threading
import time
from collections.abc import Iterator
from dataclasses import replace

import safetensors.torch
import torch
from torch import Tensor

from shoal.protocol import divergence
from shoal.protocol import messages as m
from shoal.protocol.progress import Budget
from shoal.protocol.worker_settings import WorkerSettings
from shoal.storage.checkpoints import WEIGHTS, CheckpointStore, DamagedCheckpoint
from shoal.storage.frozen import FrozenStore
from shoal.storage.stores import Storage
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.state import restoring
from shoal.trainers.state.encoding import TensorMapper, Tree, encode
from shoal.trainers.state.frozen import FrozenCopies, ensure_stored
from shoal.trainers.state.worker_state import WorkerState
from shoal.trainers.state.writing import CheckpointWriter, Snapshot
from shoal.trainers.step.model_state import memory_of

_RETRY_S = 2.0


class Checkpointer:
    def __init__(self, state: WorkerState, settings: WorkerSettings, coordinator: CoordinatorClient) -> None:
        self._state = state
        self._settings = settings
        self._coordinator = coordinator
        self._copies: dict[str, Tensor] = {}
        self._frozen = FrozenCopies()
        self._writer = CheckpointWriter(settings)
        self._snapshots: queue.SimpleQueue[tuple[m.Saved, Snapshot]] = queue.SimpleQueue()
        self._parameters = state.weights.parameter_names()
        self._masks = set(self._not_finite(state.weights.state_dict()))
        """The names of the tensors that the script itself has filled with infinities."""
        self._held: tuple[m.Report, Snapshot] | None = None
        self.best_score: float | None = None
        """The job's best score, as of the last round."""
        threading.Thread(target=self._write_snapshots, name="checkpoints", daemon=True).start()

    def save(self, name: str, started: float) -> None:
        """Pauses training only to copy the state. No save is ordered while another is being written."""
        snapshot = self._snapshot(self._copy, whole=True)
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
        self._snapshots.put((m.Saved(name, pause_s=time.monotonic() - started), snapshot))

    def hold_if_best(self, report: m.Report) -> bool:
        """Copies weights that are the best so far: mid-epoch they change before the coordinator can ask."""
        goal = self._coordinator.welcome.best
        if goal is None or not math.isfinite(value := report.values.get(goal.metric, math.nan)):
            return False
        rivals = [self.best_score, self._held and goal.score(self._held[0].values[goal.metric])]
        if any(isinstance(rival, float) and goal.score(value) <= rival for rival in rivals):
            return False
        self._held = report, self._snapshot(lambda _, tensor: _fresh_copy(tensor), whole=False)
        return True

    def save_held(self, name: str) -> None:
        assert self._held is not None
        report, snapshot = self._held
        self._snapshots.put((m.Saved(name, held=report), snapshot))

    def restore(self, order: m.Restore, budget: Budget) -> tuple[m.Restored, Tree | None]:
        """Waits for an outage of storage to end, because starting afresh would lose the job's work."""
        while True:
            try:
                restored, tree = m.Restored(), None
                if order.from_storage:
                    store = self._store(self._settings.job_id)
                    restored, tree = restoring.newest_intact(store, order, budget, self._mend)
                if self._settings.start_from and tree is None:
                    self._start_from(*self._settings.start_from)
                return restored, tree
            except OSError as error:
                self._coordinator.send(m.StorageTrouble(f"Waiting to read checkpoints: {error}"))
                time.sleep(_RETRY_S)

    def _start_from(self, job_id: str, name: str) -> None:
        store = self._store(job_id)
        try:
            self._state.weights.load_tensors(safetensors.torch.load(store.get(store.manifest(name), WEIGHTS)))
        except (DamagedCheckpoint, RuntimeError) as error:
            cause = " ".join(str(error).split())
            raise RuntimeError(f"The weights of start_from cannot be used: {cause}") from None
        if self._state.average:
            self._state.average.start_from_model()

    def _mend(self, name: str) -> None:
        store = FrozenStore(Storage(self._settings.storage), self._settings.tenant)
        needed = store.referred_to(self._settings.job_id, name)
        copies = set(FrozenCopies().refresh(self._state.frozen()).values())
        ensure_stored(store, [copy for copy in copies if copy.checksum in needed])

    def _store(self, job_id: str) -> CheckpointStore:
        return CheckpointStore(Storage(self._settings.storage), job_id)

    def _snapshot(self, copy: TensorMapper, *, whole: bool) -> Snapshot:
        """Copies the weights that are to be downloaded and, if `whole`, all of the state."""
        frozen, used = self._frozen.refresh(self._state.frozen()), set()

        def keep(path: str, tensor: Tensor) -> object:
            if (kept := frozen.get(memory_of(tensor))) is None:
                return copy(path, tensor)
            self._copies.pop(path, None)
            used.add(kept)
            return kept.tensor

        average = self._state.average
        averaged = average.tensors() if average and average.is_updated() else {}
        if whole:
            state = self._state.capture(keep)
            weights = state["model"] | encode(averaged, "average", keep)
        else:
            state, weights = None, encode(self._state.weights.state_dict() | averaged, "model", keep)
        return Snapshot(weights, state, list(used))

    def _copy(self, path: str, tensor: Tensor) -> Tensor:
        """Memory is reused from save to save, because fresh pages cost several times the copy itself."""
        if tensor.layout != torch.strided:
            return _fresh_copy(tensor)
        copy = self._copies.get(path)
        if copy is None or (copy.shape, copy.dtype) != (tensor.shape, tensor.dtype):
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
            self._copies[path] = copy
        return copy.copy_(tensor, non_blocking=True)

    def _write_snapshots(self) -> None:
        while True:
            saved, snapshot = self._snapshots.get()
            try:
                saved = self._write(saved, snapshot)
            except Exception as error:  # Without an answer the job would wait for ever.
                saved = replace(saved, error=str(error) or repr(error))
            self._coordinator.send(saved)

    def _write(self, saved: m.Saved, snapshot: Snapshot) -> m.Saved:
        trained = snapshot.state["model"] if snapshot.state else {}
        averaged = {name: value for name, value in snapshot.weights.items() if value is not trained.get(name)}
        for weights in (trained, averaged):
            unchecked = {name: value for name, value in weights.items() if not snapshot.is_stored(value)}
            if diverged := [name for name in self._not_finite(unchecked) if name not in self._masks]:
                return replace(saved, error=divergence.in_weights(diverged[0]), diverged=True)
        return self._writer.write(saved, snapshot)

    def _not_finite(self, weights: Tree) -> Iterator[str]:
        for name, tensor in weights.items():
            if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.element_size() > 1:
                values = tensor.to_dense()
                # Any other buffer may be a mask that the script fills with infinities on the way.
                learnt = name in self._parameters or name.endswith(("running_mean", "running_var"))
                if not values.isfinite().all() if learnt else values.isnan().any():
                    yield name


def _fresh_copy(tensor: Tensor) -> Tensor:
    copy = tensor.to("cpu", copy=True)
    return copy.contiguous() if copy.layout == torch.strided else copy
