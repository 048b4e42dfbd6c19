"""A worker's half of checkpoints: snapshot to memory, write in the background, and restore."""

import math
import queue
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from shoal.protocol import divergence
from shoal.protocol import messages as m
from shoal.protocol.progress import Budget
from shoal.protocol.worker_settings import WorkerSettings
from shoal.storage.checkpoints import STATE, WEIGHTS, CheckpointStore, DamagedCheckpoint
from shoal.storage.stores import Storage
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.state import restoring
from shoal.trainers.state.encoding import Tree, encode
from shoal.trainers.state.worker_state import WorkerState

_RETRY_S = 2.0


class Checkpointer:
    def __init__(self, state: WorkerState, settings: WorkerSettings, coordinator: CoordinatorClient) -> None:
        self._state = state
        self._settings = settings
        self._coordinator = coordinator
        self._copies: dict[str, Tensor] = {}
        self._snapshots: queue.SimpleQueue[tuple[m.Saved, Tree]] = queue.SimpleQueue()
        self._parameters = state.weights.parameter_names()
        self._masks = set(self._not_finite(state.weights.state_dict()))
        """The names of the tensors that the script itself has filled with infinities."""
        self._held: tuple[m.Report, Tree] | None = None
        self.best_score: float | None = None
        """The job's best score, as of the last round."""
        threading.Thread(target=self._write_snapshots, name="checkpoints", daemon=True).start()

    def save(self, name: str, started: float) -> None:
        """Pauses training only to copy the state. No save is ordered while another is being written."""
        tree = self._state.capture(self._copy)
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
        self._snapshots.put((m.Saved(name, pause_s=time.monotonic() - started), tree))

    def hold_if_best(self, report: m.Report) -> bool:
        """Copies weights that are the best so far: mid-epoch they change before the coordinator can ask."""
        goal = self._coordinator.welcome.best
        if goal is None or not math.isfinite(value := report.values.get(goal.metric, math.nan)):
            return False
        rivals = [self.best_score, self._held and goal.score(self._held[0].values[goal.metric])]
        if any(isinstance(rival, float) and goal.score(value) <= rival for rival in rivals):
            return False
        weights = encode(self._state.weights.state_dict(), "model", lambda _, tensor: _fresh_copy(tensor))
        self._held = report, {"model": weights}
        return True

    def save_held(self, name: str) -> None:
        assert self._held is not None
        report, tree = self._held
        self._snapshots.put((m.Saved(name, held=report), tree))

    def restore(self, order: m.Restore, budget: Budget) -> tuple[m.Restored, Tree | None]:
        """Waits for an outage of storage to end, because starting afresh would lose the job's work."""
        while True:
            try:
                restored, tree = m.Restored(), None
                if order.from_storage:
                    store = self._store(self._settings.job_id)
                    restored, tree = restoring.newest_intact(store, order, budget)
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

    def _store(self, job_id: str) -> CheckpointStore:
        return CheckpointStore(Storage(self._settings.storage), job_id)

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
            saved, tree = self._snapshots.get()
            try:
                saved = self._write(saved, tree)
            except Exception as error:  # Without an answer the job would wait for ever.
                saved = replace(saved, error=str(error) or repr(error))
            self._coordinator.send(saved)

    def _write(self, saved: m.Saved, tree: Tree) -> m.Saved:
        if diverged := [name for name in self._not_finite(tree["model"]) if name not in self._masks]:
            return replace(saved, error=divergence.in_weights(diverged[0]), diverged=True)
        weights = {
            name: value
            for name, value in tree["model"].items()
            if isinstance(value, Tensor) and value.layout == torch.strided and _fits_safetensors(value.dtype)
        }
        rest = tree | {"model": {name: value for name, value in tree["model"].items() if name not in weights}}
        store = self._store(self._settings.job_id)
        with tempfile.TemporaryDirectory(dir=self._settings.block_dir) as folder:
            safetensors.torch.save_file(weights, Path(folder, WEIGHTS), metadata={"format": "pt"})
            if not saved.held:
                torch.save(rest, Path(folder, STATE))
            files = sorted(Path(folder).iterdir())
            checksums = {file.name: store.put(saved.name, file) for file in files}
            return replace(saved, size_bytes=sum(file.stat().st_size for file in files), sha256=checksums)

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


@cache
def _fits_safetensors(dtype: torch.dtype) -> bool:
    """safetensors cannot hold some types, such as complex128, and has no list of those that it can."""
    try:
        safetensors.torch.load(safetensors.torch.save({"probe": torch.empty(1, dtype=dtype)}))
    except Exception:
        return False
    return True
