"""The control plane under load, as the number of stored jobs grows, beside bare FastAPI routes.

    python -m benchmarks.load --database postgresql://user@127.0.0.1/empty

One real job holds the cluster's only slot and reports metrics, and 100 more wait, so the reconciler always
has work. The database must be empty. Without one, SQLite is used.
"""

import argparse
import os
import random
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import func, insert, select

from benchmarks.harness import Service, free_port, note, print_table, running, serve, wait_for
from benchmarks.load import past_jobs
from benchmarks.load.traffic import Api, latencies_at_rates, max_rate
from shoal.service.db import tables
from shoal.service.db.database import Database
from shoal.spec import JobSpec

WAITING = 100
CLIENTS = 16
GETS_PER_S, LISTS_PER_S = 100, 20
BURST_POINTS_PER_S = 20_000
STEADY_POINTS_PER_S = 5000

Stream = Callable[[int], object]


class Bench:
    """A service with a steady load: one job that reports metrics, and `WAITING` more in the queue."""

    def __init__(self, service: Service, database: Database, folder: Path) -> None:
        self.api = Api(service.url, service.token)
        self._client, self._database, self._rate_file = service.client, database, folder / "rate"
        self.report_at(0)
        spec = JobSpec(command="python reporting.py", params={"rate": str(self._rate_file)}, priority=1)
        self._reporter = self._client.submit(spec, Path(__file__).with_name("workload")).id
        wait_for(lambda: self._client.job(self._reporter).metrics.get("time"), "the job to report")
        max_rate(lambda _: submit(self.api), WAITING, CLIENTS)

    def report_at(self, points_per_s: int) -> None:
        draft = self._rate_file.with_suffix(".new")
        draft.write_text(str(points_per_s))
        draft.replace(self._rate_file)

    def stored_until(self) -> float:
        """When the job reported the last point that is stored."""
        return self._client.job(self._reporter).metrics["time"]

    def points(self) -> int:
        with self._database.read() as session:
            mine = select(func.count()).where(tables.MetricPoint.job_id == self._reporter)
            return session.scalars(mine).one()

    def turn_s(self, seconds: float) -> float:
        """The mean time of a reconciler's turn, by the service's own histogram."""

        def totals() -> np.ndarray:
            families = text_string_to_metric_families(self.api.get("/metrics").decode())
            values = {sample.name: sample.value for family in families for sample in family.samples}
            return np.array([values[f"shoal_reconciler_turn_seconds_{part}"] for part in ("sum", "count")])

        time.sleep(2)  # Lets earlier work die down.
        before = totals()
        time.sleep(seconds)
        took_s, turns = totals() - before
        return float(took_s / turns)

    def submits_per_s(self, count: int, clients: int) -> float:
        """The rate of submits. The jobs stay queued until the last is in, and are then cancelled."""
        made = []
        rate = max_rate(lambda _: made.append(submit(self.api)["id"]), count, clients)
        max_rate(lambda number: self.api.post(f"/v1/jobs/{made[number]}/cancel"), count, 4)
        return rate

    def points_per_s(self, seconds: float) -> float:
        """The rate of storing metric points, from the start of a burst until its last point can be read."""
        before, began = self.points(), time.time()
        self.report_at(BURST_POINTS_PER_S)
        time.sleep(seconds)
        self.report_at(0)
        ended = time.time()
        wait_for(lambda: self.stored_until() > ended, "the points to be stored")
        took_s = time.time() - began
        return (self.points() - before) / took_s


def submit(api: Api) -> dict[str, str]:
    return dict(api.post("/v1/jobs", past_jobs.SPEC, key=secrets.token_hex(16)))


def reads(api: Api, stored: int) -> tuple[Stream, Stream]:
    """Two kinds of read: getting a random job, and listing a page of 100 under each filter in turn."""
    chance = random.Random(0)

    def get(_: int) -> None:
        api.get(f"/v1/jobs/{past_jobs.job_id(chance.randrange(stored))}")

    def page(number: int) -> None:
        tenant, cursor = chance.choice(past_jobs.TENANTS), chance.randrange(stored // 2, stored)
        queries = ["", f"tenant={tenant}", "state=failed", "state=queued&state=running", f"cursor={cursor}"]
        api.get(f"/v1/jobs?{queries[number % len(queries)]}")

    return get, page


def bare_points_per_s(database: Database, count: int) -> float:
    """Plain inserts into the same table, 5,000 to a transaction."""
    point = {"job_id": past_jobs.job_id(0), "at": 0, "attempt": 1, "value": 0.5}
    rows = [point | {"name": f"name-{number % 100}", "samples": number // 100} for number in range(count)]
    began = time.perf_counter()
    for start in range(0, count, 5000):
        with database.write() as session:
            session.connection().execute(insert(tables.MetricPoint), rows[start : start + 5000])
    return count / (time.perf_counter() - began)


@contextmanager
def bare_api(database_url: str, folder: Path) -> Iterator[Api]:
    port = free_port()
    api = Api(f"http://127.0.0.1:{port}")

    def answers() -> bool:
        with suppress(OSError):
            return bool(api.get("/v1/jobs"))
        return False

    with running(
        [sys.executable, "-m", "benchmarks.load.bare_api", database_url, str(port)], folder / "bare.log"
    ):
        wait_for(answers, "the peer to answer")
        yield api


def p99(latencies_s: list[float]) -> str:
    return f"{np.percentile(latencies_s, 99) * 1000:.0f} ms"


def compare(
    bench: Bench, peer: Api, database: Database, stored: int, seconds: float, submits: int
) -> dict[str, tuple[str, str]]:
    """Each figure, for Shoal and for its peer."""

    def latencies(api: Api) -> list[list[float]]:
        get, page = reads(api, stored)
        return latencies_at_rates(seconds, (get, GETS_PER_S), (page, LISTS_PER_S))

    def rates(count: int, clients: int) -> tuple[str, str]:
        ours = bench.submits_per_s(count, clients)
        return f"{ours:,.0f}", f"{max_rate(lambda _: submit(peer), count, clients):,.0f}"

    turn_s = bench.turn_s(seconds / 2)
    (gets, lists), (bare_gets, bare_lists) = latencies(bench.api), latencies(peer)
    return {
        f"submits a second, {CLIENTS} clients": rates(submits, CLIENTS),
        "submits a second, 1 client": rates(submits // 10, 1),
        "get, p99": (p99(gets), p99(bare_gets)),
        "list, p99": (p99(lists), p99(bare_lists)),
        "metric points a second": (
            f"{bench.points_per_s(seconds / 3):,.0f}",
            f"{bare_points_per_s(database, 25_000):,.0f}",
        ),
        "reconciler's turn, mean": (f"{turn_s * 1000:.1f} ms", ""),
    }


def soak(bench: Bench, server: psutil.Process, stored: int, minutes: float) -> list[list[str]]:
    """Applies all kinds of load at once, and measures it in ten equal intervals."""

    def submit_and_cancel(_: int) -> None:
        bench.api.post(f"/v1/jobs/{submit(bench.api)['id']}/cancel")

    get, page = reads(bench.api, stored)
    rows = [["minute", "server's memory", "get, p99", "list, p99", "newest point's age"]]
    rows.append(["0", f"{server.memory_info().rss / 2**20:.0f} MiB", "", "", ""])
    before, began = bench.points(), time.time()
    bench.report_at(STEADY_POINTS_PER_S)
    for stretch in range(1, 11):
        gets, lists, _ = latencies_at_rates(minutes * 6, (get, 20), (page, 5), (submit_and_cancel, 5))
        memory, age = server.memory_info().rss / 2**20, time.time() - bench.stored_until()
        rows.append(
            [f"{stretch * minutes / 10:g}", f"{memory:.0f} MiB", p99(gets), p99(lists), f"{age:.1f} s"]
        )
        note(", ".join(rows[-1]))
    bench.report_at(0)
    took_s = time.time() - began
    note(f"{(bench.points() - before) / took_s:,.0f} points a second were stored.")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--database", metavar="URL")
    parser.add_argument("--jobs", type=int, nargs="+", default=[10_000, 100_000], help="rising")
    parser.add_argument("--submits", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=12, help="of reads at each size")
    parser.add_argument("--minutes", type=float, default=10, help="of mixed load at the last size")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        url = options.database or f"sqlite:///{folder}/shoal.db"
        database, columns, stored = Database(url), {}, 0
        # One token stands for all users here.
        env = {"SHOAL_DATABASE": url, "SHOAL_LOG_FORMAT": "json", "SHOAL_MAX_REQUESTS_PER_S": "100000"}
        with serve(folder / "home", "--slots", "1", env=env) as service, bare_api(url, folder) as peer:
            bench = Bench(service, database, folder)
            first_turn_s = bench.turn_s(options.seconds / 2)
            for size in options.jobs:
                note(f"Filling the database to {size:,} jobs.")
                past_jobs.add(database, range(stored, size))
                stored = size
                columns[size] = compare(bench, peer, database, size, options.seconds, options.submits)
                note(str(columns[size]))
            rows = [["", *(head for size in columns for head in (f"{size:,} jobs", "peer"))]]
            for figure in columns[stored]:
                rows.append([figure, *(cell for column in columns.values() for cell in column[figure])])
            print_table(rows)
            print(f"With no finished job, a turn took {first_turn_s * 1000:.1f} ms.\n", flush=True)
            if options.minutes:
                (server,) = [child for child in psutil.Process().children() if "serve" in child.cmdline()]
                print_table(soak(bench, server, stored, options.minutes))
    print(f"Load average over the last minute: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
