"""Applications measured by the Pollux authors: a folder of step times and convergence runs for each."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from shoal.errors import Invalid
from shoal.schedulers.estimates.speed import Floats
from shoal.schedulers.simulator.applications import Application, ConvergenceRun, GpusByNode
from shoal.schedulers.simulator.csv_table import CsvTable, count, number, positive

# The benchmark's rules that its files do not hold.
_WORKER_BATCH_CAPS = {"yolov3": 8}
_ONE_GPU = {"ncf"}
_MEASURED_NODES = 16

_TIMES = {"local_bsz": count, "step_time": positive, "sync_time": number}


@dataclass(eq=False)
class ProfiledApplication(Application):
    """Step times interpolated between measurements."""

    placements: dict[GpusByNode, Floats] = field(default_factory=dict)  # Samples, step and sync.
    scalability: list[tuple[float, ...]] = field(default_factory=list)  # Nodes, GPUs and the same.

    def micro_step(self, placement: GpusByNode, samples: int) -> tuple[float, float]:
        rotation = min(placement[i:] + placement[:i] for i in range(len(placement)))
        if (rows := self.placements.get(rotation)) is not None:
            return float(np.interp(samples, *rows[[0, 1]])), float(np.interp(samples, *rows[[0, 2]]))
        if max(placement) > max(map(max, self.placements)):
            raise Invalid(
                f"The profile of {self.name} has no measurement with {max(placement)} GPUs on a node."
            )
        point = min(len(placement), _MEASURED_NODES), sum(placement), samples
        step_s, sync_s = self._interpolator(point)
        if np.isnan(step_s):  # Outside all that was measured: the nearest point, with its compute to scale.
            nearest = np.abs(np.log(self._points[:, :3] / point)).sum(axis=1).argmin()
            *_, its_samples, step_s, sync_s = self._points[nearest]
            step_s = sync_s + (step_s - sync_s) * max(1.0, samples / its_samples)
        return float(step_s), float(sync_s)

    @cached_property
    def _points(self) -> Floats:
        """All measurements. Their order decides the triangulation, and so the benchmark's figures."""
        groups = defaultdict(list)
        for placement, rows in self.placements.items():
            for samples, *times in rows.T:
                groups[len(placement), sum(placement), samples].append(times)
        return np.array([(*key, *np.mean(groups[key], axis=0)) for key in sorted(groups)] + self.scalability)

    @cached_property
    def _interpolator(self) -> Any:
        from scipy.interpolate import LinearNDInterpolator  # Slow to import, and only large jobs need it.

        return LinearNDInterpolator(self._points[:, :3], self._points[:, 3:])


def read_application(profiles: Path, name: str) -> ProfiledApplication:
    folder = profiles / name
    files = {p.stem.removeprefix("validation-"): p for p in sorted(folder.glob("validation-*.csv"))}
    runs = {int(batch): _read_run(path) for batch, path in files.items() if batch.isdecimal()}
    if not runs:
        raise Invalid(f"There is no profile of {name!r}: {folder} holds no validation-BATCH.csv.")
    if len({len(run.progress) for run in runs.values()}) > 1:
        raise Invalid(f"The validation files in {folder} differ in their number of epochs.")

    by_placement = defaultdict(list)
    for placement, *row in CsvTable(folder / "placements.csv").rows({"placement": _digits, **_TIMES}):
        by_placement[placement].append(row)
    scalability = CsvTable(folder / "scalability.csv").rows(
        {"num_nodes": count, "num_replicas": count, **_TIMES}
    )
    samples = [row[0] for rows in by_placement.values() for row in rows]
    return ProfiledApplication(
        name,
        runs,
        worker_batches=(min(samples), _WORKER_BATCH_CAPS.get(name, max(samples))),
        scales=name not in _ONE_GPU,
        max_gpus=max(row[1] for row in scalability),
        placements={placement: np.array(sorted(rows)).T for placement, rows in by_placement.items()},
        scalability=scalability,
    )


def _digits(text: str) -> GpusByNode:
    return tuple(map(count, text))


def _read_run(path: Path) -> ConvergenceRun:
    columns = dict.fromkeys(("progress", "iteration", "metric", "grad_sqr", "grad_var"), number)
    progress, iteration, metric, grad_sqr, grad_var = np.array(CsvTable(path).rows(columns)).T
    if not (grad_sqr + grad_var).all():
        raise Invalid(f"{path} has an epoch in which grad_sqr and grad_var are both 0.")
    # The files hold a validation metric and no loss. A score out of 1 or 100 becomes its error.
    loss = metric if metric[-1] < metric[0] else (1 if metric.max() <= 1 else 100) - metric
    return ConvergenceRun(progress, iteration, loss, grad_sqr, grad_var)
