"""GPUs that blocks share. Each is held whole by a placement group, and its blocks ask Ray for no GPU.

Given fractions, Ray would choose their devices itself, whatever the plan and whoever the tenant. This way it
only chooses which GPU a group gets, and gives that one to nothing else. A group outlives the server.
"""

from contextlib import suppress
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shoal.service import ray_internals
from shoal.service.runtime.on_ray.nodes import NODE_LABEL

_DEVICE_LABEL = "shoal/device"
"""Marks a device's placement group, as `BLOCK_LABEL` does a block's."""


class HeldDevices:
    """The installation's shared GPUs. `names` may lag behind another server's changes until a `refresh`."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self.names: frozenset[str] = frozenset()

    def refresh(self) -> None:
        groups = ray_internals.placement_groups(self._namespace, _DEVICE_LABEL)
        self.names = frozenset(value.removeprefix("!") for value, _ in groups)

    def hold(self, name: str, node: str) -> PlacementGroup:
        """The device's group. A new one waits until the node has a free GPU."""
        self.names |= {name}
        group: PlacementGroup
        try:
            group = ray.util.get_placement_group(name)
        except ValueError:
            selector = {NODE_LABEL: node, _DEVICE_LABEL: f"!{name}"}
            group = ray.util.placement_group(
                [{"GPU": 1}], name=name, lifetime="detached", bundle_label_selector=[selector]
            )
        return group

    def release(self, name: str) -> None:
        with suppress(ValueError):
            ray.util.remove_placement_group(ray.util.get_placement_group(name))
        self.names -= {name}


def ask_for_gpu_ids(device: PlacementGroup) -> Any:
    """A reference to the list of the group's one GPU. Ray tells that only to a task inside the group."""
    inside = PlacementGroupSchedulingStrategy(device, placement_group_bundle_index=0)
    return ray.remote(own_gpu_ids).options(num_cpus=0, num_gpus=0.01, scheduling_strategy=inside).remote()


def own_gpu_ids() -> list[str]:
    return [str(gpu) for gpu in ray.get_gpu_ids()]
