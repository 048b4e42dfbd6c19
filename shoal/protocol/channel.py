"""Messages over a socket: a line each, with the protocol, the message's class, and its fields as JSON.

A membership grows with the job, and most orders hold one. So it is sent once, in a line of its own, and
the orders that follow leave it out.
"""

import socket
import threading
from contextlib import suppress
from typing import Any, ClassVar, Generic, TypeVar, get_args

from pydantic import TypeAdapter
from pydantic_core import to_json

from shoal.protocol.messages import Membership
from shoal.protocol.version import PROTOCOL, ProtocolMismatch, describe_mismatch

MAX_LINE_BYTES = 16 << 20
_MEMBERSHIP = b"%d %b " % (PROTOCOL, Membership.__name__.encode())
_SAME_MEMBERSHIP = b"="
"""Begins the line of a message that has left its membership out."""

Incoming = TypeVar("Incoming")


def encode(message: object, without: set[str] | None = None) -> bytes:
    fields = to_json(message, exclude=without, inf_nan_mode="constants")
    return b"%d %b %b\n" % (PROTOCOL, type(message).__name__.encode(), fields)


class Encoder:
    """Encodes what is sent on one connection to a `Channel`."""

    _latest: ClassVar[tuple[object, bytes]] = None, b""
    """The last message on any connection, and its line. All workers may be sent the same."""

    def __init__(self) -> None:
        self._membership: Membership | None = None

    def __call__(self, message: object) -> bytes:
        membership = getattr(message, "membership", None)
        has_one = isinstance(membership, Membership)
        latest, line = Encoder._latest
        if latest is not message:
            line = _SAME_MEMBERSHIP + encode(message, without={"membership"}) if has_one else encode(message)
            Encoder._latest = message, line
        # Equal memberships can list their blocks in different orders.
        if not has_one or membership is self._membership:
            return line
        self._membership = membership
        return encode(membership) + line


class Decoder(Generic[Incoming]):
    """Reads the messages of one union of dataclasses, or raises `ProtocolMismatch` or `ValueError`."""

    def __init__(self, union: Any) -> None:
        kinds = get_args(union) or (union,)
        self._adapters: dict[bytes, TypeAdapter[Incoming]] = {
            kind.__name__.encode(): TypeAdapter(kind) for kind in kinds
        }

    def __call__(self, line: bytes) -> Incoming:
        first, _, rest = line.partition(b" ")
        # The first release's lines have no number, so their fields come second.
        if (protocol := 1 if rest.startswith(b"{") else int(first)) != PROTOCOL:
            raise ProtocolMismatch(describe_mismatch("The other end of the connection", protocol))
        name, _, fields = rest.partition(b" ")
        if name not in self._adapters:
            raise ValueError(f"unknown message {name[:40]!r}")
        return self._adapters[name].validate_json(fields)


class Channel(Generic[Incoming]):
    """A blocking connection to a coordinator. Any thread may send, and one may receive."""

    def __init__(self, address: str, decode: Decoder[Incoming], timeout_s: float | None = None) -> None:
        host, _, port = address.rpartition(":")
        self._socket = socket.create_connection((host, int(port)), timeout=timeout_s or 30)
        self._socket.settimeout(timeout_s)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._lines = self._socket.makefile("rb")
        self._decode = decode
        self._membership = b"null"
        self._sending = threading.Lock()
        self.local_host: str = self._socket.getsockname()[0]
        """This end's address, which is one that the rest of the cluster can reach."""

    def send(self, message: object) -> None:
        with self._sending:
            self._socket.sendall(encode(message))

    def receive(self) -> Incoming:
        while (line := self._next_line()).startswith(_MEMBERSHIP):
            self._membership = line.removeprefix(_MEMBERSHIP)
        if line.startswith(_SAME_MEMBERSHIP):
            head, _, fields = line.removeprefix(_SAME_MEMBERSHIP).partition(b"{")
            comma = b"" if fields.startswith(b"}") else b","
            line = b'%b{"membership":%b%b%b' % (head, self._membership, comma, fields)
        return self._decode(line)

    def _next_line(self) -> bytes:
        line = self._lines.readline(MAX_LINE_BYTES)
        if not line.endswith(b"\n"):
            raise ConnectionError("the coordinator closed the connection")
        return line

    def close(self) -> None:
        # Closing alone would not wake a thread that is receiving.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._lines.close()
        self._socket.close()
