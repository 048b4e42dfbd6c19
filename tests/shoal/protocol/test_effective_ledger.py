"""The ledger of effective samples, driven with no coordinator through losses, open rounds and restarts."""

import random
from collections import Counter, deque

import pytest
from pydantic import TypeAdapter

from shoal.protocol.ledger import EffectiveLedger, ledger_for
from shoal.protocol.progress import Budget, Progress, ShardOrder
from shoal.protocol.spans import PASS, SEGMENT, count, cut, segment_of, share_batch

STORED = TypeAdapter(Progress)


class Job:
    """Its data is `lengths` shards, or else as many samples by index."""

    def __init__(self, lengths, batch_size, *, stream, drop_last=False, **budget):
        order = ShardOrder(len(lengths), min(2, len(lengths), batch_size), drop_last) if stream else None
        self.budget = Budget(0 if stream else sum(lengths), batch_size, order=order, **budget)
        self.ledger, self._lengths = ledger_for(self.budget), lengths
        self.open, self.trained, self.epoch_ends = deque(), [], []

    def deal(self, batch_size, efficiency):
        if efficiency < 1 and not isinstance(self.ledger, EffectiveLedger):
            self.ledger = EffectiveLedger.taking_over(self.ledger)
        ledger = self.ledger
        ledger.efficiency = efficiency
        while parts := ledger.prepare(1, batch_size, 1):
            ledger.note_scouted(parts[0], [min(end, self._end_of(start)) for start, end in parts[0]])
        self.open.append((spans := ledger.lease(batch_size), ledger.dealt_step))
        return spans

    def commit(self, lost=0):
        ledger, (spans, step) = self.ledger, self.open.popleft()
        returned, spans = cut(spans, lost)
        ledger.give_back(returned)
        ledger.commit(count(spans), min(step, ledger.dealt_step))
        self.trained += [self.budget.offset(ledger.epoch) + at for span in spans for at in range(*span)]
        if not (ledger.leased or ledger.has_more):
            self.epoch_ends.append((ledger.samples, ledger.committed_step))
            ledger.next_epoch()

    def run(self, batch_size, efficiency):
        while not self.ledger.done:
            self.deal(batch_size, efficiency)
            self.commit()
        return self

    def restart(self):
        self.ledger = ledger_for(self.budget, STORED.validate_json(STORED.dump_json(self.ledger.progress())))

    def _end_of(self, position):
        return segment_of(position) + self._lengths[position % PASS // SEGMENT]


@pytest.mark.parametrize("seed", range(300))
def test_epochs_end_where_the_fixed_batch_ends_them_and_the_data_carries_on(seed):
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 8, rng.randint(1, 60)]) for _ in range(rng.randint(0, 6))] + [12]
    length, unit = rng.choice([(3, "epochs"), (30, "steps"), (177, "samples")])
    options = {"length": length, "unit": unit, "steps_per_epoch": rng.choice([None, 7])}
    options |= {"stream": rng.random() < 0.6, "drop_last": rng.random() < 0.3}
    base = rng.randint(1, 12)
    fixed, job = Job(lengths, base, **options).run(base, 1), Job(lengths, base, **options)
    raised_at, faulty = rng.randint(0, fixed.ledger.total // 2), rng.random() < 0.7
    while not job.ledger.done:
        before, times = job.ledger.samples, rng.choice([1, 2, 5]) if job.ledger.samples >= raised_at else 1
        if job.ledger.has_more and len(job.open) < rng.randint(1, 2):
            job.deal(times * base, rng.uniform(1 / times, 1))
        elif job.open:
            job.commit(lost=rng.choice([0, 0, rng.randint(1, 9)]) * faulty)
        if not job.open and rng.random() < 0.2:
            job.restart()
        assert before <= job.ledger.samples <= job.ledger.position
    ledger = job.ledger
    assert job.epoch_ends == fixed.epoch_ends
    assert (ledger.samples, ledger.total, ledger.epochs) == (*[fixed.ledger.total] * 2, fixed.ledger.epochs)
    assert not ledger.left_batches_out
    assert ledger.raw_samples == len(job.trained) == len(set(job.trained)) >= ledger.samples
    if not (faulty or options["stream"]):
        assert job.trained == list(range(ledger.raw_samples))
    elif not faulty:
        passes = Counter(position // PASS for position in job.trained)
        whole = sum(lengths) - sum(lengths) % base * options["drop_last"]
        assert all(passes[number] == whole for number in range(max(passes)))


@pytest.mark.parametrize("stream", [False, True])
def test_a_step_counts_its_samples_times_the_efficiency_without_rounding_adding_up(stream):
    job = Job([7000, 3000], 1, stream=stream, length=2, unit="epochs").run(4, 0.35)
    assert job.ledger.raw_samples == pytest.approx(20_000 / 0.35, abs=8)


@pytest.mark.parametrize("stream", [False, True])
def test_after_a_break_the_epoch_is_over_and_the_data_goes_on(stream):
    job = Job([60, 40], 10, stream=stream, length=3, unit="epochs")
    job.deal(40, 0.5)
    job.commit()
    job.ledger.next_epoch()
    job.run(40, 0.5)
    assert [samples for samples, _ in job.epoch_ends] == [120, 220]
    assert job.ledger.left_batches_out
    assert len(set(job.trained)) == job.ledger.raw_samples == 440


def test_a_loader_s_batches_stay_whole_on_a_worker_where_a_step_has_two_passes():
    job = Job([43], 8, stream=False, length=6, unit="epochs", grain=4)
    while not job.ledger.done:
        offset = job.budget.offset(job.ledger.epoch)
        for part in share_batch(job.deal(16, 0.75), 3, job.budget, roomy=True):
            places = [divmod(offset + at, 43) for span in part for at in range(*span)]
            batches = Counter((number, at // 4) for number, at in places)
            assert all(size == (3 if batch == 10 else 4) for (_, batch), size in batches.items())
        job.commit()
    assert sorted(job.trained) == list(range(job.ledger.raw_samples))
