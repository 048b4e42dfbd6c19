"""A ledger that is given a larger budget deals what one would have that had it from the start."""

from dataclasses import replace

import pytest

from shoal.protocol.ledger import EffectiveLedger, ledger_for
from shoal.protocol.ledger.extending import extended
from shoal.protocol.progress import BatchOrder, Budget, ShardOrder
from shoal.protocol.spans import PASS, SEGMENT, count, segment_of

BY_INDEX = Budget(20, 4, 0)
SHARDS = Budget(0, 4, 0, order=ShardOrder(shards=2, interleave=2))
BATCHES = Budget(20, 4, 0, order=BatchOrder(5))


def scout(ledger):
    """Shards have 10 samples each, and a pass has 5 batches of 4."""
    while parts := ledger.prepare(1, 4, 1):
        is_batch = isinstance(ledger.budget.order, BatchOrder)
        sizes = [(4 * (start % PASS < 5 * SEGMENT) if is_batch else 10) for start, _ in parts[0]]
        ends = [
            min(end, segment_of(start) + size) for (start, end), size in zip(parts[0], sizes, strict=True)
        ]
        ledger.note_scouted(parts[0], ends)


def train(ledger, most_steps=1000):
    steps = []
    while not ledger.done and len(steps) < most_steps:
        scout(ledger)
        if ledger.has_more:
            spans = ledger.lease(4)
            ledger.commit(count(spans), ledger.dealt_step)
            steps.append((ledger.epoch, ledger.committed_step, spans))
        if not ledger.has_more:
            ledger.next_epoch()
    return steps


@pytest.mark.parametrize("data", [BY_INDEX, SHARDS, BATCHES], ids=["by index", "shards", "batches"])
@pytest.mark.parametrize("steps_per_epoch", [None, 3])
@pytest.mark.parametrize(("unit", "lengths"), [("steps", range(1, 12)), ("epochs", range(1, 4))])
def test_any_budget_goes_on_into_any_larger_one(data, steps_per_epoch, unit, lengths):
    budgets = [replace(data, length=one, unit=unit, steps_per_epoch=steps_per_epoch) for one in lengths]
    for number, short in enumerate(budgets):
        for unfinished in (0, 1):
            first = ledger_for(short)
            steps = train(first, len(train(ledger_for(short))) - unfinished)
            for long in budgets[number:]:
                second = ledger_for(long, extended(first.progress(), first.total, long))
                assert steps + train(second) == train(ledger_for(long)), (short, long, unfinished)


def test_a_smaller_budget_ends_where_it_says():
    first, smaller = ledger_for(replace(BY_INDEX, length=100)), replace(BY_INDEX, length=32)
    steps = train(first, 6)
    assert steps + train(ledger_for(smaller, extended(first.progress(), 100, smaller))) == train(
        ledger_for(smaller)
    )


def test_effective_samples_go_on_within_their_epoch():
    short, long = (replace(BY_INDEX, length=length) for length in (28, 60))
    first, whole = (EffectiveLedger.taking_over(ledger_for(budget)) for budget in (short, long))
    first.efficiency = whole.efficiency = 0.5
    steps = train(first)
    second = ledger_for(long, extended(first.progress(), 28, long))
    second.efficiency = 0.5
    assert steps + train(second) == train(whole)
