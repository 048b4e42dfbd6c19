"""Shoal, stock Ray Train and torchft, each training the same workload on local nodes of one worker."""

import json
import sys
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import ClassVar

import psutil

from benchmarks.elasticity.steps import StepLog
from benchmarks.harness import free_port, running, serve, wait_for
from shoal import wire
from shoal.errors import Invalid
from shoal.spec import JobSpec
from shoal.sync_spec import default_sync
from tests.support.ray_cluster import RayCluster

WORKLOAD = Path(__file__).with_name("workload")
_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


class Contender(ExitStack, ABC):
    """A job of at most `workers`, and its nodes. Leaving the `with` block ends them all."""

    name: str

    def __init__(self, folder: Path, workload: dict[str, float], workers: int) -> None:
        super().__init__()
        folder.mkdir(parents=True)
        self.folder = folder
        self.params = {**workload, "log_dir": str(folder)}
        self.workers = workers
        self.log = StepLog(folder)
        self.nodes: dict = {}
        self._numbers = count()

    @abstractmethod
    def start(self, nodes: int) -> None:
        """Starts this many nodes, and the job."""

    @abstractmethod
    def add_node(self) -> str:
        """Starts a node and returns its name, which its worker logs with each step."""

    @abstractmethod
    def remove_node(self, name: str) -> None:
        """Kills all of a node's processes, without notice."""

    @abstractmethod
    def processes(self, name: str) -> list[psutil.Process]: ...

    def freeze_node(self, name: str) -> None:
        for process in self.processes(name):
            with suppress(psutil.NoSuchProcess):
                process.suspend()

    def kill_worker(self, name: str, pid: int) -> None:
        psutil.Process(pid).kill()

    def retire(self, name: str) -> None:
        """Asks the job to go on with one worker fewer, which may be any."""
        raise NotImplementedError

    def drain_node(self, name: str, notice_s: int) -> None:
        raise NotImplementedError

    def grow(self) -> None:
        """Does whatever is needed for the job to reach its full size."""
        while len(self.nodes) < self.workers:
            self.add_node()


class Torchft(Contender):
    """torchft's `LocalSGD`. Each replica's process stands for a node."""

    name = "torchft"

    def __init__(self, folder: Path, workload: dict[str, float], workers: int, python: Path) -> None:
        super().__init__(folder, workload, workers)
        self._python = python
        self._lighthouse = f"127.0.0.1:{free_port()}"

    def start(self, nodes: int) -> None:
        # At its defaults, the lighthouse would wait 5 s for a replica that has been killed. Cutting the
        # join timeout instead, to less than a round, leaves three replicas taking turns in quorums of two.
        tuning = ["--heartbeat_timeout_ms=300", "--quorum_tick_ms=20"]
        command = [self._python.with_name("torchft_lighthouse"), "--min_replicas=1", *tuning]
        self.enter_context(running([*command, "--bind", self._lighthouse], self.folder / "lighthouse.log"))
        for _ in range(nodes):
            self.add_node()

    def add_node(self) -> str:
        name = str(next(self._numbers))
        command = [self._python, WORKLOAD / "on_torchft.py", json.dumps(self.params), name]
        env = {"BENCHMARK_NODE": name, "TORCHFT_LIGHTHOUSE": f"http://{self._lighthouse}", **_ON_LOOPBACK}
        self.nodes[name] = self.enter_context(running(command, self.folder / f"replica-{name}.log", env))
        self.callback(self.nodes[name].kill)
        return name

    def remove_node(self, name: str) -> None:
        self.nodes.pop(name).kill()

    def processes(self, name: str) -> list[psutil.Process]:
        return [psutil.Process(self.nodes[name].pid)]

    def kill_worker(self, name: str, pid: int) -> None:
        self.remove_node(name)

    def retire(self, name: str) -> None:
        self.nodes.pop(name).terminate()


class OnRay(Contender):
    """A contender on a fresh Ray cluster, whose head takes no workers."""

    def start(self, nodes: int) -> None:
        self.cluster = self.enter_context(RayCluster(self.folder / "ray.log", nodes=0))
        for _ in range(nodes):
            self.add_node()

    def add_node(self) -> str:
        name = str(next(self._numbers))
        [self.nodes[name]] = self.cluster.add_nodes(slots=1, env={"BENCHMARK_NODE": name, **_ON_LOOPBACK})
        return name

    def remove_node(self, name: str) -> None:
        self.cluster.kill_node(self.nodes.pop(name))

    def processes(self, name: str) -> list[psutil.Process]:
        return self.cluster.processes(self.nodes[name])

    def drain_node(self, name: str, notice_s: int) -> None:
        self.cluster.drain_node(self.nodes[name], notice_s)


class RayTrain(OnRay):
    name = "ray-train"

    def start(self, nodes: int) -> None:
        super().start(nodes)
        command = [sys.executable, WORKLOAD / "on_ray_train.py", json.dumps(self.params), str(self.workers)]
        env = self.cluster.env | {"RAY_ADDRESS": self.cluster.address}
        driver = self.enter_context(running(command, self.folder / "driver.log", env))
        self.callback(driver.kill)


class Shoal(OnRay):
    """`shoal serve --ray`, driven through its REST API."""

    name = "shoal"
    sync: ClassVar[dict[str, object]] = {}
    """What differs from the default `sync`."""

    def start(self, nodes: int, **fields: object) -> None:
        super().start(nodes)
        service = serve(self.folder / "home", "--ray", self.cluster.address, env=self.cluster.env)
        self.client = self.enter_context(service).client
        spec = {
            "command": "python on_shoal.py",
            "params": self.params,
            "workers": {"min": 1, "max": self.workers},
            # The default periods, without the exact first 5%, which in a job this long would never end.
            "sync": default_sync().model_copy(update={"warmup": 0, **self.sync}),
        }
        self.job_id = self.client.submit(JobSpec.model_validate(spec | fields), WORKLOAD).id

    def retire(self, name: str) -> None:
        self._allow(self.workers - 1)

    def grow(self) -> None:
        super().grow()
        self._allow(self.workers)

    def pause(self) -> wire.Job:
        """Commits what the workers have in hand, and stops them."""
        self.client.pause(self.job_id)
        wait_for(lambda: self.client.job(self.job_id).state == wire.JobState.PAUSED, "the job to pause")
        return self.client.job(self.job_id)

    def _allow(self, workers: int) -> None:
        self.client.update_job(self.job_id, wire.JobPatch(workers=wire.WorkerRange(max=workers)))


class StaleShoal(Shoal):
    """Its rounds go on without a block that is late."""

    name = "shoal-stale"
    sync: ClassVar = {"staleness": 8}


class OverlappedShoal(Shoal):
    """Its workers train on while an average travels."""

    name = "shoal-overlap"
    sync: ClassVar = {"overlap": True}


class PinnedShoal(Shoal):
    """For measuring resizes alone. It saves no checkpoint, whose pause and memory would count as theirs.

    Its minimum follows its size. Workers sleep as long for any batch, so the scheduler would rather give a
    large model only one.
    """

    def start(self, nodes: int, **fields: object) -> None:
        super().start(nodes, workers={"min": nodes, "max": self.workers}, checkpoints={"every_s": 3600})

    def _allow(self, workers: int) -> None:
        def accepted() -> wire.Job | None:
            patch = wire.JobPatch(workers=wire.WorkerRange(min=workers, max=workers))
            with suppress(Invalid):  # The server refuses a minimum until it has seen the nodes for it.
                return self.client.update_job(self.job_id, patch)
            return None

        wait_for(accepted, "room for the workers")
