"""Opens a checkpoint of either format so that any part of a tensor can be read without the rest."""

import json
import tempfile
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.storage.checkpoints import (
    STATE,
    STATE_INDEX,
    WEIGHTS,
    WEIGHTS_INDEX,
    CheckpointStore,
    Manifest,
    frozen_file,
)
from shoal.storage.shards import (
    Index,
    Piece,
    PieceFiles,
    PieceReader,
    StoredTensor,
    read_index,
    rows_per_band,
)
from shoal.trainers.state.encoding import Tree, from_bytes, frozen_reference
from shoal.trainers.state.safetensors_files import describe, fits_safetensors, torch_shape, torch_type
from shoal.trainers.state.sharded import trees
from shoal.trainers.state.sharded.planning import Box, overlaps


@dataclass(frozen=True, eq=False)
class Unread:
    """A checkpoint's tensor. `source` is in storage, or else is mapped from a file on this node."""

    source: StoredTensor | Tensor
    placements: Any = None
    """Set if it was a DTensor."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape)

    @property
    def checksums(self) -> list[str | None]:
        assert isinstance(self.source, StoredTensor)
        return [piece.sha256 for piece in self.source.pieces]

    def read(self, files: PieceFiles, box: Box) -> Tensor:
        if isinstance(self.source, Tensor):
            return self.source[box.slices].clone(memory_format=torch.contiguous_format)
        tensor, item_bytes = (
            torch.empty(box.sizes, dtype=torch_type(self.source.dtype), device="cpu"),
            self.source.item_bytes,
        )
        if tensor.numel():
            target = tensor.view(-1).view(torch.uint8).numpy().reshape(*box.sizes or (1,), item_bytes)
            for piece, there, here in overlaps(self.source, box):
                _copy(files, piece, there, target[here.slices])
        return tensor


class UnreadWorker(NamedTuple):
    """The state of one worker that is of use only with its layout."""

    layout: str
    own: Tree
    by_hand: dict[str, Unread]
    """Plain tensors that may follow its shards, by `key_of` their paths."""


@dataclass
class UnreadState:
    stages: list[Tree]
    """The state of each of a pipeline's stages. Any other model is one stage."""
    average_updated: bool
    workers: list[UnreadWorker] = field(default_factory=list)


def open_weights(store: CheckpointStore, manifest: Manifest, files: PieceFiles) -> dict[str, Unread]:
    """Of an unsharded checkpoint, only the whole file has a checksum: `check_weights` comes first."""
    index = (
        read_index(store, manifest, WEIGHTS_INDEX) if manifest.sharded else _index_of_file(manifest, files)
    )
    return {name: Unread(tensor) for name, tensor in index.items()}


def check_weights(store: CheckpointStore, manifest: Manifest) -> None:
    if not manifest.sharded:
        deque(store.chunks(manifest, WEIGHTS), maxlen=0)


def open_state(store: CheckpointStore, manifest: Manifest, files: PieceFiles, scratch: Path) -> UnreadState:
    if not manifest.sharded:
        return _open_unsharded(store, manifest, files, scratch)
    indexes = {file: read_index(store, manifest, file) for file in (WEIGHTS_INDEX, STATE_INDEX)}

    def resolve(_path: trees.Path, value: object) -> Unread | None:
        match value:
            case (str(tag), str(file), str(key), placements) if tag == trees.REFERENCE:
                return Unread(indexes[file][key], placements)
        return None

    state = trees.map_leaves(from_bytes(store.get(manifest, STATE)), resolve)
    stages = [worker["stage"] for worker in state["workers"] if worker["stage"]]
    workers = [UnreadWorker(one["layout"], one["own"], one["by_hand"]) for one in state["workers"]]
    return UnreadState(stages, state["average_updated"], workers)


def _open_unsharded(
    store: CheckpointStore, manifest: Manifest, files: PieceFiles, scratch: Path
) -> UnreadState:
    with tempfile.NamedTemporaryFile(dir=scratch) as copy:  # The mapping outlives the file's name.
        copy.writelines(store.chunks(manifest, STATE))
        copy.flush()
        mapped = torch.load(copy.name, map_location="cpu", weights_only=True, mmap=True)

    def resolve(_path: trees.Path, value: Any) -> Unread | None:
        if reference := frozen_reference(value):
            checksum, dtype, shape = reference
            return Unread(
                describe(dtype, shape, [Piece(frozen_file(checksum), 0, *Box.whole(shape), checksum)])
            )
        return Unread(value) if fits_safetensors(value) else None

    tree, weights = trees.map_leaves(mapped, resolve), open_weights(store, manifest, files)
    # Where the weights' file holds an average, the state has the weights that were being trained.
    average_updated = not weights.keys().isdisjoint(tree["model"])
    tree["model"] = weights | tree["model"]
    trees.key_optimizers_by_name(tree)
    return UnreadState([tree], average_updated)


def _index_of_file(manifest: Manifest, files: PieceFiles) -> Index:
    file, frozen, cut_out = manifest.stored_as(WEIGHTS), {}, 0
    read = partial(files.read, file)
    header_size = int.from_bytes(read(0, 8), "little")
    header = json.loads(read(8, header_size))
    header.pop("__metadata__", None)
    for checksum, size in manifest.frozen.in_weights if manifest.frozen else ():
        frozen[cut_out, cut_out + size], cut_out = frozen_file(checksum), cut_out + size
    index = {}
    for name, entry in header.items():
        dtype, (start, end) = torch_type(entry["dtype"]), entry["data_offsets"]
        shape = torch_shape(dtype, entry["shape"])
        place = (
            (frozen[start, end], 0) if (start, end) in frozen else (file, 8 + header_size + start - cut_out)
        )
        index[name] = describe(dtype, shape, [Piece(place[0], place[1], *Box.whole(shape), None)])
    return index


def _copy(files: PieceFiles, piece: Piece, part: Box, target: Any) -> None:
    """Fills the target with a part of a piece. A piece that has a checksum is read whole, to check it."""
    wanted, *across = part.slices or (slice(0, 1),)
    item_bytes = target.shape[-1]
    first, last = (0, (piece.sizes or (1,))[0]) if piece.sha256 else (wanted.start, wanted.stop)
    reader, step = PieceReader(files, piece, item_bytes, first), rows_per_band(piece.sizes, item_bytes)
    for top in range(first, last, step):
        band = reader.read(min(step, last - top))
        start, stop = max(top, wanted.start), min(top + len(band), wanted.stop)
        if start < stop:
            target[start - wanted.start : stop - wanted.start] = band[slice(start - top, stop - top), *across]
