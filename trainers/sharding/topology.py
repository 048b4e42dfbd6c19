"""Works out from a model's meshes which workers share samples, and which hold the same tensors."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from shoal.trainers.sharding.internals import data_parallel_groups
from shoal.trainers.sharding.tensors import is_distributed

dist: Any = torch.distributed
Group = Any
"""A process group."""
_Ranks = tuple[int, ...]


class Topology:
    """The block is a grid. Each axis is one of the model's groups, or else the pipeline.

    Workers along an axis of FSDP's take different samples, and along any other the same.
    """

    def __init__(self, model: nn.Module, stages: int) -> None:
        self._axes = _by_ranks(group for one in model.parameters() for group in _groups_of(one))
        data = _by_ranks(data_parallel_groups(model))
        self.data_groups = list(data.values())
        self.parts, self.part = math.prod(map(len, data)), 0
        for group in self.data_groups:
            self.part = self.part * group.size() + group.rank()
        covered, workers = stages * math.prod(map(len, self._axes)), dist.get_world_size()
        if covered < workers:
            raise ValueError(
                f"The block has {workers} workers, and the model is spread over {covered}. Shard it over all "
                f"of them, as with fully_shard, or set `workers.per_block` to {covered}"
            )
        if covered > workers:
            raise ValueError(
                "The model's parameters are on meshes that divide the block's workers in different ways. "
                "Take each mesh as a slice of one, as in mesh['tp']"
            )

    def copies_of(self, tensor: Any) -> list[Group]:
        """The axes along which every worker holds the same values of this tensor."""
        placements = tensor.placements if is_distributed(tensor) else ()
        cut = [one for one, how in zip(_groups_of(tensor), placements, strict=True) if not how.is_replicate()]
        return [self._axes[ranks] for ranks in self._axes if ranks not in _by_ranks(cut)]

    def unsummed_along(self, parameter: Tensor) -> list[Group]:
        """The axes of samples over which nothing sums this parameter's gradient, as FSDP does not know it."""
        own = _by_ranks(_groups_of(parameter))
        return [group for ranks, group in _by_ranks(self.data_groups).items() if ranks not in own]


def _groups_of(tensor: Any) -> list[Group]:
    return tensor.device_mesh.get_all_groups() if is_distributed(tensor) else []


def _by_ranks(groups: Iterable[Group]) -> dict[_Ranks, Group]:
    """A group of one worker is no axis."""
    return {tuple(dist.get_process_group_ranks(group)): group for group in groups if group.size() > 1}
