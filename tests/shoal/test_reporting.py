"""`shoal.report`, read back as a supervisor reads it."""

import math
import subprocess
import sys
import textwrap
from contextlib import closing

import numpy as np
import pytest
import torch

import shoal
from shoal import reporting
from shoal.service.runtime.node import report_file
from shoal.service.runtime.node.report_file import ReportFile


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(reporting, "_sessions", {})  # Another test may have made a Loop in this thread.
    with closing(ReportFile(tmp_path)) as file:
        monkeypatch.setenv(reporting.VARIABLE, str(file.path))
        yield file


def read(file, warn=pytest.fail):
    return [(report.step, report.values) for report in file.read(warn)]


def run(script, *options):
    command = [sys.executable, *options, "-c", textwrap.dedent(script)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_it_imports_only_the_standard_library(file):
    script = """
        import sys
        before = set(sys.modules)
        import shoal
        shoal.report(step=100, val_loss=2.3)
        print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
    """
    assert run(script).split() == ["shoal"]
    assert read(file) == [(100, {"val_loss": 2.3})]


def test_outside_shoal_it_writes_nothing_but_still_checks(file, tmp_path, monkeypatch):
    monkeypatch.delenv(reporting.VARIABLE)
    monkeypatch.chdir(tmp_path)
    shoal.report(loss=1)
    assert (list(tmp_path.iterdir()), read(file)) == ([file.path], [])
    with pytest.raises(TypeError):
        shoal.report(loss=None)


def test_threads_of_forked_children_lose_and_mix_no_reports(file):
    run("""
        import os, threading, shoal
        def report(writer):
            for step in range(100):  # Each line is longer than a pipe or a buffer would take at once.
                shoal.report(step=step, **{str(name).zfill(200): writer for name in range(50)})
        shoal.report(step=0, **{"0".zfill(200): -1})
        for process in range(3):
            if os.fork() == 0:
                threads = [threading.Thread(target=report, args=[4 * process + one]) for one in range(4)]
                [thread.start() for thread in threads], [thread.join() for thread in threads]
                os._exit(0)
        [os.wait() for _ in range(3)]
    """)
    heard = sorted((*set(values.values()), step) for step, values in read(file))
    assert heard == [(-1, 0)] + [(writer, step) for writer in range(12) for step in range(100)]


def test_a_session_gets_its_own_threads_reports_but_not_a_forked_childs(file):
    script = """
        import os, shoal
        shoal.reporting.send_to_session(print)
        if os.fork() == 0:
            shoal.report(child=1)
            os._exit(0)
        os.wait()
        shoal.report(step=7, parent=2)
    """
    assert run(script, "-u") == "{'parent': 2.0}\n"
    assert read(file) == [(1, {"child": 1})]


def test_without_a_step_each_rank_counts_each_names_values(file, monkeypatch):
    for rank, name in ["0a", "0a", "1a", "0b"]:
        monkeypatch.setenv("RANK", rank)
        shoal.report(**{name: 0})
    assert [step for step, _ in read(file)] == [1, 2, 1, 1]


@pytest.mark.parametrize(
    "two", [2, 2.0, np.float16(2), np.array([[2]]), torch.tensor(2.0, requires_grad=True) * 1], ids=repr
)
def test_any_librarys_number_is_a_value_or_a_step(file, two):
    shoal.report(step=two, total_steps=two, **{"val/é": two})
    [report] = file.read(pytest.fail)
    assert (report.step, report.total_steps, report.values) == (2, 2, {"val/é": 2})


def test_values_that_are_not_finite_arrive(file):
    shoal.report(step=1, a=math.inf, b=-math.inf, c=math.nan)
    assert str(read(file)) == "[(1, {'a': inf, 'b': -inf, 'c': nan})]"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": None}, "'loss' must be one number, not None"),
        ({"loss": "high"}, "'loss' must be one number"),
        ({"loss": np.ones(2)}, "'loss' must be one number"),
        ({"loss": torch.ones(2)}, "'loss' must be one number"),
        ({"loss": 10**400}, "'loss' must be one number"),
        ({"a\nb": 1}, "printable characters"),
        ({"": 1}, "printable characters"),
        ({"x" * 201: 1}, "1 to 200"),
        (dict.fromkeys(map(str, range(1001)), 1), "at most 1000 metrics"),
        ({"step": -1}, "step must be a whole number from 0"),
        ({"step": 0.5}, "step must be a whole number"),
        ({"step": math.nan}, "step must be a whole number"),
        ({"step": 2**60}, "step must be a whole number"),
        ({"total_steps": 0}, "total_steps must be a whole number from 1"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_recorded(file, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        shoal.report(good=1, **arguments)
    assert read(file) == []


def test_a_file_that_cannot_be_written_does_not_end_training(file, tmp_path, monkeypatch):
    monkeypatch.setenv(reporting.VARIABLE, str(tmp_path / "gone" / "reports"))
    shoal.report(loss=1)
    assert read(file) == []


def test_half_a_line_waits_for_its_end_and_one_that_is_cut_short_costs_only_itself(file):
    shoal.report(step=1, loss=1)
    line = file.path.read_bytes()
    file.path.write_bytes(line[:20])
    assert read(file) == []
    file.path.write_bytes(line + line[:20])
    assert read(file) == [(1, {"loss": 1})]
    shoal.report(step=2, loss=2)
    warnings = []
    assert read(file, warnings.append) == [(2, {"loss": 2})]
    assert ["cut short" in warning for warning in warnings] == [True]


def test_a_reader_that_falls_behind_skips_to_the_latest_and_says_so(file, monkeypatch):
    monkeypatch.setattr(report_file, "MOST_UNREAD_BYTES", 1000)
    for step in range(100):
        shoal.report(step=step)
    warnings = []
    steps = [step for step, _ in read(file, warnings.append)]
    assert 0 < steps[0] < steps[-1] == 99
    assert "faster than its reports could be read" in warnings[0]
