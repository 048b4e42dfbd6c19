"""A script's DataLoader becomes a source of samples, with the order that iterating over it would give."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

from shoal.protocol.progress import Budget
from shoal.protocol.spans import PASS, SEGMENT
from shoal.trainers.data.script_loader import Place, script_loader
from shoal.trainers.engine.session import Session
from tests.support.threaded_job import run_in_threads

DATA = list(range(23))


class Buckets:
    def __iter__(self):
        order = random.sample(DATA, len(DATA))
        return iter([order[:2], order[2:9], order[9:12], order[12:20], order[20:]])


LOADERS = {
    "in order": lambda: DataLoader(DATA, 4),
    "shuffled": lambda: DataLoader(DATA, 4, shuffle=True),
    "drop_last": lambda: DataLoader(DATA, 4, shuffle=True, drop_last=True),
    "generator": lambda: DataLoader(DATA, 4, shuffle=True, generator=torch.Generator().manual_seed(5)),
    "weighted": lambda: DataLoader(DATA, 4, sampler=WeightedRandomSampler([1.0] * 23, 17)),
    "batch sampler": lambda: DataLoader(DATA, batch_sampler=Buckets()),
    "unbatched": lambda: DataLoader([[one, one + 1] for one in DATA], None, shuffle=True),
    "persistent": lambda: DataLoader(DATA, 4, shuffle=True, num_workers=1, persistent_workers=True),
}


def seeded(make, seed=1):
    torch.manual_seed(seed)
    random.seed(seed)
    return make()


def passes_of(data, epochs=3):
    model, source = torch.nn.Linear(1, 1), data.source
    session = Session(
        model,
        [torch.optim.SGD(model.parameters())],
        source,
        Budget(source.size, source.batch_size, epochs, "epochs", order=source.order),
        update=lambda *_: None,
        device=torch.device("cpu"),
        micro_batch=data.micro_batch,
        collate=data.collate,
    )
    return [[torch.as_tensor(batch).tolist() for batch in session.batches()] for _ in session.epochs()]


@pytest.mark.parametrize("kind", LOADERS)
def test_the_forward_passes_are_the_loaders_own_batches(kind):
    loader = seeded(LOADERS[kind])
    expected = [[torch.as_tensor(batch).tolist() for batch in loader] for _ in range(3)]
    assert passes_of(script_loader(seeded(LOADERS[kind]), accumulation=2)) == expected


@pytest.mark.parametrize("kind", ["shuffled", "generator", "batch sampler"])
def test_a_newcomer_with_another_seed_has_the_jobs_order_in_a_late_pass(kind):
    first, newcomer = (script_loader(seeded(LOADERS[kind], seed)).source for seed in (1, 2))
    orders = [first.sampler.order(0, number) for number in range(7)]
    newcomer.fingerprint().load_state_dict(first.fingerprint().state_dict())
    assert newcomer.sampler.order(0, 6) == orders[6] != orders[5]


def test_no_forward_pass_spans_two_batches_when_workers_share_a_step(tmp_path):
    def script(*_):
        return passes_of(script_loader(DataLoader(DATA[:12], 4), accumulation=3), epochs=1)[0]

    passes = run_in_threads(tmp_path, script, [2], sync={}).values
    assert sorted(passes) == [[[0, 1, 2, 3], [4, 5]], [[6, 7], [8, 9, 10, 11]]]


def test_a_samples_place_counts_the_batches_of_all_workers_as_one():
    even = script_loader(DataLoader(DATA, 4), workers=2, accumulation=2)
    assert [even.place(one) for one in (7, 8, 22, 23)] == [(0, 8, 16), (1, 8, 16), (2, 7, 7), (0, 8, 16)]
    varied = script_loader(DataLoader(DATA, batch_sampler=Buckets()), workers=2, accumulation=2)
    places = [varied.place(one) for one in (8, 9, PASS + SEGMENT)]
    assert places == [Place(0, 9, 20), Place(1, 11, 20), Place(2, 3, 3)]


def test_drop_last_drops_what_the_first_workers_cannot_all_fill():
    assert script_loader(DataLoader(DATA, 4, drop_last=True), workers=2, accumulation=3).source.size == 16
    with pytest.raises(ValueError, match="drop_last leaves nothing of 23 samples at a batch of 32"):
        script_loader(DataLoader(DATA, 4, drop_last=True), workers=8)
