"""Fits a sine wave, and logs its losses to the tracker that `params` names."""

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset
from trackers import MlflowRun, TensorBoardRun, Tracker, WandbRun

from shoal.trainers import Loop, job_params

params = {"tracker": "tensorboard", "epochs": 50, "log_every": 10} | job_params()
run_class = {"wandb": WandbRun, "mlflow": MlflowRun, "tensorboard": TensorBoardRun}[params["tracker"]]

torch.manual_seed(0)
angles = 6 * torch.rand(800, 1) - 3
dataset = TensorDataset(angles[:640], angles[:640].sin())
held_out = TensorDataset(angles[640:], angles[640:].sin())

model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def score(batch):
    inputs, targets = batch
    return {"val_loss": mse_loss(model(inputs), targets)}


loop = Loop(model, optimizer, dataset, batch_size=32, epochs=params["epochs"])
tracker = Tracker(loop, run_class)
loss = torch.tensor(torch.nan)  # A worker can be given no samples in its first step.


@loop.after_step
def log_loss():
    if loop.global_step % params["log_every"] == 0:
        tracker.log(loss=loss.item())


for _ in loop.epochs():
    for inputs, targets in loop.batches():
        loss = mse_loss(model(inputs), targets)
        loop.step(loss)
    tracker.log(**loop.evaluate(held_out, score))
tracker.finish()
