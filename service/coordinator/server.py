"""Puts an `Attempt` on a socket. All of it runs on one thread, so it needs no locks."""

import asyncio
import hmac
import logging
import socket
import threading
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from shoal.protocol.channel import MAX_LINE_BYTES, Decoder, Encoder
from shoal.protocol.messages import FromWorker, Hello
from shoal.protocol.version import ProtocolMismatch
from shoal.service.coordinator.attempt import TICK_S, Attempt
from shoal.service.coordinator.block import WorkerHandle
from shoal.service.coordinator.control import AttemptSettings, Poll
from shoal.service.coordinator.supervision import FromSupervisor, Supervising
from shoal.storage.checkpoints import CheckpointStore, Manifest
from shoal.storage.stores import Storage

log = logging.getLogger(__name__)

_OPENINGS: Decoder[Hello | Supervising | Poll] = Decoder(Hello | Supervising | Poll)
_FROM_WORKER: Decoder[FromWorker] = Decoder(FromWorker)
_FROM_SUPERVISOR: Decoder[FromSupervisor] = Decoder(FromSupervisor)
_OPENING_S = 30

Message = TypeVar("Message")


@dataclass(frozen=True)
class _Refused:
    """The answer to a caller of another release, which learns the coordinator's protocol from it."""


class _Peer:
    """One connection. What is sent to it in one turn of the event loop leaves as one packet."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._unsent: list[bytes] = []
        self._encode = Encoder()

    def send(self, message: object) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(self._encode(message))

    def hang_up(self) -> None:
        self._flush()
        self._writer.close()

    async def messages(self, decode: Decoder[Message]) -> AsyncIterator[Message]:
        """Ends when the connection does, or at anything that is not a message."""
        with suppress(OSError, ValueError):
            try:
                while line := await self._reader.readline():
                    yield decode(line)
            except ProtocolMismatch as mismatch:
                log.warning("A caller is refused. %s", mismatch)
                self.send(_Refused())

    def _flush(self) -> None:
        if not self._writer.is_closing():
            self._writer.write(b"".join(self._unsent))
        self._unsent.clear()


class CoordinatorServer:
    """Listens on a free port of `host` from the moment it is made, until `close`."""

    def __init__(self, settings: AttemptSettings, host: str) -> None:
        self._settings = settings
        self._listener = socket.create_server((host, 0), backlog=1024)
        self.address = f"{host}:{self._listener.getsockname()[1]}"
        # Wall time for the records, but never stepped, for the timeouts.
        offset = time.time() - time.monotonic()
        self._attempt = Attempt(settings, lambda: offset + time.monotonic(), self._seal, self._set_alarm)
        self._alarm = asyncio.Event()
        self._peers: set[_Peer] = set()
        self._closing = threading.Event()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve()), name="coordinator", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def wait(self) -> None:
        """Returns when the server has stopped: after `close`, or on a bug that left its state in doubt."""
        self._thread.join()

    async def _serve(self) -> None:
        server = await asyncio.start_server(self._converse, sock=self._listener, limit=MAX_LINE_BYTES)
        try:
            while not self._closing.is_set():
                next_tick = asyncio.get_running_loop().call_later(TICK_S, self._alarm.set)
                await self._alarm.wait()
                next_tick.cancel()
                self._alarm.clear()
                self._attempt.tick()
        finally:
            server.close()
            for peer in self._peers:
                peer.hang_up()
            await asyncio.sleep(0)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = _Peer(reader, writer)
        self._peers.add(peer)
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            opening = await asyncio.wait_for(anext(peer.messages(_OPENINGS), None), _OPENING_S)
            if opening and hmac.compare_digest(opening.secret.encode(), self._settings.secret.encode()):
                await self._follow(opening, peer)
        except (TimeoutError, asyncio.CancelledError):
            pass
        except Exception:
            log.exception("The coordinator of job %s stops", self._settings.job_id)
            self._closing.set()
        finally:
            self._peers.discard(peer)
            peer.hang_up()

    async def _follow(self, opening: Hello | Supervising | Poll, peer: _Peer) -> None:
        attempt = self._attempt
        match opening:
            case Poll():
                peer.send(attempt.polled(opening))
            case Hello(block=block, rank=rank):
                attempt.worker_called(opening, WorkerHandle(opening.pid, peer.send, peer.hang_up))
                async for message in peer.messages(_FROM_WORKER):
                    attempt.worker_said(block, rank, message)
                attempt.worker_hung_up(block, rank)
            case Supervising(block=block, rank=rank):
                attempt.supervisor_called(opening, peer.send, peer.hang_up)
                async for news in peer.messages(_FROM_SUPERVISOR):
                    attempt.supervisor_said(block, rank, news)
                attempt.supervisor_hung_up(block, rank)

    def _set_alarm(self, after_s: float) -> None:
        asyncio.get_running_loop().call_later(after_s, self._alarm.set)

    def _seal(self, manifest: Manifest) -> None:
        """Storage may take its time, and rounds must not wait for it."""
        loop, settings = asyncio.get_running_loop(), self._settings

        def write() -> None:
            error = None
            try:
                CheckpointStore(Storage(settings.storage), settings.job_id).seal(manifest, settings.attempt)
            except Exception as failure:  # Unanswered, the job would wait for this checkpoint for ever.
                error = str(failure) or repr(failure)
            with suppress(RuntimeError):  # The server has closed meanwhile.
                loop.call_soon_threadsafe(self._attempt.sealed, manifest, error)

        threading.Thread(target=write, name="seal", daemon=True).start()
