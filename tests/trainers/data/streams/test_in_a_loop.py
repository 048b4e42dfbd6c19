"""A loop over shards: full batches, each sample once, and the same batches at any size."""

from collections import Counter
from itertools import chain

import pytest
import torch

from shoal.trainers import Loop, Shards
from tests.support.batches import alone, batches_by_epoch, joined
from tests.support.threaded_job import run_in_threads

LENGTHS = [13, 0, 40, 7, 1, 22, 16, 9, 31, 5]
SAMPLES = sorted(100 * shard + offset for shard, length in enumerate(LENGTHS) for offset in range(length))


def shards(lengths=LENGTHS, opened=None, **options):
    def read(shard):
        if opened is not None:
            opened.append(shard)
        yield from range(100 * shard, 100 * shard + lengths[shard])

    return Shards(range(len(lengths)), read, **{"buffer": 8, "interleave": 4} | options)


def flat(batches):
    return list(chain(*batches))


@pytest.mark.parametrize("batch_size", [3, 10, 12, 200])
def test_an_epoch_has_each_sample_once_in_full_batches(batch_size):
    first, second = alone(dataset=shards(), batch_size=batch_size, epochs=2)
    assert sorted(flat(first)) == sorted(flat(second)) == SAMPLES
    assert first != second
    assert all(len(batch) == batch_size for batch in first[:-1])


def test_without_shuffling_the_order_is_the_files_own():
    (epoch,) = alone(dataset=shards(), batch_size=10, epochs=1, shuffle=False, drop_last=True)
    assert flat(epoch) == SAMPLES[:140]


def test_a_budget_of_steps_goes_on_into_the_next_pass():
    first, second = alone(dataset=shards(), batch_size=12, steps=15)
    assert (len(first), len(second)) == (12, 3)
    epochs = alone(dataset=shards(), batch_size=12, steps=26, steps_per_epoch=10)
    assert [len(epoch) for epoch in epochs] == [10, 10, 6]
    assert sorted(flat(flat(epochs)[:12])) == sorted(flat(flat(epochs)[12:24])) == SAMPLES


@pytest.mark.parametrize("budget", [{"epochs": 2}, {"steps": 20, "steps_per_epoch": 7}])
def test_workers_train_on_the_batches_of_the_script_alone(tmp_path, budget):
    options = {"batch_size": 10, **budget}
    job = run_in_threads(tmp_path, lambda *_: batches_by_epoch(shards(), **options), [2, 1], sync={})
    expected = alone(dataset=shards(), **options)
    assert joined(job.values) == [list(map(sorted, epoch)) for epoch in expected]
    assert job.last.training.samples == job.last.training.total_samples == len(flat(flat(expected)))
    assert "spent its budget" in job.last.conclusion


@pytest.mark.parametrize("sync", [{}, {"local_steps": 4}, {"block_rounds": 3, "overlap": True}])
def test_each_shard_has_one_reader(tmp_path, sync):
    def train(*_):
        stream = shards([50] * 12, opened := [])
        return batches_by_epoch(stream, batch_size=8, epochs=1), opened

    job = run_in_threads(tmp_path, train, [1, 1], sync=sync)
    (epoch,) = joined([batches for batches, _ in job.values])
    assert sorted(flat(epoch)) == list(shards([50] * 12))
    assert Counter(chain(*(opened for _, opened in job.values))) == dict.fromkeys(range(12), 1)


@pytest.mark.parametrize("budget", [{"epochs": 1}, {"steps": 3, "steps_per_epoch": 2}])
def test_a_stream_with_nothing_to_train_on_is_refused(budget):
    with pytest.raises(ValueError, match="no shard has a sample"):
        alone(dataset=shards([0, 0]), batch_size=4, **budget)
    with pytest.raises(ValueError, match="fewer samples than one batch"):
        alone(dataset=shards([1, 2]), batch_size=4, drop_last=True, **budget)


def test_a_script_that_breaks_out_of_every_epoch_at_once_still_ends():
    model, epochs = torch.nn.Linear(1, 1), []
    loop = Loop(model, torch.optim.SGD(model.parameters(), 0.1), shards(), batch_size=4, steps=100)
    for epoch in loop.epochs():
        epochs.append(epoch)
        for _ in loop.batches():
            if loop.global_step == 3:
                break
            loop.step(model.weight.sum())
    assert (epochs, loop.global_step) == ([0, 1], 3)


def test_an_iterable_data_sets_epoch_is_the_pass_whatever_the_script_sets():
    class Rotating(torch.utils.data.IterableDataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return ((number + self.epoch) % 4 for number in range(4))

    model, dataset, seen = torch.nn.Linear(1, 1), Rotating(), []
    options = {"batch_size": 1, "steps": 8, "steps_per_epoch": 1, "shuffle": False}
    loop = Loop(model, torch.optim.SGD(model.parameters(), 0.1), dataset, **options)
    for epoch in loop.epochs():
        dataset.set_epoch(epoch + 2)
        seen += map(int, loop.batches())
    assert seen == [0, 1, 2, 3, 1, 2, 3, 0]
