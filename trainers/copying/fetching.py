"""Fetches an outline and pieces from the workers that hold them, from all at once."""

import json
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor

from shoal.trainers.copying import wire
from shoal.trainers.copying.landing import Landing
from shoal.trainers.copying.outline import Outline
from shoal.trainers.copying.pieces import Piece, Pieces, finish_kernels, own_stream

_POLL_S = 0.05
_CONNECT_S = 2.0

Result = TypeVar("Result")


class CopyError(Exception):
    """The copy was cancelled, or has made no progress for too long."""


class Link:
    """A connection to one giver. It is made when first needed, and again after it has broken."""

    def __init__(self, address: str) -> None:
        self._token, _, self.place = address.partition("@")
        self._socket: socket.socket | None = None
        self._cancelled: Callable[[], bool] = lambda: False
        self._moved_at = time.monotonic()

    def connect(self) -> socket.socket:
        if self._socket is None:
            host, _, port = self.place.rpartition(":")
            self._socket = socket.create_connection((host, int(port)), _CONNECT_S)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.sendall(self._token.encode())
        return self._socket

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    def run(self, task: Callable[[], Result], cancelled: Callable[[], bool], *, persist: bool) -> Result:
        """With `persist`, a broken connection is only a lack of progress.

        If the giver has died, that gives the coordinator time to notice, so the taker is not blamed.
        """
        self._cancelled, self._moved_at = cancelled, time.monotonic()
        while True:
            try:
                return task()
            except (OSError, CopyError) as error:
                self.close()  # Answers may still be on their way.
                if not persist or isinstance(error, CopyError):
                    raise CopyError(str(error)) from None
                time.sleep(_POLL_S)
                self._check(f": {error}")

    def whole(self, request: wire.Request) -> Tensor | None:
        self._ask(request)
        if (size := self._next_length()) == wire.LACKING:
            return None
        self._read_into((content := torch.empty(size, dtype=torch.uint8, device="cpu")).numpy().data)
        return content

    def fill(self, copy: int, wanted: dict[Piece, int | None], pieces: Pieces, filled: set[Piece]) -> None:
        asked = [(*piece, checksum) for piece, checksum in wanted.items() if piece not in filled]
        self._ask(wire.Request("pieces", copy, asked))
        for path, number, _ in asked:
            if (size := self._next_length()) == wire.LACKING:
                continue
            if size != len(piece := pieces[path, number]):
                raise CopyError(f"the worker at {self.place} holds another size of {path}")
            on_host = piece if piece.is_cpu else torch.empty(size, dtype=torch.uint8, device="cpu")
            self._read_into(on_host.numpy().data)
            piece.copy_(on_host)
            filled.add((path, number))

    def _ask(self, request: wire.Request) -> None:
        text, connection = json.dumps(vars(request)).encode(), self.connect()
        connection.settimeout(_POLL_S)
        self._move(connection.send, memoryview(wire.LENGTH.pack(len(text)) + text), counts=False)

    def _next_length(self) -> int:
        header = memoryview(bytearray(wire.LENGTH.size))
        while True:
            self._read_into(header)
            if (length := int(wire.LENGTH.unpack(header)[0])) != wire.NOT_YET:
                return length

    def _read_into(self, space: memoryview) -> None:
        self._move(self.connect().recv_into, space, counts=True)

    def _move(self, call: Callable[[memoryview], int], rest: memoryview, *, counts: bool) -> None:
        """Only what arrives `counts` as progress: a request can be sent to a process that never reads it."""
        while rest:
            try:
                moved = call(rest)
            except TimeoutError:
                self._check()
                continue
            if not moved:
                raise ConnectionError("the connection was closed")
            rest, self._moved_at = rest[moved:], time.monotonic() if counts else self._moved_at
            self._check()

    def _check(self, cause: str = "") -> None:
        if self._cancelled():
            raise CopyError("the copy was cancelled")
        if time.monotonic() - self._moved_at > wire.STALL_S:
            raise CopyError(f"nothing came from the worker at {self.place} for {wire.STALL_S:g} s{cause}")


class Fetcher:
    """The first of a copy's sources is the leader. What any other lacks, or fails to send, comes from it."""

    def __init__(self, device: torch.device, is_cancelled: Callable[[int], bool]) -> None:
        self._device = device
        self._is_cancelled = is_cancelled
        self._links: dict[str, Link] = {}

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    def approach(self, sources: list[str]) -> Tensor | None:
        """Connects, and returns an example of the model's inputs. A source may have left by now."""
        connected = []
        for link in map(self._link, sources):
            with suppress(CopyError):
                link.run(link.connect, lambda: False, persist=False)
                connected.append(link)
        for link in connected:
            with suppress(CopyError):
                return link.run(partial(link.whole, wire.Request("example")), lambda: False, persist=False)
        return None

    def outline(self, copy: int, leader: str) -> Outline:
        link, cancelled = self._link(leader), partial(self._is_cancelled, copy)
        content = link.run(partial(link.whole, wire.Request("outline", copy)), cancelled, persist=True)
        if content is None:
            raise CopyError("the leader no longer offers its state")
        return Outline.from_bytes(content)

    def fill(
        self, copy: int, sources: Sequence[str], bundles: list[list[Piece]], landing: Landing
    ) -> set[Piece]:
        """Returns the pieces that it has filled. No thread writes to any once it has returned or raised."""
        filled: set[Piece] = set()
        leader, *others = map(self._link, sources)
        failed = threading.Event()

        def fill_from(link: Link, share: list[Piece]) -> None:
            asked = {
                piece: None if link is leader else landing.outline.checksums.get(piece) for piece in share
            }
            with own_stream(self._device):
                task = partial(link.fill, copy, asked, landing.pieces, filled)
                link.run(task, lambda: failed.is_set() or self._is_cancelled(copy), persist=link is leader)

        finish_kernels(self._device)
        shares = [list(chain(*bundles[index :: len(sources)])) for index in range(len(sources))]
        with ThreadPoolExecutor(len(sources), "taking") as threads:
            helping = [
                threads.submit(fill_from, *one) for one in zip(others, shares[1:], strict=True) if one[1]
            ]
            try:
                fill_from(leader, shares[0])
            except BaseException:
                failed.set()
                raise
        for help in helping:
            with suppress(CopyError):
                help.result()
        if rest := [piece for piece in chain(*bundles) if piece not in filled]:
            fill_from(leader, rest)
        return filled

    def _link(self, address: str) -> Link:
        return self._links.setdefault(address, Link(address))
