"""The task under `Loop`."""

import os
import time
from pathlib import Path
from typing import Any

from tasks import task_for
from timed_checks import time_checks

from shoal.trainers import Loop, job_params
from shoal.trainers.sync.layout import VectorLayout
from shoal.trainers.sync.transport_thread import TransportThread

params = job_params()
if params.pop("served", False):  # Each block's ranks start from 0, so the workers number themselves.
    os.environ["WORLD_SIZE"] = "2"
    try:
        os.mkdir(f"{params['results']}/first")
        os.environ["RANK"] = "0"
    except FileExistsError:
        os.environ["RANK"] = "1"
if interfaces := params.pop("interfaces", None):
    os.environ["GLOO_SOCKET_IFNAME"] = interfaces[int(os.environ["RANK"])]
if delay_s := params.pop("delays_s", {}).get(os.environ["RANK"]):
    prompt_sum = TransportThread._sum

    def late_sum(link: TransportThread, layout: VectorLayout, span: slice, *rest: Any) -> None:
        if not span.start:  # Once in each round.
            time.sleep(delay_s)
        prompt_sum(link, layout, span, *rest)

    TransportThread._sum = late_sum
if params.pop("time_checks", False):
    time_checks(Path(params["results"], f"{os.environ['RANK']}.checks"))

task = task_for(params)
loop = Loop(
    task.model,
    task.optimizer,
    task,
    batch_size=task.settings.batch,
    epochs=task.settings.epochs,
    lr_scheduler=task.schedule,
    max_grad_norm=task.max_grad_norm,
    collate_fn=tuple,
    seed=task.settings.seed,
)
for epoch in loop.epochs():
    for batch in loop.batches():
        loop.step(task.loss(task.model, batch), weight=task.weight(batch))
    if epoch + 1 == task.settings.epochs:  # Before the last checkpoint, which no other contender writes.
        task.finish()
