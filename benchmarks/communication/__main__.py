"""Training over a slow link, beside PyTorch's and torchft's ways of averaging.

    scripts/loopback-only python -m benchmarks.communication [PART...] --torchft-python PYTHON

Without a part's name, all are run. A run whose result is kept in `--results` is not repeated, so
empty that folder after a change. One short race is, for instance:

    ... slow_link --task gpt --only Shoal --seeds 1 --steps 200
"""

import argparse
import hashlib
import json
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any, get_args

import yaml

from benchmarks.communication import data
from benchmarks.communication.process_times import WORKERS
from benchmarks.communication.races import (
    Result,
    beside_service,
    idle_cores,
    on_service,
    on_shoal,
    on_torch,
    on_torchft,
)
from benchmarks.harness import note, print_table
from shoal.sync_spec import Compression

SEEDS = (0, 1, 2)
SLOW_MBIT = 200
PACE_S = 0.04
"""Long enough for four workers to take a step each on two cores."""
STALENESS = 16
"""A stall outlasts 12 rounds of 4 steps."""
COMPRESSORS = get_args(Compression)

Rows = list[list[str]]
Contender = Callable[[dict[str, Any]], Result]


@dataclass(frozen=True)
class Bench:
    results: Path
    torchft: Path | None
    plot: Path | None
    seeds: Sequence[int]
    workload: data.Workload
    only: Sequence[str]
    """Patterns for the names of the contenders to run. With none, all are run."""
    auto: Any
    """What the contenders that are named for `sync: auto` run."""

    def run(self, name: str, contender: Contender, **task: Any) -> Result:
        task = asdict(self.workload) | task
        key = hashlib.sha256(json.dumps([name, task, self.auto], sort_keys=True).encode()).hexdigest()[:16]
        path = self.results / f"{key}.json"
        if not path.exists():
            result = contender(task | data.files(self.results, task))
            details = f"{result.curve[-1:]} {result.periods} {result.time_s or ''}"
            note(f"{name} {task}: {result.seconds:.1f} s, {result.cpu_s:.1f} s of CPU {details}")
            path.write_text(json.dumps(asdict(result)))
        return Result(**json.loads(path.read_text()))

    def chooses(self, name: str) -> bool:
        return not self.only or any(re.search(pattern, name) for pattern in self.only)

    def seeded(
        self, part: str, contenders: dict[str, Contender], curves: bool = False, **task: Any
    ) -> dict[str, list[Result]]:
        """Runs each contender on each seed. They take turns, so that a busy machine slows them alike."""
        runs: dict[str, list[Result]] = {name: [] for name in contenders if self.chooses(name)}
        for seed in self.seeds:
            snapshots = 5 if curves and seed == SEEDS[0] else 0
            for name in runs:
                runs[name].append(
                    self.run(f"{part}: {name}", contenders[name], seed=seed, snapshots=snapshots, **task)
                )
        return runs


def seconds(runs: Sequence[Result]) -> float:
    return median(run.seconds for run in runs)


def quality(bench: Bench, runs: Sequence[Result]) -> str:
    values, digits = [run.quality for run in runs], bench.workload.digits
    return f"{fmean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def speed(runs: Sequence[Result], against: Sequence[Result] | None) -> str:
    if not against:
        return ""
    return f"{median(other.seconds / run.seconds for other, run in zip(against, runs, strict=True)):.2f}"


def table(bench: Bench, runs: dict[str, list[Result]], *against: str, sent: bool = True) -> Rows:
    rows = [
        ["", "seconds", *(f"speed against {name}" for name in against), bench.workload.quality, "MB sent"]
    ]
    for name, own in runs.items():
        label = f"{name}, which chose {', '.join(run.periods for run in own)}" if "auto" in name else name
        speeds = [speed(own, runs.get(other)) for other in against]
        rows.append([label, f"{seconds(own):.1f}", *speeds, quality(bench, own), f"{own[0].sent_mb:.0f}"])
    return rows if sent else [row[:-1] for row in rows]


def slow_link(bench: Bench) -> Rows:
    torch = partial(on_torch, mbit=SLOW_MBIT)
    contenders: dict[str, Contender] = {
        "no communication": partial(torch, method="none"),
        "Shoal, `sync: auto`": partial(on_shoal, mbit=SLOW_MBIT, sync=bench.auto),
        "DDP": partial(torch, method="ddp"),
        "DDP with PowerSGD": partial(torch, method="powersgd"),
        "PyTorch's post-local SGD, period 8": partial(torch, method="post-local", period=8),
        "PyTorch's post-local SGD, period 32": partial(torch, method="post-local", period=32),
    }
    if bench.torchft:
        torchft = partial(on_torchft, mbit=SLOW_MBIT, python=bench.torchft)
        contenders["torchft's LocalSGD, period 8"] = partial(torchft, method="local", period=8)
        contenders["torchft's DiLoCo, period 32"] = partial(torchft, method="diloco", period=32)
    runs = bench.seeded("slow link", contenders, curves=bool(bench.plot))
    if bench.plot:
        _plot({name: own[0] for name, own in runs.items()}, bench.workload, bench.plot)
    return table(bench, runs, "no communication")


def _plot(runs: dict[str, Result], workload: data.Workload, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7.5, 4), layout="constrained")
    axes = figure.subplots()
    for name, run in runs.items():
        times, qualities = zip(*run.curve, strict=True)
        style = {"linewidth": 2.5, "zorder": 3} if "Shoal" in name else {"linewidth": 1}
        axes.plot(times, qualities, marker=".", label=name.replace("`", ""), **style)
    axes.set(xlabel="seconds of training", ylabel=workload.quality, xlim=(0, None))
    if workload.task == "cnn":
        axes.set(ylim=(76, 92))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def slow_link_served(bench: Bench) -> Rows:
    alone = partial(on_torch, mbit=None, method="none")
    contenders: dict[str, Contender] = {
        "no communication": alone,
        "no communication, beside the idle service": partial(beside_service, alone),
        "Shoal served, `sync: auto`": partial(on_service, mbit=SLOW_MBIT, sync=bench.auto),
    }
    runs = bench.seeded("slow link served", contenders)
    return table(bench, runs, "no communication", "no communication, beside the idle service")


def loopback(bench: Bench) -> Rows:
    ddp, exact = partial(on_torch, mbit=None, method="ddp"), {"local_steps": 1}
    contenders: dict[str, Contender] = {
        "DDP": ddp,
        "Shoal without Ray, two blocks of one": partial(on_shoal, mbit=None, sync=exact),
        "Shoal without Ray, one block of two": partial(on_shoal, mbit=None, sync=exact, blocks=[2]),
        "DDP, beside the idle service": partial(beside_service, ddp),
        "Shoal served, two blocks of one": partial(on_service, sync=exact),
        "Shoal served, one block of two": partial(on_service, sync=exact, per_block=2),
    }
    return table(
        bench, bench.seeded("loopback", contenders), "DDP", "DDP, beside the idle service", sent=False
    )


def overhead(bench: Bench) -> Rows:
    """The service's processes, idle and under a job of two blocks that seldom average."""
    idle = idle_cores(15)
    busy = bench.run("overhead", partial(on_service, sync={"local_steps": 32})).cores or {}
    names = sorted({*idle, *busy} - {WORKERS}, key=lambda name: -busy.get(name, 0))
    rows = [[name, idle.get(name, 0), busy.get(name, 0)] for name in names]
    rows.append(["all", *(sum(row[column] for row in rows) for column in (1, 2))])
    heading = ["share of one core", "idle", "while two blocks train"]
    return [heading, *([name, *(f"{share:.1%}" for share in shares)] for name, *shares in rows)]


def checks(bench: Bench) -> Rows:
    contenders: dict[str, Contender] = {
        "one block of two": partial(on_shoal, mbit=None, sync={}, blocks=[2]),
        "two blocks of one": partial(on_shoal, mbit=None, sync={}),
    }
    rows = [["", "seconds", "spent on checks"]]
    for name, runs in bench.seeded("checks", contenders, time_checks=True).items():
        rows.append(
            [name, f"{seconds(runs):.1f}", f"{median(run.checks_s / run.seconds for run in runs):.2%}"]
        )
    return rows


def delay(bench: Bench) -> Rows:
    # This raises if a block is taken for lost.
    served = partial(on_service, sync={"local_steps": 8}, per_block=1)
    bench.run("50 s late", served, delays_s={"0": 50}, epochs=1, samples=1024)
    limit = bench.run("paced limit", partial(on_torch, mbit=None, method="none"), step_s=0.05)
    late = {"Shoal, `sync: auto`": partial(on_shoal, mbit=None, sync=bench.auto)}
    runs = bench.seeded("delay", late, step_s=0.05, delays_s={"0": 1, "1": 1})
    runs = {"no communication": [limit] * len(bench.seeds)} | runs
    return table(bench, runs, "no communication", sent=False)


def straggler(bench: Bench) -> Rows:
    task = {"ballast_mb": 0.1, "step_s": 0.03, "epochs": 1}
    even = bench.run("three alike", partial(on_torch, mbit=None, method="none", blocks=[1, 1, 1]), **task)
    rows = [["", "seconds", "of the blocks' summed speed"]]
    for balance in (True, False):
        sync = {"local_steps": 2, "block_rounds": 4, "balance": balance}
        contender = partial(on_shoal, mbit=None, sync=sync, blocks=[1, 1, 1])
        run = bench.run(f"balance {balance}", contender, slow_rank=1, **task)
        rows.append(
            [
                f"`balance: {str(balance).lower()}`",
                f"{run.seconds:.1f}",
                f"{even.seconds * 3 / 2.5 / run.seconds:.1%}",
            ]
        )
    return rows


def stalls(bench: Bench) -> Rows:
    """Four paced blocks. Each can do a quarter of a batch in `PACE_S`, while it is not stalled."""
    # The default's rounds, without its exact warm-up, in which every block is waited for.
    rounds = {"local_steps": 8} if bench.workload.task == "cnn" else {"local_steps": 4, "correct_adam": True}
    four = partial(on_shoal, mbit=None, blocks=[1] * 4)
    contenders: dict[str, Contender] = {}
    for kind, sync in {"plain": rounds, "overlapped": rounds | {"overlap": True}}.items():
        contenders |= {
            f"{kind}, undisturbed": partial(four, sync=sync),
            f"{kind}, no staleness": partial(four, sync=sync, stall=True),
            f"{kind}, `staleness: {STALENESS}`": partial(
                four, sync=sync | {"staleness": STALENESS}, stall=True
            ),
        }
    runs, workload = bench.seeded("stalls", contenders, pace_s=PACE_S), bench.workload
    work_s = 4 * PACE_S * workload.epochs * workload.samples / workload.batch
    rows = [
        ["", "seconds", "of the blocks' summed speed", "speed against undisturbed", bench.workload.quality]
    ]
    for name, own in runs.items():
        share = median(work_s / (4 * run.seconds - run.stalled_s) for run in own)
        undisturbed = runs.get(f"{name.partition(',')[0]}, undisturbed")
        rows.append(
            [name, f"{seconds(own):.1f}", f"{share:.1%}", speed(own, undisturbed), quality(bench, own)]
        )
    return rows


def size(bench: Bench) -> Rows:
    rounds = 20
    rows = [["model", "extra memory, in copies of the weights", "ms a round", "ms for each MB"]]
    for megabytes in (10, 30, 100):
        task = {"ballast_mb": megabytes, "epochs": 1, "samples": 2 * bench.workload.batch * rounds}
        alone = bench.run("ballast alone", partial(on_torch, mbit=None, method="none"), **task)
        run = bench.run("ballast", partial(on_shoal, mbit=None, sync={"local_steps": 2}), **task)
        round_ms = 1000 * (run.seconds - alone.seconds) / rounds
        copies = (run.peak_mb - alone.peak_mb) / megabytes
        rows.append([f"{megabytes} MB", f"{copies:.1f}", f"{round_ms:.0f}", f"{round_ms / megabytes:.2f}"])
    return rows


def hierarchy(bench: Bench) -> Rows:
    contenders: dict[str, Contender] = {
        f"H = {steps}, H_b = {16 // steps}": partial(
            on_shoal, mbit=SLOW_MBIT, sync={"local_steps": steps, "block_rounds": 16 // steps}, blocks=[2, 2]
        )
        for steps in (16, 2)
    }
    return table(bench, bench.seeded("hierarchy", contenders), "H = 16, H_b = 1")


def compression(bench: Bench) -> Rows:
    contenders: dict[str, Contender] = {
        f"`{name}`": partial(on_shoal, mbit=SLOW_MBIT, sync={"local_steps": 8, "compression": name})
        for name in COMPRESSORS
    }
    return table(bench, bench.seeded("compression", contenders), "`none`")


def large_batch(bench: Bench) -> Rows:
    from benchmarks.communication.large_batch import compare

    return compare(data.samples_file(bench.results, "cnn"), bench.seeds)


PARTS: dict[str, Callable[[Bench], Rows]] = {
    part.__name__: part
    for part in (
        slow_link,
        slow_link_served,
        loopback,
        overhead,
        checks,
        delay,
        straggler,
        stalls,
        size,
        hierarchy,
        compression,
        large_batch,
    )
}
CNN_ONLY = {"straggler", "size", "large_batch"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--task", choices=data.WORKLOADS, default="cnn")
    parser.add_argument("--only", nargs="+", default=[], metavar="REGEX", help="the contenders to run")
    parser.add_argument("--steps", type=int, help="a run of this many steps, within one epoch")
    parser.add_argument("--auto", type=yaml.safe_load, default="auto", help="a `sync` to try in auto's place")
    parser.add_argument("--dataset", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--torchft-python", type=Path, help="without it, torchft is left out")
    parser.add_argument("--results", type=Path, help="a folder; by default a temporary one")
    parser.add_argument("--plot", type=Path, help="where to draw quality against time")
    parser.add_argument("--seeds", type=int, choices=range(1, len(SEEDS) + 1), default=len(SEEDS))
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"no part is named {', '.join(sorted(unknown))}")
    workload = data.WORKLOADS[options.task]
    if options.task != "cnn" and (cnn_only := CNN_ONLY & {*options.parts}):
        parser.error(f"{', '.join(sorted(cnn_only))} cannot take another task")
    if options.steps is not None:
        if not 0 < options.steps <= workload.most_steps:
            parser.error(f"--steps must be from 1 to {workload.most_steps}")
        workload = replace(workload, epochs=1, samples=options.steps * workload.batch)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(
            (options.results or Path(scratch)).resolve(),
            options.torchft_python,
            options.plot,
            SEEDS[: options.seeds],
            workload,
            options.only,
            options.auto,
        )
        bench.results.mkdir(parents=True, exist_ok=True)
        data.prepare(bench.results, options.task, options.dataset)
        for name in options.parts or [
            part for part in PARTS if options.task == "cnn" or part not in CNN_ONLY
        ]:
            print_table(PARTS[name](bench))


if __name__ == "__main__":
    main()
