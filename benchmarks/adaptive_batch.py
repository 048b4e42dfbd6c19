"""Fashion-MNIST through the service: at a fixed batch, and adaptive in effective and in raw samples."""

import argparse
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.harness import note, print_table, serve, wait_for
from shoal.client import Client
from shoal.spec import JobSpec

WORKERS, LARGEST = 2, 1024
CONTENDERS: dict[str, dict[str, Any] | None] = {
    "fixed": None,
    "effective": {"max": LARGEST, "effective_samples": True},
    "raw": {"max": LARGEST},
}


@dataclass(frozen=True)
class Run:
    accuracy: float
    samples: int
    seconds: float
    budget_by_batch: Counter[int]


def train(client: Client, spec: JobSpec) -> Run:
    began, job = time.monotonic(), client.submit(spec)
    budget_by_batch: Counter[int] = Counter()

    def ended() -> bool:
        nonlocal job
        before, job = job.samples, client.job(job.id)
        if job.batch_size:
            budget_by_batch[job.batch_size] += job.samples - before
        if job.finished_at is None:
            time.sleep(0.3)  # The server shares the cores with the job.
        return job.finished_at is not None

    wait_for(ended, "the job to end", timeout_s=1800)
    if job.state != "succeeded" or job.samples != job.total_samples:
        raise RuntimeError(f"the job {job.state} at {job.samples} samples: {job.error or job.reason}")
    seconds = time.monotonic() - began
    return Run(100 * float(job.metrics["accuracy"]), job.raw_samples or job.samples, seconds, budget_by_batch)


def spread(values: list[float], digits: int) -> str:
    return f"{mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def summary(runs: list[Run]) -> list[str]:
    batches = sorted(sum((run.budget_by_batch for run in runs), Counter[int]()).items())
    total = sum(samples for _, samples in batches)
    return [
        spread([run.accuracy for run in runs], 2),
        spread([run.seconds for run in runs], 0),
        f"{mean(run.samples for run in runs):,.0f}",
        ", ".join(f"{batch} ({samples / total:.0%})" for batch, samples in batches),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--model", default="mlp")
    parser.add_argument("--optimizer", default="sgd")
    parser.add_argument("--lr", type=float)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    args = parser.parse_args()

    params = {name: getattr(args, name) for name in ("model", "optimizer", "lr", "batch_size", "epochs")}
    params |= {"dataset": "fashion-mnist", "path": args.data, "onnx": False}
    # Exact steps, so that only the batch differs.
    common = {"recipe": "image-classification", "workers": WORKERS, "sync": {"local_steps": 1}}
    runs: dict[str, list[Run]] = {name: [] for name in args.contenders}
    with tempfile.TemporaryDirectory() as home, serve(Path(home), f"--slots={WORKERS}") as service:
        # Or the first contender alone would pay for starting the service's processes.
        train(service.client, JobSpec.model_validate(common | {"params": params | {"epochs": 1}}))
        for seed in args.seeds:
            for name in runs:
                fields = {"params": params | {"seed": seed}, "adaptive_batch": CONTENDERS[name]}
                runs[name].append(train(service.client, JobSpec.model_validate(common | fields)))
                note(f"{name}, seed {seed}: {' | '.join(summary(runs[name][-1:]))}")
    heading = [
        "",
        "test accuracy, %",
        "submit to end, s",
        "samples trained on",
        "batch (share of the budget)",
    ]
    print_table([heading, *([name, *summary(own)] for name, own in runs.items())])


if __name__ == "__main__":
    main()
