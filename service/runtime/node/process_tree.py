"""A process that leads a session of its own, and all that it has started."""

import os
import re
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_RESCAN_S = 2.0
_FREEZE_S = 1.0
"""A process stops only once its present system call is over."""
_LOADER = "pt_data_worker"
"""The name that torch gives to the processes of a `DataLoader`."""


class ProcessTree:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._family: set[psutil.Process] = set()
        self._scanned_s = -_RESCAN_S
        with suppress(psutil.Error):
            self._family = {psutil.Process(pid)}

    def processes(self) -> list[psutil.Process]:
        """Its descendants, and the orphans that are still in its session, in the order of their ids."""
        self._scan()
        found = set(self._family)
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if os.getsid(pid) == self.pid:
                    found.add(psutil.Process(pid))
        return sorted(found, key=lambda process: process.pid)

    def watch(self) -> None:
        """Learns of new descendants, which could not be found once their parent had ended."""
        # Finding them reads the whole process table, which is too slow to do at every call.
        if time.monotonic() - self._scanned_s >= _RESCAN_S:
            self._scan()

    def is_stopped(self) -> bool:
        """Whether a signal has stopped any of its processes."""
        self.watch()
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

    def kill(self) -> None:
        """Kills all of `processes`, whatever their groups."""
        found = self.processes()
        self.signal(signal.SIGKILL)
        for process in found:
            with suppress(psutil.Error):
                process.kill()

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
