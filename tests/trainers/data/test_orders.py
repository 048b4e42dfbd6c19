"""Samplers, batch samplers and `steps_per_epoch` give the batches that a `DataLoader` would."""

import random
from collections import Counter
from itertools import chain

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    WeightedRandomSampler,
)

from shoal.trainers.data.samplers import SamplerPasses
from tests.support.batches import alone, batches_by_epoch, joined
from tests.support.threaded_job import ThreadedJob, run_in_threads

DATA = range(10)


class ByLength:
    """Batches of different sizes, whose number changes from epoch to epoch."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        rng = np.random.default_rng(self.epoch)
        return iter(np.split(rng.permutation(10), sorted(rng.choice(9, 2 + self.epoch, replace=False) + 1)))

    def listed(self, epoch):
        self.set_epoch(epoch)
        return [batch.tolist() for batch in self]


class ShufflesInPlace:
    def __init__(self):
        self.batches = [[0, 1, 2], [3], [4, 5], [6, 7, 8, 9]]

    def __iter__(self):
        random.shuffle(self.batches)
        yield from self.batches


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4, "shuffle": False},
        {"batch_size": 4, "shuffle": False, "drop_last": True},
        {"batch_size": 3, "sampler": [7, 7, 2, 0, 9]},
        {"batch_size": 3, "sampler": torch.tensor([7, 7, 2, 0, 9]), "drop_last": True},
        {"batch_sampler": [[3], [1, 4, 1, 5], [9, 2]]},
    ],
)
@pytest.mark.parametrize("more", [{}, {"micro_batch": 2}])
def test_fixed_orders_are_a_data_loaders(options, more):
    assert (
        alone(epochs=2, **options, **more) == [[batch.tolist() for batch in DataLoader(DATA, **options)]] * 2
    )


def test_drop_last_leaves_other_samples_out_of_each_shuffled_epoch():
    epochs = alone(batch_size=4, epochs=4, drop_last=True)
    assert [[len(batch) for batch in epoch] for epoch in epochs] == [[4, 4]] * 4
    assert set(chain(*chain(*epochs))) == set(DATA)


def test_a_weighted_sampler_keeps_its_weights_and_draws_anew_each_epoch():
    first, second = alone(batch_size=500, epochs=2, sampler=WeightedRandomSampler([3, 1, 0], 2000))
    counts = Counter(chain(*first))
    assert first != second
    assert counts.keys() == {0, 1}
    assert counts[0] == pytest.approx(1500, abs=80)


def test_a_distributed_sampler_is_told_the_epoch():
    sampler = DistributedSampler(DATA, num_replicas=1, rank=0)
    for epoch, batches in enumerate(alone(batch_size=4, epochs=3, sampler=sampler)):
        sampler.set_epoch(epoch)
        assert list(chain(*batches)) == list(sampler)


@pytest.mark.parametrize("more", [{}, pytest.param({"loader_workers": 1}, marks=pytest.mark.slow)])
def test_a_batch_sampler_may_change_its_number_of_batches(more):
    assert alone(batch_sampler=ByLength(), epochs=3, **more) == [
        ByLength().listed(epoch) for epoch in range(3)
    ]


def test_with_a_batch_sampler_steps_are_batches():
    batches = [batch for epoch in range(3) for batch in ByLength().listed(epoch)]
    assert alone(batch_sampler=ByLength(), steps=8) == [batches[:3], batches[3:7], batches[7:8]]
    assert alone(batch_sampler=ByLength(), steps=8, steps_per_epoch=5) == [batches[:5], batches[5:8]]
    assert list(chain(*chain(*alone(batch_sampler=ByLength(), samples=13)))) == list(chain(*batches))[:13]


def test_the_order_carries_on_across_epochs_of_so_many_steps():
    passes = list(chain(*chain(*alone(batch_size=4, epochs=3))))
    epochs = alone(batch_size=4, steps=7, steps_per_epoch=3)
    assert [[len(batch) for batch in epoch] for epoch in epochs] == [[4, 4, 4], [4, 4, 4], [4]]
    assert list(chain(*chain(*epochs))) == passes[:28]


@pytest.mark.parametrize(
    "make",
    [
        lambda: RandomSampler(DATA),
        lambda: BatchSampler(RandomSampler(DATA, generator=torch.Generator().manual_seed(1)), 3, False),
        ShufflesInPlace,
    ],
)
def test_a_newcomer_draws_the_order_that_the_others_have(make):
    veteran = SamplerPasses(make(), "sampler", DATA)
    orders = [veteran.order(5, number) for number in range(4)]
    newcomer = SamplerPasses(make(), "sampler", DATA)
    assert [newcomer.order(5, number) for number in (2, 1, 3)] == [orders[2], orders[1], orders[3]]
    assert orders[3] != orders[2]


def test_a_sampler_with_a_seeded_generator_gives_what_it_gives_a_data_loader():
    def make():
        return BatchSampler(
            WeightedRandomSampler([1] * 10, 7, generator=torch.Generator().manual_seed(1)), 3, False
        )

    plain = make()
    assert alone(batch_sampler=make(), epochs=3) == [list(plain) for _ in range(3)]


def test_workers_share_each_of_a_batch_samplers_batches(tmp_path):
    job = run_in_threads(
        tmp_path, lambda *_: batches_by_epoch(batch_sampler=ByLength(), epochs=3), [1, 1], sync={}
    )
    assert joined(job.values) == [list(map(sorted, ByLength().listed(epoch))) for epoch in range(3)]
    assert (job.last.training.samples, job.last.training.total_samples) == (30, 30)


def test_a_job_fails_if_its_workers_samplers_disagree(tmp_path):
    def train(_job, _block, rank):
        batches_by_epoch(batch_size=4, epochs=2, sampler=DATA[:: 1 if rank else -1])

    with ThreadedJob(tmp_path, train, sync={}) as job:
        job.add(2)
        assert "The sampler gave different orders for pass 0" in job.until(lambda status: status.error).error


class Endless:
    def __len__(self):
        return 10

    def __iter__(self):
        while True:
            yield 0


class Shrinking(ByLength):
    def __iter__(self):
        return iter(range(10 - self.epoch))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "Give batch_size"),
        ({"batch_size": 11, "drop_last": True}, "drop_last leaves nothing"),
        ({"batch_size": 2, "sampler": []}, "gives no samples"),
        ({"batch_size": 2, "sampler": iter(DATA)}, "once in each epoch"),
        ({"batch_size": 2, "sampler": Endless()}, "does not seem to end"),
        ({"batch_size": 2, "sampler": RandomSampler(DATA, True, 10**10)}, "at most 100,000,000 items"),
        ({"batch_size": 2, "sampler": Shrinking()}, "9 samples in pass 1, and 10 at first"),
        ({"batch_size": 2, "sampler": DATA, "shuffle": True}, "leave out shuffle"),
        ({"batch_size": 2, "sampler": DistributedSampler(DATA, 2, 0)}, "one replica"),
        ({"batch_sampler": DATA}, "each a list of indices"),
        ({"batch_sampler": [[1]], "drop_last": True}, "batch_sampler decides"),
        ({"batch_size": 2, "steps_per_epoch": 0}, "steps_per_epoch must be"),
    ],
)
def test_an_order_that_cannot_be_kept_is_refused(options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        alone(epochs=2, **options)
