"""A cluster of plain processes that outlives its `shoal serve`, and that several can share, as on Ray.

The test's process holds a `ProcessRuntime`. As a program, this is `shoal` with a proxy to that runtime.
"""

import sys
import threading
from multiprocessing.managers import BaseManager
from unittest import mock

_KEY = b"process cluster"


class ProcessCluster:
    """Stands where a `RayCluster` would, in a `ServeProcess`."""

    def __init__(self, nodes, slots):
        from tests.support.process_runtime import ProcessRuntime

        class Manager(BaseManager):
            pass

        self.runtime = ProcessRuntime(nodes, slots, external=True)
        Manager.register("runtime", lambda: self.runtime)
        self._server = Manager(("127.0.0.1", 0), _KEY).get_server()
        self._server.stop_event = threading.Event()
        threading.Thread(target=self._server.accepter, daemon=True).start()
        self.address = "{}:{}".format(*self._server.address)
        self.env = {}
        self.shoal = [sys.executable, "-P", __file__]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.stop_event.set()
        self.runtime.shut_down()


def _connect(_installation, settings):
    BaseManager.register("runtime")
    host, port = settings.ray.split(":")
    manager = BaseManager((host, int(port)), _KEY)
    manager.connect()
    return manager.runtime()


if __name__ == "__main__":
    from shoal.api.cli import main

    with mock.patch("shoal.service.app._open_runtime", _connect):
        main()
