"""Reads the Python stacks of a command's processes with py-spy, which needs no help from them."""

import json
import os
import shutil
import subprocess
import sysconfig
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import psutil

from shoal.service.coordinator.supervision import Stack, Thread
from shoal.service.runtime.node import fork_server

DENIED = (
    "The node does not let Shoal read this worker's processes: ptrace is denied. An admin can set the node's "
    "sysctl kernel.yama.ptrace_scope to 0, or give Ray the capability SYS_PTRACE, which on Kubernetes is "
    "the chart's ray.allowPtrace."
)

_TRIES = 5
_MOST_FRAMES = 200
_MOST_THREADS = 1000
_LONGEST_NAME = 300
_MOST_CHARACTERS = 200_000
_MOST_PROBLEMS = 5


class _Unreadable(Exception):
    pass


def read_stacks(
    processes: Iterable[psutil.Process], folder: Path, patience_s: float, mask: Callable[[str], str]
) -> tuple[list[Stack], str | None]:
    """Each distinct stack with its threads, and why any are missing. Files in `folder` are named from there.

    Workers have different folders, and their stacks could not otherwise be compared.
    """

    def shown(name: str) -> str:
        # The kernel cuts a process's name at 15 bytes, which may be within a character.
        return mask(name)[:_LONGEST_NAME].encode(errors="replace").decode()

    deadline_s, problems = time.monotonic() + patience_s, []
    found: dict[tuple[str, ...], list[Thread]] = defaultdict(list)
    for process in filter(_runs_python, processes):
        try:
            program = shown(process.name())
            for thread in _dump(process, deadline_s):
                frames = tuple(map(shown, _frames(thread["frames"], folder)))
                # Threads have no names until a script imports `threading`.
                is_main = thread["os_thread_id"] == process.pid
                name = shown(thread["thread_name"] or ("MainThread" if is_main else "Thread"))
                found[frames].append(Thread(process.pid, program, name, thread["active"]))
        except psutil.Error:
            continue  # It has ended meanwhile.
        except _Unreadable as error:
            problems.append(str(error))
        except subprocess.TimeoutExpired:
            problems.append(f"Not all of its processes could be read in {patience_s:g} s.")
            break
    if not (found or problems):
        problems.append("None of its processes runs Python.")
    stacks = _bounded(found)
    if sum(len(stack.threads) for stack in stacks) < sum(len(found[frames]) for frames in found if frames):
        problems.append("It has too many threads to show them all.")
    return stacks, mask(" ".join(list(dict.fromkeys(problems))[:_MOST_PROBLEMS])) or None


def _runs_python(process: psutil.Process) -> bool:
    """Goes by the program and its libraries, since a process may have any name."""
    try:
        if "python" in Path(process.exe()).name.lower():
            return True
        with suppress(OSError):
            return b"/libpython" in Path(f"/proc/{process.pid}/maps").read_bytes()
        return False
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)  # py-spy is then denied too, and that is reported.


def _dump(process: psutil.Process, deadline_s: float) -> list[dict[str, Any]]:
    """The process is never paused, so it may change a frame while that is read, and need another try."""
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")
    if program is None:
        raise _Unreadable("py-spy is not installed on the node.")
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(process.pid)]
    for _ in range(_TRIES):
        result = subprocess.run(
            command, capture_output=True, errors="replace", timeout=deadline_s - time.monotonic()
        )
        if result.returncode == 0:
            return sorted(json.loads(result.stdout), key=lambda thread: thread["os_thread_id"] or 0)
        if "permission denied" in result.stderr.lower() or "not permitted" in result.stderr:
            raise _Unreadable(DENIED)
        if process.status() == psutil.STATUS_ZOMBIE:
            return []
    cause = result.stderr.strip().partition("\n")[0].removeprefix("Error: ")
    raise _Unreadable(f"Process {process.pid} could not be read: {cause[:_LONGEST_NAME]}.")


def _frames(innermost_first: list[dict[str, Any]], folder: Path) -> list[str]:
    # What lies beneath a forked command is Shoal's, and a new interpreter would not have it.
    own = takewhile(lambda frame: frame["filename"] != fork_server.__file__, innermost_first)
    frames = [f"{frame['name']} ({_file(frame, folder)}:{frame['line']})" for frame in own][::-1]
    if (excess := len(frames) - _MOST_FRAMES) > 0:
        return [*frames[: _MOST_FRAMES // 2], f"[{excess} more frames]", *frames[-_MOST_FRAMES // 2 :]]
    return frames


def _file(frame: dict[str, Any], folder: Path) -> str:
    path = Path(os.path.normpath(frame["filename"]))
    if path.is_relative_to(folder):
        return str(path.relative_to(folder))
    return str(frame["short_filename"] or path)


def _bounded(found: dict[tuple[str, ...], list[Thread]]) -> list[Stack]:
    stacks, characters, threads = [], 0, 0
    for frames, own in found.items():
        characters += sum(map(len, frames))
        if frames and characters <= _MOST_CHARACTERS and threads < _MOST_THREADS:
            stacks.append(Stack(list(frames), own[: _MOST_THREADS - threads]))
            threads += len(own)
    return stacks
