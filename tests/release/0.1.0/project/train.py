"""A script as a user of this release wrote it. Its weights depend on all that a checkpoint has to hold."""

import hashlib
import os
import sys
import time

import torch
from torch import nn

import shoal
from shoal.trainers import Loop, job_params

params = job_params()
print("code", hashlib.sha256(shoal.__file__.encode()).hexdigest())
print("key of", len(os.environ.get("API_KEY", "")), "characters")
if params.get("fail"):
    sys.tracebacklimit = 0
    raise ValueError("the labels are missing")

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
inputs = torch.randn(96, 4)
dataset = torch.utils.data.TensorDataset(inputs, inputs.prod(dim=1, keepdim=True))
network = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = torch.compile(network, backend="eager")
optimizer = torch.optim.AdamW(model.parameters(), lr=params.get("lr", 0.05))
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 48)

loop = Loop(model, optimizer, dataset, batch_size=8, epochs=4, lr_scheduler=schedule, seed=7)
tally = loop.register("tally", {"epochs": [], "scale": torch.ones(())})
for epoch in loop.epochs():
    for x, y in loop.batches():
        if epoch == params.get("slow_epoch") and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            time.sleep(2)  # The job is paused here.
        loop.step(tally["scale"] * (model(x) - y).square().mean())
    tally["epochs"].append(epoch)
    tally["scale"] = tally["scale"] / 2
    scores = loop.evaluate(dataset, lambda batch: {"error": (network(batch[0]) - batch[1]).abs().mean()})
    loop.report(**scores, epochs_done=epoch + 1, undefined=float("nan"))
    if loop.is_leader:
        with (loop.output_dir / "history.txt").open("a") as history:
            print(epoch, file=history)
if loop.is_leader:
    torch.save({"weights": network.state_dict(), "epochs": tally["epochs"]}, loop.output_dir / "result.pt")
