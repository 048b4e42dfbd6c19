"""What is replayed: jobs in the Pollux or Philly format or generated, and spot nodes in Bamboo's."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shoal.errors import Invalid
from shoal.schedulers.resources import Quota
from shoal.schedulers.simulator.applications import Application, ConvergenceRun, FormulaApplication, packed
from shoal.schedulers.simulator.csv_table import CsvTable, count, number
from shoal.schedulers.simulator.profiles import read_application
from shoal.schedulers.snapshot import Tenant

DAY_S = 86400
MAX_DURATION_S = 365 * DAY_S


@dataclass(frozen=True)
class Submission:
    """A job as its user asked for it. A rigid job runs on exactly `gpus` and reports nothing."""

    name: str
    time_s: float
    application: Application
    gpus: int
    batch: int
    tenant: str = "default"
    rigid: bool = False
    shards: int = 1  # The GPUs that hold one copy of its model. Above 1, it has sharded blocks of that size.

    def duration_s(self, gpus_per_node: int) -> float:
        """How long it trains for as it was asked for, on the fewest nodes."""
        step_s = self.application.global_step(packed(self.gpus, gpus_per_node), self.batch).step_s
        return step_s * float(self.application.run_at(self.batch).iteration[-1])


class NodeChange(NamedTuple):
    """A spot node comes or goes."""

    time_s: float
    added: bool
    node: str


def read_workload(path: Path, profiles: Path | None = None) -> list[Submission]:
    """Reads jobs in the Pollux or the Philly format, whichever the header shows."""
    table = CsvTable(path)
    if "application" in table.header:
        return _read_pollux(table, profiles)
    if "duration" in table.header:
        return _read_philly(table)
    raise Invalid(
        f"{path} is in neither the Pollux format (name,time,application,num_replicas,batch_size) "
        "nor the Philly format (timestamp,duration,num_gpus,cluster)."
    )


def within_days(jobs: Sequence[Submission], first: float, last: float) -> list[Submission]:
    """The jobs submitted in that span of a trace, on a clock that starts with it."""
    start_s, end_s = first * DAY_S, last * DAY_S
    kept = [
        replace(job, time_s=job.time_s - max(start_s, 0)) for job in jobs if start_s <= job.time_s < end_s
    ]
    if not kept:
        raise Invalid(f"No job is submitted between day {first:g} and day {last:g}.")
    return kept


def as_rigid(job: Submission, gpus_per_node: int) -> Submission:
    """The job as a plain script: it takes as long as it would at the size asked for, and reports nothing."""
    return replace(job, application=_fixed_duration(job.duration_s(gpus_per_node)), batch=1, rigid=True)


def _read_pollux(table: CsvTable, profiles: Path | None) -> list[Submission]:
    if profiles is None:
        raise Invalid(f"{table.path} names applications: give the folder of their profiles with --profiles.")
    rows = table.rows(
        {"name": str, "time": number, "application": str, "num_replicas": count, "batch_size": count}
    )
    shards = table.rows({"shards": count}) if "shards" in table.header else [(1,)] * len(rows)
    name, uses = Counter(row[0] for row in rows).most_common(1)[0]
    if uses > 1:
        raise Invalid(f"{table.path} has {uses} jobs named {name!r}.")
    jobs = [
        Submission(name, time_s, _profile(profiles, app), gpus, batch, shards=per_block)
        for (name, time_s, app, gpus, batch), (per_block,) in zip(rows, shards, strict=True)
    ]
    for job in jobs:
        app = job.application
        if job.gpus % job.shards:
            raise Invalid(
                f"{job.name} has {job.gpus} replicas, which is no multiple of its {job.shards} shards."
            )
        if not app.base_batch <= job.batch <= app.max_batch:
            raise Invalid(
                f"{job.name} has a batch of {job.batch}; "
                f"{app.name} is profiled from {app.base_batch} to {app.max_batch}."
            )
    return jobs


_profile = cache(read_application)


def _read_philly(table: CsvTable) -> list[Submission]:
    rows = table.rows({"timestamp": _timestamp, "duration": number, "num_gpus": count, "cluster": str})
    if (longest_s := max(row[1] for row in rows)) > MAX_DURATION_S:
        raise Invalid(f"{table.path} has a job of {longest_s / DAY_S:,.0f} days; the limit is 365.")
    rows.sort(key=lambda row: row[0])
    return [
        Submission(f"job-{i}", at_s - rows[0][0], _fixed_duration(duration_s), gpus, 1, tenant, rigid=True)
        for i, (at_s, duration_s, gpus, tenant) in enumerate(rows)
    ]


def _timestamp(text: str) -> float:
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


@cache
def _fixed_duration(duration_s: float) -> Application:
    """An application that takes this long on any GPUs, in steps of one second."""
    steps, one = np.array([duration_s]), np.ones(1)
    # With no gradient noise, a step makes the same progress whatever its batch.
    run = ConvergenceRun(steps, steps, one, one, 0 * one)
    return FormulaApplication("recorded", {1: run}, (1, 1), scales=False)


def read_spot_trace(path: Path) -> list[NodeChange]:
    """Reads lines of `time in ms, add or remove, node`."""
    rows = CsvTable(path).rows({"time": number, "event": _is_addition, "node": str}, has_header=False)
    changes = [NodeChange(time_ms / 1000, added, node) for time_ms, added, node in rows]
    return sorted(changes, key=lambda change: change.time_s)


def _is_addition(text: str) -> bool:
    return bool(("remove", "add").index(text.lower()))


def tenants_by_demand(jobs: Sequence[Submission], gpus: int, per_node: int) -> tuple[Tenant, ...]:
    """Traces record no quotas, so each tenant is guaranteed its part of the GPU time asked for."""
    demand = dict.fromkeys(sorted({job.tenant for job in jobs}), 0.0)
    if len(demand) == 1:
        return ()
    for job in jobs:
        demand[job.tenant] += job.gpus * job.duration_s(per_node)
    total = sum(demand.values()) or 1.0
    return tuple(Tenant(name, Quota(gpus=int(gpus * gpu_s / total))) for name, gpu_s in demand.items())


def generated(jobs: int = 60, seed: int = 0) -> list[Submission]:
    """Three tenants submit a job every three minutes on average: many small, some medium, a few large."""
    kinds = [  # An application, and the GPUs and batch that its users ask for.
        (_made_up("small", 64, epochs=20, steps=1500, per_sample_s=0.001, network_sync_s=0.05), 4, 512),
        (_made_up("medium", 32, epochs=30, steps=2000, per_sample_s=0.008, network_sync_s=0.3), 8, 512),
        (_made_up("large", 128, epochs=40, steps=4000, per_sample_s=0.004, network_sync_s=0.15), 16, 2048),
    ]
    rng, time_s, submissions = random.Random(seed), 0.0, []
    for i in range(jobs):
        time_s += round(rng.expovariate(1 / 180))
        ((app, gpus, batch),) = rng.choices(kinds, weights=(70, 24, 6))
        tenant = rng.choice(("vision", "speech", "language"))
        submissions.append(Submission(f"{app.name}-{i}", time_s, app, gpus, batch, tenant))
    return submissions


def _made_up(
    name: str, base: int, epochs: int, steps: int, per_sample_s: float, network_sync_s: float
) -> FormulaApplication:
    """An application whose loss falls as 1/epoch, and whose noise scale grows from 4 to 100 base batches."""
    epoch = np.arange(1.0, epochs + 1)
    noise, loss = np.geomspace(4, 100, epochs), 0.2 + 2 / (1 + 0.6 * epoch)
    runs = {}
    for scale in (1, 2, 4, 8, 16, 32):
        iteration = np.cumsum(steps * (noise / scale + 1) / (noise + 1))
        runs[base * scale] = ConvergenceRun(epoch * steps, iteration, loss, np.ones(epochs), noise)
    return FormulaApplication(
        name,
        runs,
        worker_batches=(base // 4, base * 4),
        fixed_s=per_sample_s * base / 8,
        per_sample_s=per_sample_s,
        node_sync_s=network_sync_s / 10,
        network_sync_s=network_sync_s,
    )
