"""Fashion-MNIST on 2 nodes of 2 workers, driven by `curl`: undisturbed, then resized, killed and paused."""

import argparse
import json
import os
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness import Service, note, print_table, serve, wait_for

EXAMPLE = Path(__file__).parents[1] / "examples" / "fashion-mnist" / "job.yaml"
FULL, HALF = 4, 2


@dataclass(frozen=True)
class Job:
    service: Service
    id: str

    def get(self, route: str = "") -> Any:
        return curl(self.service, f"/v1/jobs/{self.id}{route}")

    def wait_until(self, condition: Callable[[Any], bool], what: str) -> Any:
        def check() -> Any:
            job = self.get()
            if condition(job):
                return job
            if job["finished_at"]:
                raise RuntimeError(f"the job {job['state']} before {what}: {job['error'] or job['reason']}")
            return time.sleep(0.3)

        return wait_for(check, what, timeout_s=1800)

    def wait_for_size(self, workers: int, without: int | None = None) -> None:
        """Waits until the job has committed something at this size."""

        def sized(job: Any) -> bool:
            pids = [worker["pid"] for worker in job["workers"]]
            return job["samples"] > 0 and len(pids) == workers and without not in pids

        samples = self.wait_until(sized, f"it had {workers} workers")["samples"]
        self.wait_until(lambda job: job["samples"] > samples, "it went on")
        note(f"{workers} workers at {samples:,} samples")

    def resize(self, workers: int) -> None:
        patch = ["-X", "PATCH", "--json", json.dumps({"workers": {"max": workers}})]
        curl(self.service, f"/v1/jobs/{self.id}", *patch)
        self.wait_for_size(workers)

    def kill_a_worker(self) -> None:
        """Kills one worker, which loses its whole block, and waits for the replacement."""
        pid = self.get()["workers"][0]["pid"]
        os.kill(pid, signal.SIGKILL)
        self.wait_for_size(FULL, without=pid)

    def pause_and_resume(self) -> None:
        curl(self.service, f"/v1/jobs/{self.id}/pause", "-X", "POST")
        self.wait_until(lambda job: job["state"] == "paused", "it paused")
        curl(self.service, f"/v1/jobs/{self.id}/resume", "-X", "POST")
        self.wait_for_size(FULL)


def curl(service: Service, route: str, *options: str) -> Any:
    command = [
        "curl",
        "-sS",
        "--fail-with-body",
        "--noproxy",
        "*",
        "--oauth2-bearer",
        service.token,
        *options,
    ]
    reply = subprocess.run([*command, service.url + route], capture_output=True, text=True)
    if reply.returncode:
        raise RuntimeError(reply.stderr + reply.stdout)
    return json.loads(reply.stdout)


def disturb(job: Job) -> None:
    for workers in [HALF, FULL, HALF, FULL]:
        job.resize(workers)
    for _ in range(3):
        job.kill_a_worker()
    job.pause_and_resume()
    job.resize(HALF)


def train(service: Service, spec: Path, interfere: Callable[[Job], None]) -> list[str]:
    began = time.monotonic()
    submission = ["-H", "Content-Type: application/yaml", "--data-binary", f"@{spec}"]
    job = Job(service, curl(service, "/v1/jobs", *submission)["id"])
    job.wait_for_size(FULL)
    interfere(job)
    result = job.wait_until(lambda job: job["state"] == "succeeded", "it could succeed")
    events = Counter(event["kind"] for event in job.get("/events?limit=1000")["items"])
    return [
        f"{result['metrics']['accuracy']:.2%}",
        f"{result['samples']:,}",
        f"{events['retired']} and {events['lost']}",
        f"{time.monotonic() - began:.0f} s",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spec", type=Path, default=EXAMPLE)
    args = parser.parse_args()

    rows = [["", "test accuracy", "samples committed", "blocks retired and lost", "submit to end"]]
    with tempfile.TemporaryDirectory() as home, serve(Path(home), "--nodes=2", "--slots=2") as service:
        for name, interfere in [("undisturbed", lambda job: None), ("resizes, kills, a pause", disturb)]:
            rows.append([name, *train(service, args.spec, interfere)])
            note(", ".join(rows[-1]))
    print_table(rows)


if __name__ == "__main__":
    main()
