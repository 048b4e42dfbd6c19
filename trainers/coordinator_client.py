"""A worker's connection to its job's coordinator."""

import os
import queue
import sys
import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import NoReturn

from shoal.protocol import messages as m
from shoal.protocol.channel import Channel, Decoder
from shoal.protocol.progress import Budget
from shoal.protocol.worker_settings import EXIT_CUT_OFF, WorkerSettings
from shoal.trainers.network import own_address

_DECODER: Decoder[m.ToWorker] = Decoder(m.ToWorker)
_LONG_WAIT_S = 1.0


class AddressBook:
    """The addresses at which the blocks of each membership can be reached."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, str], bytes] = {}
        self._current = 0
        self._changed = threading.Condition()

    def post(self, entry: m.PeerAddress) -> None:
        with self._changed:
            self._entries[entry.membership, entry.key] = bytes.fromhex(entry.hex)
            self._changed.notify_all()

    def read(self, membership: int, key: str) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: membership < self._current or (membership, key) in self._entries)
            self.raise_if_over(membership)
            return self._entries[membership, key]

    def is_over(self, membership: int) -> bool:
        return membership < self._current

    def raise_if_over(self, membership: int) -> None:
        if self.is_over(membership):
            raise TimeoutError(f"membership {membership} is over")

    def retire_before(self, membership: int) -> None:
        with self._changed:
            if membership <= self._current:
                return
            self._current = membership
            self._entries = {key: value for key, value in self._entries.items() if key[0] >= membership}
            self._changed.notify_all()


class CoordinatorClient(ABC):
    welcome: m.Welcome
    host = "127.0.0.1"
    """This worker's address, as other blocks can reach it."""

    def __init__(self) -> None:
        self.addresses = AddressBook()
        self.cut_short = 0
        """The last round whose remaining samples are to be skipped."""
        self.ended_stint = 0
        self.in_stint: queue.SimpleQueue[m.Exchanged | m.Halt] = queue.SimpleQueue()
        """What the link and the coordinator tell a training thread that waits for a sum."""
        self.cancelled_copy = 0
        self.may_take_files = threading.Event()

    @abstractmethod
    def send(self, message: object) -> None: ...

    @abstractmethod
    def next_order(self) -> m.Order: ...

    def await_sum(self, stint: int, order: m.Train) -> m.Exchanged | None:
        """Returns when this worker holds its share of a stint's step, or else when the stint is halted."""
        told = False
        while True:
            try:
                news = self.in_stint.get(timeout=None if told else _LONG_WAIT_S)
            except queue.Empty:
                self.send(m.Waiting(told := True))
                continue
            if isinstance(news, m.Halt):
                if news.round == stint:
                    return None
            elif (news.membership, news.round) == (order.membership.number, order.round):
                if told:
                    self.send(m.Waiting(False))
                return news


class RemoteCoordinator(CoordinatorClient):
    """A job's real coordinator. If the connection ends, the worker is presumed dead, and so exits."""

    def __init__(self, settings: WorkerSettings, budget: Budget) -> None:
        super().__init__()
        self._orders: queue.SimpleQueue[m.Order] = queue.SimpleQueue()
        try:
            self._channel = Channel(settings.coordinator, _DECODER)
            self.send(
                m.Hello(settings.secret, settings.block, settings.rank, settings.size, os.getpid(), budget)
            )
            welcome = self._channel.receive()
        except OSError:
            _cut_off()
        assert isinstance(welcome, m.Welcome)
        if welcome.refusal:
            raise RuntimeError(f"This worker cannot join its job: {welcome.refusal}")
        self.welcome = welcome
        self.host = own_address(self._channel.local_host)
        threading.Thread(target=self._listen, name="coordinator", daemon=True).start()

    def send(self, message: object) -> None:
        with suppress(OSError):  # The listening thread finds out too, and exits.
            self._channel.send(message)

    def next_order(self) -> m.Order:
        return self._orders.get()

    def _listen(self) -> None:
        try:
            while True:
                match message := self._channel.receive():
                    case m.PeerAddress():
                        self.addresses.post(message)
                    case m.Exchange(membership):
                        # The training thread may be stuck behind an earlier membership's NCCL kernel.
                        self.addresses.retire_before(membership.number)
                        self._orders.put(message)
                    case m.CutShort(round):
                        self.cut_short = round
                    case m.SetAside(number):
                        self.addresses.retire_before(number)
                    case m.RollCall(number):
                        self.send(m.Present(number))
                    case m.EndStint(round):
                        self.ended_stint = round
                    case m.Halt():
                        self.in_stint.put(message)
                    case m.CancelCopy(copy):
                        self.cancelled_copy = max(self.cancelled_copy, copy)
                    case m.TakeOverFiles():
                        self.may_take_files.set()
                    case m.Leave():
                        self._orders.put(message)
                        return
                    case _ if not isinstance(message, m.Welcome):
                        self._orders.put(message)
        except OSError:
            _cut_off()


def _cut_off() -> NoReturn:
    # The training thread may be anywhere, a stuck collective included, so it cannot be asked to leave.
    with suppress(OSError, ValueError):
        print("[shoal] This worker is no longer part of its job.", file=sys.stderr, flush=True)
    os._exit(EXIT_CUT_OFF)
