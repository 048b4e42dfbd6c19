import json
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.service.runtime.node.log_lines import BAR_INTERVAL_S, MAX_LINE_CHARS, LineSplitter, error_in


def split(*chunks):
    splitter = LineSplitter()
    return [line for chunk in chunks for line in splitter.feed(chunk, 0)] + splitter.finish()


def test_any_bytes_become_storable_lines():
    assert split(b"a\r\n\n\xff\x00\x1b[31mred\x1b[0m\nend") == ["a", "", "\ufffd\ufffdred", "end"]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.text("aé水\r\n", max_size=6)), st.integers(1, 5))
def test_lines_do_not_depend_on_how_the_bytes_arrive(parts, size):
    data = "".join(parts).encode()
    assert split(*(data[start : start + size] for start in range(0, len(data), size))) == split(data)


def test_a_long_line_is_cut_and_nothing_is_lost():
    splitter = LineSplitter()
    early = splitter.feed(b"x" * (3 * MAX_LINE_CHARS + 5), 0)
    assert [len(line) for line in early + splitter.finish()] == [MAX_LINE_CHARS] * 3 + [5]
    assert len(early) == 3


def test_a_progress_bar_gives_a_line_now_and_then():
    splitter = LineSplitter()
    lines = [line for n in range(26) for line in splitter.feed(b"\r%d%%" % n, n * BAR_INTERVAL_S / 10)]
    assert lines + splitter.feed(b"\n", 0) == ["10%", "20%", "25%"]


def test_the_error_is_the_last_traceback_with_its_causes():
    script = """
import traceback
try: int("handled")
except ValueError: traceback.print_exc()
try: {}["cause"]
except KeyError as error: raise RuntimeError("effect") from error
"""
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()
    error = error_in(lines, signalled=False)
    assert error.startswith("Traceback")
    assert error.endswith("RuntimeError: effect")
    assert "KeyError: 'cause'" in error
    assert "handled" not in error


def test_the_error_is_not_that_of_a_finaliser():
    script = "import atexit; atexit.register(lambda: 1 / 0); atexit.register(lambda: [][0]); {}['cause']"
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()
    assert error_in(lines, signalled=False).endswith("KeyError: 'cause'")


def test_without_a_traceback_the_error_is_the_last_lines():
    assert error_in([str(n) for n in range(99)], signalled=False).split() == [str(n) for n in range(79, 99)]


@pytest.mark.parametrize("size", [1, 7, 5000, 10**6])
def test_a_secret_is_masked_however_it_is_printed_and_cut(size):
    secret = 'hunter2/"é"\n  second-line'
    straddling = "." * (MAX_LINE_CHARS - 3) + secret.split()[0] + "." * 50
    printed = f"{secret}\n{[secret]}\n{json.dumps(secret)}\n{straddling}\n".encode()
    splitter = LineSplitter([secret])
    lines = [
        line
        for start in range(0, len(printed), size)
        for line in splitter.feed(printed[start : start + size], 0)
    ]
    assert lines[:2] == ["[secret]", "  [secret]"]
    assert not re.search("hunter|second", "".join(lines))
    assert "".join(lines[4:]).strip(".") == "[secret]"
