"""DTensors as the rest of Shoal needs them: a shard of plain memory, and a description of its place.

Importing DTensor takes a second, so that is left to the jobs that have one.
"""

from typing import Any

import torch
from torch import Tensor

Placement = dict[str, Any]

_meshes: dict[str, Any] = {}
"""A mesh cannot be made again from its description, because making one is a collective call."""


def is_distributed(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """A DTensor's own shard, in the same memory, or any other tensor as it is."""
    if not is_distributed(tensor):
        return tensor
    with torch.no_grad():
        shard: Tensor = tensor.to_local()  # type: ignore[attr-defined]
    return shard.detach()


def whole(value: Any) -> Any:
    """A small DTensor's full value, which may take a collective. Anything else stays as it is."""
    return value.detach().full_tensor() if is_distributed(value) else value


def placement_of(tensor: Any) -> Placement | None:
    """Plain data from which `placed` makes the DTensor again, on the same rank of any block."""
    if not is_distributed(tensor):
        return None
    mesh = tensor.device_mesh
    _meshes[name := f"{mesh.mesh_dim_names} {mesh.mesh.tolist()}"] = mesh
    return {
        "mesh": name,
        "placements": [_described(one) for one in tensor.placements],
        "shape": tuple(tensor.shape),
        "stride": tensor.stride(),
    }


def placed(shard: Tensor, placement: Placement | None) -> Tensor:
    """The mesh must be one that `placement_of` has met in this process, as the model's have been."""
    if placement is None:
        return shard
    from torch.distributed.tensor import DTensor, placement_types

    if placement["mesh"] not in _meshes:
        raise RuntimeError(
            f"The job's state has a tensor on the mesh {placement['mesh']}, which this worker's model does "
            "not use. Every block must shard the model in the same way"
        )
    placements = [getattr(placement_types, kind)(**fields) for kind, fields in placement["placements"]]
    shape, stride = torch.Size(placement["shape"]), tuple(placement["stride"])
    return DTensor.from_local(shard, _meshes[placement["mesh"]], placements, shape=shape, stride=stride)


def _described(placement: Any) -> tuple[str, dict[str, Any]]:
    fields = [name for name in ("dim", "split_factor", "reduce_op") if hasattr(placement, name)]
    return type(placement).__name__, {name: getattr(placement, name) for name in fields}
