"""The periods in force: those of the spec, lengthened by `auto` and by the Quadratic Synchronization Rule."""

import math
from collections import defaultdict, deque
from statistics import median
from typing import NamedTuple

from shoal.protocol.messages import Activity, Membership
from shoal.service.coordinator.rounds.discipline import Round
from shoal.spec import Sync

_SHARE = 0.02
"""What each level of averaging may cost, as a share of the computing."""
_HEADROOM = 1.25
"""How many times longer than the exchange a round must be, for overlap to hide the exchange."""
_ORDERS_S = 0.001
"""About what a round's messages cost a worker, which no stopwatch tells apart from waiting."""
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 7
_SLOW_LINK_S = 0.25
"""One measurement of a link this slow is enough to change the periods."""


class _Costs(NamedTuple):
    """What each part of a round takes, in seconds."""

    step: float
    block_average: float
    global_average: float
    """The part of a global average that holds up the training thread."""
    link: float


class Periods:
    def __init__(self, sync: Sync) -> None:
        self._sync = sync
        self._local_steps, self._round_steps = 1, 1
        self._rate = self._peak_rate = 0.0
        self.gone_local = False
        self._membership = 0
        self._costs: deque[_Costs] = deque(maxlen=_MOST_ROUNDS)

    @property
    def current(self) -> tuple[int, int]:
        """The local steps and the block rounds: H and H_b in the paper on hierarchical local SGD."""
        # A job never returns to exact rounds: with differing optimiser states, weights would drift apart.
        sync, wanted = self._sync, float(max(self._round_steps, 1 + self.gone_local))
        if sync.qsr_alpha and self._rate < self._peak_rate:  # The rule ignores a rate that is warming up.
            ratio = sync.qsr_alpha / self._rate if self._rate > 0 else math.inf
            wanted = max(wanted, ratio * ratio)
        local_steps = max(sync.local_steps, min(self._local_steps, sync.max_period // sync.block_rounds))
        block_rounds = math.ceil(int(min(wanted, sync.max_period)) / local_steps)
        return local_steps, max(sync.block_rounds, min(block_rounds, sync.max_period // local_steps))

    def note_commit(self, round: Round, membership: Membership) -> None:
        works = [work for work in round.works if work.samples]
        self.gone_local |= round.splits_optimizer_states
        if works and works[0].lr is not None:
            self._rate, self._peak_rate = works[0].lr, max(self._peak_rate, works[0].lr)
        if membership.number != self._membership:
            # The first round after a change pays for connecting and for cold caches.
            self._membership = membership.number
            self._costs.clear()
        elif self._sync.auto and works and (compute_s := max(work.compute_s for work in works)):
            steps = max(lease.steps for lease in round.leases)
            costs = _Costs(
                compute_s / steps,
                _own_s(round, "block_averaging") / math.ceil(steps / round.plan.local_steps),
                _own_s(round, "global_averaging") + _ORDERS_S,
                # The last block to arrive waits for no other, so its time is the link's own.
                min(exchanged.link_s for exchanged in round.exchanged.values()),
            )
            self._costs.append(costs)
            if len(self._costs) >= _FEWEST_ROUNDS or costs.link >= _SLOW_LINK_S:
                self._choose(_Costs(*map(median, zip(*self._costs, strict=True))))

    def _choose(self, costs: _Costs) -> None:
        allowed_s = _SHARE * costs.step
        round_steps = (costs.global_average + costs.link) / allowed_s
        if self._sync.overlap and round_steps > 1:
            round_steps = max(2, costs.global_average / allowed_s, _HEADROOM * costs.link / costs.step)
        self._local_steps = _with_hysteresis(self._local_steps, costs.block_average / allowed_s)
        self._round_steps = _with_hysteresis(self._round_steps, round_steps)


def _own_s(round: Round, activity: Activity) -> float:
    """An activity's time without waits for siblings, which is that of each block's quickest worker."""
    blocks = defaultdict(list)
    for lease in round.leases:
        if lease.work:
            blocks[lease.block].append(lease.work.seconds.get(activity, 0))
    return max(map(min, blocks.values()))


def _with_hysteresis(period: int, needed: float) -> int:
    """Follows a need that has risen at once, and one that has fallen only when it is clear."""
    return max(1, math.ceil(needed)) if not 0.7 * period <= needed <= period else period
