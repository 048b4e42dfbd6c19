"""Ray's own autoscaler v2 on loopback, with a cloud whose machines are raylets on this one.

Ray's `AutoscalingCluster` does much the same, but it calls `ray stop`.
"""

import json
import os
import secrets
import signal
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ray.autoscaler._private.fake_multi_node import node_provider
from ray.autoscaler.tags import TAG_RAY_USER_NODE_TYPE

from shoal.service.ray_internals import LOCAL_SYSTEM_CONFIG
from shoal.service.runtime import processes
from shoal.service.runtime.guard import Guard, socket_folder
from shoal.service.runtime.on_ray.local_cluster import HOST, LocalNode, _free_port
from shoal.service.runtime.on_ray.nodes import MARKET_LABEL
from tests.support.processes import wait_until

_HEAD, _HEAD_TYPE = node_provider.FAKE_HEAD_NODE_ID, node_provider.FAKE_HEAD_NODE_TYPE
_NO_COMMANDS = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")


class Cloud(node_provider.FakeMultiNodeProvider):
    """Notes each order. A machine of a sold-out kind is accepted and never boots, like a pending pod."""

    def _create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        self._note("ordered", tags)
        if node_config["sold_out"]:
            with self.lock:
                self._nodes[self._next_hex_node_id()] = {"tags": tags}
        else:
            super()._create_node_with_resources_and_labels(node_config, tags, count, resources, labels)

    def _terminate_node(self, node):
        self._note("ended", node["tags"])
        if "node" in node:
            super()._terminate_node(node)

    def _note(self, what, tags):
        with Path(self.provider_config["orders"]).open("a") as orders:
            print(what, tags[TAG_RAY_USER_NODE_TYPE], file=orders)


@dataclass
class AutoscaledCluster:
    """Pass `address` as `--ray`, with `env` in the environment."""

    address: str
    env: dict[str, str]
    config_file: Path
    orders_file: Path

    def orders(self):
        """What the cloud has been told so far, as lines such as `ordered spot` and `ended spot`."""
        return self.orders_file.read_text().splitlines()

    def give_back_idle_nodes(self):
        """Until now they are kept, since on a busy machine a block can take any time to claim its node."""
        config = json.loads(self.config_file.read_text()) | {"idle_timeout_minutes": 1 / 60}
        (draft := self.config_file.with_suffix(".new")).write_text(json.dumps(config))
        draft.replace(self.config_file)


@contextmanager
def autoscaled_cluster(folder, pools, sold_out=()):
    """A head, and the autoscaler in a process of its own, as KubeRay runs it. Each pool is a node type."""
    address, sockets, log = f"{HOST}:{_free_port()}", socket_folder(), folder / "ray.log"
    env = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    (orders := folder / "orders").touch()
    (config := folder / "autoscaler.json").write_text(json.dumps(_config(address, orders, pools, sold_out)))
    with ExitStack() as stack:
        guard = Guard(sockets)
        stack.callback(guard.close)
        stack.callback(guard.watch)
        head = _start_head(address, sockets, os.environ | env, log)
        stack.callback(head.kill)
        guard.watch(head.process.pid)
        wait_until(lambda: head.is_dead() or "Ray runtime started" in log.read_text(), 120)
        assert not head.is_dead(), log.read_text()

        own = {
            "RAY_FAKE_CLUSTER": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_AUTOSCALER_PENDING_NODE_IDLE_TIMEOUT_S": "1",
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }
        options = f"--gcs-address={address}", f"--autoscaling-config={config}", f"--logs-dir={folder}"
        command = processes.python_module("ray.autoscaler.v2.monitor", *options)
        with log.open("ab") as output:
            autoscaler = processes.start(command, env=os.environ | env | own, output=output)
        stack.callback(_end_with_its_nodes, autoscaler)
        guard.watch(head.process.pid, autoscaler.pid)
        yield AutoscaledCluster(address, env, config, orders)


def _start_head(address, sockets, env, log):
    options = [
        *("--head", f"--port={address.rpartition(':')[2]}", f"--temp-dir={sockets}"),
        *("--num-cpus=0", "--num-gpus=0", "--include-dashboard=false", "--no-monitor"),
        f"--system-config={json.dumps(LOCAL_SYSTEM_CONFIG | {'enable_autoscaler_v2': True})}",
    ]
    identity = {
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _HEAD,
        "RAY_CLOUD_INSTANCE_ID": _HEAD,
        "RAY_NODE_TYPE_NAME": _HEAD_TYPE,
    }
    return LocalNode(options, env | identity, log)


def _end_with_its_nodes(autoscaler):
    with suppress(ProcessLookupError):
        os.killpg(autoscaler.pid, signal.SIGKILL)
    autoscaler.wait()


def _config(address, orders, pools, sold_out):
    kinds = {
        pool.name: {
            "resources": {"CPU": pool.cpus, "GPU": pool.gpus, "object_store_memory": 100 << 20},
            "labels": pool.labels | {MARKET_LABEL: "spot" if pool.spot else "on-demand"},
            "node_config": {"sold_out": pool.name in sold_out},
            "min_workers": 0,
            "max_workers": pool.max_nodes,
        }
        for pool in pools
    }
    head = {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}
    return {
        "cluster_name": "test",
        "max_workers": sum(pool.max_nodes for pool in pools),
        "idle_timeout_minutes": 60,
        "head_node_type": _HEAD_TYPE,
        "available_node_types": kinds | {_HEAD_TYPE: head},
        "provider": {
            "type": "external",
            "module": f"{__name__}.{Cloud.__name__}",
            "gcs_address": address,
            "orders": str(orders),
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": True,
        },
        **{name: {} for name in ("auth", "docker", "file_mounts")},
        **{name: [] for name in ("cluster_synced_files", "rsync_exclude", "rsync_filter")},
        **{f"{name}_commands": [] for name in _NO_COMMANDS},
        "file_mounts_sync_continuously": False,
    }
