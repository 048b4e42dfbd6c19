"""The workload as one replica of torchft's `LocalSGD`, which leaves after a round on SIGTERM."""

import json
import os
import signal
import socket
import sys
import threading
from datetime import timedelta

import torch
from paced import BATCH, SAMPLES, Workload

socket.gethostname = lambda: "localhost"  # torchft tells its peers to call this name.

from torchft import Manager, ProcessGroupGloo  # noqa: E402
from torchft.local_sgd import LocalSGD  # noqa: E402

ROUND = 8
TIMEOUT = timedelta(seconds=5)

workload, replica = Workload(**json.loads(sys.argv[1])), int(sys.argv[2])
model, optimizer = workload.build()
leaving = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: leaving.set())


def load(state: dict) -> None:
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


store = torch.distributed.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
manager = Manager(
    ProcessGroupGloo(TIMEOUT),
    load_state_dict=load,
    state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
    min_replica_size=1,
    use_async_quorum=False,
    timeout=TIMEOUT,
    heartbeat_interval=timedelta(milliseconds=50),
    rank=0,
    world_size=1,
    store_addr="localhost",
    store_port=store.port,
    replica_id=f"replica{replica}",
)
with LocalSGD(manager, model, optimizer, sync_every=ROUND):
    # torchft leaves the dealing of samples to the script: each replica has a share of its own.
    for step, first in enumerate(range(replica * SAMPLES, (replica + 1) * SAMPLES, BATCH // 3), 1):
        optimizer.zero_grad()
        workload.loss(model, torch.arange(first, first + BATCH // 3)).backward()
        optimizer.step()
        if step % ROUND == 0 and leaving.is_set():
            manager.shutdown(wait=False)
            os._exit(0)
