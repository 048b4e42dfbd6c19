"""The round as a transaction: leases go out, blocks exchange, and only a commit moves the ledger."""

from collections import defaultdict, deque

from shoal.protocol import messages as m
from shoal.protocol.ledger import Ledger, count, cut, share
from shoal.protocol.progress import Span
from shoal.service.coordinator.block import BlockHandle, WorkerId
from shoal.service.coordinator.rounds.discipline import Round, SampleLease, discipline_for
from shoal.service.coordinator.rounds.stragglers import participants
from shoal.spec import Sync

_Batch = tuple[list[Span], list[BlockHandle]]
"""One step's samples, and the blocks that share them."""


class Rounds:
    """The members, and the rounds they have open: one that is being exchanged, and perhaps the next."""

    def __init__(self, sync: Sync) -> None:
        self.sync = sync
        self.members: list[BlockHandle] = []
        self.membership = m.Membership(0, {})
        self.open: list[Round] = []
        self.dealt = 0
        self._unanswered: dict[WorkerId, deque[SampleLease]] = defaultdict(deque)

    @property
    def script_exiting(self) -> bool:
        """Whether some member's script has left its loop."""
        return any(worker.exiting for block in self.members for worker in block.workers.values())

    def renumber(self, newcomers: list[BlockHandle] | None = None) -> None:
        """Starts a new membership, after which messages that name an earlier one are ignored."""
        sizes = {block.name: block.size for block in self.members + (newcomers or [])}
        self.membership = m.Membership(self.membership.number + 1, sizes)

    def deal(self, ledger: Ledger, plan: m.RoundPlan) -> None:
        self.dealt += 1
        round = discipline_for(self.sync, plan)(self.dealt, plan, ledger.position)
        batches: list[_Batch] = []
        while ledger.pending and len(batches) < plan.steps:
            blocks = participants(plan, len(batches), self.members)
            size = plan.batch_size * sum(block.size for block in blocks) // self.membership.workers
            batches.append((ledger.lease(_without_lone_samples(ledger, size)), blocks))
        self._train(round, ledger, batches)
        self.open.append(round)
        if len(self.open) == 1:
            self.exchange()

    def _train(self, round: Round, ledger: Ledger, batches: list[_Batch]) -> None:
        positions = [round.position + round.samples]
        plan, shares = round.plan, []
        for spans, blocks in batches:
            positions.append(positions[-1] + count(spans))
            workers = [(block.name, rank) for block in blocks for rank in range(block.size)]
            # A script that would never get a lone sample from a full batch may fail on one.
            if ledger.budget.batch_norm_1d or plan.batch_size >= 2 * self.membership.workers:
                del workers[max(1, count(spans) // 2) :]
            shares.append(dict(zip(workers, share(spans, len(workers)), strict=True)))
        for block in self.members:
            for rank in range(block.size):
                steps = [step.get((block.name, rank), []) for step in shares]
                spans = [span for step in steps for span in step]
                lease = SampleLease(block.name, spans, sum(map(bool, steps)))
                round.leases.append(lease)
                self._unanswered[block.name, rank].append(lease)
                order = m.Train(
                    self.membership, round.number, round.discipline, plan, ledger.epoch, steps, positions
                )
                block.workers[rank].send(order)

    def exchange(self) -> None:
        """Orders the oldest open round's exchange, for the first time or again."""
        round = self.open[0]
        round.exchanged.clear()
        self.broadcast(m.Exchange(self.membership, round.number))

    def note_work(self, ledger: Ledger, block: BlockHandle, rank: int, work: m.Trained) -> None:
        lease = self._unanswered[block.name, rank].popleft()
        lease.work = work
        lease.spans, skipped = cut(lease.spans, work.samples)
        if skipped:
            ledger.give_back(skipped)

    def note_exchange(self, block: BlockHandle, done: m.Exchanged) -> None:
        if self.open and (done.membership, done.round) == (self.membership.number, self.open[0].number):
            self.open[0].exchanged[block.name] = done

    @property
    def committable(self) -> bool:
        return bool(self.open) and self.open[0].can_commit(self.membership)

    def commit(self, ledger: Ledger) -> Round:
        round = self.open.pop(0)
        ledger.commit(round.samples)
        self.broadcast(m.Commit(ledger.samples, round.rates))
        if self.open:
            self.exchange()
        return round

    def cut_short(self) -> None:
        """Has the workers skip what is left of the open rounds, where their discipline allows it."""
        if self.open and self.open[-1].can_be_cut_short:
            self.broadcast(m.CutShort(self.open[-1].number))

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
        if self.open and self.open[0].redeals_lost_samples and orphans:
            # The survivors complete this very batch, so the step is the one that would have been taken.
            self._train(self.open[0], ledger, [(orphans, self.members)])
        else:
            ledger.give_back(orphans)
        if self.open:
            self.exchange()
        return count(orphans)

    def broadcast(self, message: m.ToWorker) -> None:
        for block in self.members:
            block.send(message)


def _without_lone_samples(ledger: Ledger, size: int) -> int:
    """Samples that are dealt again shift the batches, which must not leave BatchNorm a batch of one."""
    if not ledger.budget.batch_norm or ledger.budget.batch_size == 1:
        return max(1, size)
    size = max(2, size)
    return size + (count(ledger.pending) == size + 1 and ledger.epoch_size % ledger.budget.batch_size != 1)
