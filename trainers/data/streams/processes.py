"""Runs `read` in other processes, which keep reading while the worker trains."""

import gc
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import NoReturn

import torch

from shoal.trainers.data.streams.sample_packing import packed, pickled
from shoal.trainers.data.streams.shards import Shards
from shoal.trainers.data.streams.stream import LocalStream, Piece, Reading

_Request = Reading | tuple[int, int] | None
"""Opens a stream, asks it for a range of samples, or closes it."""


class ReadingProcess:
    """The worker's end of one such process, which serves several streams in the order of their requests."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._connection, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(shards, theirs, os.getpid()), name="read shards", daemon=True
        )
        self._process.start()
        theirs.close()
        Finalize(self, self._process.kill, exitpriority=0)
        self._numbers = count()
        self.streams: dict[int, RemoteStream] = {}

    def open(self, reading: Reading) -> "RemoteStream":
        number = next(self._numbers)
        self.streams[number] = RemoteStream(self, number, self._shards.describe(reading.shard_index))
        self.send(number, reading)
        return self.streams[number]

    def send(self, number: int, request: _Request) -> None:
        with suppress(ConnectionError):  # `receive` reports that it has died.
            self._connection.send_bytes(pickle.dumps((number, request)))

    def receive(self) -> None:
        """Hands the next reply to its stream, unless that has been closed."""
        try:
            number, reply = pickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            self._process.join()
            names = " or ".join(stream.name for stream in self.streams.values())
            raise RuntimeError(
                f"A loader process ended with exit code {self._process.exitcode} while it read {names}"
            ) from None
        if number in self.streams:
            self.streams[number].replies.append(reply)


class RemoteStream:
    def __init__(self, process: ReadingProcess, number: int, name: str) -> None:
        self._process, self._number, self.name = weakref.proxy(process), number, name
        self._asked_until = 0
        self.replies: deque[Piece | str] = deque()
        """Pieces, or the report of a failure."""

    def ask(self, start: int, end: int) -> None:
        if end > self._asked_until:
            self._process.send(self._number, (start, end))
            self._asked_until = end

    def next_piece(self) -> Piece:
        while not self.replies:
            self._process.receive()
        if isinstance(reply := self.replies[0], str):
            raise RuntimeError(reply)
        self.replies.popleft()
        return reply

    def close(self) -> None:
        del self._process.streams[self._number]
        self._process.send(self._number, None)


def _serve(shards: Shards, connection: Connection, worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    gc.freeze()  # Walking the worker's objects would copy its memory.
    sys.setswitchinterval(0.0005)  # Or the worker would wait while the sending thread waits for the GIL.
    replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_send_replies, args=(replies, connection), daemon=True).start()
    threading.Thread(target=_exit_with, args=[worker], daemon=True).start()
    streams: dict[int, LocalStream] = {}
    while True:
        number, request = pickle.loads(connection.recv_bytes())
        if isinstance(request, Reading):
            streams[number] = LocalStream(shards, request)
        elif request is None:
            streams.pop(number).close()
        elif streams[number].position < request[1]:
            streams[number].ask(*request)
            replies.put(_next_reply(number, streams[number]))


def _next_reply(number: int, stream: LocalStream) -> bytes:
    try:
        piece = stream.next_piece()
        try:
            return pickled((number, piece._replace(samples=packed(piece.samples))))
        except Exception as error:
            raise TypeError(f"The samples of {stream.name} must be picklable for loader_workers") from error
    except Exception as error:
        return pickle.dumps((number, f"{error}\n\nIn the loader process:\n{traceback.format_exc()}"))


def _send_replies(replies: queue.SimpleQueue[bytes], connection: Connection) -> None:
    with suppress(ConnectionError):
        while True:
            connection.send_bytes(replies.get())


def _exit_with(worker: int) -> NoReturn:
    """The pipe does not tell when the worker is killed, since forked processes have copies of its end."""
    while os.getppid() == worker:
        time.sleep(0.2)
    os._exit(0)
