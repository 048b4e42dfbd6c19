"""Leases many exact steps at once, and takes over again at the step where the workers stop.

A block takes a step once it holds the sum, to which every block has added. So when a stint is halted, no
block is more than one step ahead of another, and it still has the sum that the other lacks.
"""

from dataclasses import dataclass, field

from shoal.protocol import messages as m
from shoal.protocol.ledger import Ledger
from shoal.protocol.progress import Span
from shoal.protocol.spans import count
from shoal.protocol.stints import StintSteps
from shoal.service.coordinator.block import BlockHandle
from shoal.service.coordinator.outbox import Clock
from shoal.service.coordinator.rounds.discipline import ExactRound, OpenStint, SampleLease
from shoal.service.coordinator.rounds.transaction import Rounds

_FIRST_STEPS = 2
_MOST_STEPS, _MOST_STEPS_OF_STREAM = 512, 32
"""A stream's samples wait in the workers' memory from when they are scouted."""
_WORKERS_PER_STEP = 8
_SHORTEST_S, _S_PER_WORKER, _LONGEST_S = 1.0, 0.02, 30.0
"""Ending a stint costs the coordinator a few messages for each worker, so a large job's are longer."""


@dataclass
class _Lease:
    order: m.Stint
    steps: StintSteps
    round: OpenStint
    blocks: list[BlockHandle]
    ends_at: float
    awaited: set[str]
    committed: int = 0
    """How many of the steps the ledger has."""
    answers: dict[str, dict[int, m.StintEnded]] = field(default_factory=dict)
    told_to_end: bool = False
    resupplied_under: int = 0


@dataclass(frozen=True)
class Taken:
    """What the members did in a stint, before the step at which they stopped."""

    steps: int
    works: list[m.Trained]
    sent_bytes: int


class Stints:
    def __init__(self, rounds: Rounds, clock: Clock) -> None:
        self._rounds, self._clock = rounds, clock
        self._lease: _Lease | None = None
        self._steps = _FIRST_STEPS
        """It follows the length of recent stints, so that few steps are leased only to come back."""

    @property
    def under_way(self) -> bool:
        return self._lease is not None

    def most_steps(self, ledger: Ledger) -> int:
        """Stages and followers need orders within each step, and NCCL's sums never reach the host."""
        rounds, budget = self._rounds, ledger.budget
        on_nccl = rounds.transport.name == "nccl" and len(rounds.members) > 1
        if budget.optimizers > 1 or rounds.followers or on_nccl:
            return 1
        most = _MOST_STEPS_OF_STREAM if budget.order else _MOST_STEPS
        return min(self._steps, max(most, rounds.membership.workers // _WORKERS_PER_STEP))

    def deal(self, ledger: Ledger, plan: m.RoundPlan, steps: int, until: float, watched: list[str]) -> None:
        """Leases up to so many steps, all of which begin before the position `until`."""
        rounds, budget = self._rounds, ledger.budget
        positions, global_steps = [ledger.position], [ledger.dealt_step]
        batches: list[list[Span]] = []
        while ledger.dealable and len(batches) < steps and ledger.position < until:
            batches.append(ledger.lease(plan.batch_size + -plan.batch_size % budget.grain))
            positions.append(ledger.position)
            global_steps.append(ledger.dealt_step)
        rounds.dealt += 1
        membership = rounds.membership
        order = m.Stint(
            membership, rounds.dealt, plan, ledger.epoch, batches, positions, global_steps, watched
        )
        round = OpenStint(rounds.dealt, plan, positions[0], global_steps)
        ends_at = self._clock() + min(max(_SHORTEST_S, _S_PER_WORKER * membership.workers), _LONGEST_S)
        self._lease = _Lease(
            order, StintSteps(order, budget), round, list(rounds.members), ends_at, set(membership.blocks)
        )
        rounds.open.append(round)
        rounds.broadcast(order)

    def end_if(self, wanted: bool) -> None:
        """Ends the stint if that is wanted, or if its time is up. One worker's vote is enough."""
        if (lease := self._lease) and not lease.told_to_end and (wanted or self._clock() >= lease.ends_at):
            lease.told_to_end = True
            self._rounds.members[0].workers[0].send(m.EndStint(lease.order.round))

    def note_stepped(self, ledger: Ledger, steps: int) -> None:
        if lease := self._lease:
            batches = lease.order.batches[lease.committed : steps]
            ledger.commit(sum(map(count, batches)), lease.order.global_steps[steps])
            lease.committed = steps

    def note_waiting(self, block: BlockHandle, rank: int, waiting: bool) -> None:
        if lease := self._lease:
            ranks = lease.round.waiting.setdefault(block.name, set())
            (ranks.add if waiting else ranks.discard)(rank)

    def note_ended(self, block: BlockHandle, rank: int, ended: m.StintEnded) -> bool:
        """Returns whether all members have now answered."""
        lease = self._lease
        assert lease is not None
        self.note_waiting(block, rank, True)
        (answers := lease.answers.setdefault(block.name, {}))[rank] = ended
        if len(answers) == block.size:
            lease.awaited.discard(block.name)
        return not lease.awaited

    def forget(self, block: BlockHandle) -> None:
        """Call it once the block is no member."""
        if lease := self._lease:
            lease.awaited.discard(block.name)
            if not self._rounds.members:
                self._rounds.dealt += len(lease.order.batches)  # Any of these numbers may have been used.
                self._lease = None

    def take_over(self, ledger: Ledger) -> Taken | None:
        """As soon as it can, makes an ordinary round of the step at which the workers have stopped."""
        lease, rounds = self._lease, self._rounds
        if lease is None or lease.awaited:
            return None
        lease.round.all_answered = True
        firsts = {block.name: lease.answers[block.name][0] for block in rounds.members}
        ahead = max(firsts, key=lambda name: firsts[name].steps)
        step = firsts[ahead].steps
        behind = [block for block in rounds.members if firsts[block.name].steps < step]
        if behind and not self._resupplied(lease, ahead, behind):
            return None
        for block in behind:
            for rank, worker in block.workers.items():
                rates = lease.answers[block.name][rank].work.rates
                worker.send(lease.steps.commit(step - 1, rates, firsts[ahead].loss))
        self.note_stepped(ledger, step)
        ledger.give_back([span for batch in lease.order.batches[step + 1 :] for span in batch])
        self._open_round(lease, ledger, step, set(behind))
        self._lease, self._steps = None, max(2 * (step + 1), self._steps // 2)
        answers = [lease.answers[block.name] for block in rounds.members]
        return Taken(
            step,
            [
                own[ranks[0]].before
                for block, own in zip(rounds.members, answers, strict=True)
                for ranks in block.replicas
            ],
            sum(one.sent_bytes for own in answers for one in own.values()),
        )

    def _resupplied(self, lease: _Lease, ahead: str, behind: list[BlockHandle]) -> bool:
        rounds = self._rounds
        if lease.resupplied_under != rounds.membership.number:
            lease.resupplied_under = rounds.membership.number
            names = [block.name for block in behind]
            rounds.broadcast(m.Resupply(rounds.membership, lease.round.number, ahead, names))
        return len(lease.round.exchanged) == len(rounds.members)

    def _open_round(self, lease: _Lease, ledger: Ledger, step: int, behind: set[BlockHandle]) -> None:
        rounds, order, steps = self._rounds, lease.order, lease.steps
        rounds.dealt = order.round + step
        ends = slice(step, step + 2)
        round = rounds.open[0] = ExactRound(
            rounds.dealt, steps.plan(step), order.positions[step], order.global_steps[ends]
        )
        round.positions = order.positions[ends]
        orphans: list[Span] = []
        replicas = [(block, ranks) for block in lease.blocks for ranks in block.replicas]
        for place, (block, ranks) in enumerate(replicas):
            spans = steps.share(step, place)
            if block.name not in rounds.membership.blocks:
                orphans += spans
                block.cost_samples += count(spans)
                continue
            round.leases.append(own := SampleLease(block.name, ranks, spans, int(bool(spans))))
            if block in behind:
                rounds.order_work(block, own, steps.train(step, place, rounds.membership))
                continue
            for rank in ranks:
                if skipped := own.note_work(rank, lease.answers[block.name][rank].work):
                    ledger.give_back(skipped)
        if not lease.round.halted:
            for block in rounds.members:
                for rank, ended in lease.answers[block.name].items():
                    assert ended.exchanged is not None
                    rounds.note_exchange(block, rank, ended.exchanged)
            return
        if behind and orphans:  # Gradients leave during a pass, so each pass needs an exchange of its own.
            rounds.exchange()
            rounds.renumber()
        if orphans:
            rounds.deal_orphans(ledger, orphans)
        rounds.exchange()
