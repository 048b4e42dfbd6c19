"""Turns a snapshot of a worker's state into a checkpoint's files."""

import tempfile
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from shoal.protocol.messages import Saved
from shoal.protocol.worker_settings import WorkerSettings
from shoal.storage.checkpoints import FORMAT, PLAIN_FORMAT, STATE, WEIGHTS, WEIGHTS_PART, CheckpointStore
from shoal.storage.frozen import FrozenStore
from shoal.storage.stores import Storage
from shoal.trainers.state.encoding import Tree, encode, stored_apart
from shoal.trainers.state.frozen import FrozenCopy, ensure_stored
from shoal.trainers.state.safetensors_files import PartWriter, fits_safetensors, write_whole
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
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._parts = PartWriter()

    def write(self, saved: Saved, snapshot: Snapshot) -> Saved:
        """Stores the files, and returns `saved` with all that the manifest says about them."""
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
