import pytest

from shoal.protocol import messages as m
from shoal.service.coordinator.rounds.discipline import SampleLease, discipline_for
from shoal.service.coordinator.rounds.grace import Grace


def grace_s(lags_s, step_s=1.0, steps=8, overlap=False):
    plan = m.RoundPlan(batch_size=8, local_steps=steps, overlap=overlap)
    work = m.Trained(8 * steps, {"compute": step_s * steps})
    round = discipline_for(plan)(1, plan, 0, leases=[SampleLease("a", range(1), [], steps, work)])
    grace = Grace()
    for lag_s in lags_s:
        grace.note_lag(lag_s)
    return grace.seconds(round)


def test_blocks_that_arrive_together_wait_a_quarter_of_a_step_for_one_that_freezes():
    assert grace_s([0] * 16) == 0.25


def test_the_usual_spread_of_arrivals_is_waited_for_twice_over():
    assert grace_s([0.2] * 16) == pytest.approx(0.65)


def test_a_few_stalls_do_not_lengthen_the_grace():
    assert grace_s([0] * 13 + [60] * 3) == 0.25


@pytest.mark.parametrize(("steps", "longest_s"), [(2, 1), (16, 4)])
def test_it_is_at_most_a_step_or_a_quarter_of_a_round_and_always_that_with_overlap(steps, longest_s):
    assert grace_s([60] * 16, steps=steps) == grace_s([0] * 16, steps=steps, overlap=True) == longest_s


def test_it_is_never_under_10_ms():
    assert grace_s([0] * 16, step_s=0.001) == 0.01
