"""A federated job's script. Its one weight moves to the mean of a site's numbers in each step."""

import json
import os
from pathlib import Path

import torch

from shoal.trainers import Loop, job_params

numbers = json.loads(Path(os.environ["NODE_DATA"]).read_text())
model = torch.nn.Linear(1, 1, bias=False).double()
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
loop = Loop(model, optimizer, torch.tensor(numbers).double(), batch_size=10, epochs=10**6)
for _ in loop.epochs():
    for batch in loop.batches():
        loop.step((model.weight - batch).square().mean())
    loop.report(weight=model.weight.item(), **{f"at_{os.environ['SHOAL_SITE']}": len(numbers)})
    if Path(job_params()["cue"]).exists():
        loop.stop()
