"""Counts steps, saves them on SIGTERM, and exits with the status that it is given.

It ends once the file `CUE` exists. With `LOADERS`, it takes its steps from a DataLoader's processes.
"""

import itertools
import os
import signal
import sys
import time
from pathlib import Path

import shoal

state, history = Path("output/state"), Path("out/history")
step = int(state.read_text().split()[0]) if state.exists() else 0
resumed, stopping = step > 0, []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
history.parent.mkdir(exist_ok=True)
batches = itertools.count()
if "LOADERS" in os.environ:
    import torch

    batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1))

while not (stopping or os.path.exists(os.environ["CUE"])):
    time.sleep(0.05)
    next(batches)
    step += 1
    shoal.report(step=step, total_steps=10**6, stepped=step)
    shoal.report(counted=step)
    with history.open("a") as file:
        print(step, file=file)

time.sleep(0.3)  # A save takes time.
state.write_text(f"{step} saved" + ("" if resumed else "!!!"))  # The next is a little shorter.
sys.exit(int(sys.argv[1]) if stopping else 0)
