"""The same trials under Ray Tune over stock Ray Train: each is a `TorchTrainer`, reporting to ASHA.

    python peer.py ADDRESS FOLDER SLOTS

It reads the trials' parameters from `trials.json` in the folder, and writes `outcome.json` there.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import ray
from ray import train, tune
from ray.train.torch import TorchTrainer
from ray.tune.integration.ray_train import TuneReportCallback
from ray.tune.schedulers import ASHAScheduler
from ray.util.placement_group import PlacementGroup

HERE = str(Path(__file__).parent)


def work(params: dict[str, Any]) -> None:
    sys.path.insert(0, HERE)
    import torch
    from task import Task

    task, group = Task(params), ray.util.get_current_placement_group().id.hex()
    for epoch in range(1, params["epochs"] + 1):
        for indices in torch.randperm(len(task.train)).split(params["batch_size"]):
            inputs, labels = task.train.__getitems__(indices)
            task.optimizer.zero_grad()
            torch.nn.functional.cross_entropy(task.model(inputs), labels).backward()
            task.optimizer.step()
            task.schedule.step()
        train.report({"accuracy": task.accuracy(), "epoch": epoch, "group": group})


def trial(config: dict[str, Any]) -> None:
    name = f"train-{tune.get_context().get_trial_id()}"
    run = train.RunConfig(name=name, storage_path=config["folder"], callbacks=[TuneReportCallback()])
    size = train.ScalingConfig(num_workers=1)
    TorchTrainer(work, train_loop_config=config["params"], scaling_config=size, run_config=run).fit()


class FreeSlots(tune.Callback):
    """A trial that ASHA stops leaves its placement group behind, and the next would wait for it for ever."""

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        group = ray.PlacementGroupID.from_hex(trial.last_result["group"])
        ray.util.remove_placement_group(PlacementGroup(group))


def main(address: str, folder: str, slots: str) -> None:
    trials = json.loads(Path(folder, "trials.json").read_text())
    ray.init(address, log_to_driver=False)
    tuner = tune.Tuner(
        # The trial's own actor is kept out of the slots, which are for its worker.
        tune.with_resources(trial, {"node:__internal_head__": 0.01}),
        param_space={"params": tune.grid_search(trials), "folder": folder},
        tune_config=tune.TuneConfig(
            metric="accuracy",
            mode="max",
            scheduler=ASHAScheduler("epoch", max_t=trials[0]["epochs"], grace_period=1, reduction_factor=4),
            max_concurrent_trials=int(slots),
            trial_dirname_creator=lambda one: one.trial_id,
        ),
        run_config=tune.RunConfig(storage_path=folder, verbose=1, callbacks=[FreeSlots()]),
    )
    began = time.monotonic()
    results = tuner.fit()
    wall_s = time.monotonic() - began
    if results.errors:
        raise results.errors[0]
    best = results.get_best_result().metrics["accuracy"]
    Path(folder, "outcome.json").write_text(json.dumps({"wall_s": wall_s, "best": best}))


if __name__ == "__main__":
    main(*sys.argv[1:])
