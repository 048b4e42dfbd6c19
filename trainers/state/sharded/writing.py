"""Has each worker of a sharded block store its own shards. The first adds what says where they all are."""

import hashlib
import io
import json
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from shoal.protocol import divergence
from shoal.protocol.messages import Saved
from shoal.protocol.worker_settings import WorkerSettings
from shoal.storage.checkpoints import FORMAT, STATE, STATE_INDEX, WEIGHTS_INDEX, CheckpointStore, shard_file
from shoal.storage.shards import INDEX, Index, Piece, safetensors_header
from shoal.storage.stores import Storage
from shoal.trainers.sharding.tensors import is_distributed, local, placement_of
from shoal.trainers.state.encoding import Tree, encode, to_bytes
from shoal.trainers.state.peers import Peers
from shoal.trainers.state.safetensors_files import content_of, describe, fits_safetensors
from shoal.trainers.state.sharded import trees
from shoal.trainers.state.sharded.planning import Box, Offer, assign_writes, own_box
from shoal.trainers.state.snapshots import DivergenceCheck, HostCopies, Write
from shoal.trainers.state.worker_state import WorkerState
from shoal.trainers.step.model_state import memory_of


@dataclass(frozen=True, eq=False)
class _Shard:
    """This worker's part of a tensor, in host memory."""

    content: Tensor
    shape: tuple[int, ...]
    box: Box
    placements: Any = None
    first_rank: int | None = None
    """Of a DTensor's mesh."""


@dataclass(frozen=True)
class _Snapshot:
    trained: Tree
    averaged: Tree
    average_updated: bool
    """In this worker's shards. One whose shards are frozen or empty cannot tell."""
    state: Tree | None
    layout: str


class _Summary(NamedTuple):
    """What a worker tells the others of its snapshot."""

    names: list[str]
    meshes: set[int | None]
    """By their first ranks."""
    average_updated: bool
    pause_s: float


_Shards = dict[str, dict[str, _Shard]]
"""By the file of their index, and then by their key in it."""


class ShardWriter:
    def __init__(self, state: WorkerState, settings: WorkerSettings, peers: Peers) -> None:
        self._state, self._settings, self._peers = state, settings, peers
        self._check = DivergenceCheck(state.weights)
        self._plans: dict[str, tuple[list[dict[str, Offer]], set[str]]] = {}

    def snapshot(self, copies: HostCopies, *, whole: bool) -> Write:
        """Copies this worker's part of the weights that are downloaded and, if `whole`, of all the state."""
        copied: dict[Hashable, tuple[Tensor, Tensor]] = {}

        def keep(path: str, tensor: Tensor) -> object:
            if not fits_safetensors(tensor):
                if is_distributed(tensor):
                    raise TypeError(f"{path} is a DTensor of {tensor.dtype}, which a checkpoint cannot hold")
                return copies.copy(path, tensor)
            tensor = _summed_if_partial(tensor)
            if (memory := memory_of(own := local(tensor))) not in copied:
                copied[memory] = own, copies.copy(path, own)  # While `own` lives, its memory is no other's.
            return _shard_of(tensor, copied[memory][1])

        average, model = self._state.average, self._state.weights.state_dict()
        averaged, updated = (average.tensors(), average.is_updated()) if average else ({}, False)
        state = self._state.capture(keep) if whole else None
        needed = {name: value for name, value in model.items() if not (updated and name in averaged)}
        trained = state["model"] if state else encode(needed, "model", keep)
        if state:
            trees.key_optimizers_by_name(state)
        snapshot = _Snapshot(
            trained, encode(averaged, "average", keep), updated, state, trees.layout_of(model)
        )
        return partial(self._write, snapshot)

    def _write(self, snapshot: _Snapshot, saved: Saved) -> Saved:
        """All that can fail on one worker is inside `peers.each`, or the others would wait for ever."""
        peers, store = self._peers, partial(self._store, saved.name)
        summaries = peers.each(lambda: _summary(snapshot, saved.pause_s))
        updated = any(one.average_updated for one in summaries)
        averaged = snapshot.averaged if updated else {}
        for diverged in peers.each(lambda: self._diverged(snapshot.trained) or self._diverged(averaged)):
            if diverged:
                return replace(saved, error=divergence.in_weights(diverged), diverged=True)
        shards, outline = peers.own(lambda: self._lay_out(snapshot, averaged, summaries))
        offers = peers.each(lambda: {file: _offers(own) for file, own in shards.items()})
        written = peers.each(lambda: (self._write_shards(store, shards, offers), outline))
        if peers.rank:
            return saved
        files = {file: INDEX.dump_json(_joined([own[file][0] for own, _ in written])) for file in shards}
        if snapshot.state:
            whole = {"workers": [outline for _, outline in written], "average_updated": updated}
            files[STATE] = to_bytes(whole).numpy().tobytes()
        for file, content in files.items():
            store(file, [memoryview(content)])
        sizes = {
            shard_file(file, rank): size
            for rank, (own, _) in enumerate(written)
            for file, (_, size) in own.items()
            if size
        }
        return replace(
            saved,
            pause_s=max(one.pause_s for one in summaries),
            size_bytes=sum(sizes.values()) + sum(map(len, files.values())),
            sha256={file: hashlib.sha256(content).hexdigest() for file, content in files.items()},
            format=FORMAT,
            shards=sizes,
        )

    def _diverged(self, weights: Tree) -> str | None:
        contents = {name: one.content if isinstance(one, _Shard) else one for name, one in weights.items()}
        return self._check.first_diverged(contents)

    def _lay_out(
        self, snapshot: _Snapshot, averaged: Tree, summaries: list[_Summary]
    ) -> tuple[_Shards, Tree | None]:
        """Gives each shard its key. Also returns this worker's entry in `STATE`, which refers to the keys."""
        weights = {
            name: one for name, one in (snapshot.trained | averaged).items() if isinstance(one, _Shard)
        }
        if snapshot.state is None:
            return {WEIGHTS_INDEX: weights}, None
        rank, rest = self._peers.rank, {}
        # Workers whose models have the same names are one stage, for which its first worker speaks.
        names = [one.names for one in summaries]
        stage = names.index(names[rank])
        meshes = {mesh for first in set(map(names.index, names)) for mesh in summaries[first].meshes}

        def refer(owner: int, path: trees.Path, value: object) -> object:
            if not isinstance(value, _Shard):
                return None
            if path[0] == "model" and weights.get(str(path[-1])) is value:
                return trees.REFERENCE, WEIGHTS_INDEX, path[-1], value.placements
            owner = owner if value.first_rank is None else value.first_rank
            key = f"{owner}/{trees.key_of(path)}"
            if owner == rank if value.first_rank is None else value.first_rank in meshes:
                rest[key] = value
            return trees.REFERENCE, STATE_INDEX, key, value.placements

        shared = {name: part for name, part in snapshot.state.items() if name != trees.OWN_PART}
        shared = trees.map_leaves(shared, partial(refer, stage))
        own = trees.map_leaves({trees.OWN_PART: snapshot.state[trees.OWN_PART]}, partial(refer, rank))
        by_hand = {
            trees.key_of(path): refer(rank, path, one) for path, one in _sharded_by_hand(snapshot.state)
        }
        outline = {"layout": snapshot.layout, "own": own, "by_hand": by_hand}
        return {WEIGHTS_INDEX: weights, STATE_INDEX: rest}, outline | {
            "stage": shared if rank == stage else None
        }

    def _write_shards(
        self, store: Any, shards: _Shards, offers: list[dict[str, dict[str, Offer]]]
    ) -> dict[str, tuple[Index, int]]:
        """Returns, for each index, this worker's entries and the size of its file."""
        written = {}
        for index_file, own in shards.items():
            keys = self._assigned(index_file, [one[index_file] for one in offers])
            file = shard_file(index_file, self._peers.rank)
            entries, contents = _file_of(file, {key: shard for key, shard in own.items() if key in keys})
            if entries:
                store(file, contents)
            written[index_file] = entries, sum(map(len, contents)) if entries else 0
        return written

    def _assigned(self, index_file: str, offers: list[dict[str, Offer]]) -> set[str]:
        """Planning is slow in a large block, and its result seldom changes from one save to the next."""
        if index_file not in self._plans or self._plans[index_file][0] != offers:
            self._plans[index_file] = offers, assign_writes(offers)[self._peers.rank]
        return self._plans[index_file][1]

    def _store(self, name: str, file: str, contents: list[memoryview]) -> None:
        storage = Storage(self._settings.storage)
        key = CheckpointStore(storage, self._settings.job_id).key(name, file)
        storage.put(key, io.BufferedReader(_Concatenation(contents)))


def _summary(snapshot: _Snapshot, pause_s: float) -> _Summary:
    meshes = {one.first_rank for one in trees.leaves(snapshot.state, _Shard).values()}
    return _Summary(list(snapshot.trained), meshes, snapshot.average_updated, pause_s)


def _sharded_by_hand(state: Tree) -> Iterator[tuple[trees.Path, _Shard]]:
    """Plain tensors that may follow this worker's shards, such as copies of `to_local()`."""
    weights = {name: one for name, one in state["model"].items() if isinstance(one, _Shard)}
    split = {name: one.box.sizes for name, one in weights.items() if one.box.sizes != one.shape}
    shapes = set(split.values())
    for path, one in trees.leaves(state, _Shard).items():
        if one.placements is None and one.shape and path[0] in ("stepper", "registered"):
            of_split_weight = path[0] == "stepper" and trees.model_name_in(path, split)
            if of_split_weight or one.shape in shapes:
                yield path, one


def _summed_if_partial(tensor: Any) -> Any:
    """A DTensor may be a sum that its workers have yet to add up, such as a running loss."""
    if not (is_distributed(tensor) and any(one.is_partial() for one in tensor.placements)):
        return tensor
    return tensor.redistribute(placements=trees.without_partial(tensor.placements))


def _shard_of(tensor: Any, content: Tensor) -> _Shard:
    shape = tuple(tensor.shape)
    if (placement := placement_of(tensor)) is None:
        return _Shard(content, shape, Box.whole(shape))
    return _Shard(
        content, shape, own_box(tensor), placement["placements"], int(tensor.device_mesh.mesh.min())
    )


def _offers(shards: dict[str, _Shard]) -> dict[str, Offer]:
    """An empty shard is left out, unless the whole tensor is empty."""
    return {
        key: Offer(one.content.dtype, one.shape, Box.whole(one.shape) if 0 in one.shape else one.box)
        for key, one in shards.items()
        if one.content.numel() or 0 in one.shape
    }


def _file_of(file: str, shards: dict[str, _Shard]) -> tuple[Index, list[memoryview]]:
    """A safetensors file, laid out as `torch.distributed.checkpoint` does: its entries, and its bytes."""
    offers = dict(sorted(_offers(shards).items(), key=lambda item: -item[1].dtype.itemsize))  # For alignment.
    places = json.dumps({key: {"saved_offsets": offer.box.offsets} for key, offer in offers.items()})
    parts = {key: describe(offer.dtype, offer.box.sizes, []) for key, offer in offers.items()}
    contents = [memoryview(safetensors_header(parts, {"DCP_SHARDING_INFO": places, "DCP_VERSION": "1.0"}))]
    entries, start = {}, len(contents[0])
    for key, (dtype, shape, box) in offers.items():
        contents.append(content := content_of(shards[key].content))
        entries[key] = describe(dtype, shape, [Piece(file, start, *box, hashlib.sha256(content).hexdigest())])
        start += len(content)
    return entries, contents


def _joined(indexes: list[Index]) -> Index:
    whole: Index = {}
    for index in indexes:
        for key, entry in index.items():
            whole.setdefault(key, entry.model_copy(update={"pieces": []})).pieces.extend(entry.pieces)
    return dict(sorted(whole.items(), key=lambda item: -item[1].item_bytes))


class _Concatenation(io.RawIOBase):
    """Reads several buffers as one file, which thus needs no room on the node's disk."""

    def __init__(self, contents: list[memoryview]) -> None:
        self._left = deque(content for content in contents if len(content))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._left:
            return 0
        content = self._left.popleft()
        size = min(len(buffer), len(content))
        buffer[:size] = content[:size]
        if size < len(content):
            self._left.appendleft(content[size:])
        return size
