"""Prints what a step of the workload takes beyond its sleep, in a plain loop that talks to nobody."""

import json
import sys
import time
from statistics import median

import torch
from paced import BATCH, Workload

workload, until = Workload(**json.loads(sys.argv[1])), float(sys.argv[2])
model, optimizer = workload.build()
samples, took_s = torch.arange(BATCH // 3), []
while time.time() < until:
    began = time.perf_counter()
    optimizer.zero_grad()
    workload.loss(model, samples).backward()
    optimizer.step()
    took_s.append(time.perf_counter() - began)
print(median(took_s) - workload.sample_s * len(samples))
