from itertools import accumulate

import pytest

from benchmarks.elasticity.steps import (
    ROUND,
    Step,
    StepLog,
    distinct_samples,
    extra_memory_mb,
    pause_s,
    repeated_samples,
)


def timeline(node, stalls):
    """Steps of 0.1 s, with an average of 0.5 s in each round, and these stalls by step."""
    durations = [0.1 + 0.5 * (n % ROUND == 0) + stalls.get(n, 0) for n in range(80)]
    return [Step(at, node, 1, []) for at in accumulate(durations)]


@pytest.mark.parametrize(
    ("stalls", "expected_s"), [({}, 0), ({50: 0.2}, 0.2), ({50: 0.2, 53: 0.1}, 0.3), ({5: 3, 60: 2}, 2)]
)
def test_a_pause_is_the_worst_survivors_stall_beyond_a_normal_round(stalls, expected_s):
    steps = timeline("calm", {}) + timeline("stalled", stalls) + timeline("victim", {50: 99})
    event_at = timeline("stalled", stalls)[45].at

    assert pause_s(steps, {"calm", "stalled"}, event_at) == pytest.approx(expected_s, abs=1e-9)


@pytest.mark.parametrize(("survivors_mb", "newcomers_mb", "expected_mb"), [(130, 110, 30), (110, 150, 50)])
def test_extra_memory_is_the_highest_peak_beyond_a_workers_normal_rounds(
    survivors_mb, newcomers_mb, expected_mb
):
    steps = [Step(at, "old", 1, [], {0: 999, 45: survivors_mb}.get(at, 100)) for at in range(80)]
    steps += [Step(at, "new", 2, [], newcomers_mb if at == 50 else 100) for at in range(50, 80)]

    assert extra_memory_mb(steps, event_at=40) == expected_mb


def test_a_line_counts_once_it_is_whole(tmp_path):
    log = StepLog(tmp_path)
    line = '{"at": 1, "node": "a", "pid": 7, "samples": [3, 4]}\n'
    (tmp_path / "steps.jsonl").write_text(line + line[:20])
    assert len(log.read()) == 1

    (tmp_path / "steps.jsonl").write_text(line + line.replace("4]", "5]"))
    assert (distinct_samples(log.read()), repeated_samples(log.read())) == (3, 1)
