"""A `Runtime` of plain processes: pretend nodes, real supervisors and real coordinators, without Ray."""

import atexit
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache, wraps
from pathlib import Path

import psutil

from shoal.protocol.channel import encode
from shoal.service.coordinator.server import CoordinatorServer
from shoal.service.runtime.interface import BlockView, ClusterUnreachable, ClusterView, Node
from shoal.service.runtime.node.environment import WorkerPlacement, base_environment, reserve_port
from shoal.service.runtime.node.fork_server import READ_AT_START, ForkServer
from shoal.service.runtime.node.notices import Notice
from shoal.service.runtime.on_ray.search_driver import DriverProcess

HOST = "127.0.0.1"


def shared_fork_server():
    """Shared by the tests, so that torch is seldom imported.

    Importing scikit-learn or parts of torch sets variables here, after which an older server would not fork.
    """
    return _fork_server(frozenset(item for item in os.environ.items() if item[0].startswith(READ_AT_START)))


@cache
def _fork_server(_variables):
    server = ForkServer(base_environment(cpus=1))
    atexit.register(server.close)
    return server.path


class ProcessBlock:
    """A supervisor process for each of a block's workers."""

    def __init__(self, order, fork_server=None, gpus=None):
        self.order = order
        self.assignment = None
        self.error = None
        self._given = set()
        self._done = [None] * len(order.nodes)
        self._port = reserve_port(HOST)
        self.folder = Path(tempfile.mkdtemp(prefix="shoal-test-"))
        self.supervisors = []
        for rank in range(len(order.nodes)):
            program = [sys.executable, "-P", Path(__file__).with_name("supervisor_process.py")]
            process = subprocess.Popen(
                program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, start_new_session=True
            )
            master = f"{HOST}:{self._port.getsockname()[1]}"
            devices = gpus or [[] for _ in order.nodes]
            placement = WorkerPlacement(
                rank, order.nodes, order.worker.cpus, devices, master, self.folder, fork_server
            )
            process.stdin.write(encode(placement))
            self.supervisors.append(process)
        for rank in range(len(order.nodes)):
            threading.Thread(target=self._follow, args=[rank], daemon=True).start()

    def view(self):
        if self.error:
            return BlockView("dead", self.assignment, self.error)
        return BlockView("idle" if set(self._done) == {self.assignment} else "busy", self.assignment)

    def assign(self, assignment):
        if assignment.id not in self._given:
            self._given.add(assignment.id)
            self.assignment = assignment.id
            self.tell(assignment)

    def tell(self, message):
        for process in self.supervisors:
            with suppress(OSError, ValueError):
                process.stdin.write(encode(message))

    def kill(self, error="stopped"):
        self.error = self.error or error
        for process in self.supervisors:
            process.kill()
        for process in self.supervisors:
            process.wait()
            process.stdin.close()
        self._port.close()

    def processes(self):
        """Its supervisors, and all that they run."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if Path(process.cwd()).is_relative_to(self.folder):
                    found.append(process)
        return found + [psutil.Process(each.pid) for each in self.supervisors if each.poll() is None]

    def _follow(self, rank):
        with self.supervisors[rank].stdout as lines:
            for line in lines:
                self._done[rank] = line.decode().strip()
        # Ray Train, too, ends a whole group when one worker dies.
        self.kill(f"the supervisor of worker {rank} died")


def _call(method):
    @wraps(method)
    def call(self, *arguments, **keywords):
        with self._lock:
            if not self.reachable:
                raise ClusterUnreachable("the test has cut the cluster off")
            return method(self, *arguments, **keywords)

    return call


class ProcessRuntime:
    """Nodes are `node-0`, `node-1` and so on, unless `nodes` is a list of `Node`.

    With `warm`, Python commands are forked from a process that has imported torch. Scripts that need no torch
    are better off without. Coordinators are threads of this process. Set `reachable` to cut the caller off.
    With `external`, `close()` leaves everything running for the next server, and `shut_down()` ends it.
    """

    def __init__(self, nodes=2, slots=2, *, warm=True, external=False):
        self.reachable = True
        self.wanted = []
        self.nodes = {}
        self.blocks = {}
        self.coordinators = {}
        self._external = external
        self._warm = warm
        self._notices = {}
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        if isinstance(nodes, int):
            for _ in range(nodes):
                self.add_node(slots)
        else:
            self.nodes = {node.id: node for node in nodes}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.shut_down()

    @_call
    def observe(self):
        return ClusterView(
            list(self.nodes.values()),
            {name: block.view() for name, block in self.blocks.items()},
            {name: server.address for name, server in self.coordinators.items()},
        )

    @_call
    def start_coordinator(self, name, settings):
        if name not in self.coordinators:
            self.coordinators[name] = CoordinatorServer(settings, HOST)

    @_call
    def stop_coordinator(self, name):
        self.kill_coordinator(name)

    @_call
    def start_block(self, order):
        if order.name in self.blocks:
            return
        block = self.blocks[order.name] = ProcessBlock(order, shared_fork_server() if self._warm else None)
        for node in set(order.nodes):
            if node not in self.nodes:
                block.kill(f"node {node} is gone")
            elif node in self._notices:
                block.tell(self._notices[node])

    @_call
    def assign(self, block, assignment):
        if block in self.blocks:
            self.blocks[block].assign(assignment)

    @_call
    def stop_block(self, name):
        if block := self.blocks.pop(name, None):
            block.kill()

    @_call
    def demand(self, wanted):
        self.wanted = wanted

    def start_search_driver(self, search_id, wake):
        return DriverProcess(search_id, Path(os.devnull), wake)

    def close(self):
        if not self._external:
            self.shut_down()

    # What a test can do to the cluster.

    def add_node(self, cpus=2, **fields):
        with self._lock:
            defaults = {"id": f"node-{next(self._numbers)}", "gpus": 0, "memory_gb": 16}
            node = Node(cpus=cpus, **defaults | fields)
            self.nodes[node.id] = node
            return node.id

    def kill_node(self, node):
        with self._lock:
            del self.nodes[node]
            for block in self._blocks_on(node):
                block.kill(f"node {node} is gone")

    def drain_node(self, node, seconds_left=30, reason="the node is being drained"):
        """Gives notice. As with Ray, the deadline itself kills nothing."""
        with self._lock:
            self.nodes[node] = replace(self.nodes[node], draining=True)
            self._notices[node] = Notice(reason, time.time() + seconds_left)
            for block in self._blocks_on(node):
                block.tell(self._notices[node])

    def signal_node(self, node, number=signal.SIGSTOP):
        """Freezes everything on a node, or with SIGCONT lets it go on."""
        for block in self._blocks_on(node):
            for process in block.processes():
                with suppress(psutil.Error):
                    process.send_signal(number)

    def kill_coordinator(self, name):
        with self._lock:
            if server := self.coordinators.pop(name, None):
                server.close()

    def shut_down(self):
        """Ends every block and coordinator, as the loss of a whole cluster would. The nodes stay."""
        with self._lock:
            while self.blocks:
                self.blocks.popitem()[1].kill()
            for name in list(self.coordinators):
                self.kill_coordinator(name)

    def _blocks_on(self, node):
        with self._lock:
            return [block for block in self.blocks.values() if node in block.order.nodes]
