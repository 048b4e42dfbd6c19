"""From submitting a job to its first step, against a bare `TorchTrainer` that runs the same script.

    python -m benchmarks.startup

Both take turns on one idle Ray cluster, after a run of each that is not counted. Ray Train's clock starts at
`fit()`, in a driver that is already connected and has made its imports. Shoal's starts before the upload.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from benchmarks.harness import Service, note, print_table, serve, wait_for
from shoal.spec import JobSpec, Workers
from tests.support.ray_cluster import RayCluster

IDLE_BLOCK_S = 5

SCRIPT = """
import os, time
import torch
from shoal.trainers import Loop

model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
data = torch.utils.data.TensorDataset(torch.randn(256, 64), torch.randint(10, (256,)))
loop = Loop(model, torch.optim.SGD(model.parameters(), lr=0.1), data, batch_size=64, epochs=1)
for epoch in loop.epochs():
    for inputs, labels in loop.batches():
        loop.step(torch.nn.functional.cross_entropy(model(inputs), labels))
        with open(os.path.join(os.environ["STEPS"], str(os.getpid())), "a") as steps:
            print(time.time(), file=steps)
"""

BARE_DRIVER = """
import os, runpy, sys, time
import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

address, script, steps, workers = sys.argv[1:]

def work():
    os.environ["STEPS"] = steps
    runpy.run_path(script, run_name="__main__")

ray.init(address, log_to_driver=False)
scaling, run = ScalingConfig(num_workers=int(workers)), RunConfig(storage_path=steps + "-run")
trainer = TorchTrainer(work, scaling_config=scaling, run_config=run)
print("fit", time.time(), flush=True)
trainer.fit()
"""


class Race:
    """Times the same script to its first step, under Shoal and under a bare `TorchTrainer`."""

    def __init__(self, folder: Path, cluster: RayCluster, service: Service, workers: int) -> None:
        self._folder, self._cluster, self._service, self._workers = folder, cluster, service, workers
        self._script = folder / "code" / "train.py"
        self._script.parent.mkdir()
        self._script.write_text(SCRIPT)

    def shoal(self) -> float:
        steps = tempfile.mkdtemp(dir=self._folder)
        size = Workers(min=self._workers, max=self._workers, per_block=self._workers)
        spec = JobSpec(command="python train.py", workers=size, env={"STEPS": steps})
        started = time.time()
        job = self._service.client.wait(self._service.client.submit(spec, self._script.parent).id)
        if job.state != "succeeded":
            raise RuntimeError(f"the job {job.state}: {job.reason}")
        return self._first_step(steps) - started

    def bare(self) -> float:
        steps = tempfile.mkdtemp(dir=self._folder)
        arguments = [self._cluster.address, str(self._script), steps, str(self._workers)]
        command, env = [sys.executable, "-c", BARE_DRIVER, *arguments], os.environ | self._cluster.env
        driver = subprocess.run(command, env=env, capture_output=True, text=True)
        if driver.returncode:
            raise RuntimeError(f"the bare trainer failed:\n{driver.stderr}")
        started = next(line for line in driver.stdout.splitlines() if line.startswith("fit "))
        return self._first_step(steps) - float(started.removeprefix("fit "))

    def wait_until_idle(self) -> None:
        def is_idle() -> bool:
            with suppress(psutil.Error):
                names = [process.name() for process in self._cluster.processes(self._cluster.nodes[0])]
                return not any(
                    name.startswith(("ray::Block", "ray::Train", "ray::RayTrain")) for name in names
                )
            return False

        wait_for(is_idle, "the last run's processes to end")

    def _first_step(self, steps: str) -> float:
        """When the last of the workers had taken its first step."""
        firsts = [float(path.read_text().split()[0]) for path in Path(steps).iterdir()]
        if len(firsts) != self._workers:
            raise RuntimeError(f"{len(firsts)} workers trained, not {self._workers}")
        return max(firsts)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    runs = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        RayCluster(Path(scratch, "ray.log"), nodes=1, slots=options.workers) as cluster,
        serve(
            Path(scratch, "home"),
            *("--ray", cluster.address),
            env=cluster.env | {"SHOAL_IDLE_BLOCK_S": str(IDLE_BLOCK_S)},
        ) as service,
    ):
        race = Race(Path(scratch), cluster, service, options.workers)
        for _ in range(1 + options.runs):
            race.wait_until_idle()
            bare_s = race.bare()
            race.wait_until_idle()
            runs.append((bare_s, race.shoal(), race.shoal()))
            note("bare {:.1f} s, Shoal {:.1f} s, and in an idle block {:.1f} s".format(*runs[-1]))
    columns = list(zip(*runs[1:], strict=True))
    names = ("bare `TorchTrainer`", "Shoal, new block", "Shoal, idle block")
    rows = [
        [
            name,
            f"{median(times):.1f} s",
            f"{min(times):.1f} to {max(times):.1f} s",
            f"{median(times) / median(columns[0]):.2f}",
        ]
        for name, times in zip(names, columns, strict=True)
    ]
    print_table([[f"to the first step of {options.workers} workers", "median", "range", "ratio"], *rows])


if __name__ == "__main__":
    main()
