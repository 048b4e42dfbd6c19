"""The coordinator's half of each discipline: when a round closes, and what may happen while it is open.

A new discipline is a subclass of `Round` and a case in `discipline_for`, with the worker's half in
`trainers/sync/disciplines/`.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import ClassVar

from shoal.protocol import messages as m
from shoal.protocol.progress import Span
from shoal.protocol.spans import count, cut


@dataclass
class SampleLease:
    """One replica's samples in one `Train`. Its first worker's answer stands for all."""

    block: str
    ranks: range
    spans: list[Span]
    steps: int
    work: m.Trained | None = None
    earlier: list[m.Trained] = field(default_factory=list)
    """The worker's answers in the step's last stage."""
    rates: dict[int, list[float] | None] = field(default_factory=dict)
    """The learning rates of each worker that has answered, since a pipeline's stages have their own."""

    @property
    def answered(self) -> bool:
        return len(self.rates) == len(self.ranks)

    def note_work(self, rank: int, work: m.Trained) -> list[Span]:
        """Returns the samples that the worker skipped. A step's first stage decides that, and its loss."""
        self.rates[rank] = work.rates
        if rank != self.ranks[0]:
            return []
        if not self.earlier:
            self.work = work
            self.spans, skipped = cut(self.spans, work.samples)
            return skipped
        seconds: defaultdict[m.Activity, float] = defaultdict(float)
        for activity, spent_s in (item for one in [*self.earlier, work] for item in one.seconds.items()):
            seconds[activity] += spent_s
        first = self.earlier[0]
        self.work = replace(work, samples=count(self.spans), seconds=seconds)
        self.work = replace(self.work, loss=first.loss, weight=first.weight, noise=first.noise)
        return []


@dataclass
class Round:
    """A round from its deal to its commit. Each subclass is a discipline, and sets the rules below."""

    discipline: ClassVar[m.Discipline]
    can_be_cut_short: ClassVar[bool] = True
    """Whether workers may skip their remaining samples when the job needs a round boundary soon."""
    redeals_lost_samples: ClassVar[bool] = False
    """Whether the survivors train on a lost block's samples in this round, and not in a later one."""
    overlaps: ClassVar[bool] = False
    """Whether the next round, if it overlaps too, may be dealt before this one is committed."""
    sends_while_training: ClassVar[bool] = False
    """Whether the link between blocks is at work beside a block's own collectives."""
    splits_optimizer_states: ClassVar[bool] = True
    """Whether workers' optimisers step on different gradients."""

    number: int
    plan: m.RoundPlan
    position: int
    global_steps: list[int] = field(default_factory=list)
    """The job's `global_step` before each of the round's steps, and after the last."""
    stage: int = 0
    stepped: frozenset[int] = frozenset()
    """The optimisers that have stepped in earlier stages."""
    leases: list[SampleLease] = field(default_factory=list)
    late: list[SampleLease] = field(default_factory=list)
    """Leases that this round merges, of blocks that have missed commits. They say nothing of its speed."""
    positions: list[int] = field(default_factory=list)
    """The job's position before each of the round's steps, and after the last."""
    sizes: list[int] = field(default_factory=list)
    """The samples in each step of the latest `Train`."""
    exchanged: dict[str, m.Exchanged] = field(default_factory=dict)
    was_cut_short: bool = False

    @property
    def samples(self) -> int:
        return sum(count(lease.spans) for lease in self.leases + self.late)

    @property
    def trained(self) -> bool:
        return all(lease.answered for lease in self.leases + self.late)

    @property
    def works(self) -> list[m.Trained]:
        """The workers' answers so far, from the oldest worker on."""
        return [lease.work for lease in self.leases if lease.work]

    @property
    def rates(self) -> list[list[float] | None]:
        """The learning rates of each worker of the oldest replica that trained."""
        oldest = next((lease for lease in self.leases if lease.work and lease.work.samples), None)
        return [oldest.rates[rank] for rank in oldest.ranks] if oldest else [None]

    @property
    def losses(self) -> list[tuple[float, float]]:
        """Each mean loss that a worker has given, with its weight."""
        return [
            (w.loss, w.samples if w.weight is None else w.weight) for w in self.works if w.loss is not None
        ]

    @property
    def loss(self) -> float | None:
        given = self.losses
        weight = sum(own for _, own in given)
        return sum(loss * own for loss, own in given) / weight if weight else None

    def forget(self, block: str) -> None:
        self.leases = [lease for lease in self.leases if lease.block != block]
        self.late = [lease for lease in self.late if lease.block != block]

    def can_commit(self, membership: m.Membership) -> bool:
        return len(self.exchanged) == len(membership.blocks) and self.trained

    def step_reached(self, resumes_at: int) -> int:
        """The `global_step` to commit, given the one from which later rounds go on.

        If samples have gone back to the ledger, the last step waits for them: it may be the job's last.
        """
        reached = max(lease.work.global_step for lease in self.leases + self.late if lease.work)
        short = resumes_at < self.global_steps[-1] and not self.redeals_lost_samples
        return min(reached, self.global_steps[-2]) if short else reached

    def next_stage(self, number: int, optimizers: int) -> "Round | None":
        """The round that must follow on the same samples, if the script may step another optimiser."""
        given = {optimizer for work in self.works for optimizer in work.optimizers}
        if not given or len(stepped := self.stepped | given) == optimizers:
            return None
        following = type(self)(number, self.plan, self.position, self.global_steps, self.stage + 1, stepped)
        following.positions = self.positions
        return following

    def blocks_left_behind(self, leader: str) -> set[str]:
        """The blocks whose scripts have missed a step that the leader's took, and so cannot lead."""
        return set()


class ExactRound(Round):
    """One step on one global batch, which stays whole whatever happens to the blocks."""

    discipline = "exact"
    can_be_cut_short = False
    redeals_lost_samples = True
    splits_optimizer_states = False

    def blocks_left_behind(self, leader: str) -> set[str]:
        busy = {lease.block for lease in self.leases if lease.spans}
        # A step that the leader left out too, as after a `break`, puts nobody behind it.
        return {lease.block for lease in self.leases} - busy if leader in busy else set()


@dataclass
class OpenStint(ExactRound):
    """Stands among the open rounds while workers take exact steps by themselves. See `stints.py`."""

    halted: bool = False
    all_answered: bool = False
    waiting: dict[str, set[int]] = field(default_factory=dict)
    """The ranks in each block that wait for other blocks."""

    @property
    def trained(self) -> bool:
        return self.all_answered

    def can_commit(self, membership: m.Membership) -> bool:
        return False

    def late_blocks(self, membership: m.Membership) -> set[str]:
        """The blocks that keep another waiting."""
        blocks = membership.blocks
        done = {name for name, ranks in self.waiting.items() if len(ranks) == blocks.get(name)}
        return blocks.keys() - done if done else set()


class LocalSgdRound(Round):
    """Several steps on each worker, and then a mean of their weights, for which all wait."""

    discipline = "local_sgd"


class OverlappedRound(Round):
    """Local SGD in which workers train on while the mean travels."""

    discipline = "overlapped"
    overlaps = sends_while_training = True


class FragmentedRound(Round):
    """Local SGD in which the blocks average one fragment after another by themselves, and all at the end."""

    discipline = "fragmented"
    sends_while_training = True


def discipline_for(plan: m.RoundPlan) -> type[Round]:
    if plan.steps == 1:
        return ExactRound
    if plan.fragments:
        return FragmentedRound
    return OverlappedRound if plan.overlap else LocalSgdRound
