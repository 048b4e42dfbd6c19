"""A supervisor's connection to its coordinator: heartbeats and output go out, and orders come in."""

import os
import select
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from shoal.protocol.channel import Channel, Decoder
from shoal.service.coordinator.supervision import (
    HEARTBEAT_S,
    Closing,
    Exited,
    FromSupervisor,
    Heartbeat,
    Printed,
    Started,
    Supervising,
    Terminate,
    ToSupervisor,
    Warned,
)
from shoal.service.runtime.node.command import Command
from shoal.service.runtime.node.inspector import Inspector
from shoal.service.runtime.node.log_lines import LineSplitter
from shoal.service.runtime.node.memory import MemoryKills
from shoal.service.runtime.node.unfinished_outputs import unfinished

MAX_BATCH_LINES = 500

_DECODER: Decoder[ToSupervisor] = Decoder(ToSupervisor)


class CoordinatorConnection:
    """The connection to a coordinator, with one thread that sends heartbeats and one that takes orders."""

    def __init__(self, address: str, hello: Supervising, command: Command | None) -> None:
        self.kill_at_s: float | None = None
        self.stopped_early = False
        """Whether the command was told to end because its training should, or to save and make way."""
        self.asked_to_save_at: float | None = None
        """When the command was told to end before its work was done, by the clock of files."""
        self.output_roots: Callable[[], list[Path]] = list
        self.inspector = Inspector(self.send)
        self._command = command
        self._memory_kills = MemoryKills()
        self._over = threading.Event()
        self._hung_up = threading.Event()
        self._channel = Channel(address, _DECODER)
        self.send(hello)
        self._beating = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._beating.start()
        threading.Thread(target=self._listen, name="orders", daemon=True).start()

    def is_up(self) -> bool:
        return not self._hung_up.is_set()

    def send(self, message: FromSupervisor) -> None:
        # It is the listener that deals with a broken connection.
        with suppress(OSError):
            self._channel.send(message)

    def warn(self, message: str) -> None:
        self.send(Warned(message))

    def follow(self, command: Command) -> None:
        """Reports the next command, and kills it if the coordinator has meanwhile ordered an end."""
        self._command = command
        if self.kill_at_s is not None or not self.is_up():
            self.kill_command()
        self.send(Started(command.pid))

    def describe_exit(self, code: int) -> Exited:
        terminated = self.kill_at_s is not None
        out_of_memory = code == -signal.SIGKILL and not terminated and self._memory_kills.caused_the_end()
        return Exited(code, terminated, out_of_memory)

    def kill_command(self) -> None:
        # The command is forgotten, so that no later signal reaches a process that reuses its id.
        command, self._command = self._command, None
        if command:
            command.signal(signal.SIGKILL)

    def finish(self, error: str | None, *, outputs_stored: bool = True) -> None:
        self._over.set()
        self._beating.join()
        self.send(Closing(error, outputs_stored))

    def close(self) -> None:
        self._over.set()
        self._channel.close()

    def _beat(self) -> None:
        while not self._over.wait(HEARTBEAT_S):
            if command := self._command:
                self._memory_kills.poll(command.is_dying)
            if not (command and command.is_stopped()):
                self.send(Heartbeat())

    def _listen(self) -> None:
        with suppress(OSError, ValueError):
            while True:
                if not isinstance(order := self._channel.receive(), Terminate):
                    self.inspector.obey(order)
                    continue
                if order.expects_save:
                    self.asked_to_save_at = time.time()
                if order.spare_outputs:
                    self.stopped_early = True
                    threading.Thread(
                        target=self._terminate_between_writes, args=[order.grace_s], daemon=True
                    ).start()
                else:
                    self._terminate(order.grace_s)
        self._hung_up.set()
        self.kill_command()

    def _terminate_between_writes(self, grace_s: float) -> None:
        """A script often saves its model just after the report that stops it."""
        deadline_s = time.monotonic() + grace_s
        while command := self._command:
            files = self._unfinished_outputs(command)
            if files and time.monotonic() > deadline_s:
                self.warn(f"The script was stopped while writing {files[0].name!r}, which may be incomplete.")
                break
            time.sleep(0.05)  # A script that was between two files will have opened the next.
            if not files and self._command:
                # Unless it is frozen, it can open and so empty a file between this look and the signal.
                with command.frozen():
                    if not self._unfinished_outputs(command):
                        self._terminate(grace_s)
                        return
        self._terminate(grace_s)

    def _unfinished_outputs(self, command: Command) -> list[Path]:
        return unfinished(command.files_open_for_writing(), self.output_roots())

    def _terminate(self, grace_s: float) -> None:
        first = self.kill_at_s is None
        self.kill_at_s = min(self.kill_at_s or float("inf"), time.monotonic() + grace_s)
        if (command := self._command) is None:
            return
        if first and grace_s > 0:
            command.terminate()
        timer = threading.Timer(grace_s, self.kill_command)
        timer.daemon = True
        timer.start()


class OutputRelay:
    """Passes a command's output on, from a thread of its own."""

    def __init__(self, pipe: int, connection: CoordinatorConnection, secrets: Iterable[str]) -> None:
        self._splitter = LineSplitter(secrets)
        self._pipe = pipe
        self._connection = connection
        self._last_lines: deque[str] = deque(maxlen=500)
        self._ended = False
        self._thread = threading.Thread(target=self._run, name="output", daemon=True)
        self._thread.start()

    def finish(self) -> list[str]:
        """Sends what the ended command has left in the pipe, and returns its last lines."""
        self._ended = True
        self._thread.join()
        os.close(self._pipe)
        return list(self._last_lines)

    def _run(self) -> None:
        readable = select.poll()
        readable.register(self._pipe, select.POLLIN)
        # A daemon that got away may hold the pipe open for ever. One read empties a pipe, so the first to
        # begin after the command's end is the last that is needed.
        last = False
        while not last:
            last = self._ended
            if readable.poll(0 if last else 200):
                data = os.read(self._pipe, 1 << 20)
                if not data:
                    break
                self._send(self._splitter.feed(data, time.monotonic()))
                # Gathers the many small writes of unbuffered output into one message.
                time.sleep(0.01)
        self._send(self._splitter.finish())

    def _send(self, lines: list[str]) -> None:
        self._last_lines.extend(lines)
        for start in range(0, len(lines), MAX_BATCH_LINES):
            self._connection.send(Printed(lines[start : start + MAX_BATCH_LINES]))
