"""Training over a slow link, beside PyTorch's and torchft's ways of averaging.

    scripts/loopback-only python -m benchmarks.communication [PART...] --torchft-python PYTHON

Without a part's name, all are run. A run whose result is kept in `--results` is not repeated, so
empty that folder after a change.
"""

import argparse
import hashlib
import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any, get_args

from benchmarks.communication.races import Result, on_service, on_shoal, on_torch, on_torchft
from benchmarks.harness import note, print_table
from shoal.spec import Sync

SEEDS = (0, 1, 2)
SLOW_MBIT = 200
COMPRESSORS = get_args(Sync.model_fields["compression"].annotation)

Rows = list[list[str]]
Contender = Callable[[dict[str, Any]], Result]


@dataclass(frozen=True)
class Bench:
    results: Path
    torchft: Path | None
    plot: Path | None
    seeds: Sequence[int]

    def run(self, name: str, contender: Contender, **task: Any) -> Result:
        key = hashlib.sha256(json.dumps([name, task], sort_keys=True).encode()).hexdigest()[:16]
        path = self.results / f"{key}.json"
        if not path.exists():
            result = contender({"data": str(self.results / "data.pt"), **task})
            note(f"{name} {task}: {result.seconds:.1f} s {result.curve[-1:]} {result.periods}")
            path.write_text(json.dumps(asdict(result)))
        return Result(**json.loads(path.read_text()))

    def seeded(
        self, part: str, contenders: dict[str, Contender], curves: bool = False, **task: Any
    ) -> dict[str, list[Result]]:
        """Runs each contender on each seed. They take turns, so that a busy machine slows them alike."""
        runs: dict[str, list[Result]] = {name: [] for name in contenders}
        for seed in self.seeds:
            snapshots = 5 if curves and seed == SEEDS[0] else 0
            for name, contender in contenders.items():
                runs[name].append(
                    self.run(f"{part}: {name}", contender, seed=seed, snapshots=snapshots, **task)
                )
        return runs


def prepare(dataset: Path, target: Path) -> None:
    import torch

    from shoal.recipes import ImageClassification
    from shoal.trainers.data.shuffle import Shuffle
    from shoal.trainers.recipes.datasets import load_dataset

    data = load_dataset(ImageClassification(dataset="fashion-mnist", path=str(dataset)))
    parts = {
        name: ((part.images / 255 - data.mean[0]) / data.std[0], part.labels)
        for name, part in {"train": data.train, "test": data.test}.items()
    }
    size = len(data.train)
    orders = [[torch.tensor(Shuffle(size, seed, epoch)[range(size)]) for epoch in range(2)] for seed in SEEDS]
    torch.save(parts | {"orders": orders}, target)


def seconds(runs: Sequence[Result]) -> float:
    return median(run.seconds for run in runs)


def accuracy(runs: Sequence[Result]) -> str:
    percents = [100 * run.accuracy for run in runs]
    return f"{fmean(percents):.2f} ({min(percents):.2f} to {max(percents):.2f})"


def table(runs: dict[str, list[Result]], against: str) -> Rows:
    rows = [["", "seconds", f"speed against {against}", "accuracy, %", "MB sent"]]
    for name, own in runs.items():
        speed = median(other.seconds / run.seconds for other, run in zip(runs[against], own, strict=True))
        label = f"{name}, which chose {', '.join(run.periods for run in own)}" if "auto" in name else name
        rows.append([label, f"{seconds(own):.1f}", f"{speed:.2f}", accuracy(own), f"{own[0].sent_mb:.0f}"])
    return rows


def slow_link(bench: Bench) -> Rows:
    torch = partial(on_torch, mbit=SLOW_MBIT)
    contenders: dict[str, Contender] = {
        "no communication": partial(torch, method="none"),
        "Shoal, `sync: auto`": partial(on_shoal, mbit=SLOW_MBIT, sync="auto"),
        "DDP": partial(torch, method="ddp"),
        "DDP with PowerSGD": partial(torch, method="powersgd"),
        "PyTorch's post-local SGD, period 8": partial(torch, method="post-local", period=8),
        "PyTorch's post-local SGD, period 32": partial(torch, method="post-local", period=32),
    }
    if bench.torchft:
        torchft = partial(on_torchft, mbit=SLOW_MBIT, python=bench.torchft)
        contenders["torchft's LocalSGD, period 8"] = partial(torchft, method="local", period=8)
        contenders["torchft's DiLoCo, period 32"] = partial(torchft, method="diloco", period=32)
    runs = bench.seeded("slow link", contenders, curves=True)
    if bench.plot:
        _plot({name: own[0] for name, own in runs.items()}, bench.plot)
    return table(runs, "no communication")


def _plot(runs: dict[str, Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7.5, 4), layout="constrained")
    axes = figure.subplots()
    for name, run in runs.items():
        times, accuracies = zip(*run.curve, strict=True)
        style = {"linewidth": 2.5, "zorder": 3} if "Shoal" in name else {"linewidth": 1}
        axes.plot(times, [100 * a for a in accuracies], marker=".", label=name.replace("`", ""), **style)
    axes.set(xlabel="seconds of training", ylabel="test accuracy, %", xlim=(0, None), ylim=(76, 92))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def loopback(bench: Bench) -> Rows:
    contenders: dict[str, Contender] = {
        "DDP": partial(on_torch, mbit=None, method="ddp", blocks=[2]),
        "Shoal, one block of two": partial(on_service, sync={}, per_block=2),
        "Shoal, two blocks of one": partial(on_service, sync={}, per_block=1),
    }
    return [row[:4] for row in table(bench.seeded("loopback", contenders), "DDP")]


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
    late = {"Shoal, `sync: auto`": partial(on_shoal, mbit=None, sync="auto")}
    runs = bench.seeded("delay", late, step_s=0.05, delays_s={"0": 1, "1": 1})
    return [
        row[:4] for row in table({"no communication": [limit] * len(bench.seeds)} | runs, "no communication")
    ]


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


def size(bench: Bench) -> Rows:
    rounds = 20
    rows = [["model", "extra memory, in copies of the weights", "ms a round", "ms for each MB"]]
    for megabytes in (10, 30, 100):
        task = {"ballast_mb": megabytes, "epochs": 1, "samples": 2 * 128 * rounds}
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
    return table(bench.seeded("hierarchy", contenders), "H = 16, H_b = 1")


def compression(bench: Bench) -> Rows:
    contenders: dict[str, Contender] = {
        f"`{name}`": partial(on_shoal, mbit=SLOW_MBIT, sync={"local_steps": 8, "compression": name})
        for name in COMPRESSORS
    }
    return table(bench.seeded("compression", contenders), "`none`")


def large_batch(bench: Bench) -> Rows:
    from benchmarks.communication.large_batch import compare

    return compare(bench.results / "data.pt", bench.seeds)


PARTS: dict[str, Callable[[Bench], Rows]] = {
    part.__name__: part
    for part in (slow_link, loopback, checks, delay, straggler, size, hierarchy, compression, large_batch)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--dataset", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--torchft-python", type=Path, help="without it, torchft is left out")
    parser.add_argument("--results", type=Path, help="a folder; by default a temporary one")
    parser.add_argument("--plot", type=Path, help="where to draw accuracy against time")
    parser.add_argument("--seeds", type=int, choices=range(1, len(SEEDS) + 1), default=len(SEEDS))
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"no part is named {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(
            (options.results or Path(scratch)).resolve(),
            options.torchft_python,
            options.plot,
            SEEDS[: options.seeds],
        )
        bench.results.mkdir(parents=True, exist_ok=True)
        if not (bench.results / "data.pt").exists():
            prepare(options.dataset, bench.results / "data.pt")
        for name in options.parts or PARTS:
            print_table(PARTS[name](bench))


if __name__ == "__main__":
    main()
