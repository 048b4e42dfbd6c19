import pytest

from shoal.schedulers import Pool, Resources
from shoal.schedulers.pools.supply import HALF_LIFE_S, HOUR_S, PATIENCE_S, PRIOR_SPOT_RATE, Supply

SPOT = Pool("spot", Resources(cpus=1), 100, spot=True)


def test_the_rate_moves_from_the_prior_to_what_is_seen_and_back_when_nothing_is():
    supply = Supply("spot", 0)
    assert supply.applied_to(SPOT, 0).preemption_rate == PRIOR_SPOT_RATE
    for hour in range(1, 25):
        supply = supply.measured(hour * HOUR_S, nodes=40, lost=12)
    assert supply.applied_to(SPOT, 0).preemption_rate == pytest.approx(12 / 40, rel=0.02)
    supply = supply.measured(20 * HALF_LIFE_S, nodes=0, lost=0)
    assert supply.applied_to(SPOT, 0).preemption_rate == pytest.approx(PRIOR_SPOT_RATE, rel=0.02)


def test_a_pool_is_sold_out_from_when_it_is_overdue_until_it_delivers_or_has_been_left_alone():
    def sold_out(*steps):
        supply = Supply("spot", 0)
        for patiences, asked, delivered in steps:
            supply = supply.awaited(patiences * PATIENCE_S, asked=asked, delivered=delivered)
        return supply.applied_to(SPOT, patiences * PATIENCE_S).sold_out

    overdue = (0, True, False), (1, True, False)
    assert not sold_out((0, True, False), (0.9, True, False))
    assert not sold_out((0, True, False), (0.5, False, False), (1, True, False))
    assert sold_out(*overdue, (1.9, False, False))
    assert not sold_out(*overdue, (2, False, False))
    assert sold_out(*overdue, (2, True, False))
    assert not sold_out(*overdue, (1.1, True, True))
