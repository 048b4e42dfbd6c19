"""The workload on stock Ray Train: one elastic `TorchTrainer`, with DDP and its own checkpoints."""

import json
import sys
import tempfile
from pathlib import Path

import paced
import ray
import torch
from paced import BATCH, SAMPLES, Workload
from ray import train
from ray.train.torch import TorchTrainer, prepare_model

ROUND = 8
STEPS_BETWEEN_CHECKPOINTS = 10 * ROUND


def train_worker(config: dict) -> None:
    workload, context = Workload(**config), train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    model, optimizer = workload.build()
    start = 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = torch.load(Path(folder, "state.pt"))
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        start = state["step"]
    shared = prepare_model(
        model, parallel_strategy_kwargs={"find_unused_parameters": workload.ballast_mb > 0}
    )

    for step in range(start + 1, SAMPLES // BATCH):
        optimizer.zero_grad()
        workload.loss(shared, torch.arange(step * BATCH + rank, (step + 1) * BATCH, size)).backward()
        optimizer.step()
        if step % STEPS_BETWEEN_CHECKPOINTS == 0 or (step % ROUND == 0 and train.get_preemption_info()):
            with tempfile.TemporaryDirectory() as folder:
                if rank == 0:
                    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                    torch.save(state, Path(folder, "state.pt"))
                train.report({}, train.Checkpoint.from_directory(folder) if rank == 0 else None)


config, workers = json.loads(sys.argv[1]), int(sys.argv[2])
ray.init()
ray.cloudpickle.register_pickle_by_value(paced)
TorchTrainer(
    train_worker,
    train_loop_config=config,
    # At the default of 60 s, a new node would wait up to a minute to be noticed.
    scaling_config=train.ScalingConfig(num_workers=(1, workers), elastic_resize_monitor_interval_s=5),
    run_config=train.RunConfig(
        storage_path=config["log_dir"],
        failure_config=train.FailureConfig(max_failures=-1),
        checkpoint_config=train.CheckpointConfig(num_to_keep=2),
    ),
).fit()
