"""The plan that `sync: auto` settles on, over links whose times are worked out and not measured."""

import pytest
from pydantic import ValidationError

from shoal.protocol import messages as m
from shoal.protocol.progress import Budget, ShardOrder
from shoal.service.coordinator.rounds.discipline import SampleLease, discipline_for
from shoal.service.coordinator.rounds.periods import Periods
from shoal.spec import JobSpec
from shoal.sync_spec import AUTO_SYNC, Sync

STEP_S, OWN_S = 0.02, 0.001
BITS = {"none": 32, "bf16": 16, "qsgd8": 8, "qsgd4": 4, "topk": 1}


def plans(mbit, *, megabytes=1.6, latency_s=0, step_s=STEP_S, blocks=2, adam=False, order=None, **written):
    """The plans of a job's first rounds."""
    periods, dealt = (
        Periods(Sync(**AUTO_SYNC | written), Budget(10**7, 64, 10**7, order=order, adam=adam)),
        [],
    )
    membership = m.Membership(1, {f"b{index}": 1 for index in range(blocks)})
    for number in range(40):
        dealt.append(plan := periods.plan(64, may_fragment=True))
        round, averages = discipline_for(plan)(number, plan, 0), plan.steps // plan.period
        copies = blocks - 1 if plan.compression.startswith("qsgd") else 2 * (blocks - 1) / blocks
        size = copies * megabytes * 1e6 * BITS[plan.compression] / 32
        sending_s = 8 * size / (mbit * 1e6)
        fragment_s = latency_s + sending_s / plan.fragments.count if plan.fragments else 0
        for block in membership.blocks:
            work = m.Trained(1, {"compute": plan.steps * step_s, "global_averaging": averages * OWN_S})
            round.leases.append(SampleLease(block, range(1), [(0, 1)], plan.steps, work))
            done = m.Exchanged(1, number, latency_s + sending_s, int(averages * size), fragment_s)
            round.exchanged[block] = done
        periods.note_commit(round, membership)
    assert dealt[-10:] == dealt[-1:] * 10, "the plan never settles"
    return dealt


def way(plan):
    return "overlap" if plan.overlap else plan.fragments.count if plan.fragments else "wait", plan.compression


def test_a_fast_link_is_exact_for_long_steps_and_uncompressed_for_short_ones():
    assert {plan.steps for plan in plans(100_000, step_s=1)} == {1}
    assert way(plans(100_000)[-1]) == ("wait", "none")
    assert way(plans(5_000)[-1]) == (1, "none")


@pytest.mark.parametrize(
    ("mbit", "expected"),
    [
        (400, (1, "bf16")),
        (200, (1, "bf16")),
        (100, (1, "qsgd8")),
        (30, (4, "qsgd8")),
        (5, ("overlap", "qsgd4")),
    ],
)
def test_a_slower_link_gets_more_fragments_and_fewer_bits(mbit, expected):
    assert way(plans(mbit)[-1]) == expected


@pytest.mark.parametrize("mbit", [400, 200, 100, 30])
def test_fragments_arrive_in_time_and_the_round_s_end_costs_little(mbit):
    dealt = plans(mbit)
    plan, (count, lag, _) = dealt[-1], vars(dealt[-1].fragments).values()
    link_s = 1.6 * BITS[plan.compression] / 4 / mbit
    assert sum(one.steps == 1 for one in dealt) <= 4
    assert link_s / count < lag * STEP_S <= plan.period // count * STEP_S
    assert lag <= 3
    assert link_s < 0.03 * plan.steps * STEP_S <= 0.03 * 256 * STEP_S


def test_adam_gets_shorter_periods_and_fresher_means():
    adam, other = (plans(600, adam=adam, step_s=0.01)[-1] for adam in (True, False))
    assert adam.period < other.period
    assert (adam.fragments.lag, other.fragments.lag) == (1, 2)


def test_a_stream_s_rounds_stay_short_since_their_samples_wait_in_memory():
    assert plans(400, order=ShardOrder(8, 2))[-1].steps < 80 < plans(400)[-1].steps


def test_latency_is_met_with_neither_compression_nor_more_fragments():
    assert way(plans(10_000, megabytes=0.05, latency_s=0.1)[-1]) == (1, "none")


def test_many_blocks_get_no_code_that_each_must_send_to_all():
    assert plans(50, blocks=8)[-1].compression == "bf16"


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({"compression": "none"}, (2, "none")),
        ({"compression": "topk", "overlap": False}, ("wait", "topk")),
        ({"fragments": 5}, (5, "bf16")),
        ({"fragments": None}, ("overlap", "bf16")),
        ({"overlap": True}, ("overlap", "bf16")),
        ({"outer": "diloco"}, ("overlap", "bf16")),
        ({"staleness": 2}, ("overlap", "bf16")),
        ({"transport": "nccl"}, ("wait", "bf16")),
    ],
    ids=str,
)
def test_what_the_spec_spells_out_is_kept(written, expected):
    assert way(plans(200, **written)[-1]) == expected


def test_the_spec_s_fragments_are_kept_on_a_link_that_costs_nothing():
    assert way(plans(100_000, step_s=1, block_rounds=8, fragments=4)[-1]) == (4, "none")


def test_with_staleness_no_round_is_exact():
    assert min(plan.steps for plan in plans(100_000, step_s=1, staleness=1)) == 2


def test_auto_as_it_was_released_chooses_only_the_periods():
    released = {"overlap": False, "fragments": None, "compression": "none"}
    assert {way(plan) for plan in plans(200, **released)} == {("wait", "none")}
    assert way(plans(100_000, **released | {"overlap": True, "compression": "bf16"})[-1]) == (
        "overlap",
        "bf16",
    )


@pytest.mark.parametrize(
    ("sync", "cause"),
    [
        ({"overlap": True}, "combined with overlap"),
        ({"outer": "bmuf"}, "combined with outer: bmuf"),
        ({"staleness": 1}, "combined with staleness"),
        ({"compression": "qsgd4"}, "combined with compression: qsgd4"),
        ({"fragments": 9}, "needs 9 steps or more"),
        ({"compression": "auto"}, "compression: auto needs auto: true"),
    ],
    ids=str,
)
def test_a_plan_that_cannot_be_carried_out_is_refused(sync, cause):
    with pytest.raises(ValidationError, match=cause):
        JobSpec(command="train", sync={"local_steps": 8, "fragments": 2} | sync)
