"""The one way in which the service starts a process."""

import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from multiprocessing import Pipe
from pathlib import Path
from typing import IO

from shoal.service.runtime.guard import Guard


def python_module(module: str, *arguments: object) -> list[str]:
    """The command that runs one of Shoal's modules. With `-P`, nothing in the working folder shadows it."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def start(
    command: Sequence[str],
    *,
    env: Mapping[str, str],
    output: int | IO[bytes],
    cwd: Path = Path("/"),  # Ray puts a driver's folder on the module path of every actor.
    stdin: int = subprocess.DEVNULL,
    pass_fds: Sequence[int] = (),
    errors: int = subprocess.STDOUT,
) -> subprocess.Popen[bytes]:
    """Starts a process in a session of its own, so that it can be killed with all its descendants."""
    # A Ray worker blocks SIGINT, which the child would inherit.
    blocked = signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        return subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            pass_fds=pass_fds,
            stdin=stdin,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


class ChildProcess:
    """One of Shoal's modules, run as a child that ends with this process.

    Its one argument is the descriptor of the pipe whose other end is `connection`.
    """

    def __init__(self, module: str, env: Mapping[str, str], log: Path) -> None:
        self._guard = Guard()
        self.connection, far_end = Pipe()
        with far_end, log.open("ab") as output:
            pipe = far_end.fileno()
            self.process = start(python_module(module, pipe), env=env, output=output, pass_fds=[pipe])
        self._guard.watch(self.process.pid)

    def close(self) -> None:
        self._guard.watch()
        self._guard.close()
        self.process.kill()
        self.process.wait()
        self.connection.close()
