"""The round as a transaction: leases go out, blocks exchange, and only a commit moves the ledger."""

from collections import defaultdict, deque
from dataclasses import dataclass, field

from shoal.protocol.ledger import Ledger, count, cut, share
from shoal.protocol.messages import (
    Commit,
    CutShort,
    Exchange,
    Exchanged,
    Membership,
    ToWorker,
    Train,
    Trained,
)
from shoal.protocol.progress import Span
from shoal.service.coordinator.block import BlockHandle


@dataclass(frozen=True)
class RoundPlan:
    """How a round is to be trained."""

    batch_size: int
    local_steps: int = 1
    block_rounds: int = 1
    noise_scale: float | None = None
    measure_noise: bool = False
    speeds: dict[str, float] = field(default_factory=dict)
    """Of the blocks that are to take fewer steps, as a share of the fastest's."""
    largest_pass: int | None = None

    @property
    def steps(self) -> int:
        return self.local_steps * self.block_rounds

    @property
    def exact(self) -> bool:
        return self.steps == 1

    def participants(self, step: int, blocks: list[BlockHandle]) -> list[BlockHandle]:
        """The blocks that train in a step. A slow one's steps are spread evenly, from the first on."""
        speeds = [self.speeds.get(block.name, 1) for block in blocks]
        fastest = max(speeds)
        turns = [max(1, round(self.steps * speed / fastest)) if fastest else self.steps for speed in speeds]
        return [block for block, own in zip(blocks, turns, strict=True) if step * own % self.steps < own]


@dataclass
class SampleLease:
    """One worker's samples in one `Train`."""

    block: str
    spans: list[Span]
    steps: int
    work: Trained | None = None


@dataclass
class Round:
    number: int
    plan: RoundPlan
    position: int
    best_score: float | None = None
    leases: list[SampleLease] = field(default_factory=list)
    exchanged: dict[str, Exchanged] = field(default_factory=dict)

    @property
    def samples(self) -> int:
        return sum(count(lease.spans) for lease in self.leases)

    @property
    def worked(self) -> bool:
        return all(lease.work for lease in self.leases)

    @property
    def idle_blocks(self) -> set[str]:
        return {one.block for one in self.leases} - {one.block for one in self.leases if one.spans}

    @property
    def rates(self) -> list[float] | None:
        """The learning rates of the oldest worker that trained."""
        return next((one.work.rates for one in self.leases if one.work and one.work.samples), None)


_Batch = tuple[list[Span], list[BlockHandle]]
"""One step's samples, and the blocks that share them."""


class Rounds:
    """The members, and the rounds they have open: one that is being exchanged, and perhaps the next."""

    def __init__(self) -> None:
        self.members: list[BlockHandle] = []
        self.membership = Membership(0, {})
        self.open: list[Round] = []
        self.dealt = 0
        self._unanswered: dict[tuple[str, int], deque[SampleLease]] = defaultdict(deque)

    def renumber(self, newcomers: list[BlockHandle] | None = None) -> None:
        """Starts a new membership, which voids whatever is still said under an earlier one."""
        blocks = self.members + (newcomers or [])
        self.membership = Membership(self.membership.number + 1, {block.name: block.size for block in blocks})

    def deal(self, ledger: Ledger, plan: RoundPlan, best_score: float | None = None) -> None:
        self.dealt += 1
        round = Round(self.dealt, plan, ledger.position, best_score)
        batches: list[_Batch] = []
        while ledger.pending and len(batches) < plan.steps:
            participants = plan.participants(len(batches), self.members)
            size = plan.batch_size * sum(block.size for block in participants) // self.membership.workers
            batches.append((ledger.lease(_without_lone_samples(ledger, size)), participants))
        self._train(round, ledger, batches)
        self.open.append(round)
        if len(self.open) == 1:
            self.exchange()

    def _train(self, round: Round, ledger: Ledger, batches: list[_Batch]) -> None:
        positions = [round.position + round.samples]
        plan, shares = round.plan, []
        for spans, participants in batches:
            positions.append(positions[-1] + count(spans))
            workers = [(block.name, rank) for block in participants for rank in range(block.size)]
            # A script that never meets a lone sample in a full batch, or by itself, may not survive one.
            if ledger.budget.batch_norm_1d or plan.batch_size >= 2 * self.membership.workers:
                del workers[max(1, count(spans) // 2) :]
            shares.append(dict(zip(workers, share(spans, len(workers)), strict=True)))
        for block in self.members:
            for rank in range(block.size):
                steps = [step.get((block.name, rank), []) for step in shares]
                lease = SampleLease(
                    block.name, [span for step in steps for span in step], sum(map(bool, steps))
                )
                round.leases.append(lease)
                self._unanswered[block.name, rank].append(lease)
                order = Train(
                    membership=self.membership,
                    round=round.number,
                    epoch=ledger.epoch,
                    steps=steps,
                    positions=positions,
                    batch_size=plan.batch_size,
                    local_steps=plan.local_steps,
                    exact=plan.exact,
                    noise_scale=plan.noise_scale,
                    measure_noise=plan.measure_noise,
                    largest_pass=plan.largest_pass,
                    best_score=round.best_score,
                )
                block.workers[rank].send(order)

    def exchange(self) -> None:
        """Orders the oldest open round's exchange, for the first time or again."""
        round = self.open[0]
        round.exchanged.clear()
        self.broadcast(Exchange(self.membership, round.number))

    def note_work(self, ledger: Ledger, block: BlockHandle, rank: int, work: Trained) -> None:
        lease = self._unanswered[block.name, rank].popleft()
        lease.work = work
        lease.spans, skipped = cut(lease.spans, work.samples)
        if skipped:
            ledger.give_back(skipped)

    def note_exchange(self, block: BlockHandle, done: Exchanged) -> None:
        if self.open and (done.membership, done.round) == (self.membership.number, self.open[0].number):
            self.open[0].exchanged[block.name] = done

    @property
    def committable(self) -> bool:
        return bool(self.open) and len(self.open[0].exchanged) == len(self.members) and self.open[0].worked

    def commit(self, ledger: Ledger) -> Round:
        round = self.open.pop(0)
        ledger.commit(round.samples)
        self.broadcast(Commit(ledger.samples, round.rates))
        if self.open:
            self.exchange()
        return round

    def cut_short(self) -> None:
        """Cuts the open rounds short. An exact one is a single step, and keeps its whole batch."""
        if self.open and not self.open[-1].plan.exact:
            self.broadcast(CutShort(self.open[-1].number))

    def remove(self, ledger: Ledger, block: BlockHandle) -> int:
        """Goes on without a member. Returns how many samples that leaves to be done again."""
        self.members.remove(block)
        self.renumber()
        orphans: list[Span] = []
        for round in self.open:
            orphans += [span for lease in round.leases if lease.block == block.name for span in lease.spans]
            round.leases = [lease for lease in round.leases if lease.block != block.name]
        if not self.members:
            self.open.clear()
        if self.open and self.open[0].plan.exact and orphans:
            # The survivors complete this very batch, so the step is the one that would have been taken.
            self._train(self.open[0], ledger, [(orphans, self.members)])
        else:
            ledger.give_back(orphans)
        if self.open:
            self.exchange()
        return count(orphans)

    def broadcast(self, message: ToWorker) -> None:
        for block in self.members:
            block.send(message)


def _without_lone_samples(ledger: Ledger, size: int) -> int:
    """Work that is dealt again shifts the batches, and must not leave BatchNorm a last one of one sample."""
    if not ledger.budget.batch_norm or ledger.budget.batch_size == 1:
        return max(1, size)
    size = max(2, size)
    return size + (count(ledger.pending) == size + 1 and ledger.epoch_size % ledger.budget.batch_size != 1)
