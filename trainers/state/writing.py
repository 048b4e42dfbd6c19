"""Turns a snapshot of a worker's state into a checkpoint's files."""

import tempfile
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from shoal.protocol import divergence
from shoal.protocol.messages import Saved
from shoal.protocol.worker_settings import WorkerSettings
from shoal.storage.checkpoints import FORMAT, PLAIN_FORMAT, STATE, WEIGHTS, WEIGHTS_PART, CheckpointStore
from shoal.storage.frozen import FrozenStore
from shoal.storage.stores import Storage
from shoal.trainers.state.encoding import Tree, encode, stored_apart
from shoal.trainers.state.frozen import FrozenCopies, FrozenCopy, ensure_stored
from shoal.trainers.state.safetensors_files import PartWriter, fits_safetensors, write_whole
from shoal.trainers.state.snapshots import DivergenceCheck, HostCopies, Write
from shoal.trainers.state.worker_state import WorkerState
from shoal.trainers.step.model_state import memory_of


@dataclass(frozen=True)
class Snapshot:
    """What a checkpoint is to hold, in host memory."""

    weights: Tree
    """The state dict that is downloaded."""
    state: Tree | None
    """The whole state. The best weights from the middle of an epoch have none."""
    frozen: list[FrozenCopy]
    """The tensors, of both, that are stored apart."""

    def frozen_copy(self, value: object) -> FrozenCopy | None:
        return self._by_memory.get(memory_of(value)) if isinstance(value, Tensor) else None

    def is_stored(self, value: object) -> bool:
        """Whether this is a frozen tensor that an earlier save has checked and stored."""
        copy = self.frozen_copy(value)
        return copy is not None and copy.verified is not None

    @cached_property
    def _by_memory(self) -> dict[Hashable, FrozenCopy]:
        return {memory_of(copy.tensor): copy for copy in self.frozen}


class CheckpointWriter:
    def __init__(self, state: WorkerState, settings: WorkerSettings) -> None:
        self._state = state
        self._settings = settings
        self._frozen = FrozenCopies()
        self._check = DivergenceCheck(state.weights)
        self._parts = PartWriter()

    def snapshot(self, copies: HostCopies, *, whole: bool) -> Write:
        """Copies the weights that are to be downloaded and, if `whole`, all of the state."""
        frozen, used = self._frozen.refresh(self._state.frozen()), set()

        def keep(path: str, tensor: Tensor) -> object:
            if (kept := frozen.get(memory_of(tensor))) is None:
                return copies.copy(path, tensor)
            copies.drop(path)
            used.add(kept)
            return kept.tensor

        average = self._state.average
        averaged = average.tensors() if average and average.is_updated() else {}
        if whole:
            state = self._state.capture(keep)
            weights = state["model"] | encode(averaged, "average", keep)
        else:
            state, weights = None, encode(self._state.weights.state_dict() | averaged, "model", keep)
        return partial(self._write_if_finite, Snapshot(weights, state, list(used)))

    def _write_if_finite(self, snapshot: Snapshot, saved: Saved) -> Saved:
        trained = snapshot.state["model"] if snapshot.state else {}
        averaged = {name: value for name, value in snapshot.weights.items() if value is not trained.get(name)}
        for weights in (trained, averaged):
            unchecked = {name: value for name, value in weights.items() if not snapshot.is_stored(value)}
            if diverged := self._check.first_diverged(unchecked):
                return replace(saved, error=divergence.in_weights(diverged), diverged=True)
        return self._write(snapshot, saved)

    def _write(self, snapshot: Snapshot, saved: Saved) -> Saved:
        settings, storage = self._settings, Storage(self._settings.storage)
        if snapshot.frozen:
            frozen = FrozenStore(storage, settings.tenant)
            frozen.refer(settings.job_id, saved.name, {copy.checksum for copy in snapshot.frozen})
            ensure_stored(frozen, snapshot.frozen)
        weights = {name: value for name, value in snapshot.weights.items() if fits_safetensors(value)}
        cut_out = {name: copy for name, value in weights.items() if (copy := snapshot.frozen_copy(value))}
        pieces = [(copy.checksum, copy.tensor.nbytes) for copy in cut_out.values()]
        store, plain, checksums = CheckpointStore(storage, settings.job_id), not snapshot.frozen, {}
        with tempfile.TemporaryDirectory(dir=settings.block_dir) as folder:
            if cut_out:
                own = {name: tensor for name, tensor in weights.items() if name not in cut_out}
                apart = {name: weights[name] for name in cut_out}
                checksums[WEIGHTS] = self._parts.write(own, apart, tuple(pieces), Path(folder, WEIGHTS_PART))
            else:
                write_whole(weights, Path(folder, WEIGHTS))
            if snapshot.state:
                rest = _rest_of_state(snapshot, weights)
                torch.save(rest, Path(folder, STATE))
                # A reader of the plain format would go on training from the average.
                plain = plain and rest["model"].keys().isdisjoint(weights)
            files = sorted(Path(folder).iterdir())
            checksums |= {file.name: store.put(saved.name, file) for file in files}
            size_bytes = sum(file.stat().st_size for file in files)
        checksums.pop(WEIGHTS_PART, None)  # The whole file's checksum covers it.
        return replace(
            saved,
            size_bytes=size_bytes,
            sha256=checksums,
            format=PLAIN_FORMAT if plain else FORMAT,
            frozen=pieces if snapshot.frozen else None,
        )


def _rest_of_state(snapshot: Snapshot, weights: dict[str, Tensor]) -> Tree:
    """The state without the tensors that the weights' file holds, and with references to the frozen ones."""
    assert snapshot.state is not None

    def refer(_path: str, tensor: Tensor) -> object:
        copy = snapshot.frozen_copy(tensor)
        return stored_apart(copy.checksum, tensor) if copy else tensor

    model = snapshot.state["model"]
    own = {name: value for name, value in model.items() if name not in weights or weights[name] is not value}
    rest: Tree = encode(snapshot.state | {"model": own}, "state", refer)
    return rest
