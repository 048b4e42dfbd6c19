"""What `torch.distributed.checkpoint` works out: who holds, who writes and who reads each part of a tensor.

Its own `save` and `load` are not used. They need a file system and a group of the script's world, they know
no checksums, and their index is a pickle. Importing it takes a second, so that is left to sharded jobs.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shoal.storage.shards import Piece, StoredTensor


class Box(NamedTuple):
    """A part of a tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(offset, offset + size) for offset, size in zip(*self, strict=True))


class Offer(NamedTuple):
    """A part of a tensor that a worker could write."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    box: Box


def own_box(tensor: Any) -> Box:
    """The part of a DTensor that this worker holds. It is empty if the worker is not on the tensor's mesh."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    sizes, offsets = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    return Box(tuple(offsets) or (0,) * len(sizes), tuple(sizes))


def assign_writes(offers: list[dict[str, Offer]]) -> list[set[str]]:
    """Gives a part that several workers hold to the first. Raises `ValueError` unless parts tile tensors."""
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

    kinds: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {}
    plans = []
    for own in offers:
        items = []
        for key, (dtype, shape, box) in own.items():
            if kinds.setdefault(key, (dtype, shape)) != (dtype, shape):
                raise ValueError(f"the block's workers have tensors of different shapes or types as {key}")
            data = TensorWriteData(_chunk(box), TensorProperties(dtype), torch.Size(shape))
            items.append(WriteItem(MetadataIndex(key, box.offsets), WriteItemType.SHARD, tensor_data=data))
        plans.append(SavePlan(items))
    planner = DefaultSavePlanner(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
    return [{item.index.fqn for item in plan.items} for plan in planner.create_global_plan(plans)[0]]


def overlaps(stored: StoredTensor, wanted: Box) -> Iterator[tuple[Piece, Box, Box]]:
    """Each piece that has some of `wanted`, with that part's place in the piece and its place in `wanted`."""
    from torch.distributed.checkpoint.metadata import TensorProperties, TensorStorageMetadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    pieces = {piece.offsets: piece for piece in stored.pieces}
    chunks = [_chunk(Box(piece.offsets, piece.sizes)) for piece in stored.pieces]
    metadata = TensorStorageMetadata(TensorProperties(), torch.Size(stored.shape), chunks)
    for item in create_read_items_for_chunk_list("", metadata, [_chunk(wanted)]):
        piece, sizes = pieces[tuple(item.storage_index.offset or ())], tuple(item.lengths)
        yield piece, Box(tuple(item.storage_offsets), sizes), Box(tuple(item.dest_offsets), sizes)


def _chunk(box: Box) -> Any:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))
