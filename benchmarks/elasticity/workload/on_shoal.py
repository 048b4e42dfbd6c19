"""The workload as a Shoal job. `save_every_s` adds the blocking save that checkpoints are compared with."""

import math
import os
import time
from pathlib import Path

import torch
from paced import BATCH, SAMPLES, Workload

from shoal.trainers import Loop, job_params

params = dict(job_params())
save_every_s = params.pop("save_every_s", math.inf)
workload = Workload(**params)
model, optimizer = workload.build()

loop = Loop(model, optimizer, range(SAMPLES), batch_size=BATCH, epochs=1)
saved_at = time.monotonic()
for _ in loop.epochs():
    for samples in loop.batches():
        loop.step(workload.loss(model, samples))
        if time.monotonic() - saved_at > save_every_s:
            with Path(workload.log_dir, f"blocking-{time.time()}.pt").open("wb") as file:
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
                file.flush()
                os.fsync(file.fileno())
            saved_at = time.monotonic()
