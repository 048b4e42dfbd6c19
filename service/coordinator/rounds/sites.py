"""The rounds of federated averaging: rounds of local SGD in which each block has batches of its own."""

from dataclasses import dataclass, field, replace
from itertools import accumulate

from shoal.protocol import messages as m
from shoal.protocol.ledger import Ledger, SiteLedger
from shoal.protocol.progress import Span
from shoal.protocol.spans import share_batch
from shoal.service.coordinator.block import BlockHandle
from shoal.service.coordinator.rounds.discipline import LocalSgdRound, Round
from shoal.service.coordinator.rounds.transaction import Rounds

_FEWEST_STEPS = 2
"""A plan of one step would stand for an exact round. A site may still have fewer."""


def site_plan(ledger: SiteLedger, *, check: bool) -> m.RoundPlan:
    """A site's workers average their gradients in each step, and so train as one worker would."""
    steps = _FEWEST_STEPS if check else max(_FEWEST_STEPS, ledger.most_steps)
    return m.RoundPlan(ledger.budget.batch_size, block_rounds=steps)


@dataclass
class SiteRound(LocalSgdRound):
    """It is one step of the job. It is never cut short, or a site's weight would depend on its speed."""

    can_be_cut_short = False

    sites: dict[str, str] = field(default_factory=dict)
    """The sites that were drawn, by their blocks' names."""

    def step_reached(self, resumes_at: int) -> int:
        """A round that has lost all of its sites does not count, and is dealt again."""
        return resumes_at + bool(self.samples)

    def warnings(self) -> list[str]:
        present = {lease.block for lease in self.leases}
        return [
            f"Site {site} was lost in epoch {self.global_steps[0]}, which was averaged without it."
            for block, site in self.sites.items()
            if self.samples and block not in present
        ]


class SiteRounds(Rounds):
    """Each site has one member. One that is not drawn gets no samples, and weighs nothing in the mean."""

    def deal(self, ledger: Ledger, plan: m.RoundPlan) -> None:
        assert isinstance(ledger, SiteLedger)
        self.dealt += 1
        round = SiteRound(self.dealt, plan, ledger.position, [ledger.epoch, ledger.epoch + 1])
        drawn = set(ledger.drawn())
        for block in self.members:
            assert block.site
            if block.site.name in drawn:
                round.sites[block.name] = block.site.name
                self._train_site(round, ledger, block, ledger.lease_round(block.site.name, plan.steps))
            else:
                self._train_site(round, ledger, block, [])
        self.open.append(round)
        self.exchange()

    def _send_commit(self, round: Round, commit: m.Commit) -> None:
        super()._send_commit(round, replace(commit, empty=not round.samples))

    def _train_site(self, round: SiteRound, ledger: Ledger, block: BlockHandle, batches: list[Span]) -> None:
        roomy, workers = round.plan.batch_size >= 2 * block.size, [(block.name, n) for n in range(block.size)]
        shares = [
            dict(zip(workers, share_batch([batch], block.size, ledger.budget, roomy=roomy), strict=True))
            for batch in batches
        ] or [{}]  # An empty step keeps its schedule moving.
        sizes = [end - start for start, end in batches] or [0]
        positions = list(accumulate(sizes, initial=round.position))
        order = replace(self._order_for(round, ledger), sizes=sizes)
        order = replace(order, positions=positions, global_steps=[ledger.epoch] * len(positions))
        round.leases += self._lease([block], order, shares)


def one_for_each_vacant_site(newcomers: list[BlockHandle], members: list[BlockHandle]) -> list[BlockHandle]:
    """A site's next block waits until its last has left."""
    held = {block.site.name for block in members if block.site}
    first = {block.site.name: block for block in reversed(newcomers) if block.site}
    return [block for name, block in reversed(first.items()) if name not in held]
