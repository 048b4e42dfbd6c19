"""The plan in force: the spec's, as changed by `auto` and by the Quadratic Synchronization Rule."""

import math
from collections import defaultdict, deque
from statistics import median

from shoal.protocol.messages import Activity, Fragments, Membership, RoundPlan
from shoal.protocol.progress import Budget
from shoal.service.coordinator.rounds.auto import Choice, Costs, choose
from shoal.service.coordinator.rounds.discipline import Round
from shoal.sync_spec import Sync

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 7
_SLOW_LINK_S = 0.25
"""One measurement is enough to change the plan if the link takes this long, or longer than a step."""
_PERIODS_A_ROUND = 8
"""Of a round of fragments, until `auto` has measured one."""


class Periods:
    def __init__(self, sync: Sync, budget: Budget) -> None:
        self._sync, self._budget = sync, budget
        self._choice = Choice(
            compression="none" if sync.compression == "auto" else sync.compression,
            overlap=sync.overlap is True,
            fragments=sync.fragments if isinstance(sync.fragments, int) else 0,
        )
        self._rate = self._peak_rate = 0.0
        self.gone_local = False
        self._membership = 0
        self._measured: tuple[object, ...] = ()
        """The kind of round that the costs are of."""
        self._costs: deque[Costs] = deque(maxlen=_MOST_ROUNDS)

    def plan(self, batch_size: int, *, may_fragment: bool) -> RoundPlan:
        """Where fragments cannot be used, a round is one period."""
        sync, choice = self._sync, self._choice
        local_steps, block_rounds = self._periods()
        if (period := local_steps * block_rounds) == 1:
            return RoundPlan(batch_size)
        fragments = None
        if may_fragment and (count := min(choice.fragments, period)):
            measured = any(costs.fragment for costs in self._costs)
            periods = -(-choice.round_steps // period) if measured else _PERIODS_A_ROUND
            longest_lag = period // max(count, 2)
            fragments = Fragments(
                count,
                min(choice.lag or longest_lag, longest_lag),
                max(1, min(max(periods, 2), sync.max_period // period)),
            )
        overlap = sync.overlap is True or choice.overlap
        return RoundPlan(
            batch_size,
            local_steps,
            block_rounds,
            overlap=overlap,
            compression=choice.compression,
            fragments=fragments,
        )

    def _periods(self) -> tuple[int, int]:
        """The local steps and the block rounds: H and H_b in the paper on hierarchical local SGD."""
        # A job never returns to exact rounds: with differing optimiser states, weights would drift apart.
        sync, choice = self._sync, self._choice
        # Nor is it exact with staleness, since exact rounds wait for every block.
        wanted = float(max(choice.period, 2 if self.gone_local or sync.staleness else 1))
        if sync.qsr_alpha and self._rate < self._peak_rate:  # The rule ignores a rate that is warming up.
            ratio = sync.qsr_alpha / self._rate if self._rate > 0 else math.inf
            wanted = max(wanted, ratio * ratio)
        local_steps = max(sync.local_steps, min(choice.local_steps, sync.max_period // sync.block_rounds))
        block_rounds = math.ceil(int(min(wanted, sync.max_period)) / local_steps)
        return local_steps, max(sync.block_rounds, min(block_rounds, sync.max_period // local_steps))

    def note_commit(self, round: Round, membership: Membership) -> None:
        works = [work for work in round.works if work.samples]
        self.gone_local |= round.splits_optimizer_states
        if works and works[0].lr is not None:
            self._rate, self._peak_rate = works[0].lr, max(self._peak_rate, works[0].lr)
        # The first round after a change pays for connecting and for cold caches.
        cold, self._membership = membership.number != self._membership, membership.number
        plan = round.plan
        kind = (membership.number, plan.compression, plan.fragments and plan.fragments.count)
        if kind != self._measured:
            self._measured = kind
            self._costs.clear()
        if cold or not (self._sync.auto and any(work.compute_s for work in works)):
            return
        self._costs.append(costs := _costs_of(round))
        if (
            len(self._costs) >= _FEWEST_ROUNDS
            or costs.fragment
            or costs.link >= min(_SLOW_LINK_S, costs.step)
        ):
            usual = Costs(*map(median, zip(*self._costs, strict=True)))
            self._choice = choose(
                self._sync, self._choice, usual, plan.compression, len(membership.blocks), self._budget
            )


def _costs_of(round: Round) -> Costs:
    plan, exchanges = round.plan, round.exchanged.values()
    steps = max(lease.steps for lease in round.leases)
    averages = math.ceil(steps / plan.period)
    # The last block to arrive waits for no other, so its time is the link's own.
    link_s = min(exchanged.link_s for exchanged in exchanges)
    fragment_s = min(exchanged.fragment_s for exchanged in exchanges)
    cpu_s = max(exchanged.cpu_s for exchanged in exchanges)
    if plan.fragments and fragment_s:  # It is the median of many, where the whole was sent once.
        cpu_s *= plan.fragments.count
        link_s = min(link_s, fragment_s * plan.fragments.count)
    if plan.speeds and fragment_s:  # A slow block may be a whole step of its own behind the others.
        fragment_s += max(
            lease.work.compute_s / lease.steps for lease in round.leases if lease.work and lease.steps
        )
    return Costs(
        max(work.compute_s for work in round.works if work.samples) / steps,
        _own_s(round, "block_averaging") / math.ceil(steps / plan.local_steps),
        _own_s(round, "global_averaging") / averages,
        cpu_s,
        link_s,
        fragment_s,
        max(exchanged.sent_bytes for exchanged in exchanges) / averages,
    )


def _own_s(round: Round, activity: Activity) -> float:
    """An activity's time without waits for siblings, which is that of each block's quickest worker."""
    blocks = defaultdict(list)
    for lease in round.leases:
        if lease.work:
            blocks[lease.block].append(lease.work.seconds.get(activity, 0))
    return max(map(min, blocks.values()))
