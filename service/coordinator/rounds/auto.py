"""What `auto` makes of a job's measured costs: the shortest periods and freshest means that cost about 3%."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from shoal.protocol.progress import Budget, ShardOrder
from shoal.sync_spec import FINE_COMPRESSIONS, Compression, Sync

_SHARE = 0.02
"""What each level of averaging may cost, as a share of the computing."""
_ADAM_SHARE = 0.06
"""What fragments may cost under Adam, whose workers drift apart so soon that the default halves its round."""
_END_SHARE, _MOST_END_SHARE = 0.005, 0.03
"""What the average that ends a round of fragments should cost, and what it may cost in the longest round."""
_LONGEST_OF_STREAM = 64
"""A round's samples of a stream wait in the workers' memory."""
_HEADROOM = 1.25
"""How many times longer than an exchange the training beside it must be, to hide it."""
_ORDERS_S, _FRAGMENT_S = 0.001, 0.0006
"""About what a round's and a fragment's messages cost a worker, which no stopwatch shows."""
_LAG, _ADAM_LAG = 2, 1
"""The model is cut into so many fragments that each arrives within this many steps."""
_STALE = 1.5
"""A mean that arrives late is worth it only if waiting for it would make the period this much longer."""
_LADDER: dict[Compression, float] = {"none": 0.5, "bf16": 2, "qsgd8": 8, "qsgd4": math.inf}
"""Each is chosen if it gets the model across within so many steps."""
_FEW_BYTES = 100e3
"""Sending less than this takes the link's latency, which compression does not shorten."""
_FAST_BYTES_PER_S = 250e6
"""On a faster link, packing values takes longer than sending them."""


class Costs(NamedTuple):
    """What each part of a round takes, in seconds. Averages are of the whole model."""

    step: float
    block_average: float
    global_average: float
    """The part of a global average that holds up the training thread."""
    packing: float
    """The processor's time on the link's thread."""
    link: float
    fragment: float
    """One fragment's time on the link, or 0."""
    sent_bytes: float


@dataclass(frozen=True)
class Choice:
    local_steps: int = 1
    period: int = 1
    """The steps between two averages of a weight over all blocks."""
    compression: Compression = "none"
    overlap: bool = False
    fragments: int = 0
    lag: int = 0
    round_steps: int = 0
    """With fragments: the steps that a round should have."""
    most_fragments: int = 16


def choose(
    sync: Sync, last: Choice, costs: Costs, measured_with: Compression, blocks: int, budget: Budget
) -> Choice:
    """What the spec spells out is kept."""
    compression = sync.compression
    if compression == "auto":
        compression = _compression(sync, costs, measured_with, blocks)
    stays_exact = costs.global_average + _ORDERS_S + costs.link <= _SHARE * costs.step
    shrinking = _bytes_share(compression, blocks) / _bytes_share(measured_with, blocks)
    costs = costs._replace(link=costs.link * shrinking, fragment=costs.fragment * shrinking)
    allowed_s = _SHARE * costs.step
    local_steps = _with_hysteresis(last.local_steps, costs.block_average / allowed_s)
    choice = Choice(local_steps, compression=compression, most_fragments=last.most_fragments)
    waiting = (costs.global_average + _ORDERS_S + costs.link) / allowed_s
    overlapping = max(2, (costs.global_average + _ORDERS_S) / allowed_s, _HEADROOM * costs.link / costs.step)
    if stays_exact:  # The spec's own periods may be longer, and then its fragments apply.
        return replace(choice, fragments=sync.fragments if isinstance(sync.fragments, int) else 0)
    # Both would take the job off NCCL.
    may_choose = sync.transport == "gloo" and blocks > 1
    may_overlap = sync.overlap is True or (sync.overlap == "auto" and may_choose)
    if isinstance(sync.fragments, int):
        return _in_fragments(sync, choice, last, costs, budget)
    if sync.fragments == "auto" and may_choose and not sync.against_fragments(compression):
        fragmented = _in_fragments(sync, choice, last, costs, budget)
        ends_cheaply = costs.link <= _MOST_END_SHARE * _longest_round(sync, budget) * costs.step
        if _STALE * fragmented.period < waiting and (ends_cheaply or not may_overlap):
            return fragmented
    # An overlapped mean is a whole period late.
    if sync.overlap is True or (may_overlap and 2 * _STALE * overlapping < waiting):
        return replace(choice, period=_with_hysteresis(last.period, overlapping), overlap=True)
    return replace(choice, period=_with_hysteresis(last.period, waiting))


def _in_fragments(sync: Sync, choice: Choice, last: Choice, costs: Costs, budget: Budget) -> Choice:
    most = last.most_fragments
    if last.fragments > 1 and costs.fragment * last.fragments > 1.5 * costs.link:
        most = last.fragments // 2  # Each pays the link's latency, so smaller ones come no sooner.
    count = sync.fragments
    if not isinstance(count, int):
        needed = _HEADROOM * costs.link / costs.step / (_ADAM_LAG if budget.adam else _LAG)
        count = min(most, _with_hysteresis(last.fragments, needed))
    fragment_s = costs.fragment * last.fragments / count or costs.link / count
    lag = max(1, math.ceil(_HEADROOM * fragment_s / costs.step))
    own_s = costs.global_average + costs.packing + count * _FRAGMENT_S
    allowed_s = (_ADAM_SHARE if budget.adam else _SHARE) * costs.step
    period = max(math.ceil(own_s / allowed_s), max(count, 2) * lag)
    round_steps = math.ceil((costs.link + _ORDERS_S) / (_END_SHARE * costs.step))
    round_steps = min(round_steps, _longest_round(sync, budget))
    return replace(
        choice, period=period, fragments=count, lag=lag, round_steps=round_steps, most_fragments=most
    )


def _longest_round(sync: Sync, budget: Budget) -> int:
    return (
        min(sync.max_period, _LONGEST_OF_STREAM) if isinstance(budget.order, ShardOrder) else sync.max_period
    )


def _compression(sync: Sync, costs: Costs, measured_with: Compression, blocks: int) -> Compression:
    """The finest that is quick enough. Going back to a finer one must be clearly so."""
    measured = _bytes_share(measured_with, blocks)
    chosen: Compression = "none"
    for name, most_steps in _LADDER.items() if costs.sent_bytes / measured >= _FEW_BYTES else ():
        share = _bytes_share(name, blocks)
        if name not in ("none", "bf16") and (
            share >= _bytes_share("bf16", blocks)
            or costs.sent_bytes > _FAST_BYTES_PER_S * costs.link
            or (isinstance(sync.fragments, int) and name not in FINE_COMPRESSIONS)
        ):
            continue
        chosen = name
        if costs.link * share / measured <= most_steps * costs.step * (0.7 if share > measured else 1):
            break
    return chosen


def _bytes_share(compression: Compression, blocks: int) -> float:
    """What a block sends, against no compression. Codes go to every other block, where a sum goes round."""
    return {"bf16": 0.5, "qsgd8": blocks / 8, "qsgd4": blocks / 16}.get(compression, 1)


def _with_hysteresis(period: int, needed: float) -> int:
    """Follows a need that has risen at once, and one that has fallen only when it is clear."""
    return max(1, period if 0.7 * period <= needed <= period else math.ceil(needed))
