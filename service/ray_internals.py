"""Every use that Shoal makes of what Ray does not promise, each with its reason.

`test_ray_runtime.py` and `test_local_cluster.py` exercise all of them on a real cluster.
"""

# mypy: disable-error-code="attr-defined"

import atexit
import signal
from collections.abc import Callable
from typing import Any

import ray
from ray._private.state import state as _state
from ray.core.generated import autoscaler_pb2, gcs_pb2
from ray.util.placement_group import PlacementGroup

HEAD_RESOURCE = "node:__internal_head__"
"""Only the state API says which node is the head, and that needs the dashboard."""


def draining_nodes() -> dict[str, float | None]:
    """The deadline of each node that is being drained, in seconds since the epoch, where it has one.

    The public way, `ray.train.get_preemption_info`, is a collective that knows only a run's own nodes.
    """
    return {node: at_ms / 1000 if at_ms else None for node, at_ms in _state.get_draining_nodes().items()}


def drain_node(node: str, reason: str, deadline: float) -> None:
    """Does what `ray drain-node` does, for which there is no Python API."""
    gcs = ray._raylet.GcsClient(address=ray.get_runtime_context().gcs_address)
    gcs.drain_node(node, autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION, reason, int(deadline * 1000))


def placement_groups(namespace: str, label: str) -> list[tuple[str, PlacementGroup]]:
    """The namespace's living placement groups that select on a label, each with the value that it names.

    Ray Train neither names its group nor hands it out, and the public table leaves out who made a group.
    """
    rows = map(
        gcs_pb2.PlacementGroupTableData.FromString,
        _state._connect_and_get_accessor().get_placement_group_table(),
    )
    return [
        (value, PlacementGroup(ray.PlacementGroupID(row.placement_group_id)))
        for row in rows
        if row.ray_namespace == namespace and row.state != row.REMOVED
        for key, value in row.bundles[0].label_selector.items()
        if key == label
    ]


def limit_exit() -> None:
    """Ends this process by force if it is still there 5 s after Python has begun to exit.

    A worker that leaves gracefully can deadlock in Ray's C++ destructors, and then outlives its node.
    """
    atexit.register(signal.alarm, 5)


def trainer(work: Callable[[], None], **configs: Any) -> Any:
    """Ray Train's trainer without a backend, and without the actor that cleans up after a killed run.

    `TorchTrainer`, its public subclass, would import torch in every helper actor. The cleaner misses a run
    that is killed as it starts, and without the dashboard it never exits, so the runtime sweeps instead.
    """
    # This takes seconds, and only blocks need it.
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
    from ray.train.v2._internal.execution.callback import ControllerCallback
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class LimitExit(ControllerCallback):
        def after_controller_start(self, train_run_context: Any) -> None:
            limit_exit()

    class BlockTrainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            callbacks = [*super()._create_default_callbacks(), LimitExit()]
            return [each for each in callbacks if not isinstance(each, PlacementGroupCleanerCallback)]

    return BlockTrainer(work, **configs)


def _local_command_line() -> None:
    """Ray's command line, for a cluster that must keep to this machine.

    The setting that makes Ray listen on 127.0.0.1 also stops `ray start` from joining a head. So this one
    process is given the address instead, while all that it starts inherit the setting.

    No option turns off the Ray Client server, which is one more way in, or the dashboard's process. Even with
    the dashboard and usage statistics off, that asks three clouds' metadata services where it is, and reports
    to Ray's makers that statistics are off.
    """
    from unittest.mock import patch

    from ray.scripts.scripts import cli

    with (
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True),
        patch("ray._private.services.get_node_ip_address", return_value="127.0.0.1"),
        patch("ray._private.node.Node.start_ray_client_server"),
        patch("ray._private.node.Node.start_api_server"),
    ):
        cli()


if __name__ == "__main__":
    _local_command_line()
