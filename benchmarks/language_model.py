"""The language model example's validation loss: under each kind of `sync`, and through resizes and kills."""

import argparse
import itertools
import os
import re
import runpy
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.harness import note, print_table
from benchmarks.local_job import Job, Result, started
from shoal.spec import JobSpec
from shoal.specfile import read_spec_file
from shoal.sync_spec import default_sync

EXAMPLE = Path(__file__).parents[1] / "examples" / "language-model"

EXACT = {"local_steps": 1}
UNCORRECTED = {"local_steps": 2, "block_rounds": 4, "warmup": 0.05, "correct_adam": False}
CONTENDERS: dict[str, Any] = {
    "the default": default_sync(),
    "rounds of 8, without `correct_adam`": UNCORRECTED,
    "overlapped": {"auto": True, "overlap": True, "compression": "bf16"},
    "`sync: auto`": "auto",
}
HALVES_OF_THE_DEFAULT: dict[str, Any] = {
    "rounds of 8, with `correct_adam`": UNCORRECTED | {"correct_adam": True},
    "rounds of 4, without `correct_adam`": UNCORRECTED | {"block_rounds": 2},
}


def _script() -> None:
    sys.path.insert(0, str(EXAMPLE))
    runpy.run_path(str(EXAMPLE / "train.py"), run_name="__main__")


def _started(sync: Any, blocks: int, params: dict[str, Any]) -> AbstractContextManager[Job]:
    example = read_spec_file(EXAMPLE / "job.yaml")
    spec = JobSpec.model_validate(example.model_dump() | {"sync": sync, "params": example.params | params})
    return started(spec, _script, blocks)


def disturb(job: Job) -> None:
    """Five resizes and three kills, spread over the job. The first kill is of the leader."""
    resize, kill = job.resize, job.kill_and_replace
    actions = [
        (resize, 2),
        (resize, 4),
        (kill, 0),
        (resize, 1),
        (resize, 3),
        (kill, 1),
        (resize, 4),
        (kill, 3),
    ]
    for number, (action, argument) in enumerate(actions, 1):
        job.train_until(number / 10)
        action(argument)


def train(sync: Any, blocks: int, seed: int, interfere: Callable[[Job], None] | None = None) -> Result:
    with _started(sync, blocks, {"seed": seed}) as job:
        if interfere:
            interfere(job)
        return job.finish("val_loss")


def _row(name: str, blocks: int, results: list[Result], baselines: list[Result]) -> list[str]:
    costs = [one.value / baseline.value - 1 for one, baseline in zip(results, baselines, strict=True)]
    steps = sorted(itertools.chain(*(one.round_steps for one in results)))
    low, middle, high = (steps[len(steps) * percent // 100] for percent in (25, 50, 75))
    row = [
        name,
        str(blocks),
        ", ".join(f"{one.value:.4f}" for one in results),
        f"{mean(costs):+.2%} ({min(costs):+.2%} to {max(costs):+.2%})",
        str(middle) if low == high else f"{middle} ({low} to {high})",
        f"{mean(one.sent_mb for one in results) / blocks:.0f}",
        f"{mean(one.load for one in results):.1f}",
    ]
    events = [{kind: one.events.count(kind) for kind in sorted({*one.events})} for one in results]
    note(f"{' | '.join(row)} | samples {[one.samples for one in results]} | {events}")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", metavar="REGEX", help="the contenders to run besides exact training")
    args = parser.parse_args()
    seeds = range(args.seeds)
    os.environ["OMP_NUM_THREADS"] = "1"

    heading = ["", "blocks", "validation loss, by seed", "above exact", "steps a round", "MB a block", "load"]
    exact = [train(EXACT, 1, seed) for seed in seeds]  # Exact training gives the same weights at any size.
    rows, results = [heading, _row("exact", 1, exact, exact)], {}
    cases = [*itertools.product(CONTENDERS, (2, 4)), *itertools.product(HALVES_OF_THE_DEFAULT, [4])]
    for name, blocks in cases:
        if args.only and not re.search(args.only, name):
            continue
        sync = (CONTENDERS | HALVES_OF_THE_DEFAULT)[name]
        results[name, blocks] = [train(sync, blocks, seed) for seed in seeds]
        rows.append(_row(name, blocks, results[name, blocks], exact))
    print_table(rows)
    if args.only:
        return

    disturbed = [train(default_sync(), 4, seed, disturb) for seed in seeds]
    row = _row("five resizes and three kills", 4, disturbed, results["the default", 4])
    print_table([[*heading[:3], "above undisturbed"], row[:4]])


if __name__ == "__main__":
    main()
