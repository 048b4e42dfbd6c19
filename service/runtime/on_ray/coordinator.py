"""A job's coordinator on Ray."""

import os
import threading

import ray

from shoal.service.coordinator.control import AttemptSettings
from shoal.service.coordinator.server import CoordinatorServer


class CoordinatorActor:
    """The actor. It only gives the coordinator a process: everyone talks to that over its own socket."""

    def __init__(self, settings: AttemptSettings) -> None:
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        self._server = CoordinatorServer(settings, host)
        threading.Thread(target=self._exit_with_server, daemon=True).start()

    def view(self) -> str:
        return self._server.address

    def _exit_with_server(self) -> None:
        """The control plane takes a living actor for a working coordinator."""
        self._server.wait()
        os._exit(1)
