"""The manual's page on the scheduler, against the code."""

import re
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

from shoal.schedulers import POLICY_NAMES, Job, Snapshot, decayed_usage
from shoal.schedulers.estimates.forecast import NOISE_AHEAD
from shoal.schedulers.estimates.speed import statistical_efficiency
from shoal.schedulers.policies.shoal_policy import ShoalPolicy, Utilities
from tests.support.snapshots import cpu_nodes, holding, sizes

PAGE = (Path(__file__).parents[2] / "docs/reference/scheduler.md").read_text()
EXAMPLE, NEW_POLICY = map(textwrap.dedent, re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))


def defined(name, code):
    names = {}
    exec(code, names)
    return names[name]


@pytest.fixture
def snapshot():
    return defined("snapshot", EXAMPLE)


def row(*cells):
    return "| " + " | ".join(map(str, cells)) + " |\n"


def test_the_examples_tenants_get_gpus_in_the_order_of_its_table(snapshot):
    assert decayed_usage(0, share=1, elapsed_s=60, half_life_s=60) == snapshot.tenants[1].usage
    turns = []
    for tenant in snapshot.tenants:
        keys = [gpus / 8 * (1 + tenant.usage) / tenant.weight for gpus in range(3, 7)]
        assert row(f"`{tenant.id}`", *(f"{key:g}" for key in keys)) in PAGE
        turns += [(key, tenant.id) for key in keys]
    assert ShoalPolicy.plan(snapshot).jobs["other"].workers == 2 + [t for _, t in sorted(turns)[:4]].count(
        "speech"
    )


def test_the_examples_speeds_prices_and_utilities_are_the_codes(snapshot):
    policy = ShoalPolicy(snapshot)
    for job in snapshot.jobs[:2]:
        forecast, price, name = policy.forecast(job), policy.price(job), f"`{job.id}`"
        utilities = Utilities(forecast, price)
        times_s = (
            f"{time_s:,.0f}" for time_s in (min(forecast.nominal_times_s), policy._short_s[job.tenant])
        )
        assert (
            row(name, f"{forecast.work.samples:,.0f}", *times_s, f"{price:.3f}", f"{utilities.cost_s:,.0f}")
            in PAGE
        )
        for k in forecast.sizes:
            assert row(k, f"{forecast.best_step(k)[1]:.3f}", f"{forecast.goodput(k):.1f}") in PAGE
            charged_s, utility = utilities.at(k)
            gain = f"{utilities.best_growth(k - 1, k)[1]:.2f}" if k > 1 else "its minimum"
            assert (
                row(
                    name, k, f"{forecast.nominal_time_s(k):,.0f}", f"{charged_s:,.0f}", f"{utility:.2f}", gain
                )
                in PAGE
            )


def test_the_examples_move_and_larger_batch_are_the_codes(snapshot):
    running = replace(snapshot.jobs[1], blocks=holding({"a": 1}))
    charged_s, _ = Utilities(ShoalPolicy(snapshot).forecast(running), price=1).at(2)
    assert f"T'(2) would be {charged_s:,.0f} s" in PAGE
    assert f"(700 + 300) = {statistical_efficiency(300, 100, NOISE_AHEAD * 500):g}." in PAGE


def test_every_policy_has_a_row():
    table = PAGE.split("\n## Policies\n")[1].split("\n## ")[0]
    assert sorted(re.findall(r"^\| `(.+?)` \|", table, re.MULTILINE)) == sorted(POLICY_NAMES)


def test_the_sample_policy_grows_the_newest_job():
    jobs = Job("old", max_workers=4), Job("new", max_workers=4, submitted_at_s=1)
    plan = defined("NewestFirstPolicy", NEW_POLICY).plan(Snapshot(1, cpu_nodes(), jobs))
    assert sizes(plan) == {"old": 1, "new": 3}
