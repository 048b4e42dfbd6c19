"""A process that runs a generator a few items ahead of its reader. It needs no thread in the parent."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any

import torch

_AHEAD = 4
_NEXT, _STOP = "next", "stop"


class LoaderFailed(Exception):
    """The generator raised an exception, or its process has died."""


class LoaderProcess:
    def __init__(self, generate: Callable[..., Iterator[Any]]) -> None:
        forking = multiprocessing.get_context("fork")
        self._connection, childs_end = forking.Pipe()
        process = forking.Process(target=_serve, args=[generate, childs_end, self._connection], daemon=True)
        process.start()
        childs_end.close()
        Finalize(self, process.kill, exitpriority=0)
        self._busy = False
        self._unanswered = 0

    @contextmanager
    def running(self, *arguments: object) -> Iterator[Callable[[], Any]]:
        """Starts `generate(*arguments)`, and yields a function that returns its next item."""
        if self._busy:
            raise LoaderFailed("a loader process is still busy with another evaluation")
        self._busy = True
        try:
            self._send(arguments)
            for _ in range(_AHEAD):
                self._ask()
            yield self._next
        finally:
            with suppress(LoaderFailed):
                self._send(_STOP)
                while self._unanswered:
                    self._receive()
            self._busy = False

    def _next(self) -> Any:
        item = self._receive()
        if isinstance(item, LoaderFailed):
            raise item
        self._ask()
        return item

    def _ask(self) -> None:
        self._send(_NEXT)
        self._unanswered += 1

    def _send(self, message: object) -> None:
        try:
            self._connection.send(message)
        except OSError:
            raise LoaderFailed("a loader process has died") from None

    def _receive(self) -> Any:
        self._unanswered -= 1
        try:
            return self._connection.recv()
        except BaseException as error:
            self._connection.close()  # Half of a message may be left in it.
            if isinstance(error, Exception):
                raise LoaderFailed(f"a loader process did not deliver ({error!r})") from None
            raise


def _serve(generate: Callable[..., Iterator[Any]], connection: Connection, parents_end: Connection) -> None:
    parents_end.close()  # Or this process would not notice that its parent has died.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    with suppress(EOFError, OSError), torch.no_grad():
        while True:
            items = generate(*connection.recv())
            while connection.recv() == _NEXT:
                try:
                    connection.send(next(items, None))
                except Exception as error:
                    connection.send(LoaderFailed(f"a loader process raised {error!r}"))
            del items  # It holds the data set.
