"""A job under the real coordinator, without Ray. Each block is one forked worker."""

import atexit
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from statistics import mean

from shoal.protocol.worker_settings import VARIABLE, WorkerSettings
from shoal.service.coordinator.control import AttemptSettings, DesiredState, Poll, Status, poll
from shoal.service.coordinator.server import CoordinatorServer
from shoal.spec import JobSpec

Script = Callable[[], object]

_SECRET = "secret"
_LONGEST_S = 1800

# A forked worker joins within a second. One that had to import torch would miss much of so short a job.
_forking = multiprocessing.get_context("forkserver")
_forking.set_forkserver_preload(["torch._dynamo", "shoal.trainers.loop", "benchmarks.harness", __name__])


@dataclass(frozen=True)
class Result:
    value: float
    """The metric's, for the last weights."""
    samples: int
    round_steps: list[int]
    """The length of the round in force, at each look at the job."""
    sent_mb: float
    events: list[str]
    load: float


class Job:
    def __init__(
        self, folder: Path, spec: JobSpec, script: Script, server: CoordinatorServer, blocks: int
    ) -> None:
        self.workers: dict[str, BaseProcess] = {}
        self.members: list[str] = []
        """The blocks that have not been retired or killed, oldest first."""
        self._folder, self._spec, self._script, self._server = folder, spec, script, server
        self._desired, self._acknowledged = DesiredState(blocks), 0
        self._deadline = time.monotonic() + _LONGEST_S
        self._values: dict[tuple[str, int], float] = {}
        self._events: list[str] = []
        self._round_steps: list[int] = []
        self._loads: list[float] = []

    def resize(self, blocks: int) -> None:
        while len(self.members) < blocks:
            self._start_block()
        retired = dict.fromkeys(self.members[blocks:], "the benchmark resizes the job")
        del self.members[blocks:]
        self._desired = replace(self._desired, retire=self._desired.retire | retired)
        self._wait(
            lambda status: {b.block for b in status.blocks if b.state == "training"} == {*self.members}
        )
        self._desired = replace(self._desired, min_workers=1)  # Only the start waits for every block.

    def kill_and_replace(self, place: int) -> None:
        self.workers[self.members.pop(place)].kill()
        self.resize(len(self.members) + 1)

    def train_until(self, share: float) -> None:
        self._wait(lambda status: bool((at := status.training) and at.samples >= share * at.total_samples))

    def finish(self, metric: str) -> Result:
        status = self._wait(lambda status: status.outcome == "succeeded" and not status.records.more)
        assert status.training
        samples, sent_mb = status.training.samples, status.training.sent_bytes / 1e6
        if samples != status.training.total_samples:
            raise RuntimeError(f"the job committed {samples} samples of {status.training.total_samples}")
        value = self._values[metric, samples]
        return Result(value, samples, self._round_steps, sent_mb, self._events, mean(self._loads))

    def _start_block(self) -> None:
        block, federated = f"b{len(self.workers)}", self._spec.federated
        own = self._folder / block
        (own / "meeting").mkdir(parents=True)
        settings = WorkerSettings(
            job_id="job",
            coordinator=self._server.address,
            secret=_SECRET,
            block=block,
            rank=0,
            size=1,
            params=self._spec.params,
            storage=str(self._folder / "storage"),
            output_dir=own / "output",
            block_dir=own / "meeting",
            hang_after_s=self._spec.hang_after_s,
            federated=federated,
            site=federated.sites[len(self.workers)] if federated else None,
        )
        (own / "settings.json").write_text(settings.model_dump_json())
        self.workers[block] = _forking.Process(target=_work, args=[own, self._script])
        self.workers[block].start()
        self.members.append(block)

    def _wait(self, condition: Callable[[Status], bool]) -> Status:
        while not condition(status := self._look()):
            failed = [block for block in self.members if self.workers[block].exitcode]
            if failed or (status.outcome and not status.records.more) or time.monotonic() > self._deadline:
                logs = [(self._folder / block / "log").read_text() for block in failed]
                raise RuntimeError(f"the job has ended early or hangs: {status.error or ''}{''.join(logs)}")
            time.sleep(0.2)
        return status

    def _look(self) -> Status:
        status = poll(self._server.address, Poll(_SECRET, self._desired, self._acknowledged), timeout_s=60)
        records, self._acknowledged = status.records, status.records.through
        self._values |= {(point.name, point.samples): point.value for point in records.metrics}
        self._events += [event.kind for event in records.events]
        self._loads.append(os.getloadavg()[0])
        if status.training:
            self._round_steps.append(status.training.local_steps * status.training.block_rounds)
        return status


def _work(folder: Path, script: Script) -> None:
    os.chdir(folder)
    os.environ[VARIABLE] = str(folder / "settings.json")
    sys.stdout = sys.stderr = (folder / "log").open("w", buffering=1)
    script()
    atexit._run_exitfuncs()  # multiprocessing would skip them, and a Loop says goodbye in one.


@contextmanager
def started(spec: JobSpec, script: Script, blocks: int) -> Iterator[Job]:
    """Yields the job once all of its blocks train."""
    with tempfile.TemporaryDirectory() as folder:
        settings = AttemptSettings(
            job_id="job", attempt=1, secret=_SECRET, spec=spec, storage=str(Path(folder, "storage"))
        )
        server = CoordinatorServer(settings, "127.0.0.1")
        job = Job(Path(folder), spec, script, server, blocks)
        try:
            job.resize(blocks)
            yield job
        finally:
            for worker in job.workers.values():
                worker.kill()
                worker.join()
            server.close()
