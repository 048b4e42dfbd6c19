"""The runtime on Ray, as the server sees it.

Ray kills a driver whose head has died. So the connection is held by a child process, which is replaced when
it dies or hangs, and this module imports no Ray.
"""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shoal.errors import Invalid
from shoal.service import ray_internals
from shoal.service.coordinator.control import AttemptSettings
from shoal.service.runtime.interface import (
    Assignment,
    BlockOrder,
    ClusterUnreachable,
    ClusterView,
    NodeDemand,
)
from shoal.service.runtime.node.notices import NoticeSource
from shoal.service.runtime.on_ray.local_cluster import ClusterAccess, ManagedCluster
from shoal.service.runtime.on_ray.search_driver import DriverProcess
from shoal.service.runtime.processes import ChildProcess

CALL_TIMEOUT_S = 5
_HUNG_AFTER_S = 20
_CONNECT_TIMEOUT_S = 90
_RECONNECT_DELAY_S = 1


def check_address(address: str) -> None:
    """Refuses a Ray Client URL, or a host without a port. Ray would take minutes to fail on either."""
    if "://" in address or not (address == "auto" or address.rpartition(":")[2].isdecimal()):
        raise Invalid(f"Shoal cannot use {address}: give the head's own address, such as 10.0.0.1:6379.")


class RayRuntime:
    """Connects to the cluster at `address`, or starts one. Until that is done, calls find it unreachable.

    A runtime adopts what an earlier one of the same `installation` left running, and touches nothing else.
    """

    def __init__(
        self,
        installation: str,
        home: Path,
        *,
        address: str | None,
        nodes: int = 1,
        slots: int | None = None,
        notices: NoticeSource | None = None,
    ) -> None:
        if address:
            check_address(address)
        ray_internals.check_installed_ray()
        home.mkdir(parents=True, exist_ok=True)
        self._log = home / "ray.log"
        self._given_access = ClusterAccess(address, {}) if address else None
        self._own_cluster = None if address else ManagedCluster(self._log, nodes, slots)
        self._nodes_expected = 0 if address else nodes
        self._child_settings = (f"shoal-{installation}", notices, self._own_cluster is not None)
        self._closed = False
        self._child: _ConnectionProcess | None = None
        self._retry_at_s = 0.0
        self._lock = threading.Lock()

    def observe(self) -> ClusterView:
        view: ClusterView = self._call("observe")
        # Half a cluster would have jobs refused as too large, or started too small.
        if len(view.nodes) < self._nodes_expected:
            raise ClusterUnreachable(f"{len(view.nodes)} of Ray's {self._nodes_expected} nodes have started")
        self._nodes_expected = 0
        return view

    def start_coordinator(self, name: str, settings: AttemptSettings) -> None:
        self._call("start_coordinator", name, settings)

    def stop_coordinator(self, name: str) -> None:
        self._call("stop_coordinator", name)

    def start_block(self, order: BlockOrder) -> None:
        self._call("start_block", order)

    def assign(self, block: str, assignment: Assignment) -> None:
        self._call("assign", block, assignment)

    def stop_block(self, name: str) -> None:
        self._call("stop_block", name)

    def release_device(self, name: str) -> None:
        self._call("release_device", name)

    def demand(self, wanted: list[NodeDemand]) -> None:
        self._call("demand", wanted)

    def start_search_driver(self, search_id: str, wake: Callable[[], None]) -> DriverProcess:
        return DriverProcess(search_id, self._log, wake)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._disconnect()
        if self._own_cluster:
            self._own_cluster.close()

    def _call(self, method: str, *arguments: object) -> Any:
        with self._lock:
            access = self._own_cluster.access if self._own_cluster else self._given_access
            if self._child and self._child.access != access:
                self._disconnect()
            if access is None or self._closed:
                raise ClusterUnreachable("Ray is starting")
            if self._child is None:
                if time.monotonic() < self._retry_at_s:
                    raise ClusterUnreachable(f"there is no connection to Ray; see {self._log}")
                self._child = _ConnectionProcess(access, self._child_settings, self._log)
            try:
                return self._child.call(method, arguments)
            except (OSError, EOFError) as error:
                self._disconnect()
                self._retry_at_s = time.monotonic() + _RECONNECT_DELAY_S
                raise ClusterUnreachable(f"there is no connection to Ray; see {self._log}") from error

    def _disconnect(self) -> None:
        if self._child:
            self._child.close()
        self._child = None


class _ConnectionProcess(ChildProcess):
    """The child process. `OSError` and `EOFError` mean that it is of no more use."""

    def __init__(self, access: ClusterAccess, settings: tuple[object, ...], log: Path) -> None:
        super().__init__("shoal.service.runtime.on_ray.ray_connection", os.environ | access.env, log)
        self.access = access
        self.connection.send((access.address, *settings))
        self._reply_due_s: float | None = time.monotonic() + _CONNECT_TIMEOUT_S

    def call(self, method: str, arguments: tuple[object, ...]) -> Any:
        if self._reply_due_s:
            # The reply to a call that timed out must be read first, and is dropped.
            self._receive(0)
        self.connection.send((method, arguments))
        self._reply_due_s = time.monotonic() + _HUNG_AFTER_S
        reply = self._receive(CALL_TIMEOUT_S)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _receive(self, timeout_s: float) -> Any:
        if self.connection.poll(timeout_s):
            self._reply_due_s = None
            return self.connection.recv()
        if self._reply_due_s and time.monotonic() > self._reply_due_s:
            raise TimeoutError
        raise ClusterUnreachable(f"waiting for Ray at {self.access.address}")
