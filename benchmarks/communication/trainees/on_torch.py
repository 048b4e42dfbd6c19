"""The task under PyTorch's ways of averaging, or under none: `python on_torch.py SETTINGS METHOD PERIOD`."""

import json
import os
import sys

import torch.distributed as dist
from tasks import task_for
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook, powerSGD_hook
from torch.distributed.algorithms.model_averaging.hierarchical_model_averager import HierarchicalModelAverager
from torch.distributed.algorithms.model_averaging.utils import average_parameters
from torch.nn.parallel import DistributedDataParallel

WARM_UP_STEPS = 10

task, method, period = task_for(json.loads(sys.argv[1])), sys.argv[2], int(sys.argv[3])
dist.init_process_group("gloo")
# With several buckets in flight, PowerSGD's chained collectives can cross on Gloo.
buckets = {"bucket_cap_mb": 100} if method == "powersgd" else {"gradient_as_bucket_view": True}
model = task.model if method == "none" else DistributedDataParallel(task.model, **buckets)
averager = None
if method == "powersgd":
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=WARM_UP_STEPS)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
elif method == "post-local":
    state = post_localSGD_hook.PostLocalSGDState(
        None, None, WARM_UP_STEPS, post_local_gradient_allreduce=False
    )
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    averager = HierarchicalModelAverager({period: task.workers}, WARM_UP_STEPS)

dist.barrier()
for _ in task.steps(model, sums_gradients=method in ("ddp", "powersgd")):
    if averager:
        averager.average_parameters(model.parameters())
if averager:
    average_parameters(model.parameters(), None)
task.finish()
dist.barrier()
os._exit(0)  # Gloo's threads now and then abort the interpreter as it shuts down.
