"""Records the batches that a `Loop` deals, from a data set of numbers."""

from itertools import chain

import torch

from shoal.trainers import Loop


def batches_by_epoch(dataset=range(10), **options):
    """This worker's batches in each epoch, by the step that they belong to."""
    model, epochs = torch.nn.Linear(1, 1), []
    loop = Loop(model, torch.optim.SGD(model.parameters(), 0.1), dataset, **options)
    for _ in loop.epochs():
        epochs.append({})
        for batch in loop.batches():
            epochs[-1].setdefault(loop.global_step, []).extend(batch.tolist())
            loop.step(model.weight.sum())
    return epochs


def alone(**options):
    return [list(epoch.values()) for epoch in batches_by_epoch(**options)]


def joined(workers):
    """The whole batches, from each worker's parts."""
    epochs = []
    for parts in zip(*workers, strict=True):
        steps = sorted(set(chain(*parts)))
        epochs.append([sorted(chain(*(part.get(step, []) for part in parts))) for step in steps])
    return epochs
