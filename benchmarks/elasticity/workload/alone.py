"""Prints what a step of the workload takes beyond its sleep, in a plain loop that talks to nobody."""

import json
import sys
import time
from statistics import median

import torch
from paced import BATCH, Workload

STEPS = 40

workload = Workload(**json.loads(sys.argv[1]))
model, optimizer = workload.build()
samples, took_s = torch.arange(BATCH // 3), []
for _ in range(STEPS):
    began = time.perf_counter()
    optimizer.zero_grad()
    workload.loss(model, samples).backward()
    optimizer.step()
    took_s.append(time.perf_counter() - began)
print(median(took_s) - workload.sample_s * len(samples))
