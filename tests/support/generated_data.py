"""The data of a generated script, and the ways in which it can be ordered."""

import random
from itertools import pairwise

import numpy as np
import torch
from torch.utils.data import WeightedRandomSampler

from shoal.trainers import Shards

ORDERS = ["shuffled"] * 3 + ["in order", "weighted sampler", "batch sampler", "shards", "hugging face"]


class Data:
    def __init__(self, size, augmented):
        self._images, self._words = torch.randn(size, 2, 3, 3).double(), torch.randint(9, [size])
        self._augmented = augmented

    def __len__(self):
        return len(self._words)

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(()) if self._augmented else 0
        image = self._images[index]
        return image + 0.1 * noise, self._words[index], image[:, 0, 0].sin(), index


class UnevenBatches:
    """It has a generator of its own. Each batch has enough for all workers, so that none misses a step."""

    def __init__(self, size):
        self._size, self._random = size, random.Random(0)

    def __iter__(self):
        order = self._random.sample(range(self._size), self._size)
        while order:
            length = self._random.randint(8, 14)
            length = len(order) if len(order) < length + 8 else length
            yield order[:length]
            del order[:length]


def ordered(data, order, batch_size, drop_last):
    """The arguments that tell a `Loop` its data."""
    if order == "batch sampler":
        return {"dataset": data, "batch_sampler": UnevenBatches(len(data))}
    options = {"dataset": data, "batch_size": batch_size, "drop_last": drop_last}
    shards = [range(*span) for span in pairwise([0, 3, 3, 4, 11, len(data) - 2, len(data)])]
    if order == "in order":
        options["shuffle"] = False
    if order == "weighted sampler":
        options["sampler"] = WeightedRandomSampler(torch.arange(len(data)) % 3 + 1, len(data))
    if order == "shards":
        options["dataset"] = Shards(
            range(6), lambda at: (data[i] for i in shards[at]), buffer=4, interleave=3
        )
    if order == "hugging face":
        import datasets  # It takes seconds.

        stream = datasets.IterableDataset.from_generator(_rows, gen_kwargs={"shards": shards})
        options["dataset"] = stream.map(lambda row: {"index": len(data) - 1 - row["index"]})
        options["collate_fn"] = lambda rows: torch.utils.data.default_collate(
            [data[row["index"]] if isinstance(row, dict) else row for row in rows]
        )
    return options


def _rows(shards):
    for shard in shards:
        yield from ({"index": index} for index in shard)
