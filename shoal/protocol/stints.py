"""The rounds that a `Stint` stands for. Workers and the coordinator work them out alike."""

from dataclasses import replace

from shoal.protocol import messages as m
from shoal.protocol.progress import BatchOrder, Budget, Span
from shoal.protocol.spans import count, part_of_batch


def plan_for(plan: m.RoundPlan, budget: Budget, batches: list[list[Span]]) -> m.RoundPlan:
    """A batch sampler's batches differ in size, and so do the passes that are known to fit in memory."""
    if not (isinstance(budget.order, BatchOrder) and plan.largest_pass):
        return plan
    return replace(plan, largest_pass=-(-max(map(count, batches)) * plan.largest_pass // plan.batch_size))


def place_in(membership: m.Membership, block: str, rank: int) -> int:
    """The place of a worker's replica among all of the members'."""
    index = list(membership.blocks).index(block)
    return index if membership.sharded else sum(list(membership.blocks.values())[:index]) + rank


class StintSteps:
    def __init__(self, stint: m.Stint, budget: Budget) -> None:
        self._stint, self._budget = stint, budget
        self._replicas = stint.membership.replicas

    def plan(self, step: int) -> m.RoundPlan:
        return plan_for(self._stint.plan, self._budget, [self._stint.batches[step]])

    def share(self, step: int, place: int) -> list[Span]:
        roomy = self._stint.plan.batch_size >= 2 * self._replicas
        return part_of_batch(self._stint.batches[step], place, self._replicas, self._budget, roomy=roomy)

    def train(self, step: int, place: int, membership: m.Membership) -> m.Train:
        stint, ends = self._stint, slice(step, step + 2)
        return m.Train(
            membership,
            stint.round + step,
            "exact",
            self.plan(step),
            stint.epoch,
            [self.share(step, place)],
            stint.positions[ends],
            stint.global_steps[ends],
            [count(stint.batches[step])],
            place,
        )

    def commit(self, step: int, rates: list[float] | None, loss: float | None) -> m.Commit:
        stint = self._stint
        samples, global_step = stint.positions[step + 1], stint.global_steps[step + 1]
        return m.Commit(samples, global_step, rates, loss=loss, blocks=len(stint.membership.blocks))
