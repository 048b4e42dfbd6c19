"""The ledger of a stream, driven with no coordinator. `test_protocol.py` takes it through faults."""

import random
from collections import Counter

import pytest
from pydantic import TypeAdapter

from shoal.protocol.ledger import ledger_for
from shoal.protocol.progress import Budget, Progress, ShardOrder
from shoal.protocol.spans import PASS, SEGMENT, count, segment_of

STORED = TypeAdapter(Progress)


class Stream:
    def __init__(self, lengths, batch_size, interleave, *, drop_last=False, **budget):
        order = ShardOrder(len(lengths), min(interleave, len(lengths), batch_size), drop_last)
        self.budget = Budget(0, batch_size, order=order, **{"length": 1, "unit": "epochs"} | budget)
        self.ledger, self._lengths = ledger_for(self.budget), lengths
        self.scouted = set()

    def step(self, workers=1, steps_ahead=1):
        ledger = self.ledger
        while parts := ledger.prepare(steps_ahead, self.budget.batch_size, workers):
            for spans in parts:
                self.scouted |= {segment_of(start) for start, _ in spans}
                ledger.note_scouted(spans, [min(end, self._end_of(start)) for start, end in spans])
        spans = ledger.lease(self.budget.batch_size)
        ledger.commit(count(spans), ledger.dealt_step)
        if not ledger.has_more:
            ledger.next_epoch()
        return spans

    def restart(self):
        """Returns the size of what a checkpoint would hold."""
        stored = STORED.dump_json(self.ledger.progress())
        self.ledger, self.scouted = ledger_for(self.budget, STORED.validate_json(stored)), set()
        return len(stored)

    def _end_of(self, position):
        return segment_of(position) + self._lengths[position % PASS // SEGMENT]


@pytest.mark.parametrize("seed", range(150))
def test_batches_depend_on_neither_size_nor_periods_nor_restarts(seed):
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 8, rng.randint(1, 60)]) for _ in range(rng.randint(0, 9))] + [12]
    budget = rng.choice([{"length": 2}, {"length": 30, "unit": "steps"}, {"length": 77, "unit": "samples"}])
    budget |= {"steps_per_epoch": rng.choice([None, 7]), "drop_last": rng.random() < 0.3}
    arguments = (lengths, rng.randint(1, 12), rng.randint(1, 5))
    calm, disturbed, dealt = Stream(*arguments, **budget), Stream(*arguments, **budget), Counter()
    while not calm.ledger.done:
        if rng.random() < 0.2:
            disturbed.restart()
        spans = calm.step()
        assert disturbed.step(rng.randint(1, 4), rng.randint(1, 9)) == spans
        dealt.update(position for span in spans for position in range(*span))
    assert disturbed.ledger.done
    assert set(dealt.values()) == {1}
    assert dealt.total() == calm.ledger.total == (calm.budget.samples or dealt.total())
    passes = Counter(position // PASS for position in dealt)
    whole = sum(lengths) - (sum(lengths) % arguments[1] if budget["drop_last"] else 0)
    assert all(passes[number] == whole for number in range(max(passes) + (not calm.budget.samples)))


def test_the_stored_ledger_does_not_grow_with_the_stream():
    stream, sizes = Stream([1000] * 400, 500, 4), []
    while not stream.ledger.done:
        stream.step()
        sizes += [stream.restart()] if stream.ledger.committed_step % 7 == 0 else []
    assert max(sizes) < 800


def test_a_resume_reads_no_shard_that_was_finished():
    stream, dealt = Stream([20] * 12, 8, 4), Counter()
    while not stream.ledger.done:
        stream.restart()
        finished = {shard for shard, samples in dealt.items() if samples == 20}
        for start, end in stream.step():
            dealt[segment_of(start)] += end - start
        assert not stream.scouted & finished


def test_the_total_is_unknown_until_a_shard_has_ended_and_then_estimated():
    stream, totals = Stream([100, 100, 50, 50, 300], 10, 1, length=2), []
    while not stream.ledger.done:
        stream.step()
        totals.append(stream.ledger.total)
        assert stream.ledger.done or not 0 < stream.ledger.total <= stream.ledger.samples
    assert (totals[0], totals[12], totals[70], totals[-1]) == (0, 1000, 1200, 1200)


def test_steps_are_counted_for_a_checkpoint_that_has_only_samples():
    progress = Progress(epoch=2, samples=66, dataset_size=25, pending=[(16, 25)])
    assert ledger_for(Budget(25, 8, 3, "epochs"), progress).committed_step == 4 + 4 + 2
