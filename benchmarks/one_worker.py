"""Runs a function as the only worker of a job, with a real coordinator and no cluster."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from shoal.protocol.worker_settings import VARIABLE, WorkerSettings
from shoal.service.coordinator.control import AttemptSettings, DesiredState, Poll, poll
from shoal.service.coordinator.server import CoordinatorServer
from shoal.spec import JobSpec

Result = TypeVar("Result")


def in_process(function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls the function in a fork of this process, which must not have used CUDA yet."""
    with _forked() as process:
        return process.submit(function, *arguments).result()


def as_worker(function: Callable[..., Result], *arguments: Any, **spec_fields: Any) -> Result:
    """Like `in_process`, but the fork is a worker, and this process is its coordinator."""
    with tempfile.TemporaryDirectory() as folder, _forked() as worker:
        worker.submit(int).result()  # It forks now, before the coordinator has threads.
        spec = JobSpec(command="python train.py", **spec_fields)
        attempt = AttemptSettings(job_id="job", attempt=1, secret="secret", spec=spec, storage=folder)
        server = CoordinatorServer(attempt, "127.0.0.1")
        settings = WorkerSettings(
            job_id="job",
            coordinator=server.address,
            secret="secret",
            block="block",
            rank=0,
            size=1,
            params={},
            storage=folder,
            output_dir=Path(folder, "output"),
            block_dir=Path(folder),
            hang_after_s=spec.hang_after_s,
        )
        Path(folder, "settings").write_text(settings.model_dump_json())
        worker.submit(_set_variable, VARIABLE, f"{folder}/settings").result()
        result, through = worker.submit(function, *arguments), 0
        while not result.done():
            through = poll(server.address, Poll("secret", DesiredState(1), through), 30).records.through
            time.sleep(0.25)
        worker.shutdown()
        server.close()
    return result.result()


def _set_variable(name: str, value: str) -> None:
    os.environ[name] = value


def _forked() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
