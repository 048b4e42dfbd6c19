"""The round as a transaction: leases go out, blocks exchange, and only a commit moves the ledger."""

from collections import defaultdict, deque
from dataclasses import replace

from shoal.protocol import messages as m
from shoal.protocol.ledger import Ledger
from shoal.protocol.progress import Span
from shoal.protocol.spans import count, share_batch
from shoal.protocol.stints import plan_for
from shoal.service.coordinator.block import BlockHandle, WorkerId
from shoal.service.coordinator.rounds.discipline import OpenStint, Round, SampleLease, discipline_for
from shoal.service.coordinator.rounds.late_work import LateWork
from shoal.service.coordinator.rounds.stragglers import participants
from shoal.service.coordinator.rounds.transport_choice import TransportChoice
from shoal.sync_spec import Sync

_Batch = tuple[list[Span], list[BlockHandle]]
"""One step's samples, and the blocks that share them."""
_Shares = dict[WorkerId, list[Span]]
"""Each replica's samples in one step, by its first worker."""


class Rounds:
    """The members, and the rounds they have open: one that is being exchanged, and perhaps the next."""

    def __init__(self, sync: Sync) -> None:
        self.sync = sync
        self.transport = TransportChoice(sync.transport)
        self.members: list[BlockHandle] = []
        self.followers: list[BlockHandle] = []
        """Newcomers that take part in exchanges and commits, but are dealt no samples."""
        self.late: dict[BlockHandle, LateWork] = {}
        """The members that rounds have gone on without."""
        self.membership = self.linked = m.Membership(0, {})
        """The members, and the blocks that take part in exchanges, under one number."""
        self.open: list[Round] = []
        self.dealt = 0
        self.exiting: set[BlockHandle] = set()
        """The blocks in which some script has left its loop."""
        self._unanswered: dict[WorkerId, deque[SampleLease]] = defaultdict(deque)
        self._shares_held: defaultdict[str, dict[int, m.Exchanged]] = defaultdict(dict)

    @property
    def script_exiting(self) -> bool:
        """Whether some member's script has left its loop."""
        return any(block in self.members for block in self.exiting)

    @property
    def present(self) -> list[BlockHandle]:
        """The members that take part in the open rounds. Those that hold the anchor come first."""
        merging = [block for block, work in self.late.items() if work.merging]
        return [block for block in self.members if block not in self.late] + merging

    @property
    def sending_fragments(self) -> bool:
        return bool(self.open and self.open[-1].plan.fragments and not self.open[-1].was_cut_short)

    def renumber(self) -> None:
        """Starts a new membership, after which messages that name an earlier one are ignored."""
        if self.sending_fragments:  # They end with their membership, and the blocks would drift apart.
            self._skip_the_rest()
        number, blocks = self.membership.number + 1, self.present + self.followers
        sharded = any(block.sharded for block in self.members + self.followers)
        sizes = {block.name: block.size for block in self.members}
        self.membership = self.linked = m.Membership(number, sizes, sharded, self.transport.name)
        if blocks != self.members:
            self.linked = replace(self.membership, blocks={block.name: block.size for block in blocks})

    def admit(self, newcomers: list[BlockHandle]) -> None:
        """If they are just the followers, the blocks keep the connections that they have."""
        followers, self.followers = self.followers, []
        self.members += newcomers
        if newcomers == followers:
            self.membership = self.linked
        else:
            self.renumber()

    def choose_transport(self, plan: m.RoundPlan) -> str | None:
        """Before a round is dealt. NCCL's kernels must not run beside the next round's own collectives."""
        if self.transport.name == "gloo" or not discipline_for(plan).sends_while_training:
            return None
        notice = self.transport.give_up_nccl(
            "their rounds overlap" if plan.overlap else "they send fragments"
        )
        self.renumber()
        return notice

    def deal(self, ledger: Ledger, plan: m.RoundPlan) -> None:
        self.dealt += 1
        positions, global_steps = [ledger.position], [ledger.dealt_step]
        batches: list[_Batch] = []
        while (
            ledger.dealable and len(batches) < plan.steps and not ledger.budget.averages_within(global_steps)
        ):
            blocks = participants(plan, len(batches), self.present)
            batches.append(self._next_batch(ledger, plan.batch_size, blocks))
            positions.append(ledger.position)
            global_steps.append(ledger.dealt_step)
        plan = plan_for(plan, ledger.budget, [spans for spans, _ in batches])
        round = discipline_for(plan)(self.dealt, plan, positions[0], global_steps, positions=positions)
        self._train(round, ledger, self._shares(ledger, plan, batches))
        self.open.append(round)
        if len(self.open) == 1:
            self.exchange()

    def _next_batch(self, ledger: Ledger, batch_size: int, blocks: list[BlockHandle]) -> _Batch:
        size = batch_size * sum(block.size for block in blocks) // self.membership.workers
        return ledger.lease(size + -size % ledger.budget.grain), blocks

    def _shares(self, ledger: Ledger, plan: m.RoundPlan, batches: list[_Batch]) -> list[_Shares]:
        roomy, shares = plan.batch_size >= 2 * self.membership.replicas, []
        for spans, blocks in batches:
            workers = [(block.name, ranks[0]) for block in blocks for ranks in block.replicas]
            parts = share_batch(spans, len(workers), ledger.budget, roomy=roomy)
            shares.append(dict(zip(workers, parts, strict=True)))
        return shares

    def _train(self, round: Round, ledger: Ledger, shares: list[_Shares]) -> None:
        round.sizes = [sum(map(count, step.values())) for step in shares]
        order = self._order_for(round, ledger)
        round.leases += self._lease(self.present, order, shares)
        self._lease(self.followers, order, shares)

    def _order_for(self, round: Round, ledger: Ledger) -> m.Train:
        return m.Train(
            self.linked if self.followers else self.membership,
            round.number,
            round.discipline,
            round.plan,
            ledger.epoch,
            [],
            round.positions,
            round.global_steps,
            round.sizes,
            stage=round.stage,
        )

    def _lease(self, blocks: list[BlockHandle], order: m.Train, shares: list[_Shares]) -> list[SampleLease]:
        replicas = [(block, ranks) for block in self.members + self.followers for ranks in block.replicas]
        leases, chosen = [], set(blocks)
        for place, (block, ranks) in enumerate(replicas):
            if block not in chosen:
                continue
            steps = [step.get((block.name, ranks[0]), []) for step in shares]
            spans = [span for step in steps for span in step]
            leases.append(SampleLease(block.name, ranks, spans, sum(map(bool, steps))))
            self.order_work(block, leases[-1], replace(order, steps=steps, worker=place))
        return leases

    def order_work(self, block: BlockHandle, lease: SampleLease, order: m.Train) -> None:
        for rank in lease.ranks:
            self._unanswered[block.name, rank].append(lease)
            block.workers[rank].send(order)

    def deal_orphans(self, ledger: Ledger, orphans: list[Span]) -> None:
        """The survivors complete this very batch, so the step is the one that would have been taken."""
        round = self.open[0]
        self._train(round, ledger, self._shares(ledger, round.plan, [(orphans, self.members)]))

    def exchange(self) -> None:
        """Orders the oldest open round's exchange, for the first time or again."""
        round = self.open[0]
        round.exchanged.clear()
        self._shares_held.clear()
        if isinstance(round, OpenStint):  # Nobody knows yet which step's exchange that is.
            if not round.halted:
                self.broadcast(m.Halt(round.number))
            round.halted = True
            return
        weights = {block.name: work.weight for block, work in self.late.items() if work.merging}
        self.broadcast(m.Exchange(self.linked, round.number, weights))

    def set_aside(self, blocks: list[BlockHandle]) -> None:
        """Goes on without members that are late. They keep their samples."""
        for block in blocks:
            work = self.late.setdefault(block, LateWork(self.open[0].position))
            work.merging = False
            for round in self.open:
                work.leases += [lease for lease in round.leases if lease.block == block.name]
                round.forget(block.name)
        self.renumber()
        for block in blocks:
            block.send(m.SetAside(self.membership.number))
        self.exchange()

    def merge_late(self, ledger: Ledger, block: BlockHandle, steps: int) -> None:
        """Takes a late block into the only open round, of which it trains up to so many last steps."""
        round, work = self.open[0], self.late[block]
        work.merging = True
        self.renumber()
        size, steps = round.plan.batch_size, min(steps, len(round.positions) - 1)
        batches: list[_Batch] = []
        # The epoch's last batch is left, since the round that ends an epoch must know that when it is dealt.
        while len(batches) < steps and ledger.dealable > 2 * size + ledger.budget.grain:
            batches.append(self._next_batch(ledger, size, [block]))
        shares = self._shares(ledger, round.plan, batches) or [{}]
        last = slice(-len(shares) - 1, None)
        order = replace(self._order_for(round, ledger), discipline="late", sizes=round.sizes[-len(shares) :])
        order = replace(order, positions=round.positions[last], global_steps=round.global_steps[last])
        work.leases += self._lease([block], order, shares)
        round.late += work.leases
        self.exchange()

    def note_work(self, ledger: Ledger, block: BlockHandle, rank: int, work: m.Trained) -> None:
        if skipped := self._unanswered[block.name, rank].popleft().note_work(rank, work):
            ledger.give_back(skipped)

    def note_exchange(self, block: BlockHandle, rank: int, done: m.Exchanged) -> None:
        """A block holds the sum when each of its workers holds its share."""
        if self.open and (done.membership, done.round) == (self.membership.number, self.open[0].number):
            (held := self._shares_held[block.name])[rank] = done
            if len(held) == block.size:
                link_s = max(one.link_s for one in held.values())
                sent_bytes = sum(one.sent_bytes for one in held.values())
                fragment_s = max(one.fragment_s for one in held.values())
                self.open[0].exchanged[block.name] = replace(
                    done, link_s=link_s, sent_bytes=sent_bytes, fragment_s=fragment_s
                )

    @property
    def committable(self) -> bool:
        return bool(self.open) and self.open[0].can_commit(self.linked)

    def commit(self, ledger: Ledger) -> Round | None:
        """Returns the round, unless it was only a stage of its step. The ledger waits for the last stage."""
        round = self.open.pop(0)
        if following := round.next_stage(self.dealt + 1, ledger.budget.optimizers):
            self._send_commit(round, m.Commit(ledger.samples, ledger.committed_step, ends_step=False))
            self._deal_again(ledger, round, following)
        else:
            resumes_at = min([ledger.dealt_step, *(later.global_steps[0] for later in self.open)])
            ledger.commit(round.samples, round.step_reached(resumes_at))
            self._send_commit(round, m.Commit(ledger.samples, ledger.committed_step, loss=round.loss))
        if self.open:
            self.exchange()
        return None if following else round

    def _send_commit(self, round: Round, commit: m.Commit) -> None:
        orders = [replace(commit, rates=rates, blocks=len(self.members)) for rates in round.rates]
        for block in self.present + self.followers:
            for rank, worker in block.workers.items():
                worker.send(orders[rank % len(orders)])

    def _deal_again(self, ledger: Ledger, done: Round, following: Round) -> None:
        """Each worker keeps its samples, since its script is waiting in the middle of them."""
        self.dealt += 1
        shares: _Shares = defaultdict(list)
        answers: dict[WorkerId, list[m.Trained]] = defaultdict(list)
        for lease in done.leases:
            shares[lease.block, lease.ranks[0]] += lease.spans
            answers[lease.block, lease.ranks[0]] += filter(None, [lease.work])
        self._train(following, ledger, [shares])
        for lease in following.leases:
            lease.earlier = answers[lease.block, lease.ranks[0]]
        self.open.append(following)

    def cut_short(self) -> None:
        """Has the workers skip what is left of the open rounds, where their discipline allows it."""
        if self.sending_fragments:  # Under this membership, those of the skipped steps would still be sent.
            self.renumber()
            self.exchange()
        elif self.open and self.open[-1].can_be_cut_short:
            self._skip_the_rest()

    def _skip_the_rest(self) -> None:
        self.open[-1].was_cut_short = True
        for block in self.members:
            block.send(m.CutShort(self.open[-1].number))

    def remove(self, ledger: Ledger, block: BlockHandle) -> int:
        """Goes on without a member. Returns how many samples that leaves to be done again."""
        self.members.remove(block)
        orphans = self.late.pop(block).spans if block in self.late else []
        self.renumber()
        for round in self.open:
            orphans += [span for lease in round.leases if lease.block == block.name for span in lease.spans]
            round.forget(block.name)
        if not self.members:
            self.open.clear()
        if self.open and self.open[0].redeals_lost_samples and orphans:
            self.deal_orphans(ledger, orphans)
        else:
            ledger.give_back(orphans)
        if self.open:
            self.exchange()
        return count(orphans)

    def broadcast(self, message: m.ToWorker) -> None:
        for block in self.present:
            block.send(message)
