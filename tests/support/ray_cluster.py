"""A real Ray cluster on loopback, which Shoal is pointed at as it would be at someone else's."""

import os
import secrets
import subprocess
import sys
from pathlib import Path

import psutil

from shoal.service.runtime.on_ray.local_cluster import RAY_COMMAND, LocalCluster
from tests.support.processes import wait_until


class RayCluster:
    """Pass `address` as `--ray`, with `env` in the environment. Nodes are known by Ray's ids, as in `nodes`.

    It takes about 10 s to start, and a block 20 s more, so share one among tests.
    """

    def __init__(self, log, nodes=2, slots=2):
        self._log = log
        self._token = secrets.token_hex(32)
        self._cluster = LocalCluster(log, token=self._token)
        self.address = self._cluster.access.address
        self.env = self._cluster.access.env | {"RAY_AUTH_TOKEN": self._token}
        del self.env["RAY_AUTH_TOKEN_PATH"]
        self.shoal = [Path(sys.executable).with_name("shoal")]
        self._nodes = {}
        try:
            self.add_nodes(nodes, slots)
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def nodes(self):
        return list(self._nodes)

    def add_nodes(self, count=1, slots=2, gpus=0, labels=None, env=None):
        """Returns their ids. They join a moment later. The GPUs are only numbers."""
        wait_until(self._cluster.is_listening)
        options = [
            f"--num-cpus={slots}",
            f"--num-gpus={gpus}",
        ]
        if labels:
            options.append("--labels=" + ",".join(f"{name}={value}" for name, value in labels.items()))
        env = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus)))} | (env or {})
        added = [self._cluster.add_node(options, env) for _ in range(count)]
        ids = [wait_until(lambda node=node: _node_id(node)) for node in added]
        self._nodes.update(zip(ids, added, strict=True))
        return ids

    def kill_node(self, node):
        self._cluster.remove_node(self._nodes.pop(node))

    def drain_node(self, node, seconds_left=30):
        command = [*RAY_COMMAND, "drain-node", f"--address={self.address}", f"--node-id={node}"]
        reason = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=test"]
        deadline = f"--deadline-remaining-seconds={seconds_left}"
        subprocess.run([*command, *reason, deadline], env=os.environ | self.env, check=True, timeout=120)

    def terminate_node(self, node):
        """Sends SIGTERM, as Kubernetes does. The node drains for up to 30 s."""
        self._nodes[node].process.terminate()

    def processes(self, node):
        """All that runs on a node, for a test to freeze or to watch."""
        root = psutil.Process(self._nodes[node].process.pid)
        return [root, *root.children(recursive=True)]

    def kill_head(self):
        """The nodes, and what runs on them, last until `restart` or until Ray gives up after a minute."""
        self._cluster.head.kill()

    def restart(self, nodes=2, slots=2):
        """Replaces whatever is left with a new cluster at the same address."""
        self.close()
        self._cluster = LocalCluster(self._log, self._cluster.port, self._token)
        self.add_nodes(nodes, slots)

    def close(self):
        self._cluster.close()
        self._nodes = {}


def _node_id(node):
    assert node.process.poll() is None, "`ray start` failed; see the cluster's log"
    for child in psutil.Process(node.process.pid).children():
        try:
            arguments = child.cmdline() if child.name() == "raylet" else []
        except psutil.Error:
            continue
        for argument in arguments:
            if argument.startswith("--node_id="):
                return argument.removeprefix("--node_id=")
    return None
