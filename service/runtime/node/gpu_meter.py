"""Measures a worker's GPUs in a process of its own, since a broken driver may hang or crash its caller."""

import os
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from shoal.service.coordinator.supervision import GpuUse
from shoal.service.runtime.node.gpu_use import open_gpus
from shoal.service.runtime.processes import ChildProcess

_SAMPLE_S = 1.0
_PATIENCE_S = 5.0


class GpuMeter:
    def __init__(self, devices: Sequence[str], *, shared: bool) -> None:
        self._unknown = [GpuUse(None, None)] * len(devices)
        self._child = ChildProcess(__name__, os.environ, Path(os.devnull))
        self._child.connection.send((devices, shared))
        self._has_asked = False

    def read(self, pids: Collection[int]) -> list[GpuUse]:
        """The use since the last answer. It is unknown while the driver hangs, and once it has crashed."""
        connection = self._child.connection
        with suppress(OSError, EOFError):
            if not self._has_asked:
                connection.send(pids)
                self._has_asked = True
            if connection.poll(_PATIENCE_S):
                self._has_asked = False
                use: list[GpuUse] = connection.recv()
                return use
        return self._unknown

    def close(self) -> None:
        """It may never return, if the process is stuck in the driver."""
        self._child.close()


def _serve(connection: Connection) -> None:
    devices, shared = connection.recv()
    gpus = open_gpus(devices, shared=shared)
    while True:
        pids = connection.recv() if connection.poll(_SAMPLE_S) else None
        for gpu in gpus:
            gpu.sample()
        if pids is not None:
            connection.send([gpu.read(pids) for gpu in gpus])


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
