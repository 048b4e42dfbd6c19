"""Reports as many metric points a second as the file `rate` says, and with them the time."""

import time
from pathlib import Path

import torch

from shoal.trainers import Loop, job_params

NAMES = [f"layer{number}/norm" for number in range(99)]

rate = Path(job_params()["rate"])
model = torch.nn.Linear(1, 1)
loop = Loop(model, torch.optim.SGD(model.parameters(), lr=0.01), range(10_000), batch_size=1, epochs=10_000)
due = time.time()
for _ in loop.epochs():
    for _ in loop.batches():
        loop.step(model(torch.ones(1)).square().mean())
        points_per_s = float(rate.read_text())
        loop.report(time=time.time(), **dict.fromkeys(NAMES if points_per_s else (), due % 1))
        due = due + (len(NAMES) + 1) / points_per_s if points_per_s else time.time() + 0.1
        time.sleep(max(0, due - time.time()))
