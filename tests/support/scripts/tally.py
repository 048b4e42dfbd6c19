"""A model whose weights record which worker's training on which sample was committed.

Steps get ever slower until the file named by the param `hurry` exists, so a test has time for its faults.
"""

import hashlib
import os
import time
from pathlib import Path

import torch
from torch import nn

from shoal.protocol.worker_settings import read_worker_settings
from shoal.trainers import Loop, Shards, job_params

params = {"samples": 243, "batch_size": 6, "epochs": 2} | job_params()
settings = read_worker_settings()
me = 2 * int(settings.block.rpartition("-")[2]) + settings.rank

model = nn.Module()
model.tally = nn.Parameter(torch.zeros(params["epochs"], params["samples"], 16, dtype=torch.float64))
torch.manual_seed(os.getpid())  # Only healing can make the workers agree.
model.net = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).double()
optimizer = torch.optim.SGD(
    [{"params": [model.tally]}, {"params": model.net.parameters(), "momentum": 0.5}], lr=0.01
)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda _: 1, lambda step: 0.999**step])

data = range(params["samples"])
if params.get("shards"):
    data = Shards([data[start**2 : (start + 1) ** 2] for start in range(40)], iter, buffer=16, interleave=4)

loop = Loop(
    model,
    optimizer,
    data,
    batch_size=params["batch_size"],
    epochs=params["epochs"],
    lr_scheduler=schedule,
    loader_workers=params.get("loader_workers", 0),
)
history = loop.register("history", {"epochs": []})
for epoch in loop.epochs():
    for samples in loop.batches():
        if not Path(params["hurry"]).exists():
            time.sleep(0.04 * schedule.last_epoch)
        inputs = torch.stack([samples, -samples - 1]).double().view(-1, 1) / params["samples"]
        loop.step(model.net(inputs).square().mean() - model.tally[epoch, samples, me].mean())
    history["epochs"].append(epoch)
    digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values()))
    print(f"epoch {epoch} ends with {digest.hexdigest()}")
if loop.is_leader:
    result = {"tally": model.tally.detach(), "epochs": history["epochs"], "schedule": schedule.last_epoch}
    torch.save(result, loop.output_dir / "result.pt")
