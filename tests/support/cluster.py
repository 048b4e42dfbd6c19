"""A cluster that runs nothing: the test says what its blocks and coordinators do, and takes each turn."""

import itertools
import time
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest

from shoal.service.app import Service
from shoal.service.coordinator.control import (
    BlockStatus,
    Event,
    LogLine,
    MetricPoint,
    Status,
    StepTiming,
    TrainingStatus,
)
from shoal.service.coordinator.outbox import Outbox
from shoal.service.history import history
from shoal.service.identity.auth import Caller
from shoal.service.jobs import jobs
from shoal.service.runtime.interface import (
    BlockView,
    ClusterIncompatible,
    ClusterUnreachable,
    ClusterView,
    Node,
)
from shoal.service.settings import Settings
from shoal.service.tuning.protocol import Decisions
from shoal.spec import JobSpec
from shoal.wire import JobPatch, JobState
from tests.support import sqlite

ADMIN = Caller("admin")
_pids = itertools.count(1000)


class FakeCoordinator:
    """Its blocks train as soon as they are assigned, and leave as soon as they are asked to."""

    def __init__(self, settings):
        self.settings = settings
        self.blocks = {}
        self.spool = Outbox(time.time)
        self.answers = self.obeys = True
        self.ran_s = settings.ran_s
        self.desired = self.training = self.outcome = self.error = self.conclusion = None

    def poll(self, request):
        if not self.answers:
            raise ConnectionRefusedError
        assert request.secret == self.settings.secret
        self.desired = request.desired
        if self.obeys:
            for ending, reasons in {"lost": request.desired.dead, "retired": request.desired.retire}.items():
                for name in reasons.keys() & self.blocks.keys():
                    self.end(name, ending, reasons[name])
        records = self.spool.after(request.acknowledged)
        blocks = list(self.blocks.values())
        return Status(
            self.outcome, self.error, blocks, self.training, None, records, self.conclusion, self.ran_s
        )

    def admit(self, name, size):
        self.blocks[name] = BlockStatus(
            name, "training", [next(_pids) for _ in range(size)], True, None, "", None
        )

    def change(self, name, **fields):
        self.blocks[name] = replace(self.blocks[name], **fields)

    def end(self, name, ending, reason=""):
        if self.blocks[name].state != "ended":
            self.change(name, state="ended", working=False, ending=ending, reason=reason)

    def finish(self, error=None):
        self.outcome, self.error = "failed" if error else "succeeded", error
        for name in self.blocks:
            self.end(name, "failed" if error else "finished")

    def progress(self, samples, **fields):
        defaults = TrainingStatus(
            samples, 1000, 100, samples // 100, 10, 10, 10, 2, 4, 50.0, None, None, False
        )
        self.training = replace(defaults, **fields)

    def report(self, samples, **values):
        for name, value in values.items():
            self.spool.add(MetricPoint(time.time(), name, samples, value))

    def timing(self, step_s):
        self.spool.add(StepTiming(time.time(), list(self.blocks), 10, 2, 4, 10, step_s, 0))

    def say(self, text, block="b1", rank=0):
        self.spool.add(LogLine(time.time(), block, rank, text))

    def tell(self, kind, samples):
        self.spool.add(Event(time.time(), kind, kind, samples))


class FakeDriver:
    """It proposes the values of the space in turn, and stops only the trials that a test puts in `stops`."""

    def __init__(self, wake):
        self.trials, self.stops, self.passed, self.dead = {}, {}, {}, False
        self._proposals, self._wake = {}, wake

    def update(self, update):
        self.trials |= {trial.number: trial for trial in update.trials}
        for number in range(len(self._proposals) + 1, update.search.trial_count + 1):
            options = {name: one.values or one.bounds for name, one in update.search.space.items()}
            self._proposals[number] = {name: them[(number - 1) % len(them)] for name, them in options.items()}
            self._wake()

    def decisions(self):
        return None if self.dead else Decisions(self._proposals, self.stops, self.passed)

    def close(self):
        self.dead = True


class FakeCluster:
    """A `Runtime`. While `slow`, blocks that are started stay `starting`."""

    def __init__(self, nodes=2, slots=2):
        self.nodes = {f"node-{number}": Node(f"node-{number}", slots, 0, 16) for number in range(nodes)}
        self.reachable, self.slow, self.incompatible = True, False, None
        self.blocks, self.work, self.errors, self.coordinators = {}, {}, {}, {}
        self.started, self.wanted = [], []
        self.lost_nodes, self.autoscaler_up = frozenset(), True
        self.drivers = {}
        self.devices = set()
        self._starting = set()

    def coordinator(self, job_id):
        (found,) = [one for one in self.coordinators.values() if one.settings.job_id == job_id]
        return found

    def poll(self, address, request):
        if address not in self.coordinators:
            raise ConnectionRefusedError
        return self.coordinators[address].poll(request)

    def observe(self):
        if not self.reachable:
            raise ClusterUnreachable("the test has cut it off")
        if self.incompatible:
            raise ClusterIncompatible(self.incompatible)
        blocks = {name: self._run(name) for name in self.blocks}
        nodes, coordinators = list(self.nodes.values()), {name: name for name in self.coordinators}
        return ClusterView(
            nodes, blocks, coordinators, self.lost_nodes, self.autoscaler_up, frozenset(self.devices)
        )

    def start_coordinator(self, name, settings):
        self.coordinators.setdefault(name, FakeCoordinator(settings))

    def stop_coordinator(self, name):
        self.coordinators.pop(name, None)

    def start_block(self, order):
        if order.name not in self.blocks:
            self.blocks[order.name] = order
            self.started.append(order)
            self._starting.add(order.name)
        if order.device:
            self.devices.add(order.device)
        for node in set(order.nodes):
            whole = [block for block in self.blocks.values() if not block.device]
            shared = {block.device for block in self.blocks.values() if block.device and node in block.nodes}
            if (
                sum(block.nodes.count(node) * block.worker.gpus for block in whole) + len(shared)
                > self.nodes[node].gpus
            ):
                pytest.fail(f"{node}'s GPUs are overbooked")
            held = sum(block.nodes.count(node) * block.worker.cpus for block in self.blocks.values())
            if held > self.nodes[node].cpus:
                pytest.fail(f"{node} is overbooked")

    def assign(self, block, assignment):
        self.work[block] = assignment

    def stop_block(self, name):
        self.blocks.pop(name, None)

    def release_device(self, name):
        if any(block.device == name for block in self.blocks.values()):
            pytest.fail(f"{name} is released under a block")
        self.devices.discard(name)

    def demand(self, wanted):
        self.wanted = wanted

    def start_search_driver(self, search_id, wake):
        self.drivers[search_id] = FakeDriver(wake)
        return self.drivers[search_id]

    def close(self):
        pass

    def _run(self, name):
        work = self.work.get(name)
        given = work and work.id
        if name in self.errors:
            return BlockView("dead", given, self.errors[name])
        if self.slow and name in self._starting:
            return BlockView("starting", given)
        self._starting.discard(name)
        coordinator = work and self.coordinators.get(work.coordinator)
        if coordinator and given not in coordinator.blocks:
            coordinator.admit(given, len(self.blocks[name].nodes))
        return BlockView(
            "busy" if coordinator and coordinator.blocks[given].state != "ended" else "idle", given
        )


@contextmanager
def scripted_service(folder, cluster=None, **settings):
    cluster = cluster or FakeCluster()
    settings = Settings(**{"home": folder / "home", "policy": "fifo"} | settings)
    sqlite.copy_template(settings.database_url)
    with (
        mock.patch("shoal.service.reconciler.polling.poll", cluster.poll),
        Service(settings, cluster) as service,
    ):
        if service.lease.epoch is not None:
            service.reconciler.turn()
        yield service


def submit(service, **fields):
    return jobs.submit(service, ADMIN, JobSpec(**{"command": "python train.py"} | fields)).id


def settle(service, job_id=None):
    """Turns until a turn leaves nothing to follow up, and returns the job."""
    for _ in range(30):
        service.changed.clear()
        service.reconciler.turn()
        if not service.changed.is_set():
            return job_id and jobs.get(service, ADMIN, job_id)
    raise AssertionError("the reconciler never comes to rest")


def skip_ahead(service, seconds):
    clock = service.reconciler.clock
    service.reconciler.clock = lambda: clock() + seconds


def events(service, job_id, kind=None):
    found = history.events(service, ADMIN, job_id, limit=10_000).items
    return [event for event in found if kind in (None, event.kind)]


def states(service, job_id):
    """Those that the job has been through."""
    return [event.kind for event in events(service, job_id) if event.kind in list(JobState)]


def scale(service, job_id, **workers):
    jobs.patch(service, ADMIN, job_id, JobPatch(workers=workers))
