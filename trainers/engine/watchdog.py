"""Tells the coordinator what the training thread cannot: whether it moves, and that SIGTERM has come."""

import gc
import os
import queue
import signal
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any

from shoal.protocol.messages import Alive, Moving, Preempted, Stuck
from shoal.protocol.worker_settings import EXIT_CUT_OFF
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.copying import fetching
from shoal.trainers.engine.script import LoopCursor
from shoal.trainers.sync import fragments
from shoal.trainers.sync.block_group import BlockGroup

_WAITING_MODULES = {
    CoordinatorClient.__module__,
    BlockGroup.__module__,
    fetching.__name__,
    fragments.__name__,
}
"""A thread that stays in one of these is waiting for other workers, and is not stuck."""
_COMPILERS = {"torch._dynamo.convert_frame", "torch._inductor.compile_fx", "triton.compiler.compiler"}
"""A thread under one of these may wait on one line for as long as another process compiles."""
_LOOKING = threading.Lock()


class Watchdog:
    """A worker is stuck when it stays on one line and gets no further. A long evaluation keeps moving."""

    def __init__(self, coordinator: CoordinatorClient, hang_after_s: float, cursor: LoopCursor) -> None:
        self._coordinator = coordinator
        self._hang_after_s = hang_after_s
        self._cursor = cursor
        self._watched = threading.get_ident()
        self._script_handler: Any = None
        self._terminated = self.loop_over = False
        # A signal handler may interrupt a send, so it only puts on this queue, which is reentrant.
        self._signals: queue.SimpleQueue[Preempted] = queue.SimpleQueue()
        coordinator.send(Alive())
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def catch_sigterm(self) -> None:
        """From now on SIGTERM is a notice to leave: the block commits its work and then leaves.

        The script's own handler is put off until then, because it would end the whole job's training.
        """
        if threading.current_thread() is not threading.main_thread():
            return
        if (script_handler := signal.getsignal(signal.SIGTERM)) == self._on_sigterm:
            return
        self._script_handler = script_handler
        signal.signal(signal.SIGTERM, self._on_sigterm)
        # The script's own children, such as a pool's, must still die when it terminates them.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, script_handler))

    def pass_sigterm_on(self) -> bool:
        """Calls the script's handler, if SIGTERM has come. Returns whether that tried to exit."""
        if self._terminated and callable(script_handler := self._script_handler):
            self._script_handler = None  # It may call the handler that it replaced, which is this one.
            try:
                script_handler(signal.SIGTERM, None)
            except SystemExit:
                return True
        return False

    def _on_sigterm(self, _number: int, _frame: FrameType | None) -> None:
        self._signals.put(Preempted())
        self._terminated = True
        if self.loop_over and self.pass_sigterm_on():
            raise SystemExit(EXIT_CUT_OFF)  # The code after the loop is unfinished, and must run again.

    def _watch(self) -> None:
        seen: object = None
        since, flagged = time.monotonic(), False
        told_at = alive_at = since
        while True:
            if time.monotonic() - alive_at >= self._hang_after_s / 10:
                alive_at = time.monotonic()
                self._coordinator.send(Alive())
            try:
                self._coordinator.send(self._signals.get(timeout=min(self._hang_after_s / 20, 1)))
            except queue.Empty:
                frame = _frame_of(self._watched)
                if frame is None:
                    continue
                lines = [(id(caller.f_code), line) for caller, line in traceback.walk_stack(frame)]
                now = (self._cursor.position, lines)
                moved = now != seen or _is_compiling(frame)
                if moved and time.monotonic() - told_at >= self._hang_after_s / 10:
                    told_at = time.monotonic()
                    self._coordinator.send(Moving())
                if moved or frame.f_globals.get("__name__") in _WAITING_MODULES:
                    seen, since, flagged = now, time.monotonic(), False
                elif not flagged and time.monotonic() - since >= self._hang_after_s:
                    flagged = True
                    self._coordinator.send(Stuck("".join(traceback.format_stack(frame))))
                del frame  # Or the script's tensors would be kept alive until the next look.


def _is_compiling(frame: FrameType) -> bool:
    return any(caller.f_globals.get("__name__") in _COMPILERS for caller, _ in traceback.walk_stack(frame))


def _frame_of(thread: int) -> FrameType | None:
    # Python 3.11 may collect garbage here while it holds its lock on threads, and then deadlocks.
    with _LOOKING:
        collecting = gc.isenabled()
        gc.disable()
        try:
            return sys._current_frames().get(thread)
        finally:
            if collecting:
                gc.enable()
