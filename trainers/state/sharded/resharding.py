"""Reads a checkpoint into the shards that this worker holds, whatever the shards of those that saved it."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shoal.storage.checkpoints import CheckpointStore, Manifest
from shoal.storage.shards import PieceFiles
from shoal.trainers.sharding.tensors import is_distributed, placement_of
from shoal.trainers.state.encoding import Tree, decode
from shoal.trainers.state.peers import ModelDiffers, Peers
from shoal.trainers.state.sharded import stages, trees
from shoal.trainers.state.sharded.planning import Box, own_box
from shoal.trainers.state.sharded.reading import Unread, UnreadState, check_weights, open_state, open_weights
from shoal.trainers.state.worker_state import WorkerState

_MOMENTUM_LOST = "The outer optimiser's momentum starts afresh, because the model is sharded in another way"


class Resharder:
    """Every one of the peers calls the same methods, and all get the same errors."""

    def __init__(self, state: WorkerState, peers: Peers, scratch: Path) -> None:
        self._state, self._peers, self._scratch = state, peers, scratch

    def read_weights(self, store: CheckpointStore, manifest: Manifest) -> dict[str, Tensor]:
        """This worker's part of the weights that are downloaded."""
        peers, model = self._peers, self._state.weights.state_dict()
        live = {"model": {name: value for name, value in model.items() if isinstance(value, Tensor)}}
        peers.first(lambda: check_weights(store, manifest))
        with PieceFiles(store, manifest) as files:
            saved = peers.own(lambda: open_weights(store, manifest, files))
            self._check_names(saved, live["model"])
            tree = {"model": {name: saved[name] for name in live["model"]}}
            weights: dict[str, Tensor] = peers.own(lambda: _read(tree, live, files))["model"]
        return weights

    def read_state(self, store: CheckpointStore, manifest: Manifest) -> tuple[Tree, list[str]]:
        """This worker's part of the state, and a sentence for anything that could not be carried over."""
        peers, live = self._peers, self._state.capture()
        trees.key_optimizers_by_name(live)
        peers.first(lambda: check_weights(store, manifest))
        with PieceFiles(store, manifest) as files:
            saved = peers.own(lambda: open_state(store, manifest, files, self._scratch))
            self._check_names({name for stage in saved.stages for name in stage["model"]}, live["model"])
            same = peers.each(lambda: trees.layout_of(live["model"])) == [one.layout for one in saved.workers]
            tree = peers.own(lambda: self._own_state(saved, live, files, same_layout=same))
        averagers = [one.own for one in saved.workers] or saved.stages
        lost = not same and any(trees.leaves(own[trees.OWN_PART]["outer"], Unread) for own in averagers)
        return tree, [_MOMENTUM_LOST] if lost else []

    def _own_state(self, saved: UnreadState, live: Tree, files: PieceFiles, *, same_layout: bool) -> Tree:
        tree = stages.state_for(saved.stages, live)
        tree.pop(trees.OWN_PART, None)
        if same_layout:
            _, own, by_hand = saved.workers[self._peers.rank]
            tree = trees.map_leaves(
                tree | own,
                lambda path, one: by_hand.get(trees.key_of(path)) if isinstance(one, Unread) else None,
            )
        else:
            _check_nothing_is_sharded_by_hand(saved)
        tree = _read(tree, live, files)
        trees.key_optimizers_by_index(tree)
        # An average knows its first value by a digest of one worker's shards.
        if (average := self._state.average) and average.name in tree["registered"]:
            contents = None if saved.average_updated else decode(tree["registered"][average.name])
            tree["average"] = average.state_if_first_value_is(contents)
        return tree

    def _check_names(self, saved: Collection[str], own: Collection[str]) -> None:
        names = {name for one in self._peers.each(lambda: list(own)) for name in one}
        if missing := names.difference(saved):
            raise ModelDiffers(f"The model has {min(missing)}, and the checkpoint has nothing of that name")
        if unexpected := set(saved) - names:
            raise ModelDiffers(
                f"The checkpoint has {min(unexpected)}, and the model has nothing of that name"
            )


def _check_nothing_is_sharded_by_hand(saved: UnreadState) -> None:
    first: dict[str, Unread] = {}
    for worker in saved.workers:
        for key, tensor in worker.by_hand.items():
            if first.setdefault(key, tensor).checksums != tensor.checksums:
                raise RuntimeError(
                    f"Each worker had its own {key}, a plain tensor that seems to follow its shards. "
                    "Only a DTensor can be sharded anew. Resume with the block size that saved the checkpoint"
                )


def _read(tree: Tree, live: Tree, files: PieceFiles) -> Tree:
    placer = _Placer(tree["model"], live)

    def read(path: trees.Path, value: object) -> Tensor | None:
        return placer.make(path, value, files) if isinstance(value, Unread) else None

    found: Tree = trees.map_leaves(tree, read)
    return found


class _Placer:
    """Decides how each tensor is sharded here. A fresh optimiser, for one, has no state yet to go by."""

    def __init__(self, saved_model: Tree, live: Tree) -> None:
        self._saved_model = saved_model
        self._model: dict[str, Tensor] = live["model"]
        self._live: dict[trees.Path, Tensor] = trees.leaves(live, Tensor)
        self._distributed = [one for one in self._live.values() if is_distributed(one)]

    def make(self, path: trees.Path, saved: Unread, files: PieceFiles) -> Tensor:
        like: Any = self._like(path, saved)
        if not is_distributed(like):
            return saved.read(files, Box.whole(saved.shape))
        from torch.distributed.tensor import DTensor, Replicate

        # Any placement holds the right values. The one that the script uses only spares it communication.
        alike = tuple(like.shape) == saved.shape
        placements = trees.without_partial(like.placements) if alike else [Replicate()] * len(like.placements)
        shard = saved.read(files, own_box(like) if alike else Box.whole(saved.shape))
        stride = torch.empty(saved.shape, device="meta").stride()
        shape = torch.Size(saved.shape)
        tensor = DTensor.from_local(shard, like.device_mesh, placements, shape=shape, stride=stride)
        return tensor.to(like.device)  # FSDP may offload to the CPU what is on a mesh of GPUs.

    def _like(self, path: trees.Path, saved: Unread) -> Tensor | None:
        """The tensor of this worker's whose mesh and, if it has the same shape, placements are taken."""
        if (present := self._live.get(path)) is not None:
            if tuple(present.shape) == saved.shape:
                return present
            if path[0] == "model":
                shapes = f"{list(saved.shape)} in the checkpoint, and {list(present.shape)} in the model"
                raise ModelDiffers(f"{path[1]} has the shape {shapes}")
        name = trees.model_name_in(path, self._model)
        if name and isinstance(weight := self._saved_model[name], Unread):
            # Beside a weight that was a DTensor, a plain tensor is meant to be plain. So is a count.
            follows = saved.shape and (path[0] == "stepper" or saved.shape == weight.shape)
            return self._model[name] if saved.placements or (follows and not weight.placements) else None
        if not saved.placements:
            return None

        def likeness(one: Tensor) -> tuple[bool, bool]:
            placement: Any = placement_of(one)
            return tuple(one.shape) == saved.shape, placement["placements"] == saved.placements

        return max(self._distributed, key=likeness, default=None)
