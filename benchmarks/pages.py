"""How long the web pages take to show, in headless Chromium, with very many jobs or metric points.

    python -m benchmarks.pages

The rows are made up, and written straight to the database. A page counts as shown at the first frame after
its table or its curve is in place. A job with a short curve shows how much of that is the browser's own work.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, BrowserContext, sync_playwright
from sqlalchemy import insert

from benchmarks.harness import note, print_table, serve
from shoal.service.db import tables
from shoal.service.db.database import Database
from shoal.spec import JobSpec
from shoal.wire import JobState

SPIKE = 50.0
_BATCH = 20_000
_TENANTS = [f"team-{number}" for number in range(10)]
_LONG, _SHORT = "j0000000000", "j0000000001"

_ROWS = "document.querySelectorAll('tbody tr').length === 50"
_CURVE = (
    f"document.querySelector('shoal-chart .js-line')?.closest('.js-plotly-plot').data[0].y.includes({SPIKE})"
)
# Timed within the page, from the start of the navigation.
_WATCH = """(function look() {
  if (%s) requestAnimationFrame(() => setTimeout(() => window.shownMs = performance.now()));
  else setTimeout(look, 5);
})()"""


def fill(database: Database, jobs: int, points: int) -> None:
    """Finished jobs, of which one has a long curve and one a short. Each curve has one spike."""
    now, spec = time.time(), JobSpec(recipe="image-classification", params={"lr": 0.1})
    job = {"spec": spec, "state": JobState.SUCCEEDED, "reason": "It has finished.", "metrics": {"loss": 0.1}}
    job |= {"request_sha256": "0" * 64, "fingerprint": "0" * 64, "submitted_at": now, "wanted_at": now}
    random = np.random.default_rng(0)
    with database.write() as session:
        session.execute(insert(tables.Tenant), [{"name": name} for name in _TENANTS])
        for numbers in np.array_split(np.arange(jobs), 1 + jobs // _BATCH):
            rows = [
                job
                | {"id": f"j{n:010x}", "name": f"run-{random.integers(10**6)}", "tenant": _TENANTS[n % 10]}
                for n in numbers.tolist()
            ]
            session.execute(insert(tables.Job), rows)
        for job_id, count in ((_LONG, points), (_SHORT, 1000)):
            session.add(tables.Event(job_id=job_id, at=now, kind="succeeded", message="", samples=0))
            loss = 2 * np.exp(-5 * np.arange(count) / count) + random.uniform(0, 0.2, count)
            loss[count // 3] = SPIKE
            point = {"job_id": job_id, "at": now, "attempt": 1, "name": "loss"}
            for steps in np.array_split(np.arange(count), 1 + count // _BATCH):
                rows = [
                    point | {"samples": 128 * step, "value": float(loss[step])} for step in steps.tolist()
                ]
                session.connection().execute(insert(tables.MetricPoint), rows)


def time_visits(browser: Browser, signed_in: BrowserContext, url: str, shown: str, runs: int) -> list[float]:
    """Seconds until it is shown. The first visit has an empty cache."""
    with browser.new_context(storage_state=signed_in.storage_state()) as context:
        context.add_init_script(_WATCH % shown)
        page, seconds = context.new_page(), []
        for _ in range(1 + runs):
            page.goto(url, wait_until="commit")
            seconds.append(page.wait_for_function("() => window.shownMs", polling=100).json_value() / 1000)
            page.goto("about:blank")
        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--points", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=7)
    options = parser.parse_args()
    cases = {
        f"the list of {options.jobs:,} jobs": ("/jobs", _ROWS),
        "the same, searched and sorted by name": ("/jobs?q=run&sort=name&order=asc", _ROWS),
        "the same, at its middle page": (f"/jobs?page={options.jobs // 100}", _ROWS),
        f"a job with {options.points:,} points": (f"/jobs/{_LONG}", _CURVE),
        "a job with 1,000 points": (f"/jobs/{_SHORT}", _CURVE),
    }
    rows = [["page", "first visit", "later, median", "later, slowest"]]
    with tempfile.TemporaryDirectory() as home:
        note("Filling the database.")
        database = Database(f"sqlite:///{home}/shoal.db")
        database.migrate()
        fill(database, options.jobs, options.points)
        database.close()
        with serve(Path(home)) as service, sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=["--disable-gpu"]
            )
            signed_in = browser.new_context(extra_http_headers={"Origin": service.url})
            signed_in.request.post(f"{service.url}/ui/sign-in", form={"token": service.token})
            note("Timing.")
            for case, (path, shown) in cases.items():
                first, *later = time_visits(
                    browser, signed_in, f"{service.url}/ui{path}", shown, options.runs
                )
                rows.append([case, *(f"{s:.2f} s" for s in (first, statistics.median(later), max(later)))])
    print_table(rows)
    print(f"Load average over the last minute: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
