"""Searches on Fashion-MNIST: what ASHA saves, and the time beside Ray Tune over stock Ray Train.

    python -m benchmarks.search savings
    python -m benchmarks.search speed

Each stage keeps its result in `--results`, and is not run again while that is there. The stage `full`, which
`savings` includes, trains every trial to its end in this process, and needs no cluster.
"""

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import note, print_table, serve, wait_for
from shoal.client import Client
from shoal.search_spec import SearchSpec
from shoal.search_wire import Search
from tests.support.ray_cluster import RayCluster

TRIAL = Path(__file__).with_name("trial")
SEEDS = (0, 1, 2)
SLOTS = 2
SPACE = {
    "params.lr": {"loguniform": [1e-3, 0.3]},
    "params.momentum": {"uniform": [0.5, 0.95]},
    "params.weight_decay": {"loguniform": [1e-5, 1e-2]},
    "params.batch_size": {"choice": [256, 512]},
    "params.depth": {"integer": [1, 3]},
}


class Bench:
    """Runs each stage once, and keeps its result in the folder `results`."""

    def __init__(self, dataset: Path, results: Path) -> None:
        self._results, self._data = results.resolve(), results.resolve() / "data.pt"
        results.mkdir(parents=True, exist_ok=True)
        if not self._data.exists():
            _prepare(dataset, self._data)

    def spec(self, seed: int) -> SearchSpec:
        search = {"metric": "accuracy", "mode": "max", "trials": 16, "seed": seed, "space": SPACE}
        params = {"data": str(self._data), "epochs": 16, "seed": seed}
        return SearchSpec.model_validate({"command": "python train.py", "params": params, "search": search})

    def trials(self, seed: int) -> list[dict[str, Any]]:
        """The parameters that the search will try, which its seed decides."""
        from shoal.service.searches.space import trial_spec
        from shoal.service.tuning.searchers import searcher_for

        spec = self.spec(seed)
        searcher = searcher_for(spec.search, [])
        return [trial_spec(spec, searcher.propose(n + 1)).params for n in range(spec.search.trial_count)]

    def cached(self, name: str, measure: Callable[[], Any]) -> Any:
        path = self._results / f"{name}.json"
        if not path.exists():
            note(f"measuring {name}")
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text())

    def full(self, seed: int) -> list[dict[str, Any]]:
        def measure() -> list[dict[str, Any]]:
            import torch

            sys.path.insert(0, str(TRIAL))
            from train import train

            torch.set_num_threads(1)
            with contextlib.redirect_stdout(io.StringIO()), contextlib.chdir(self._results):
                return [{"params": params, "accuracy": train(params)} for params in self.trials(seed)]

        return list(self.cached(f"full-{seed}", measure))

    def shoal(self, seed: int) -> dict[str, Any]:
        """One search, on a new cluster that has no block yet."""

        def measure() -> dict[str, Any]:
            with (
                _cluster() as (folder, cluster),
                serve(folder, "--ray", cluster.address, env=cluster.env) as api,
            ):
                wait_for(lambda: api.client.cluster().capacity.cpus == SLOTS, "the node")
                began = time.monotonic()
                *_, search = api.client.follow_search(api.client.submit_search(self.spec(seed), TRIAL).id)
                wall_s = time.monotonic() - began
                if search.state != "succeeded" or any(one.state != "succeeded" for one in search.trials):
                    raise RuntimeError(f"{search.reason} {[one.reason for one in search.trials]}")
                return {
                    "wall_s": wall_s,
                    "search": search.model_dump(mode="json"),
                    **_starts(api.client, search),
                }

        outcome = dict(self.cached(f"shoal-{seed}", measure))
        return outcome | {"search": Search.model_validate(outcome["search"])}

    def peer(self, seed: int) -> dict[str, Any]:
        def measure() -> Any:
            with _cluster() as (folder, cluster), (self._results / "peer.log").open("w") as log:
                (folder / "trials.json").write_text(json.dumps(self.trials(seed)))
                command = [sys.executable, TRIAL / "peer.py", cluster.address, folder, str(SLOTS)]
                subprocess.run(command, env=os.environ | cluster.env, stdout=log, stderr=log, check=True)
                return json.loads((folder / "outcome.json").read_text())

        return dict(self.cached(f"peer-{seed}", measure))


@contextlib.contextmanager
def _cluster() -> Iterator[tuple[Path, RayCluster]]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        RayCluster(Path(scratch, "cluster.log"), 1, SLOTS) as cluster,
    ):
        yield Path(scratch), cluster


def _prepare(dataset: Path, target: Path) -> None:
    import torch

    from shoal.recipes import ImageClassification
    from shoal.trainers.recipes.datasets import load_dataset

    data = load_dataset(ImageClassification(dataset="fashion-mnist", path=str(dataset)))
    parts = {}
    for name, part in {"train": data.train, "test": data.test}.items():
        images, labels = part.__getitems__(range(len(part)))
        pixels = torch.nn.functional.avg_pool2d(images / 255, 2).flatten(1)
        parts[name] = ((pixels - data.mean[0]) / data.std[0], labels)
    torch.save(parts, target)


def _starts(client: Client, search: Search) -> dict[str, list[float]]:
    """The time to each trial's first step, from the end and from the last report of the trial before it."""
    points = [[point.at.timestamp() for point in client.metrics(trial.id)] for trial in search.trials]
    firsts = sorted(map(min, points))[SLOTS:]
    ends = sorted(trial.finished_at.timestamp() for trial in search.trials if trial.finished_at)
    return {
        "from_end_s": [first - end for first, end in zip(firsts, ends, strict=False)],
        "from_last_report_s": [
            first - last for first, last in zip(firsts, sorted(map(max, points)), strict=False)
        ],
    }


def savings(bench: Bench) -> None:
    rows = [
        ["seed", "best of the full trials", "found with ASHA", "gap, in points", "samples", "stopped early"]
    ]
    for seed in SEEDS:
        search, full = bench.shoal(seed)["search"], bench.full(seed)
        if [trial.spec.params for trial in search.trials] != [one["params"] for one in full]:
            raise RuntimeError("the search and the full runs had different trials")
        for trial, one in zip(search.trials, full, strict=True):
            if not trial.stopped_early:
                note(
                    f"trial {trial.number} ran to its end: {trial.value:.4f}, and alone {one['accuracy']:.4f}"
                )
        best = max(one["accuracy"] for one in full)
        share = sum(one.samples for one in search.trials) / sum(one.total_samples for one in search.trials)
        stopped = sum(bool(trial.stopped_early) for trial in search.trials)
        found = search.best.value
        rows.append(
            [
                str(seed),
                f"{best:.2%}",
                f"{found:.2%}",
                f"{100 * (best - found):.2f}",
                f"{share:.1%}",
                str(stopped),
            ]
        )
    print_table(rows)


def speed(bench: Bench) -> None:
    ours, theirs = bench.shoal(SEEDS[0]), bench.peer(SEEDS[0])
    ratio = ours["wall_s"] / theirs["wall_s"]
    print_table(
        [
            ["", "wall time", "ratio", "best accuracy"],
            ["Tune over Ray Train", f"{theirs['wall_s']:.0f} s", "1", f"{theirs['best']:.2%}"],
            ["Shoal", f"{ours['wall_s']:.0f} s", f"{ratio:.2f}", f"{ours['search'].best.value:.2%}"],
        ]
    )
    starts = {"its end": ours["from_end_s"], "its last report": ours["from_last_report_s"]}
    rows = [[name, f"{median(times):.1f} s", f"{max(times):.1f} s"] for name, times in starts.items()]
    print_table([["to a trial's first step, from the trial before", "median", "longest"], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stage", choices=["savings", "speed", "full"])
    parser.add_argument("--dataset", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--results", type=Path, help="a folder; by default a temporary one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options.dataset, options.results or Path(scratch))
        if options.stage == "full":
            for seed in SEEDS:
                bench.full(seed)
        else:
            {"savings": savings, "speed": speed}[options.stage](bench)


if __name__ == "__main__":
    main()
