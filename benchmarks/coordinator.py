"""The coordinator's CPU time for an exact step, in stints and with a round for each step.

The coordinator is the real server, on real sockets, so encoding, decoding and system calls count. So do its
ticks. The workers are scripted, and all run in one other process. They have no supervisors, whose heartbeats
cost the same however a job trains.

    python -m benchmarks.coordinator
"""

import multiprocessing
import resource
import selectors
import socket
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from unittest.mock import patch

from pydantic_core import from_json

from benchmarks.harness import print_table
from shoal.protocol import messages as m
from shoal.protocol.channel import encode
from shoal.protocol.progress import Budget
from shoal.service.coordinator.attempt import Attempt
from shoal.service.coordinator.control import AttemptSettings
from shoal.service.coordinator.rounds import stints
from shoal.service.coordinator.server import CoordinatorServer
from shoal.spec import JobSpec

STEP_S = 0.1
SHAPES = [(1, 8), (8, 8), (64, 8), (512, 1), (512, 8)]
"""How many blocks, and how many workers in each."""
_SHARE = 32
_SECONDS: dict[m.Activity, float] = {
    "compute": 0.8 * STEP_S,
    "input": 0.05 * STEP_S,
    "block_averaging": 0.05 * STEP_S,
    "global_averaging": 0.05 * STEP_S,
    "waiting": 0.05 * STEP_S,
}
_PROGRESS_STEPS = 5
_MEASURED_S = 2.0


@dataclass
class _Worker:
    link: socket.socket
    block: int
    rank: int
    unread: bytes = b""
    membership: int = 0


class _Workers:
    """They answer at once, except that a stint takes `STEP_S` for each of its steps."""

    def __init__(self, address: str, blocks: int, size: int) -> None:
        host, _, port = address.rpartition(":")
        budget = Budget(10**12, _SHARE * blocks * size, 10**12)
        self._selector, self._all = selectors.DefaultSelector(), []
        for block in range(blocks):
            for rank in range(size):
                link = socket.create_connection((host, int(port)))
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                link.sendall(encode(m.Hello("secret", f"job-1-{block}", rank, size, 1, budget)))
                link.recv(1 << 16)
                self._all.append(_Worker(link, block, rank))
                self._selector.register(link, selectors.EVENT_READ, self._all[-1])
        for worker in self._all:
            worker.link.sendall(encode(m.Listening(f"{host}:1", 1)) + encode(m.Ready()))
        self._heard: Counter[bytes] = Counter()
        self._stint = self._stint_steps = self._step = 0
        self._told_to_end = False

    def train_a_round(self) -> int:
        """Returns how many steps that took in, counting those of the stint that it ended."""
        self._heard.clear()
        self._step = 0
        while self._heard[b"Commit"] < len(self._all):
            self._listen(None)
            if self._heard[b"Stint"] == len(self._all):
                del self._heard[b"Stint"]
                self._take_stint()
        return self._step + 1

    def _take_stint(self) -> None:
        began, self._told_to_end = time.monotonic(), False
        while True:
            while (left_s := began + (self._step + 1) * STEP_S - time.monotonic()) > 0:
                self._listen(left_s)
            if self._told_to_end or self._step + 1 == self._stint_steps:
                break
            self._step += 1
            if self._step % _PROGRESS_STEPS == 0:
                self._all[0].link.sendall(encode(m.Stepped(self._step, 1.0, 1.0)))
        steps = self._step
        before = m.Trained(_SHARE * steps, {name: steps * one for name, one in _SECONDS.items()})
        exchanged = m.Exchanged(self._all[0].membership, self._stint + steps, 0.01, 10**6)
        answer = encode(m.StintEnded(steps, before, 10**6 * steps, 1.0, self._work(), exchanged))
        for worker in self._all:
            worker.link.sendall(answer)

    def _work(self) -> m.Trained:
        return m.Trained(_SHARE, _SECONDS, 1.0, None, 0.1, [0.1], _SHARE, 1, [0])

    def _listen(self, timeout_s: float | None) -> None:
        for key, _ in self._selector.select(timeout_s):
            worker = key.data
            *lines, worker.unread = (worker.unread + worker.link.recv(1 << 20)).split(b"\n")
            for line in lines:
                _, name, fields = line.split(b" ", 2)
                self._heard[name] += 1
                if answer := self._answer(worker, name, fields):
                    worker.link.sendall(encode(answer))

    def _answer(self, worker: _Worker, name: bytes, fields: bytes) -> object:
        match name:
            case b"Membership":
                worker.membership = from_json(fields)["number"]
            case b"Restore" if not worker.rank:
                return m.Restored()
            case b"TakeState":
                return m.StateTaken(from_json(fields)["copy"])
            case b"Settle":
                return m.Settled()
            case b"Train":
                return self._work()
            case b"Exchange":
                return m.Exchanged(worker.membership, from_json(fields)["round"], 0.01, 10**6)
            case b"Stint" if worker is self._all[0]:
                order = from_json(fields)
                self._stint, self._stint_steps = order["round"], len(order["batches"])
            case b"EndStint":
                self._told_to_end = True
        return None


def _script(blocks: int, size: int, pipe: Connection) -> None:
    workers = _Workers(pipe.recv(), blocks, size)
    while pipe.recv():
        pipe.send(workers.train_a_round())


def measure(blocks: int, size: int) -> tuple[float, float]:
    """The seconds without stints and with them. They start at full length, and not by doubling up to it."""
    workers = {"min": blocks * size, "per_block": size}
    spec = JobSpec.model_validate(
        {"command": "train", "workers": workers, "sync": {}, "checkpoints": {"every_s": 1e6}}
    )
    with ExitStack() as stack:
        stack.enter_context(patch.object(stints, "_FIRST_STEPS", 10**6))
        stack.enter_context(patch.object(Attempt, "worker_hung_up"))  # The end would be a loss of each block.
        single = stack.enter_context(ExitStack())
        single.enter_context(patch.object(stints.Stints, "most_steps", return_value=1))
        storage = stack.enter_context(tempfile.TemporaryDirectory())
        settings = AttemptSettings(job_id="job", attempt=1, secret="secret", spec=spec, storage=storage)
        context = multiprocessing.get_context("fork")
        pipe, theirs = context.Pipe()
        process = context.Process(target=_script, args=[blocks, size, theirs])
        process.start()
        theirs.close()
        stack.callback(process.kill)
        server = CoordinatorServer(settings, "127.0.0.1")  # Its thread starts only after the fork.
        stack.callback(server.close)
        pipe.send(server.address)

        def train_a_round() -> int:
            pipe.send(True)
            return int(pipe.recv())

        def cost_s() -> float:
            began, began_cpu_s = time.monotonic(), time.process_time()
            steps = 0
            while time.monotonic() - began < _MEASURED_S:
                steps += train_a_round()
            return (time.process_time() - began_cpu_s) / steps

        # A round's commit also deals the next, so the first round of each kind is dealt before it is timed.
        train_a_round()
        single_s = cost_s()
        single.close()
        train_a_round()
        return single_s, cost_s()


def main() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    rows = [["workers", "blocks", "a round for each step", f"stints, at {STEP_S:g} s a step"]]
    for blocks, size in SHAPES:
        costs = measure(blocks, size)
        rows.append([f"{blocks * size:,}", str(blocks), *(f"{cost * 1000:.2f} ms" for cost in costs)])
    print_table(rows)


if __name__ == "__main__":
    main()
