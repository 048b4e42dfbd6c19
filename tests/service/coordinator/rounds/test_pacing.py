"""Periods and stragglers, in rounds whose workers report made-up times."""

from collections import Counter

import pytest

from shoal.protocol import messages as m
from shoal.protocol.ledger import ledger_for
from shoal.protocol.progress import Budget
from shoal.protocol.spans import count
from shoal.service.coordinator.block import BlockHandle, WorkerHandle
from shoal.service.coordinator.outbox import Outbox
from shoal.service.coordinator.rounds.pacing import Pacing
from shoal.service.coordinator.rounds.transaction import Rounds
from shoal.spec import JobSpec

OVERLAPPING = {"auto": True, "overlap": True, "compression": "bf16"}
"""What earlier releases stored for `sync: auto`."""


class Job:
    def __init__(self, sync, blocks=(1, 1), most=8):
        spec = JobSpec(command="train", sync=sync, workers={"max": most})
        budget = Budget(10**7, 60, 10**7)
        self.pacing = Pacing(spec, budget, Outbox(lambda: 0.0))
        self.ledger, self.rounds, self.orders = ledger_for(budget), Rounds(spec.sync), []
        for index, size in enumerate(blocks):
            workers = {rank: WorkerHandle(0, self.orders.append, None) for rank in range(size)}
            self.rounds.members.append(BlockHandle(f"b{index}", size, workers))
        self.rounds.renumber()

    def train(self, rounds, step_s=(0.01,) * 3, link_s=0, block_s=0, sibling_s=0, lr=0.1):
        """Returns the periods that follow."""
        for _ in range(rounds):
            self.orders.clear()
            self.rounds.deal(self.ledger, self.pacing.plan(self.ledger, None))
            trains = (order for order in list(self.orders) if isinstance(order, m.Train))
            self.steps = Counter()
            for block, own_s in zip(self.rounds.members, step_s, strict=False):
                for rank in block.workers:
                    order = next(trains)
                    steps = self.steps[block.name] = sum(map(bool, order.steps))
                    seconds = {
                        "compute": steps * own_s,
                        "block_averaging": block_s * steps / order.plan.local_steps
                        + rank * sibling_s * steps,
                    }
                    work = m.Trained(sum(map(count, order.steps)), seconds, lr=lr)
                    self.rounds.note_work(self.ledger, block, rank, work)
                    done = m.Exchanged(self.rounds.membership.number, order.round, link_s, 100)
                    self.rounds.note_exchange(block, rank, done)
            round = self.rounds.commit(self.ledger)
            self.pacing.note_commit(round, self.rounds.membership)
        plan = self.pacing.plan(self.ledger, None)
        return plan.local_steps, plan.block_rounds


def test_auto_stays_exact_where_averaging_costs_next_to_nothing():
    assert Job(OVERLAPPING).train(10, step_s=(1, 1), link_s=0.01) == (1, 1)


def test_auto_hides_the_link_and_follows_it_through_a_resize():
    job = Job(OVERLAPPING)
    assert job.train(4, link_s=0.25) == (1, 32)
    job.rounds.renumber()
    assert job.train(4, link_s=0.001) == (1, 5)


def test_auto_without_overlap_pays_for_the_link_in_full():
    assert Job({"auto": True}).train(4, link_s=0.0101) == (1, 56)


def test_auto_lengthens_the_block_s_own_period():
    assert Job(OVERLAPPING, blocks=(2, 2)).train(4, link_s=0.12, block_s=0.0007) == (4, 4)


def test_auto_keeps_between_the_spec_s_periods_and_its_cap():
    assert Job({"auto": True, "local_steps": 3, "block_rounds": 2}).train(5, step_s=(9, 9)) == (3, 2)
    assert Job({"auto": True, "local_steps": 3, "max_period": 20}).train(5, link_s=50) == (3, 6)


def test_the_quadratic_rule_follows_the_rate_once_it_falls():
    job = Job({"local_steps": 2, "qsr_alpha": 0.25, "max_period": 64})
    rates = [0.001, 1, 0.0625, 0.001, 0]
    assert [job.train(1, lr=lr)[1] for lr in rates] == [1, 1, 8, 32, 32]


def test_a_job_that_has_trained_locally_is_never_exact_again():
    job = Job(OVERLAPPING)
    assert job.train(6, step_s=(1, 1), link_s=5) == (1, 7)
    assert job.train(10, step_s=(1, 1)) == (1, 2)


def test_waiting_for_a_slower_sibling_does_not_lengthen_the_periods():
    assert Job(OVERLAPPING, blocks=(2, 2)).train(10, step_s=(1, 1), sibling_s=0.1) == (1, 1)


def test_a_slow_block_is_dealt_fewer_steps_while_it_is_slow():
    job = Job({"local_steps": 2, "block_rounds": 4}, blocks=(1, 2, 1))
    job.train(3, step_s=(0.05, 0.1, 0.055))
    assert job.steps == {"b0": 8, "b1": 4, "b2": 8}
    job.train(8, step_s=(0.05, 0.05, 0.05))
    assert set(job.steps.values()) == {8}


@pytest.mark.parametrize(
    ("sync", "most"), [({}, 8), ({"local_steps": 4, "balance": False}, 8), ({"local_steps": 4}, 1)]
)
def test_exact_unbalanced_and_fixed_jobs_deal_every_block_every_step(sync, most):
    job = Job(sync, most=most)
    job.train(4, step_s=(1, 5))
    assert job.steps["b0"] == job.steps["b1"]


def test_time_and_bytes_are_summed_over_workers():
    job = Job({"local_steps": 2}, blocks=(2, 1))
    job.train(5, block_s=0.001)
    assert job.pacing.time_s == pytest.approx({"compute": 0.3, "block_averaging": 0.015})
    assert job.pacing.sent_bytes == 1500
