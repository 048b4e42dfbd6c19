"""Bounded staleness: decides when a round goes on without a block, and when that block's work is merged."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median

from shoal.protocol import messages as m
from shoal.protocol.ledger import Ledger
from shoal.protocol.progress import BatchOrder
from shoal.protocol.spans import count
from shoal.service.coordinator.block import BlockHandle, WorkerId
from shoal.service.coordinator.events import EventRecorder
from shoal.service.coordinator.outbox import Clock
from shoal.service.coordinator.rounds.discipline import Round
from shoal.service.coordinator.rounds.grace import Grace
from shoal.service.coordinator.rounds.transaction import Rounds
from shoal.text import counted

Alarm = Callable[[float], None]
"""Asks for a tick after so many seconds. A grace can be much shorter than the time between ticks."""


@dataclass
class _Wait:
    """The wait for one exchange. It is first for the blocks' `Trained`, and then for roll calls."""

    round: int
    membership: int
    ends_at: float = math.inf
    quorum_at: float | None = None
    trained: bool = False
    roll_call: int | None = None
    answered: set[WorkerId] = field(default_factory=set)


class Staleness:
    def __init__(self, rounds: Rounds, events: EventRecorder, clock: Clock, alarm: Alarm) -> None:
        self._rounds = rounds
        self._events = events
        self._clock = clock
        self._alarm = alarm
        self._bound = math.inf if rounds.sync.staleness == "unbounded" else rounds.sync.staleness
        self._grace = Grace()
        self._wait = _Wait(0, 0)
        self._roll_calls = 0
        self._began_at = clock()
        """When the members began the oldest open round, more or less."""
        self._round_s = self._link_s = 0.0

    @property
    def someone_is_back(self) -> bool:
        return any(work.trained or work.merging for work in self._rounds.late.values())

    def note_present(self, who: WorkerId, answer: m.Present) -> None:
        if answer.roll_call == self._wait.roll_call:
            self._wait.answered.add(who)

    def note_commit(self, round: Round, ledger: Ledger) -> None:
        self._began_at = self._clock()
        self._round_s = median(work.compute_s for work in round.works)
        self._link_s = min(exchanged.link_s for exchanged in round.exchanged.values())
        for block, work in list(self._rounds.late.items()):
            if work.merging:
                del self._rounds.late[block]
                if samples := count(work.spans):
                    late = f"{counted(samples, 'sample')}, {counted(work.age, 'round')} late"
                    self._events.thinned("late", f"Block {block.name} contributed {late}")
                continue
            work.age += 1
            if work.age > self._bound and not work.dropped:
                samples = count(work.spans)
                work.drop(ledger)
                block.send(m.CutShort(self._rounds.dealt))
                late = f"more than {counted(int(self._bound), 'round')} late"
                self._events.thinned("late", f"Block {block.name} is {late}, and its work is redone", samples)

    def advance(self, ledger: Ledger, *, everyone_needed: bool) -> None:
        rounds = self._rounds
        if not (self._bound and rounds.open and rounds.open[0].splits_optimizer_states):
            return
        if len(rounds.open) == 1:
            for block, work in rounds.late.items():
                if work.merging:
                    continue
                if everyone_needed:
                    rounds.merge_late(ledger, block, steps=0)
                elif work.trained and not rounds.open[0].trained:
                    rounds.merge_late(ledger, block, self._steps_that_fit(ledger, block))
        if not everyone_needed and len(rounds.present) > 1:
            self._watch(rounds.open[0])

    def _steps_that_fit(self, ledger: Ledger, block: BlockHandle) -> int:
        """How many steps a block that is back can take before the others finish the open round."""
        work, budget = self._rounds.late[block], ledger.budget
        # Extra steps would split a sampler's batches, or pass a step at which the script evaluates.
        if work.dropped or isinstance(budget.order, BatchOrder) or budget.average_every:
            return 0
        paces = [one.work.compute_s / one.steps for one in work.leases if one.work and one.steps]
        left_s = self._began_at + self._round_s - self._clock()
        return max(0, int(left_s / paces[-1])) if paces and paces[-1] else 0

    def _watch(self, round: Round) -> None:
        rounds, now = self._rounds, self._clock()
        if (self._wait.round, self._wait.membership) != (round.number, rounds.linked.number):
            self._wait = _Wait(round.number, rounds.linked.number)
        wait = self._wait
        if round.trained and not wait.trained:
            if wait.quorum_at is not None:
                self._grace.note_lag(now - wait.quorum_at)
            self._await_exchange(round)
        elif wait.trained and wait.roll_call is None:
            if now >= wait.ends_at:
                self._call_the_roll()
        elif not (missing := self._missing(round)):
            self._await_exchange(round)
        elif wait.quorum_at is None:
            if self._has_quorum(round, missing):
                wait.quorum_at = now
                self._end_in(self._grace.seconds(round))
        elif now >= wait.ends_at:
            if not wait.trained:
                self._grace.note_lag(now - wait.quorum_at)
            rounds.set_aside(missing)
            if len(rounds.present) > 1:
                self._watch(round)

    def _await_exchange(self, round: Round) -> None:
        self._wait = _Wait(round.number, self._rounds.linked.number, trained=True)
        self._end_in(2 * self._link_s + self._grace.seconds(round))

    def _call_the_roll(self) -> None:
        """A block that freezes in an exchange holds up all the others, so their silence does not name it."""
        self._roll_calls += 1
        self._wait.roll_call = self._roll_calls
        for block in self._rounds.present:
            block.send(m.RollCall(self._roll_calls))

    def _end_in(self, seconds: float) -> None:
        self._wait.ends_at = self._clock() + seconds
        self._alarm(seconds)

    def _missing(self, round: Round) -> list[BlockHandle]:
        present, wait = self._rounds.present, self._wait
        if wait.roll_call is None:
            busy = {lease.block for lease in round.leases + round.late if not lease.answered}
            return [block for block in present if block.name in busy]
        return [one for one in present if any((one.name, rank) not in wait.answered for rank in one.workers)]

    def _has_quorum(self, round: Round, missing: list[BlockHandle]) -> bool:
        """Only blocks that hold the anchor count, and of those only the ones that had work to do."""
        working = {lease.block for lease in round.leases if lease.steps}
        arrived = working - {block.name for block in missing}
        return len(arrived) >= max(1, len(working) / 2 if self._bound < math.inf else 0)
