"""Runs a command of `shoal exec` beside the job's own, and passes on what it prints."""

import os
import selectors
import signal
import subprocess
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import psutil

from shoal import reporting
from shoal.inside_wire import MAX_EXEC_OUTPUT_BYTES
from shoal.protocol import worker_settings
from shoal.service.coordinator.supervision import Answered, Inspect
from shoal.service.runtime import processes
from shoal.service.runtime.guard import Guard
from shoal.service.runtime.node.log_lines import Mask, as_shown
from shoal.service.runtime.node.process_tree import ProcessTree
from shoal.service.runtime.node.workspace import Workspace
from shoal.text import format_bytes, format_duration

_EXIT_NOT_FOUND = 127
_EXIT_CANNOT_RUN = 126
_LOOK_S = 0.1
_GRACE_S = 2.0
_READ_BYTES = 1 << 20
_MESSAGE_CHARACTERS = 1 << 16
"""A coordinator hangs up on a message that is too long, and that would end the worker."""
_WAYS_INTO_THE_JOB = (worker_settings.VARIABLE, reporting.VARIABLE, "MASTER_ADDR", "MASTER_PORT")
"""With these a script would call the coordinator, add to the job's curves, or join its process group."""


class SideCommand:
    def __init__(self, order: Inspect, workspace: Workspace, send: Callable[[Answered], None]) -> None:
        self._order = order
        self._workspace = workspace
        self._send = send
        self._mask = Mask(workspace.assignment.secrets.values())
        self._mark = uuid.uuid4().hex
        """In the environment of all that it starts, by which even a daemon is found."""
        self._printed_bytes = 0
        self._unsent = bytearray(), bytearray()
        """What has been read of stdout and of stderr. Only whole lines are sent, so no secret is split."""
        self._problem: str | None = None
        self._ending = threading.Event()

    def end(self, problem: str) -> None:
        """Has `run` end the command. The first reason is the one that the user is told."""
        self._problem = self._problem or problem
        self._ending.set()

    def run(self) -> Answered:
        """Returns the last answer, once nothing is left of the command."""
        order, workspace = self._order, self._workspace
        assert order.command
        older = set(psutil.process_iter())
        with closing(Guard()) as guard:
            try:
                process = processes.start(
                    order.command,
                    cwd=workspace.cwd,
                    env=_environment(workspace, order) | {worker_settings.EXEC_VARIABLE: self._mark},
                    output=subprocess.PIPE,
                    errors=subprocess.PIPE,
                )
            except OSError as error:
                status = _EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else _EXIT_CANNOT_RUN
                problem = f"{order.command[0]!r} could not be started: {error.strerror}."
                return Answered(order.id, last=True, exit_status=status, problem=problem)
            guard.watch(process.pid)
            _give_way_to_training(process.pid)
            with process:
                code = self._follow(process, older)
            guard.watch()
        status = 128 - code if code < 0 else code  # As a shell gives it.
        return Answered(
            order.id, last=True, exit_status=None if self._problem else status, problem=self._problem
        )

    def _follow(self, process: subprocess.Popen[bytes], older: set[psutil.Process]) -> int:
        tree = ProcessTree(process.pid)
        deadline_s = time.monotonic() + self._order.time_limit_s
        with selectors.DefaultSelector() as pipes:
            for pipe, unsent in zip((process.stdout, process.stderr), self._unsent, strict=True):
                assert pipe
                pipes.register(pipe, selectors.EVENT_READ, unsent)
            try:
                while process.poll() is None and not self._ending.wait(_LOOK_S):
                    tree.watch()
                    self._relay(pipes)
                    if time.monotonic() > deadline_s:
                        limit = format_duration(self._order.time_limit_s)
                        self.end(f"The command was ended at its time limit of {limit}.")
                if process.poll() is None:
                    tree.signal(signal.SIGTERM)
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_GRACE_S)
            finally:
                tree.kill()
                _kill_marked(self._mark, older)
            self._relay(pipes)
        if self._printed_bytes <= MAX_EXEC_OUTPUT_BYTES:  # A line that was cut may end in half a secret.
            self._pass_on(*map(bytes, self._unsent))
        return process.wait()

    def _relay(self, pipes: selectors.BaseSelector) -> None:
        """Passes on what the pipes hold, and what follows without a pause."""
        until_s = time.monotonic() + _LOOK_S
        while self._printed_bytes <= MAX_EXEC_OUTPUT_BYTES and (ready := pipes.select(_LOOK_S / 10)):
            for key, _ in ready:
                data = os.read(key.fd, _READ_BYTES)
                if not data:
                    pipes.unregister(key.fileobj)
                room = max(MAX_EXEC_OUTPUT_BYTES - self._printed_bytes, 0)
                self._printed_bytes += len(data)
                key.data.extend(data[:room])
            if time.monotonic() > until_s:
                break
        self._pass_on(*map(_take_whole_lines, self._unsent))
        if self._printed_bytes > MAX_EXEC_OUTPUT_BYTES:
            self.end(f"The command was ended for printing more than {format_bytes(MAX_EXEC_OUTPUT_BYTES)}.")

    def _pass_on(self, stdout: bytes, stderr: bytes) -> None:
        out, err = as_shown(stdout, self._mask), as_shown(stderr, self._mask)
        for start in range(0, max(len(out), len(err)), _MESSAGE_CHARACTERS):
            part = slice(start, start + _MESSAGE_CHARACTERS)
            self._send(Answered(self._order.id, out[part], err[part]))


def _take_whole_lines(unsent: bytearray) -> bytes:
    lines = bytes(unsent[: unsent.rfind(b"\n") + 1])
    del unsent[: len(lines)]
    return lines


def _kill_marked(mark: str, older: set[psutil.Process]) -> None:
    """The older processes are passed over, since reading one that hangs in a driver may hang too."""
    seen = set(older)
    # A daemon may have forked meanwhile, so it looks again after each find.
    while found := {one for one in psutil.process_iter() if one not in seen and _mark_of(one) == mark}:
        for process in found:
            with suppress(psutil.Error):
                process.kill()
        seen |= found


def _mark_of(process: psutil.Process) -> str | None:
    with suppress(OSError, psutil.Error):
        return process.environ().get(worker_settings.EXEC_VARIABLE)
    return None


def _environment(workspace: Workspace, order: Inspect) -> dict[str, str]:
    env = {name: value for name, value in workspace.env.items() if name not in _WAYS_INTO_THE_JOB}
    # A second process on a GPU can take the memory that training is about to need.
    return env if order.gpus else env | {"CUDA_VISIBLE_DEVICES": ""}


def _give_way_to_training(pid: int) -> None:
    """It gets the CPU last, and is the first that the kernel kills when memory runs out."""
    with suppress(OSError):  # It may have ended already.
        os.setpriority(os.PRIO_PGRP, pid, 19)
        Path(f"/proc/{pid}/oom_score_adj").write_text("1000")
