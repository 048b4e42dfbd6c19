"""A Ray cluster on this machine, which listens on loopback alone and ends with the process that made it."""

import itertools
import json
import logging
import os
import secrets
import signal
import socket
import subprocess
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from shoal.service.ray_internals import LOCAL_SYSTEM_CONFIG
from shoal.service.runtime import processes
from shoal.service.runtime.guard import Guard, socket_folder
from shoal.service.runtime.node.environment import without_credentials

HOST = "127.0.0.1"
RAY_COMMAND = processes.python_module("shoal.service.ray_internals")

_NODE_OPTIONS = (
    f"--node-ip-address={HOST}",
    # Port 0 is any free one, so that clusters can share a machine.
    *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
    # Shoal puts nothing large in the object store.
    f"--object-store-memory={100 << 20}",
    *("--include-log-monitor=false", "--disable-usage-stats", "--log-color=false", "--block"),
)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClusterAccess:
    """How to reach a cluster."""

    address: str
    env: dict[str, str]


class LocalNode:
    """One `ray start`, and all that runs under it."""

    def __init__(self, options: Sequence[str], env: dict[str, str], log: Path) -> None:
        with log.open("ab") as output:
            command = [*RAY_COMMAND, "start", *options, *_NODE_OPTIONS]
            self.process = processes.start(command, env=env, output=output)
        self._raylet: psutil.Process | None = None

    def is_dead(self) -> bool:
        if self.process.poll() is not None:
            return True
        # After a drain the raylet exits, and `ray start` stays.
        try:
            if not self._raylet:
                children = psutil.Process(self.process.pid).children()
                self._raylet = next((child for child in children if child.name() == "raylet"), None)
            return self._raylet is not None and self._raylet.status() == psutil.STATUS_ZOMBIE
        except psutil.Error:
            return self._raylet is not None

    def kill(self) -> None:
        family = []
        if self.process.returncode is None:
            with suppress(psutil.Error):
                family = psutil.Process(self.process.pid).children(recursive=True)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()


class LocalCluster:
    """A head, which takes no workers, and the nodes that are added to it."""

    def __init__(self, log: Path, port: int | None = None, token: str | None = None) -> None:
        self._log = log
        self.folder = socket_folder()
        self._guard = Guard(self.folder)
        self.nodes: list[LocalNode] = []
        self._numbers = itertools.count(1)
        self.port = port or _free_port()
        (self.folder / "token").write_text(token or secrets.token_hex(32))
        env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self.folder / "token"),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Otherwise Ray swaps 127.0.0.1 for the machine's outward address.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        self.access = ClusterAccess(f"{HOST}:{self.port}", env)
        options = [
            *("--head", f"--port={self.port}", f"--temp-dir={self.folder}", "--num-cpus=0", "--num-gpus=0"),
            *("--include-dashboard=false", "--no-monitor"),
            f"--system-config={json.dumps(LOCAL_SYSTEM_CONFIG)}",
        ]
        self.head = LocalNode(options, without_credentials() | env, log)
        self._watch()

    def is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0

    def add_node(self, options: Sequence[str], env: dict[str, str] | None = None) -> LocalNode:
        env = without_credentials() | self.access.env | (env or {})
        # Nodes that share a folder and start together can pick the same names for their sockets.
        folder = self.folder / str(next(self._numbers))
        options = [f"--address={self.access.address}", f"--temp-dir={folder}", *options]
        self.nodes.append(LocalNode(options, env, self._log))
        self._watch()
        return self.nodes[-1]

    def remove_node(self, node: LocalNode) -> None:
        node.kill()
        self.nodes.remove(node)
        self._watch()

    def close(self) -> None:
        for node in [*self.nodes, self.head]:
            node.kill()
        self._guard.watch()
        self._guard.close()

    def _watch(self) -> None:
        self._guard.watch(*(node.process.pid for node in [self.head, *self.nodes]))


class ManagedCluster:
    """Keeps a local cluster up: a dead node is replaced, and a dead head takes a whole new cluster."""

    def __init__(self, log: Path, nodes: int, slots: int | None) -> None:
        self.access: ClusterAccess | None = None
        self._log = log
        self._shares = share_machine(nodes, slots)
        self._closing = threading.Event()
        self._keeper = threading.Thread(target=self._keep, name="ray-cluster", daemon=True)
        self._keeper.start()

    def close(self) -> None:
        self._closing.set()
        self._keeper.join()

    def _keep(self) -> None:
        while True:
            try:
                with closing(LocalCluster(self._log)) as cluster:
                    self._replace_dead_nodes(cluster)
            except OSError:
                _log.exception("cannot start Ray")
            self.access = None
            if self._closing.wait(1):
                return
            _log.warning("the Ray head has died, and is being restarted; see %s", self._log)

    def _replace_dead_nodes(self, cluster: LocalCluster) -> None:
        nodes: dict[int, LocalNode] = {}
        while not self._closing.wait(0.5 if nodes else 0.05) and not cluster.head.is_dead():
            if not nodes and not cluster.is_listening():
                continue
            for number, (options, env) in enumerate(self._shares):
                if number in nodes and nodes[number].is_dead():
                    _log.warning("a Ray node has died, and is being replaced; see %s", self._log)
                    cluster.remove_node(nodes.pop(number))
                if number not in nodes:
                    nodes[number] = cluster.add_node(options, env)
            self.access = cluster.access


def share_machine(nodes: int, slots: int | None) -> list[tuple[list[str], dict[str, str]]]:
    """Each node's options and environment. Ray finds out for itself what a single node has."""
    if nodes == 1:
        return [([f"--num-cpus={slots}"] if slots else [], {})]
    cpus = slots or max((os.cpu_count() or 1) // nodes, 1)
    options = [f"--num-cpus={cpus}", f"--memory={psutil.virtual_memory().total // nodes}"]
    gpus = visible_gpus()
    return [(options, {"CUDA_VISIBLE_DEVICES": ",".join(gpus[number::nodes])}) for number in range(nodes)]


def visible_gpus() -> list[str]:
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in named.split(",") if gpu]
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])
