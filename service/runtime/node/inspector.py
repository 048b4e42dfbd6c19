"""Answers a coordinator's requests to look inside a worker, each on a thread of its own."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from shoal.service.coordinator.supervision import Answered, EndInspection, Inspect
from shoal.service.runtime.node.log_lines import Mask
from shoal.service.runtime.node.process_tree import ProcessTree
from shoal.service.runtime.node.side_command import SideCommand
from shoal.service.runtime.node.stacks import read_stacks
from shoal.service.runtime.node.workspace import Workspace

_END_S = 5.0
_log = logging.getLogger(__name__)


class Inspector:
    def __init__(self, send: Callable[[Answered], None]) -> None:
        self._send = send
        self._lock = threading.Lock()
        self._inside: tuple[Workspace, ProcessTree] | None = None
        self._refusal = "The job's command has not started yet. Its requirements may be being installed."
        self._commands: dict[int, tuple[SideCommand, threading.Thread]] = {}

    @contextmanager
    def serving(self, workspace: Workspace, command: ProcessTree) -> Iterator[None]:
        """Requests are refused outside of this, and the commands that they have started end with it."""
        self._inside = workspace, command
        try:
            yield
        finally:
            with self._lock:
                self._inside, self._refusal = None, "The worker has ended."
                running = list(self._commands.values())
            for side_command, _ in running:
                side_command.end("The command was ended, because its worker has.")
            for _, thread in running:
                thread.join(_END_S)

    def obey(self, order: Inspect | EndInspection) -> None:
        """Returns at once, since the caller must go on listening for orders."""
        with self._lock:
            if isinstance(order, EndInspection):
                if order.id in self._commands:
                    self._commands[order.id][0].end("The command was cancelled.")
            elif self._inside is None:
                self._send(Answered(order.id, last=True, problem=self._refusal))
            else:
                try:
                    self._begin(order, *self._inside)
                except RuntimeError as error:  # The job may have used up the node's threads.
                    self._fail(order, error)

    def _begin(self, order: Inspect, workspace: Workspace, command: ProcessTree) -> None:
        if order.command:
            side_command = SideCommand(order, workspace, self._send)
            self._commands[order.id] = side_command, self._start(order, side_command.run)
        else:
            self._start(order, partial(_stacks, order, workspace, command))

    def _fail(self, order: Inspect, error: Exception) -> None:
        _log.error("an inspection failed", exc_info=error)
        self._send(Answered(order.id, last=True, problem=f"The supervisor failed: {error!r}"))

    def _start(self, order: Inspect, work: Callable[[], Answered]) -> threading.Thread:
        def answer() -> None:
            self._send(Answered(order.id))
            try:
                self._send(work())
            except Exception as error:  # Someone is waiting for the answer.
                self._fail(order, error)
            with self._lock:
                self._commands.pop(order.id, None)

        thread = threading.Thread(target=answer, name="inspection", daemon=True)
        thread.start()
        return thread


def _stacks(order: Inspect, workspace: Workspace, command: ProcessTree) -> Answered:
    mask = Mask(workspace.assignment.secrets.values())
    stacks, problem = read_stacks(command.processes(), workspace.cwd.resolve(), order.time_limit_s, mask)
    return Answered(order.id, stacks=stacks, last=True, problem=problem)
