"""The task as a replica of torchft: `python on_torchft.py SETTINGS local|diloco PERIOD`."""

import json
import os
import socket
import sys
from datetime import timedelta

import torch
from tasks import task_for

socket.gethostname = lambda: os.environ["OWN_ADDRESS"]  # torchft tells its peers to call this name.

from torchft import Manager, ProcessGroupGloo  # noqa: E402
from torchft.local_sgd import DiLoCo, LocalSGD  # noqa: E402

task, method, period = task_for(json.loads(sys.argv[1])), sys.argv[2], int(sys.argv[3])
torch.distributed.init_process_group("gloo")
store = torch.distributed.TCPStore(socket.gethostname(), 0, is_master=True, wait_for_workers=False)
manager = Manager(
    ProcessGroupGloo(timedelta(seconds=60)),
    load_state_dict=task.model.load_state_dict,
    state_dict=task.model.state_dict,
    min_replica_size=task.workers,
    use_async_quorum=False,
    init_sync=False,
    rank=0,
    world_size=1,
    store_addr=socket.gethostname(),
    store_port=store.port,
    hostname=socket.gethostname(),
    replica_id=f"replica{task.rank}",
)
if method == "diloco":
    outer = torch.optim.SGD(task.model.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    averaging = DiLoCo(
        manager,
        [task.model],
        task.optimizer,
        outer,
        period,
        pin_memory=False,
        fragment_sync_delay=period // 2,
    )
else:
    averaging = LocalSGD(manager, task.model, task.optimizer, period)

torch.distributed.barrier()
with averaging:
    for _ in task.steps(task.model):
        pass
task.finish()
torch.distributed.barrier()
os._exit(0)
