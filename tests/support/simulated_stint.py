"""A modelled block's part in a stint. It gives itself the block's ordinary orders, as `StintTaker` does."""

from collections import Counter

from shoal.protocol import messages as m
from shoal.protocol.stints import StintSteps, place_in


class ModelStint:
    def __init__(self, block, order):
        self.block, self.order = block, order
        self.steps, self.step = StintSteps(order, block.job.budget), 0
        self.works = None
        """The workers' answers for the present step, once it has been trained."""
        self.samples = [0] * block.size

    def moves(self):
        if self.works is None:
            return [self.train]
        halted = self.block.halted == self.order.round
        return [self.take_sum] * bool(self.block.link_can_finish()) + [self.end] * halted

    def train(self):
        block, membership, job = self.block, self.order.membership, self.block.job
        places = [place_in(membership, block.name, rank) for rank in range(block.size)]
        block.carry_out([self.steps.train(self.step, place, membership) for place in places])
        self.works = [outbox.pop() for outbox in block.outboxes]
        round = self.order.round + self.step
        block.carry_out([m.Exchange(membership, round)])
        if (
            self.step + 1 == len(self.order.batches)
            or block.ended_stint == self.order.round
            or block.has_stopped
            or block.exit_code is not None
            or not all(work.samples for work in self.works)
            or job.random.random() < 0.05  # As for a watched report, or rates that differ.
        ):
            job.last_steps.add((membership.number, round))

    def take_sum(self):
        block, job = self.block, self.block.job
        block.finish_link()
        exchanged = [outbox.pop() for outbox in block.outboxes][0]  # noqa: RUF015
        if self.step and self.order.membership.first == block.name and job.random.random() < 0.5:
            block.outboxes[0].append(m.Stepped(self.step, 1.0, 1.0))
        if (exchanged.membership, exchanged.round) in job.last_steps:
            self.end(exchanged)
            return
        block.kept = block.received
        block.carry_out([self.steps.commit(self.step, None, 1.0)])
        self.samples = [before + work.samples for before, work in zip(self.samples, self.works, strict=True)]
        self.step, self.works = self.step + 1, None

    def end(self, exchanged=None):
        block = self.block
        for outbox, samples, work in zip(block.outboxes, self.samples, self.works, strict=True):
            before = m.Trained(samples, {"compute": block.step_s * self.step})
            outbox.append(m.StintEnded(self.step, before, 0, 1.0, work, exchanged))
        block.stint = block.link = None


def resupply(block, order):
    given = block.kept if block.name == order.giver else Counter()
    block.job.posted.setdefault((order.membership.number, order.round), {})[block.name] = given
    block.link, block.received = m.Exchange(order.membership, order.round), None
