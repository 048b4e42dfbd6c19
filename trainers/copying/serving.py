"""Answers other workers' requests for state, on threads and connections of its own."""

import hmac
import json
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shoal.trainers.copying import wire
from shoal.trainers.copying.pieces import Pieces, checksums, finish_kernels, own_stream


@dataclass(frozen=True)
class Offer:
    pieces: Pieces = field(default_factory=dict)
    outline: Tensor | None = None


class StateServer:
    """It only reads, and nothing waits for it, so a taker that fails or stalls costs this worker nothing."""

    def __init__(self, host: str, device: torch.device, example: Callable[[], Tensor | None]) -> None:
        self._device, self._example = device, example
        self._listener = socket.create_server((host, 0), backlog=256)
        self._token = secrets.token_hex(wire.TOKEN_BYTES // 2)
        self.address = f"{self._token}@{host}:{self._listener.getsockname()[1]}"
        """Only the job's coordinator is told, since the token in it admits its holder."""
        self._copy, self._offer = 0, Offer()
        self._changed = threading.Condition()
        threading.Thread(target=self._accept, name="state-server", daemon=True).start()

    def offer(self, copy: int, offer: Offer) -> None:
        """The pieces must not change until the takers are done."""
        finish_kernels(self._device)
        with self._changed:
            self._copy, self._offer = copy, offer
            self._changed.notify_all()

    def withdraw(self) -> None:
        self._offer = Offer()

    def close(self) -> None:
        with suppress(OSError):  # Closing alone would not wake the thread that is accepting.
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            with suppress(OSError):
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[connection], name="giving", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with suppress(OSError), connection, connection.makefile("rb") as incoming:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(wire.STALL_S)
            if not hmac.compare_digest(incoming.read(wire.TOKEN_BYTES), self._token.encode()):
                return
            while True:
                connection.settimeout(None)
                if len(header := incoming.read(wire.LENGTH.size)) < wire.LENGTH.size:
                    return
                connection.settimeout(wire.STALL_S)
                if len(text := incoming.read(size := wire.LENGTH.unpack(header)[0])) < size:
                    return
                with own_stream(self._device):
                    self._answer(connection, wire.Request(**json.loads(text)))

    def _answer(self, connection: socket.socket, request: wire.Request) -> None:
        offer = self._await(connection, request.copy)
        if request.what != "pieces":
            _send(connection, offer.outline if request.what == "outline" else self._example())
        for path, number, checksum in request.pieces:
            piece = offer.pieces.get((path, number))
            wanted = piece is not None and (checksum is None or checksums([piece]) == [checksum])
            _send(connection, piece if wanted else None)

    def _await(self, connection: socket.socket, copy: int) -> Offer:
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: self._copy >= copy, wire.STALL_S / 4):
                    return self._offer if self._copy == copy else Offer()
            connection.sendall(wire.LENGTH.pack(wire.NOT_YET))


def _send(connection: socket.socket, content: Tensor | None) -> None:
    connection.sendall(wire.LENGTH.pack(wire.LACKING if content is None else len(content)))
    unsent = memoryview(b"") if content is None else content.cpu().numpy().data
    while unsent:  # The timeout of `sendall` would cover the whole of it.
        unsent = unsent[connection.send(unsent) :]
