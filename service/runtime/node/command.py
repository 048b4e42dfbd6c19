"""Starting a job's command, and keeping hold of its processes."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from shoal.service.runtime import processes

_SHELL_SYNTAX = re.compile(r"[|&;<>()$`\\*?\[\]{}#~!\n]")
_RESCAN_S = 2.0
_FREEZE_S = 1.0
"""A process stops only once its present system call is over."""
_LOADER = "pt_data_worker"
"""The name that torch gives to the processes of a `DataLoader`."""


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


class Command:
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
            self.pid, self._wait = started
        except BaseException:
            os.close(self.output)
            raise
        finally:
            os.close(sink)
        self._family: set[psutil.Process] = set()
        self._scanned_s = -_RESCAN_S
        with suppress(psutil.Error):
            self._family = {psutil.Process(self.pid)}

    def wait(self) -> int:
        """The exit status, or minus the signal that ended the command."""
        code = self._wait()
        # This is how a shell says that its child was killed.
        return 128 - code if self.in_shell and 128 < code < 128 + signal.NSIG else code

    def is_stopped(self) -> bool:
        """Whether a signal has stopped any of its processes."""
        # Finding descendants reads the whole process table, which is too slow to do for every heartbeat.
        if time.monotonic() - self._scanned_s >= _RESCAN_S:
            self._scan()
        return any(_status(process) == psutil.STATUS_STOPPED for process in self._family)

    def is_dying(self) -> bool:
        """Whether it has ended, or SIGKILL is ending one of its processes."""
        self._scan()
        running = any(one.pid == self.pid and _status(one) != psutil.STATUS_ZOMBIE for one in self._family)
        return not running or any(_was_sent_sigkill(process.pid) for process in self._family)

    def is_gone(self) -> bool:
        """Whether nothing is left of it but loaders, which have nothing to save."""
        return all(_status(one) == psutil.STATUS_ZOMBIE or _is_loader(one) for one in self._family)

    def files_open_for_writing(self) -> set[Path]:
        """Only Linux tells a file's mode. Elsewhere every open file counts."""
        self._scan()
        files = []
        for process in self._family:
            with suppress(OSError, psutil.Error):
                files += process.open_files()
        return {Path(file.path) for file in files if getattr(file, "mode", "w") != "r"}

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Holds its processes still. A signal that is sent meanwhile is the first thing that they see."""
        self.signal(signal.SIGSTOP)
        try:
            deadline_s, still = time.monotonic() + _FREEZE_S, {psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE}
            while not still.issuperset(map(_status, self._family)) and time.monotonic() < deadline_s:
                time.sleep(0.002)
            yield
        finally:
            self.signal(signal.SIGCONT)

    def terminate(self) -> None:
        """Sends SIGTERM to all but its loaders, whose death raises an error in a script that is saving."""
        self._scan()
        if not any(map(_is_loader, self._family)):
            self.signal(signal.SIGTERM)
            return
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                belongs = process in self._family or os.getpgid(process.pid) == self.pid
                if belongs and not _is_loader(process):
                    process.terminate()

    def signal(self, number: int) -> None:
        """Signals the group, and the descendants that have left it."""
        self._scan()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)
        for process in self._family:
            with suppress(OSError, psutil.Error):
                if os.getpgid(process.pid) != self.pid:
                    process.send_signal(number)

    def _scan(self) -> None:
        family = {process for process in self._family if process.is_running()}
        for process in [process for process in family if process.pid == self.pid]:
            with suppress(psutil.Error):
                family.update(process.children(recursive=True))
        self._family, self._scanned_s = family, time.monotonic()


def _status(process: psutil.Process) -> str:
    try:
        return process.status()
    except psutil.Error:
        return psutil.STATUS_ZOMBIE


def _is_loader(process: psutil.Process) -> bool:
    try:
        return process.name() == _LOADER
    except psutil.Error:
        return False


def _was_sent_sigkill(pid: int) -> bool:
    """Whether SIGKILL is pending, which Linux shows until the process has been waited for."""
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except OSError:
        return False
    masks = re.findall(rb"^(?:Sig|Shd)Pnd:\s*(\w+)", status, re.MULTILINE)
    return any(int(mask, 16) & 1 << (signal.SIGKILL - 1) for mask in masks)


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
