"""`shoal demo`: the whole product on this machine, driven through the same client as any other job."""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shoal.api.cli.output import note, say
from shoal.api.cli.views import format_cost, format_event
from shoal.api.signals import StopSignals
from shoal.client import Client
from shoal.errors import ShoalError
from shoal.spec import JobSpec, Workers
from shoal.text import format_duration
from shoal.wire import Event, JobPatch, JobState, WorkerRange

if TYPE_CHECKING:
    from shoal.api.cli.progress import ProgressView

_PARAMS = {"dataset": "digits", "model": "cnn", "epochs": 200, "onnx": False}
_LEAST_ACCURACY = 0.95
_HOLD_AT = 0.5  # The share of the job's samples by which the resize has to be over.
_PATIENCE_S = 600
_SHOWN_EVENTS = {"started", "restored", "joined", "retired", "lost", "notice"}


def demo(
    output: Annotated[Path | None, typer.Option(metavar="DIR", help="Save the trained weights here.")] = None,
) -> None:
    """Train a model on this machine, through a resize and a preemption."""
    signals = StopSignals()
    started_s = time.monotonic()
    if output:
        output.mkdir(parents=True, exist_ok=True)
    from shoal.api.cli.progress import ProgressView
    from shoal.api.server import running
    from shoal.api.web.pages.sign_in import link
    from shoal.service.settings import Settings

    note("Starting Shoal, with a Ray cluster of two local nodes.")
    with tempfile.TemporaryDirectory(prefix="shoal-demo-") as home:
        # The Nones keep SHOAL_* variables from pointing the demo at a real database or cluster.
        settings = Settings(
            home=Path(home),
            nodes=2,
            slots=1,
            policy="fifo",
            ray=None,
            database=None,
            storage=None,
            admin_token=None,
        )
        with running(settings, "127.0.0.1", 0) as server:
            token = server.service.admin_token
            client = Client(server.url, token, proxy="")

            def link_to(job_id: str) -> str:
                return server.url + link(server.service, token, f"/jobs/{job_id}")

            with ProgressView() as progress:
                tour = _Tour(client, progress)
                note(f"Watch it at {link_to(tour.job.id)}")
                tour.begin()
                findings = [tour.resize(), tour.preempt(), tour.finish()]
            if output:
                findings += [f"Saved {path}" for path in client.download(tour.job.id, output)]
            say("\n".join(["", *findings, f"Done in {format_duration(time.monotonic() - started_s)}."]))
            if sys.stdin.isatty() and sys.stdout.isatty():
                with suppress(KeyboardInterrupt):
                    note(f"\nShoal stays up for a look, until Ctrl-C: {link_to(tour.job.id)}")
                    while not signals.received:
                        time.sleep(0.5)


class _Tour:
    """One job and what is done to it. Each step checks its outcome, and says what it found."""

    def __init__(self, client: Client, progress: "ProgressView") -> None:
        self._client, self._progress = client, progress
        self._events: list[Event] = []
        workers = Workers(min=2, per_block=1, gpus=0)
        spec = JobSpec(name="demo", recipe="image-classification", params={**_PARAMS}, workers=workers)
        note("\nTraining a small CNN on scikit-learn's digits, on two blocks of one worker.")
        self.job = client.submit(spec)
        self._updates = client.follow(self.job.id, logs=False)

    def begin(self) -> None:
        self._until("training began", lambda: self.job.samples > 0 and len(self.job.workers) == 2)

    def resize(self) -> str:
        note("\nResize: down to one block and back to two, while the job trains on.")
        before, since = self._pids(), len(self._events)
        self._scale(1, 1)
        self._until("it shrank", lambda: len(self.job.workers) == 1 and self._seen("retired", since))
        self._scale(1, 2)

        def has_grown() -> bool:
            return len(self.job.workers) == 2 and self._seen("joined", since)

        self._until(
            "it grew", lambda: has_grown() or self.job.samples > _HOLD_AT * (self.job.total_samples or 0)
        )
        if has_grown():
            return f"Resize, 2 to 1 to 2 blocks: {self._outcome(before, since)}"
        note("  The block is slow to start, so the job is held for it, lest it end before the next step.")
        held_s = time.monotonic()
        self._scale(2, 2)
        self._until("it grew", has_grown)
        self._scale(1, 2)
        held = format_duration(time.monotonic() - held_s)
        return f"Resize, 2 to 1 to 2 blocks: besides a hold of {held}, {self._outcome(before, since)}"

    def preempt(self) -> str:
        before, since = self._pids(), len(self._events)
        victim = self.job.workers[0].pid
        note(f"\nPreemption: SIGTERM to worker {victim}, as when a cloud takes back a spot node.")
        os.kill(victim, signal.SIGTERM)
        self._until("the block left", lambda: victim not in self._pids() and self._seen("retired", since))
        left_at = self.job.samples
        self._until("training went on", lambda: self.job.samples > left_at)
        return f"Preemption of one block: {self._outcome(before, since)}"

    def finish(self) -> str:
        self._until("it succeeded", lambda: self.job.state == JobState.SUCCEEDED)
        accuracy = self.job.metrics["accuracy"]
        if not accuracy >= _LEAST_ACCURACY:
            raise ShoalError(f"the test accuracy is {accuracy:.1%}, below {_LEAST_ACCURACY:.0%}")
        return f"Test accuracy on held-out digits: {accuracy:.1%}"

    def _scale(self, least: int, most: int) -> None:
        self._client.update_job(self.job.id, JobPatch(workers=WorkerRange(min=least, max=most)))

    def _pids(self) -> set[int]:
        return {worker.pid for worker in self.job.workers}

    def _seen(self, kind: str, since: int) -> bool:
        return any(event.kind == kind for event in self._events[since:])

    def _outcome(self, before: set[int], since: int) -> str:
        survivors = before & self._pids()
        if not survivors:
            raise ShoalError("no worker kept its process")
        return f"{format_cost(self._events[since:])}, and worker {survivors.pop()} kept its process."

    def _until(self, goal: str, is_reached: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while not is_reached():
            if self.job.state.final or time.monotonic() > deadline:
                if self.job.error:
                    note(self.job.error)
                raise ShoalError(f"the demo's job is {self.job.state} before {goal}: {self.job.reason}")
            update = next(self._updates)
            self.job = update.job
            for event in update.events:
                if event.kind in _SHOWN_EVENTS:
                    self._events.append(event)
                    note(f"  {format_event(event)}")
            self._progress.show(self.job)
