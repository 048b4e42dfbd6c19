"""The language model example's validation loss: under each kind of `sync`, and through resizes and kills."""

import argparse
import atexit
import itertools
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.harness import note, print_table
from shoal.protocol.worker_settings import VARIABLE, WorkerSettings
from shoal.service.coordinator.control import AttemptSettings, DesiredState, Poll, Status, poll
from shoal.service.coordinator.server import CoordinatorServer
from shoal.spec import JobSpec, default_sync
from shoal.specfile import read_spec_file

EXAMPLE = Path(__file__).parents[1] / "examples" / "language-model"
_SECRET = "secret"
_LONGEST_S = 1800

EXACT = {"local_steps": 1}
UNCORRECTED = {"local_steps": 2, "block_rounds": 4, "warmup": 0.05, "correct_adam": False}
CONTENDERS: dict[str, Any] = {
    "the default": default_sync(),
    "rounds of 8, without `correct_adam`": UNCORRECTED,
    "`sync: auto`": "auto",
}
HALVES_OF_THE_DEFAULT: dict[str, Any] = {
    "rounds of 8, with `correct_adam`": UNCORRECTED | {"correct_adam": True},
    "rounds of 4, without `correct_adam`": UNCORRECTED | {"block_rounds": 2},
}

# A forked worker joins within a second. One that had to import torch would miss much of so short a job.
_forking = multiprocessing.get_context("forkserver")
_forking.set_forkserver_preload(["torch._dynamo", "shoal.trainers.loop"])


@dataclass(frozen=True)
class Result:
    loss: float
    samples: int
    round_steps: list[int]
    """The length of the round in force, at each look at the job."""
    sent_mb: float
    events: list[str]
    load: float


class Job:
    """The example's script under the real coordinator, without Ray. Each block is one worker."""

    def __init__(self, folder: Path, spec: JobSpec, server: CoordinatorServer, blocks: int) -> None:
        self.workers: dict[str, BaseProcess] = {}
        self.members: list[str] = []
        """The blocks that have not been retired or killed, oldest first."""
        self._folder, self._spec, self._server = folder, spec, server
        self._desired, self._acknowledged = DesiredState(blocks), 0
        params: dict[str, Any] = spec.params
        self._budget = params["steps"] * params["batch_size"]
        self._deadline = time.monotonic() + _LONGEST_S
        self._losses: dict[int, float] = {}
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
        samples = share * self._budget
        self._wait(lambda status: status.training is not None and status.training.samples >= samples)

    def finish(self) -> Result:
        status = self._wait(lambda status: status.outcome == "succeeded" and not status.records.more)
        assert status.training
        samples, sent_mb = status.training.samples, status.training.sent_bytes / 1e6
        if samples != self._budget:
            raise RuntimeError(f"the job committed {samples} samples, and not {self._budget}")
        return Result(
            self._losses[samples], samples, self._round_steps, sent_mb, self._events, mean(self._loads)
        )

    def _start_block(self) -> None:
        block = f"b{len(self.workers)}"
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
        )
        (own / "settings.json").write_text(settings.model_dump_json())
        self.workers[block] = _forking.Process(target=_work, args=[own])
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
        self._losses |= {point.samples: point.value for point in records.metrics if point.name == "val_loss"}
        self._events += [event.kind for event in records.events]
        self._loads.append(os.getloadavg()[0])
        if status.training:
            self._round_steps.append(status.training.local_steps * status.training.block_rounds)
        return status


def _work(folder: Path) -> None:
    os.chdir(folder)
    os.environ[VARIABLE] = str(folder / "settings.json")
    sys.stdout = sys.stderr = (folder / "log").open("w", buffering=1)
    sys.path.insert(0, str(EXAMPLE))
    runpy.run_path(str(EXAMPLE / "train.py"), run_name="__main__")
    atexit._run_exitfuncs()  # multiprocessing would skip them, and a Loop says goodbye in one.


@contextmanager
def _started(sync: Any, blocks: int, params: dict[str, Any]) -> Iterator[Job]:
    example = read_spec_file(EXAMPLE / "job.yaml")
    spec = JobSpec.model_validate(example.model_dump() | {"sync": sync, "params": example.params | params})
    with tempfile.TemporaryDirectory() as folder:
        settings = AttemptSettings(
            job_id="job", attempt=1, secret=_SECRET, spec=spec, storage=str(Path(folder, "storage"))
        )
        server = CoordinatorServer(settings, "127.0.0.1")
        job = Job(Path(folder), spec, server, blocks)
        try:
            job.resize(blocks)
            yield job
        finally:
            for worker in job.workers.values():
                worker.kill()
                worker.join()
            server.close()


def disturb(job: Job) -> None:
    """Five resizes and three kills, spread over the job. The first kill is of the leader."""
    resize, kill = job.resize, job.kill_and_replace
    actions = [
        (resize, 2),
        (resize, 4),
        (kill, 0),
        (resize, 1),
        (resize, 3),
        (kill, 1),
        (resize, 4),
        (kill, 3),
    ]
    for number, (action, argument) in enumerate(actions, 1):
        job.train_until(number / 10)
        action(argument)


def train(sync: Any, blocks: int, seed: int, interfere: Callable[[Job], None] | None = None) -> Result:
    with _started(sync, blocks, {"seed": seed}) as job:
        if interfere:
            interfere(job)
        return job.finish()


def _row(name: str, blocks: int, results: list[Result], baselines: list[Result]) -> list[str]:
    costs = [one.loss / baseline.loss - 1 for one, baseline in zip(results, baselines, strict=True)]
    steps = sorted(itertools.chain(*(one.round_steps for one in results)))
    low, middle, high = (steps[len(steps) * percent // 100] for percent in (25, 50, 75))
    row = [
        name,
        str(blocks),
        ", ".join(f"{one.loss:.4f}" for one in results),
        f"{mean(costs):+.2%} ({min(costs):+.2%} to {max(costs):+.2%})",
        str(middle) if low == high else f"{middle} ({low} to {high})",
        f"{mean(one.sent_mb for one in results) / blocks:.0f}",
        f"{mean(one.load for one in results):.1f}",
    ]
    events = [{kind: one.events.count(kind) for kind in sorted({*one.events})} for one in results]
    note(f"{' | '.join(row)} | samples {[one.samples for one in results]} | {events}")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    os.environ["OMP_NUM_THREADS"] = "1"

    heading = ["", "blocks", "validation loss, by seed", "above exact", "steps a round", "MB a block", "load"]
    exact = [train(EXACT, 1, seed) for seed in seeds]  # Exact training gives the same weights at any size.
    rows, results = [heading, _row("exact", 1, exact, exact)], {}
    cases = [*itertools.product(CONTENDERS, (2, 4)), *itertools.product(HALVES_OF_THE_DEFAULT, [4])]
    for name, blocks in cases:
        sync = (CONTENDERS | HALVES_OF_THE_DEFAULT)[name]
        results[name, blocks] = [train(sync, blocks, seed) for seed in seeds]
        rows.append(_row(name, blocks, results[name, blocks], exact))
    print_table(rows)

    disturbed = [train(default_sync(), 4, seed, disturb) for seed in seeds]
    row = _row("five resizes and three kills", 4, disturbed, results["the default", 4])
    print_table([[*heading[:3], "above undisturbed"], row[:4]])


if __name__ == "__main__":
    main()
