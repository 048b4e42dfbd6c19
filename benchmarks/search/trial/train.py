"""A trial, as a script for Shoal."""

from typing import Any

from task import Task
from torch.nn.functional import cross_entropy

from shoal.trainers import Loop, job_params


def train(params: dict[str, Any]) -> float:
    task = Task(params)
    loop = Loop(
        task.model,
        task.optimizer,
        task.train,
        batch_size=params["batch_size"],
        epochs=params["epochs"],
        lr_scheduler=task.schedule,
        collate_fn=tuple,
        seed=params["seed"],
    )
    for _ in loop.epochs():
        for inputs, labels in loop.batches():
            loop.step(cross_entropy(task.model(inputs), labels))
        loop.report(accuracy=task.accuracy())
    return task.accuracy()


if __name__ == "__main__":
    train(job_params())
