"""One timed run of the task in `trainees/`, by Shoal or by another contender."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.communication import links, process_times, stalls
from benchmarks.harness import Service, free_port, running, serve
from shoal.protocol.worker_settings import VARIABLE, WorkerSettings
from shoal.service.coordinator.control import AttemptSettings, DesiredState, Poll, poll
from shoal.service.coordinator.server import CoordinatorServer
from shoal.service.runtime.node.environment import MALLOC_SETTINGS
from shoal.spec import JobSpec

TRAINEES = Path(__file__).with_name("trainees")
_LONGEST_S = 600
_SETTLE_S = 5
"""Ray's agents are still starting when the service is ready."""


@dataclass(frozen=True)
class Result:
    seconds: float
    """The time from the first worker's first step to the last worker's end."""
    curve: list[tuple[float, float]]
    """Points of (seconds, quality)."""
    peak_mb: float
    cpu_s: float
    """The mean CPU time of a worker, over all its threads."""
    stalled_s: float = 0
    """For how many of the seconds some worker was stopped."""
    sent_mb: float = 0
    """The mean that each host sent, as counted by its network device."""
    periods: str = ""
    time_s: dict[str, float] | None = None
    cores: dict[str, float] | None = None
    """How much of a core each kind of process under the service took, while the job trained."""
    checks_s: float = 0
    """What the slowest worker spent on seeding and checking, if that was timed."""

    @property
    def quality(self) -> float:
        """The CNN's test accuracy in percent, or the GPT's validation loss."""
        return self.curve[-1][1]


class _Race(ExitStack):
    def __init__(self, task: Mapping[str, Any], blocks: Sequence[int], mbit: int | None) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.task = {**task, "results": str(self.folder)}
        self._workers = sum(blocks)
        self._started: list[subprocess.Popen[bytes]] = []
        # With no limit, all blocks share one host and its loopback.
        made = self.enter_context(links.hosts(len(blocks) if mbit else 1, mbit))
        self.hosts = made if mbit else made * len(blocks)
        self._stalled_at: list[float] = []

    def start(self, host: links.Host, command: Sequence[str | Path], **env: str) -> None:
        env |= {
            "RANK": str(len(self._started)),
            "WORLD_SIZE": str(self._workers),
            "MASTER_ADDR": self.hosts[0].address,
            "MASTER_PORT": "29500",
            "GLOO_SOCKET_IFNAME": links.INTERFACE,
            "OWN_ADDRESS": host.address,
            "OMP_NUM_THREADS": "1",
            **MALLOC_SETTINGS,  # Every contender gets what Shoal gives its workers.
        }
        self._started.append(self.enter_context(running([*host.enter, *command], self.folder / "log", env)))

    def stall_now_and_then(self) -> None:
        stalling = stalls.stalling(self._started, self.folder / "began", self.task["seed"])
        self._stalled_at = self.enter_context(stalling)

    def result(self, meanwhile: Callable[[], object] = lambda: None) -> Result:
        deadline = time.monotonic() + _LONGEST_S
        while (codes := {worker.poll() for worker in self._started}) != {0}:
            if codes - {0, None} or time.monotonic() > deadline:
                raise RuntimeError(f"a worker failed or hangs:\n{(self.folder / 'log').read_text()[-5000:]}")
            time.sleep(0.5)
            meanwhile()
        sent_mb = sum(host.sent_bytes() for host in self.hosts) / len(self.hosts) / 1e6
        return replace(_read(self.folder, self._stalled_at), sent_mb=sent_mb)


def _read(folder: Path, stalled_at: Sequence[float] = ()) -> Result:
    workers = [json.loads(path.read_text()) for path in sorted(folder.glob("[0-9].json"))]
    ended = max(worker["ended"] for worker in workers)
    seconds = ended - min(worker["began"] for worker in workers)
    checks_s = max((float(path.read_text()) for path in folder.glob("*.checks")), default=0)
    peak_mb, cpu_s = max(one["peak_mb"] for one in workers), fmean(one["cpu_s"] for one in workers)
    return Result(
        seconds, workers[0]["curve"], peak_mb, cpu_s, stalls.stalled_s(stalled_at, ended), checks_s=checks_s
    )


def on_torch(
    task: Mapping[str, Any], mbit: int | None, method: str, period: int = 1, blocks: Sequence[int] = (1, 1)
) -> Result:
    with _Race(task, blocks, mbit) as race:
        for host in [host for host, size in zip(race.hosts, blocks, strict=True) for _ in range(size)]:
            race.start(
                host, [sys.executable, TRAINEES / "on_torch.py", json.dumps(race.task), method, str(period)]
            )
        return race.result()


def on_torchft(task: Mapping[str, Any], mbit: int | None, method: str, period: int, python: Path) -> Result:
    with _Race(task, [1, 1], mbit) as race:
        address = f"{links.HUB}:{free_port()}"
        lighthouse = [python.with_name("torchft_lighthouse"), "--min_replicas=2", "--quorum_tick_ms=20"]
        race.enter_context(running([*lighthouse, "--bind", address], race.folder / "lighthouse.log"))
        for host in race.hosts:
            command = [python, TRAINEES / "on_torchft.py", json.dumps(race.task), method, str(period)]
            race.start(host, command, TORCHFT_LIGHTHOUSE=f"http://{address}")
        return race.result()


def on_shoal(
    task: Mapping[str, Any], mbit: int | None, sync: Any, blocks: Sequence[int] = (1, 1), stall: bool = False
) -> Result:
    """Runs the real coordinator and workers, without Ray, which cannot span the namespaces."""
    with _Race(task, blocks, mbit) as race, _coordinator(race.folder, sync, sum(blocks)) as server:
        for number, (host, size) in enumerate(zip(race.hosts, blocks, strict=True)):
            (race.folder / f"b{number}").mkdir()
            for rank in range(size):
                settings = WorkerSettings(
                    job_id="job",
                    coordinator=server.address,
                    secret="secret",
                    block=f"b{number}",
                    rank=rank,
                    size=size,
                    params=race.task,
                    storage=str(race.folder / "storage"),
                    output_dir=race.folder / "output",
                    block_dir=race.folder / f"b{number}",
                    hang_after_s=300,
                )
                path = race.folder / f"b{number}" / f"settings-{rank}"
                path.write_text(settings.model_dump_json())
                race.start(host, [sys.executable, TRAINEES / "on_shoal.py"], **{VARIABLE: str(path)})

        if stall:
            race.stall_now_and_then()
        statuses = []

        def ask() -> None:
            through = statuses[-1].records.through if statuses else 0
            statuses.append(
                poll(server.address, Poll("secret", DesiredState(sum(blocks)), through), timeout_s=30)
            )

        result = race.result(ask)
    training = statuses[-1].training
    return replace(result, periods=_periods(training), time_s=training.time_s)


@contextmanager
def _coordinator(folder: Path, sync: Any, workers: int) -> Iterator[CoordinatorServer]:
    spec = JobSpec(command="python on_shoal.py", workers={"min": workers}, sync=sync)
    settings = AttemptSettings(
        job_id="job", attempt=1, secret="secret", spec=spec, storage=str(folder / "storage")
    )
    server = CoordinatorServer(settings, links.HUB)
    try:
        yield server
    finally:
        server.close()


def on_service(task: Mapping[str, Any], sync: Any, per_block: int = 1, mbit: int | None = None) -> Result:
    """Runs two workers through `shoal serve` and its own Ray cluster. Only their own link is limited."""
    with ExitStack() as made:
        folder = made.enter_context(tempfile.TemporaryDirectory())
        interfaces = made.enter_context(links.slow_pair(mbit)) if mbit else None
        service = made.enter_context(_service())
        spec = JobSpec(
            command="python on_shoal.py",
            params={**task, "results": folder, "served": True, "interfaces": interfaces},
            workers={"min": 2, "per_block": per_block},
            sync=sync,
        )
        job = service.client.submit(spec, TRAINEES)
        readings = []
        while not job.finished_at:
            time.sleep(2)
            job = service.client.job(job.id)
            if job.samples and not any(Path(folder).glob("*.ended")):
                readings.append(process_times.read())
        lost = [event.message for event in service.client.events(job.id) if event.kind == "lost"]
        if job.state != "succeeded" or lost:
            raise RuntimeError(job.error or lost or job.reason)
        sent_mb = fmean(links.slow_pair_bytes()) / 1e6 if mbit else 0
        cores = process_times.cores(readings[0], readings[-1]) if len(readings) > 1 else None
        details = {"periods": _periods(job.sync), "time_s": job.time_s, "cores": cores}
        return replace(_read(Path(folder)), sent_mb=sent_mb, **details)


def beside_service(contender: Callable[[Mapping[str, Any]], Result], task: Mapping[str, Any]) -> Result:
    """Runs a contender on the cores that an idle `shoal serve` shares."""
    with _service():
        time.sleep(_SETTLE_S)
        return contender(task)


def idle_cores(seconds: float) -> dict[str, float]:
    """How much of a core each kind of process takes under a service that has no job."""
    with _service():
        time.sleep(_SETTLE_S)
        first = process_times.read()
        time.sleep(seconds)
        return process_times.cores(first, process_times.read())


@contextmanager
def _service() -> Iterator[Service]:
    with tempfile.TemporaryDirectory() as folder, serve(Path(folder, "home"), "--slots=2") as service:
        yield service


def _periods(training: Any) -> str:
    plan = [f"{training.local_steps}×{training.block_rounds}"]
    plan += ["overlapped"] * training.overlap
    plan += [f"in {training.fragments} fragments"] * bool(training.fragments)
    plan += [training.compression] * (training.compression != "none")
    return " ".join(plan)
