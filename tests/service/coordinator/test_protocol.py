"""The round protocol under thousands of seeded schedules of faults."""

from collections import Counter
from itertools import product

import pytest

from tests.support.simulated_job import SimulatedJob

FAULTS = ["kill", "silence", "zombie", "notice", "retire", "link", "exit"]
PHASES = [
    None,
    "Restore",
    "GiveSlice",
    "TakeSlice",
    "following",
    "GiveState",
    "TakeState",
    "LoadParts",
    "Scout",
    "Train",
    "Exchange",
    "Commit",
    "Settle",
    "CloseEpoch",
    "Save",
]


def epochs_by_rule(scores, rule):
    """How many epochs an undisturbed job trains, worked out apart from the coordinator."""
    for epochs in range(1, len(scores)):
        seen = scores[:epochs]
        if seen[-1] >= rule.get("target", 99) or epochs - 1 - seen.index(max(seen)) >= rule.get(
            "patience", 99
        ):
            return epochs
    return len(scores)


def check_outcome(job, status):
    """Returns how the job ended."""
    if status.outcome == "failed":
        assert 1 in job.exit_codes, status.error
        return "gave up"
    last = [final for final in job.finals if final.membership == max(job.finals).membership]
    assert all(final == last[0] for final in last), "blocks ran the code after the loop on different states"
    weights, size = last[0].anchor, job.size
    epochs = epochs_by_rule(job.scores, job.rule or {})
    due = Counter((epoch, at) for epoch in range(epochs) for at in range(size))
    assert weights <= due
    assert status.training.samples == weights.total()
    if closed := job.scores[: weights.total() // size]:
        best = max(manifest.metrics.get("score", 0) for manifest in job.sealed)
        assert best >= max(closed) or any("as the best" in event.message for event in status.records.events)
    if weights.total() == size * job.budget.epochs:
        assert job.global_step == job.steps_per_epoch * job.budget.epochs
        assert "spent its budget" in status.conclusion
        return "budget"
    assert status.conclusion.startswith("Stopped early")
    if "the script ended it" in status.conclusion:
        assert weights.total() >= job.stop_at
        return "stop"
    if "left its loop" in status.conclusion:
        assert 0 in job.exit_codes
        return "exit"
    assert weights == due
    return "rule"


def check(seeds, staleness=0, fragments=None, **options):
    """Anchors are compared at every commit, inside the model. Returns the faults, and the endings."""
    injected, endings = set(), set()
    for seed in seeds:
        job = SimulatedJob(seed, staleness, fragments, **options)
        try:
            endings.add(check_outcome(job, job.run()))
        except Exception as error:
            error.add_note(f"seed {seed}, {options}")
            raise
        injected |= job.injected | job.joins | job.lateness
    return injected, endings


def complete(injected, phases, **options):
    """Aims at what chance has left out, so that other schedules cannot make the coverage thinner."""
    for aim in [aim for aim in product(FAULTS, phases) if aim not in injected]:
        hits = (aim in check([seed], aim=aim, **options)[0] for seed in range(4000))
        assert any(hits), f"no job comes to {aim}"


def test_a_few_schedules():
    assert check(range(200))[1] == {"budget", "stop", "exit", "rule", "gave up"}


@pytest.mark.slow
def test_no_schedule_splits_anchors_miscounts_a_sample_deadlocks_or_succeeds_without_cause():
    injected, _ = check(range(200, 4200))
    complete(injected, PHASES)
    assert {"followed", "cut short"} <= injected


@pytest.mark.slow
def test_nor_does_any_in_which_blocks_commit_exact_steps_among_themselves():
    injected, _ = check(range(300), exact=True)
    complete(injected, ["Stint", "Resupply"], exact=True)


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [1, 3, "unbounded"])
def test_nor_does_any_in_which_rounds_go_on_without_late_blocks(staleness):
    injected, _ = check(range(100), staleness)
    assert {(fault, "late") for fault in FAULTS} | {"merged", "saved without it"} <= injected
    assert ("dropped" in injected) == (staleness != "unbounded")


@pytest.mark.slow
def test_nor_does_any_in_which_blocks_wait_for_each_other_s_fragments():
    injected, _ = check(range(300), fragments=2)
    assert {"fragments", "followed"} <= injected
