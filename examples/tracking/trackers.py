"""Logs an elastic job to W&B, MLflow or TensorBoard as one run. Copy this file next to your script."""

import json
import os
import shutil
import uuid
from collections import deque

RUN_ID = os.environ.get("SHOAL_JOB_ID") or uuid.uuid4().hex[:8]
RUN_NAME = os.environ.get("SHOAL_JOB_NAME", RUN_ID)


class Tracker:
    """Every worker calls `log` and `finish`, and whichever of them leads at the time writes to the run.

    A leader can be lost with points that its tracker has not yet saved, so there are two more copies.
    The leader keeps a journal in the output folder, which Shoal hands to the next leader. The other
    workers keep their latest points in memory, for the steps that are not in the journal either.
    """

    def __init__(self, loop, run_class):
        self.loop = loop
        self.run_class = run_class
        self.run = None
        self.unwritten = deque(maxlen=10_000)
        self.last_steps = {}

    def log(self, **metrics):
        self.unwritten.extend((name, self.loop.global_step, float(value)) for name, value in metrics.items())
        if self.loop.is_leader:
            self._write_points()

    def finish(self):
        if self.loop.is_leader:
            self._write_points()
            self.run.finish()

    def _write_points(self):
        with open(self.loop.output_dir / f"points-{RUN_ID}.jsonl", "a+", buffering=1) as journal:
            if self.run is None:  # This worker has just become the leader.
                self.run = self.run_class(self.loop.output_dir)
                journal.seek(0)
                for line in journal:
                    self._send(*json.loads(line))
            while self.unwritten:
                name, step, value = point = self.unwritten.popleft()
                if step > self.last_steps.get(name, -1):  # A step that is trained again is not logged again.
                    journal.write(json.dumps(point) + "\n")
                    self._send(name, step, value)

    def _send(self, name, step, value):
        self.last_steps[name] = step
        self.run.log(name, step, value)


# Each leader makes one of the classes below, and gives it all of the job's points, from the first.


class WandbRun:
    def __init__(self, folder):
        import wandb

        earlier_leaders = list(folder.glob(f"wandb/*-{RUN_ID}*"))
        self.run = wandb.init(
            id=RUN_ID,
            name=RUN_NAME,
            group=os.environ.get("SHOAL_SEARCH_ID"),
            resume="allow",
            dir=folder,
            settings=wandb.Settings(symlink=False),  # Shoal would store each link as a copy.
        )
        self.first_missing_step = self.run.step  # Offline it is 0, so this leader's folder gets every point.
        for earlier in earlier_leaders:
            shutil.rmtree(earlier)

    def log(self, name, step, value):
        if step >= self.first_missing_step:
            self.run.log({name: value}, step=step)

    def finish(self):
        self.run.finish()


class MlflowRun:
    def __init__(self, folder):
        import mlflow

        # Not `mlflow.start_run`, which would mark the run as finished when a retiring leader exits.
        self.client = client = mlflow.MlflowClient()
        experiment = mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")).experiment_id
        found = client.search_runs([experiment], f"tags.shoal_job = '{RUN_ID}'")
        tags = {"shoal_job": RUN_ID}
        run = found[0] if found else client.create_run(experiment, tags=tags, run_name=RUN_NAME)
        self.id = run.info.run_id
        self.last_steps = {
            name: max(point.step for point in client.get_metric_history(self.id, name))
            for name in run.data.metrics
        }

    def log(self, name, step, value):
        if step > self.last_steps.get(name, -1):
            self.client.log_metric(self.id, name, value, step=step, synchronous=True)

    def finish(self):
        self.client.set_terminated(self.id)


class TensorBoardRun:
    def __init__(self, folder):
        from torch.utils.tensorboard import SummaryWriter

        # TensorBoard orders a run's files by their writers' clocks. With one file, no order can be wrong.
        shutil.rmtree(folder / "tensorboard" / RUN_ID, ignore_errors=True)
        self.writer = SummaryWriter(folder / "tensorboard" / RUN_ID)

    def log(self, name, step, value):
        self.writer.add_scalar(name, value, step)

    def finish(self):
        self.writer.close()
