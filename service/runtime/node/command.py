"""Starting a job's command, in a new process or in a fork of one that has imported torch."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from shoal.service.runtime import processes
from shoal.service.runtime.node.process_tree import ProcessTree

_SHELL_SYNTAX = re.compile(r"[|&;<>()$`\\*?\[\]{}#~!\n]")


def python_arguments(command: str) -> list[str] | None:
    """What follows `python`, if the command runs a script or a module and needs no shell."""
    if _SHELL_SYNTAX.search(command.strip()):
        return None
    try:
        program, *arguments = shlex.split(command)
    except ValueError:
        return None
    if arguments[:1] == ["-u"]:
        del arguments[0]
    match arguments:
        case ["-m", name, *_] | [name, *_] if not name.startswith("-"):
            runnable = arguments[0] == "-m" or name.endswith(".py")
            return arguments if runnable and program in ("python", "python3", sys.executable) else None
    return None


class Command(ProcessTree):
    """A running command, in a session and process group of its own. `output` is its stdout and stderr."""

    def __init__(
        self,
        command: str,
        cwd: Path,
        env: dict[str, str],
        fork_server: Path | None,
        python: str = sys.executable,
    ) -> None:
        arguments = python_arguments(command)
        self.in_shell = arguments is None
        self.output, sink = os.pipe()
        try:
            started = None
            if arguments and fork_server and python == sys.executable:
                # If the fork server is gone, a new interpreter is started below.
                with suppress(OSError):
                    started = _fork(fork_server, arguments, cwd, env, sink)
            if started is None:
                shell = shutil.which("bash") or "/bin/sh"
                argv = [python, *arguments] if arguments else [shell, "-c", command]
                process = processes.start(argv, cwd=cwd, env=env, output=sink)
                started = process.pid, process.wait
            pid, self._wait = started
        except BaseException:
            os.close(self.output)
            raise
        finally:
            os.close(sink)
        super().__init__(pid)

    def wait(self) -> int:
        """The exit status, or minus the signal that ended the command."""
        code = self._wait()
        # This is how a shell says that its child was killed.
        return 128 - code if self.in_shell and 128 < code < 128 + signal.NSIG else code


def _fork(
    server: Path, arguments: list[str], cwd: Path, env: dict[str, str], sink: int
) -> tuple[int, Callable[[], int]] | None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(server))
        socket.send_fds(connection, [b"."], [sink])
        connection.sendall(json.dumps({"arguments": arguments, "cwd": str(cwd), "env": env}).encode() + b"\n")
        replies = connection.makefile("rb")

    def wait() -> int:
        with replies:
            return int(replies.readline() or -signal.SIGKILL)

    if pid := replies.readline():
        return int(pid), wait
    replies.close()
    return None
