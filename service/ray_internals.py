"""Every use that Shoal makes of what Ray does not promise, each with its reason.

Only the functions import Ray, so that the server can import this module without it. As a program, this is
Ray's command line for a local cluster.
"""

import atexit
import os
import signal
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from shoal.errors import Unavailable

TESTED_VERSION = "2.61.0"

HEAD_RESOURCE = "node:__internal_head__"
"""Marks the head. Otherwise only the state API says which node that is, and it needs the dashboard."""

_TRAIN_SETTINGS = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}

LOCAL_SYSTEM_CONFIG = {
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    # Ray Train's actors have a runtime environment, and cannot use workers that were started ahead.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    # By default a node of one slot starts one process at a time, however many cores the machine has.
    "worker_maximum_startup_concurrency": max(os.cpu_count() or 1, 4),
    # Heartbeats and commits should not wait behind the machine's other work.
    "worker_niceness": 0,
    # Ray would end a supervisor, which looks like a lost node. The kernel ends the script, and says why.
    "memory_monitor_refresh_ms": 0,
    "health_check_initial_delay_ms": 1000,
    "health_check_period_ms": 500,
    # Each timer takes the core from a worker. These serve the object store, or statistics that nobody reads.
    "raylet_check_gc_period_milliseconds": 10_000,
    "object_manager_timer_freq_ms": 1000,
    "local_fs_monitor_interval_ms": 10_000,
    "debug_dump_period_milliseconds": 0,
    "event_stats": False,
}
"""The `--system-config` of a local head."""

# A node's agent would read every process's statistics each 5 s, for a dashboard that is off.
_LOCAL_ENVIRONMENT = {"REPORTER_UPDATE_INTERVAL_MS": "3600000"}

_LOCAL_REPLACEMENTS = {
    # The setting that makes Ray listen on 127.0.0.1 also stops `ray start` from joining a head. So this one
    # process is given the address instead, while the processes that it starts inherit the setting.
    "ray._private.ray_constants.ENABLE_RAY_CLUSTER": True,
    "ray._private.services.get_node_ip_address": lambda *_, **__: "127.0.0.1",
    # No option turns off the Ray Client server, which is one more way in.
    "ray._private.node.Node.start_ray_client_server": lambda *_, **__: None,
    # No option turns off the dashboard's process either. Even with the dashboard and usage statistics off, it
    # asks three clouds' metadata services where it is, and reports to Ray's makers that statistics are off.
    "ray._private.node.Node.start_api_server": lambda *_, **__: None,
}

PRIVATE_NAMES = (
    *_LOCAL_REPLACEMENTS,
    "ray._common.constants.HEAD_NODE_RESOURCE_NAME",
    "ray._private.state.state.get_draining_nodes",
    "ray._private.state.state._connect_and_get_accessor",
    "ray._raylet.GcsClient",
    "ray._raylet.InnerGcsClient.drain_node",
    "ray._raylet.InnerGcsClient.get_cluster_status",
    "ray._raylet.GlobalStateAccessor.get_placement_group_table",
    "ray.core.generated.autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION",
    "ray.core.generated.autoscaler_pb2.GetClusterStatusReply",
    "ray.core.generated.common_pb2.NodeDeathInfo.AUTOSCALER_DRAIN_IDLE",
    "ray.core.generated.gcs_pb2.PlacementGroupTableData",
    "ray.scripts.scripts.cli",
    "ray.train.v2._internal.callbacks.datasets.DatasetsCallback",
    "ray.train.v2._internal.callbacks.placement_group_callback.PlacementGroupCleanerCallback",
    "ray.train.v2._internal.constants.ENABLE_PREEMPTION_WATCHER_ENV_VAR",
    "ray.train.v2._internal.constants.HEALTH_CHECK_INTERVAL_S_ENV_VAR",
    "ray.train.v2._internal.constants.METRICS_ENABLED_ENV_VAR",
    "ray.train.v2._internal.execution.callback.ControllerCallback.after_controller_start",
    "ray.train.v2._internal.execution.callback.WorkerGroupCallback.after_worker_group_start",
    "ray.train.v2._internal.execution.worker_group.worker_group.WorkerGroup.get_worker_group_state",
    "ray.train.v2.api.config",
    "ray.train.v2.api.data_parallel_trainer.DataParallelTrainer._create_default_callbacks",
    "ray.tune.execution.tune_controller.TuneController._process_trial_result",
)


def check_installed_ray() -> None:
    """Refuses a Ray that lacks a private name. Looking takes seconds, so the tested version is trusted."""
    if version("ray") != TESTED_VERSION:
        require(PRIVATE_NAMES)


def require(names: Iterable[str]) -> None:
    for name in names:
        try:
            resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise Unavailable(
                f"Shoal needs Ray {TESTED_VERSION}. Ray {version('ray')} is installed, and has no {name}."
            ) from error


def draining_nodes() -> dict[str, float | None]:
    """The deadline of each node that is being drained, in seconds since the epoch, where it has one.

    The public way, `ray.train.get_preemption_info`, is a collective that knows only a run's own nodes.
    """
    from ray._private.state import state

    return {node: at_ms / 1000 if at_ms else None for node, at_ms in state.get_draining_nodes().items()}


def drain_node(node: str, reason: str, deadline: float) -> None:
    """Does what `ray drain-node` does, for which there is no Python API."""
    from ray import get_runtime_context
    from ray._raylet import GcsClient  # type: ignore[attr-defined]
    from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION  # type: ignore[attr-defined]

    gcs = GcsClient(address=get_runtime_context().gcs_address)
    gcs.drain_node(node, DRAIN_NODE_REASON_PREEMPTION, reason, int(deadline * 1000))


def was_given_back(node: dict[str, Any]) -> bool:
    """Whether the autoscaler ended this row of `ray.nodes()` for being idle. Its reason is only a number."""
    from ray.core.generated.common_pb2 import NodeDeathInfo  # type: ignore[attr-defined]

    return bool(node["DeathReason"] == NodeDeathInfo.AUTOSCALER_DRAIN_IDLE)


def autoscaler_heartbeat() -> int:
    """A number that autoscaler v2 raises every 5 s, or 0 if none has run. `ray status` does not show it."""
    from ray import get_runtime_context
    from ray._raylet import GcsClient  # type: ignore[attr-defined]
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]

    reply = GcsClient(address=get_runtime_context().gcs_address).get_cluster_status()
    state = GetClusterStatusReply.FromString(reply).autoscaling_state
    return int(state.last_seen_cluster_resource_state_version)


def placement_groups(namespace: str, label: str) -> list[tuple[str, Any]]:
    """The namespace's living placement groups that select on a label, as pairs of label value and group.

    Ray Train neither names its group nor hands it out, and the public table leaves out who made a group.
    """
    from ray import PlacementGroupID
    from ray._private.state import state
    from ray.core.generated.gcs_pb2 import PlacementGroupTableData  # type: ignore[attr-defined]
    from ray.util.placement_group import PlacementGroup

    table = state._connect_and_get_accessor().get_placement_group_table()
    return [
        (value, PlacementGroup(PlacementGroupID(row.placement_group_id)))
        for row in map(PlacementGroupTableData.FromString, table)
        if row.ray_namespace == namespace and row.state != row.REMOVED
        for key, value in row.bundles[0].label_selector.items()
        if key == label
    ]


def limit_exit() -> None:
    """Ends this process by force if it is still there 5 s after Python has begun to exit.

    A worker that leaves gracefully can deadlock in Ray's C++ destructors, and then outlives its node.
    """
    atexit.register(signal.alarm, 5)


def trainer(work: Callable[[], None], name: str, scratch: Path, **scaling: Any) -> Any:
    """Ray Train's trainer without a backend, and without the helper actors that a block has no use for.

    `TorchTrainer`, its public subclass, would import torch in every helper actor. The actor that cleans up
    misses a run that is killed as it starts, and without the dashboard it never exits, so the runtime sweeps
    instead. The actors for data sets and for barriers would only idle, which wakes them 100 times a second.
    """
    os.environ.update(_TRAIN_SETTINGS)
    from ray import kill
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
    from ray.train.v2._internal.execution.callback import ControllerCallback, WorkerGroupCallback
    from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class LimitExit(ControllerCallback):
        def after_controller_start(self, train_run_context: Any) -> None:
            limit_exit()

    class EndBarrier(WorkerGroupCallback):
        def after_worker_group_start(self, worker_group: Any) -> None:
            kill(worker_group.get_worker_group_state().sync_actor)

    class BlockTrainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            callbacks = [*super()._create_default_callbacks(), LimitExit(), EndBarrier()]
            unwanted = (PlacementGroupCleanerCallback, DatasetsCallback)
            return [each for each in callbacks if not isinstance(each, unwanted)]

    # It is Shoal that decides what restarts, and where.
    no_restarts = FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0)
    run: Any = RunConfig(name=name, storage_path=str(scratch), failure_config=no_restarts)
    return BlockTrainer(work, scaling_config=ScalingConfig(**scaling), run_config=run)


def judge_result(controller: Any, trial: Any, result: dict[str, float]) -> str:
    """Gives Tune's controller a result, and returns its verdict. The only public way is from an actor."""
    return str(controller._process_trial_result(trial, result))


def _local_command_line() -> None:
    """Runs Ray's command line, for a cluster that must keep to this machine."""
    from ray.scripts.scripts import cli

    require(_LOCAL_REPLACEMENTS)  # Otherwise a name that Ray had changed would be set to no effect.
    for name, replacement in _LOCAL_REPLACEMENTS.items():
        owner, _, attribute = name.rpartition(".")
        setattr(resolve_name(owner), attribute, replacement)
    os.environ.update(_LOCAL_ENVIRONMENT)
    cli()


if __name__ == "__main__":
    _local_command_line()
