"""The scheduling policies in the simulator, against the published results of the Pollux benchmark.

    python -m benchmarks.scheduling DATA [PART ...]

DATA holds the folders pollux/, philly/ and bamboo/. The parts are validation, pollux, variants, quality,
philly, week, days, spot and speed; by default all are run. Every figure is simulated and the same on any
machine, except those of `speed` and the time that a replay takes.
"""

import argparse
import random
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from statistics import fmean, geometric_mean, median

from benchmarks.harness import note, print_table
from shoal.schedulers import (
    Block,
    Job,
    JobPlan,
    MoveCosts,
    Node,
    Quota,
    Resources,
    Snapshot,
    StepTiming,
    Tenant,
    policy_named,
)
from shoal.schedulers.simulator.engine import Setup, replay
from shoal.schedulers.simulator.measures import Summary, summarise
from shoal.schedulers.simulator.workloads import (
    Submission,
    generated,
    read_spot_trace,
    read_workload,
    within_days,
)

# Mean, 99th percentile and makespan in seconds, for workloads 1 to 8 (Qiao et al., OSDI 2021).
PUBLISHED = {
    "tiresias": [
        (2474, 47841, 83644), (5145, 58423, 85127), (3876, 22421, 54750), (3280, 65577, 98626),
        (3501, 67414, 93265), (3470, 46336, 78556), (5480, 71958, 116073), (5080, 52907, 84828),
    ],
    "optimus-oracle": [
        (4087, 46412, 72315), (6914, 52704, 63726), (3944, 20014, 44508), (5968, 58400, 68227),
        (5656, 57064, 70323), (5302, 44771, 66246), (7291, 69513, 85728), (6294, 40577, 65919),
    ],
    "pollux": [
        (2089, 39105, 64742), (3323, 43324, 56146), (2188, 14570, 36015), (2721, 51976, 64435),
        (2674, 49602, 63356), (2446, 36394, 58589), (3616, 57159, 78228), (2952, 34974, 60638),
    ],
}  # fmt: skip
FIXED, ADAPTIVE = Setup(), Setup(adaptive_batch=True)
PHILLY = Setup(nodes=24, gpus_per_node=8)
PHILLY_RULES: dict[str, dict[str, bool]] = {
    "nothing declared": {},
    "`--time-limits`": {"time_limits": True},
    "`--resumable`": {"resumable": True},
    "nothing declared, no guarantees": {"guarantees": False},
    "`--resumable`, no guarantees": {"resumable": True, "guarantees": False},
}
FIGURES = ["mean / p99 / makespan (s)", "ρ < 2", "resizes a job"]

Rows = list[list[str]]


def on_pollux(data: Path, policy: str, setup: Setup, workloads: Iterable[int] = range(1, 9)) -> list[Summary]:
    note(f"{policy} on the Pollux workloads")
    folder = data / "pollux"
    jobs = (read_workload(folder / "workloads" / f"workload-{n}.csv", folder / "traces") for n in workloads)
    return [summarise(replay(workload, policy, setup)) for workload in jobs]


def times(rows: Iterable[Iterable[float]]) -> str:
    return " / ".join(f"{fmean(column):,.0f}" for column in zip(*rows, strict=True))


def figures(runs: list[Summary]) -> list[str]:
    return [
        times((run.mean_jct_s, run.p99_jct_s, run.makespan_s) for run in runs),
        f"{fmean(run.fair_fraction for run in runs):.1%}",
        f"{fmean(run.resizes_per_job for run in runs):.1f}",
    ]


def validation(data: Path) -> Rows:
    rows = [["mean completion time (s)", *map(str, range(1, 9))]]
    for policy in ("tiresias", "optimus-oracle"):
        rows.append([f"`{policy}`", *(f"{run.mean_jct_s:,.0f}" for run in on_pollux(data, policy, FIXED))])
        rows.append(["published", *(f"{mean_s:,}" for mean_s, _, _ in PUBLISHED[policy])])
    return rows


def pollux(data: Path) -> Rows:
    fixed, adaptive = on_pollux(data, "shoal", FIXED), on_pollux(data, "shoal", ADAPTIVE)
    parts = {str(n + 1): slice(n, n + 1) for n in range(8)} | {"5 to 8": slice(4, 8), "all": slice(8)}
    rows = [
        ["workload", "`shoal`, fixed batch", "ρ < 2", "`shoal`, adaptive batch", "ρ < 2", "Pollux, published"]
    ]
    for name, part in parts.items():
        rows.append(
            [name, *figures(fixed[part])[:2], *figures(adaptive[part])[:2], times(PUBLISHED["pollux"][part])]
        )
    return rows


def variants(data: Path) -> Rows:
    rows = [["`shoal`", "batch", *FIGURES]]
    for name, change in (
        ("earlier runs known", {"history": True}),
        ("Shoal's resize costs", {"costs": MoveCosts()}),
    ):
        for batch, setup in (("fixed", FIXED), ("adaptive", ADAPTIVE)):
            rows.append([name, batch, *figures(on_pollux(data, "shoal", replace(setup, **change)))])
    return rows


def quality(data: Path) -> Rows:
    rows = [["policy", "generated: to 90% (s)", "to the end (s)", "Pollux 5: to 90% (s)", "to the end (s)"]]
    jobs = [replace(job, tenant="default") for job in generated()]
    for policy in ("shoal", "slaq", "slaq-fair", "optimus", "drf", "fifo"):
        runs = summarise(replay(jobs, policy, FIXED)), *on_pollux(data, policy, FIXED, [5])
        rows.append(
            [f"`{policy}`", *(f"{s:,.0f}" for run in runs for s in (run.mean_time_to_90_s, run.mean_jct_s))]
        )
    return rows


def on_philly(jobs: list[Submission], policy: str, **rules: bool) -> tuple[Summary, float]:
    """The figures, and the processor seconds that the replay took."""
    note(f"{policy} on {len(jobs):,} jobs of Philly, with {rules}")
    started = time.process_time()
    return summarise(replay(jobs, policy, replace(PHILLY, **rules))), time.process_time() - started


def philly_span(data: Path, first: int, last: int) -> Rows:
    jobs = within_days(read_workload(data / "philly" / "philly.csv"), first, last)
    runs = {"`drf`": on_philly(jobs, "drf")}
    runs |= {name: on_philly(jobs, "shoal", **rules) for name, rules in PHILLY_RULES.items()}
    header = [f"{len(jobs):,} jobs", "mean completion time (s)", "of `drf`'s", "p99 (s)", "below guarantee"]
    return [[*header, "largest jobs' longest wait (h)", "restarts a job", "replay (s)"]] + [
        [
            name,
            f"{run.mean_jct_s:,.0f}",
            f"{run.mean_jct_s / runs['`drf`'][0].mean_jct_s:.2f}",
            f"{run.p99_jct_s:,.0f}",
            "" if run.below_guarantee_fraction is None else f"{run.below_guarantee_fraction:.1%}",
            f"{run.largest_jobs_wait_s / 3600:,.0f}",
            f"{run.resizes_per_job:.2f}",
            f"{took_s:.0f}",
        ]
        for name, (run, took_s) in runs.items()
    ]


def philly(data: Path) -> Rows:
    return philly_span(data, 49, 50)


def week(data: Path) -> Rows:
    return philly_span(data, 49, 56)


def days(data: Path) -> Rows:
    """Mean completion times as a share of `drf`'s, on every fifth day. Earlier days have few jobs."""
    trace = read_workload(data / "philly" / "philly.csv")
    rows, shares = [["day", "jobs", "`drf` (s)", *PHILLY_RULES]], []
    for day in range(25, 100, 5):
        jobs = within_days(trace, day, day + 1)
        drf_s = on_philly(jobs, "drf")[0].mean_jct_s
        shares.append([on_philly(jobs, "shoal", **r)[0].mean_jct_s / drf_s for r in PHILLY_RULES.values()])
        rows.append([str(day), f"{len(jobs):,}", f"{drf_s:,.0f}", *(f"{share:.2f}" for share in shares[-1])])
    means = (f"{geometric_mean(column):.2f}" for column in zip(*shares, strict=True))
    return [*rows, ["geometric mean", "", "", *means]]


def spot(data: Path) -> Rows:
    setup = replace(ADAPTIVE, nodes=4, spot_trace=read_spot_trace(data / "bamboo" / "g4dn-trace.csv"))
    return [
        ["`shoal` on spot nodes", *FIGURES],
        ["whole-job restarts", *figures(on_pollux(data, "shoal", setup, [5]))],
        ["blocks", *figures(on_pollux(data, "shoal", replace(setup, costs=MoveCosts()), [5]))],
    ]


def crowded_cluster(gpus: int, jobs: int, seed: int) -> Snapshot:
    """Ten tenants' jobs, each with an adaptive batch and timings at three sizes that no other job shares."""
    rng = random.Random(seed)

    def job(index: int) -> Job:
        compute_s, sync_s = rng.uniform(0.1, 2), rng.uniform(0.01, 0.5)
        timings = tuple(
            StepTiming(k, -(-k // 4), 256, compute_s / k + sync_s * (k > 4), sync_s * (k > 4))
            for k in (1, 4, 8)
        )
        return Job(
            f"job-{index}", f"tenant-{index % 10}", max_workers=64, worker=Resources(1, 4, 16),
            timings=timings, budget_samples=10 ** rng.uniform(5, 8), base_batch=256, batch_bounds=(256, 8192),
            noise_scale=rng.uniform(100, 10_000),
        )  # fmt: skip

    nodes = tuple(Node(f"node-{i}", Resources(4, 32, 128)) for i in range(gpus // 4))
    tenants = tuple(Tenant(f"tenant-{i}", Quota(gpus=gpus // 20), weight=1 + i % 3) for i in range(10))
    return Snapshot(0, nodes, tuple(map(job, range(jobs))), tenants)


def with_parts_of_gpus(snapshot: Snapshot) -> Snapshot:
    """Three jobs in four take a part of a GPU instead."""
    parts = (0.1, 0.25, 0.5, 0.6, 0.75)
    jobs = (
        replace(job, max_workers=1, worker=Resources(parts[i // 10 % 5], 1, 4)) if i % 4 else job
        for i, job in enumerate(snapshot.jobs)
    )
    return replace(snapshot, jobs=tuple(jobs))


def started_blocks(decided: JobPlan) -> tuple[Block, ...]:
    return tuple(Block(str(i), at, device=decided.device) for i, at in enumerate(decided.start))


def speed(_: Path) -> Rows:
    """The first decision places every job with nothing cached. Then 1% of the jobs are replaced."""
    rows = [["GPUs", "jobs", "first decision (s)", "next decision (s)"]]
    for gpus, count, parts in ((2048, 1000, False), (2048, 1000, True), (20_480, 10_000, False)):
        first_s, next_s = [], []
        for seed in range(5):
            snapshot = crowded_cluster(gpus, count, seed + count)
            snapshot = with_parts_of_gpus(snapshot) if parts else snapshot
            started = time.process_time()
            plan = policy_named("shoal").plan(snapshot)
            first_s.append(time.process_time() - started)
            jobs = [replace(job, blocks=started_blocks(plan.jobs[job.id])) for job in snapshot.jobs]
            jobs[::100] = [replace(job, blocks=(), timings=()) for job in jobs[::100]]
            started = time.process_time()
            policy_named("shoal").plan(replace(snapshot, jobs=tuple(jobs)))
            next_s.append(time.process_time() - started)
        label = f"{count:,}" + (", three in four on parts of GPUs" if parts else "")
        rows.append([f"{gpus:,}", label, f"{median(first_s):.2f}", f"{median(next_s):.2f}"])
    return rows


PARTS: dict[str, Callable[[Path], Rows]] = {
    part.__name__: part for part in (validation, pollux, variants, quality, philly, week, days, spot, speed)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"no part is named {', '.join(sorted(unknown))}")
    for name in arguments.parts or PARTS:
        print_table(PARTS[name](arguments.data))


if __name__ == "__main__":
    main()
