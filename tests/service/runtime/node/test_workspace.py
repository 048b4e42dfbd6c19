"""What a real supervisor keeps of a command's working folder."""

import pytest

from shoal.service.coordinator.supervision import Warned
from shoal.service.runtime.interface import BlockOrder, WorkerShape
from shoal.storage.stores import output_prefix
from tests.support.process_runtime import ProcessBlock

pytestmark = pytest.mark.slow

SCRIPT = """
import os, pathlib, sys
from shoal.storage.output_folder import keep_output

if os.path.exists("logs/a"):
    sys.exit(print(*(pathlib.Path(name).read_text() for name in ("out/model", "logs/a"))))
os.makedirs("out")
os.chdir("out")
keep_output("../logs")
os.makedirs("../logs")
for name, text in {"model": "weights", "../logs/a": "lines", "../lost.pt": "x" * 2_000_000}.items():
    pathlib.Path(name).write_text(text)
"""


def test_named_and_added_folders_come_back_at_the_next_start_and_lost_files_are_named(coordinator):
    block, calls = ProcessBlock(BlockOrder("block", ["a"], WorkerShape(1, 0, 0))), []
    spec = {"outputs": "out/", "elastic": False}
    try:
        for _ in range(2):
            block.assign(coordinator.assignment("python t.py", {"t.py": SCRIPT}, **spec))
            calls.append(coordinator.answer().finish())
    finally:
        block.kill()
    assert coordinator.storage.sizes(output_prefix("job")) == {"out/model": 7, "logs/a": 5}
    assert calls[1].lines == ["weights lines"]
    (warning,) = [one.message for call in calls for one in call.heard if isinstance(one, Warned)]
    assert "lost.pt (2 MB)" in warning
    assert warning.endswith("outputs: [out/, lost.pt]")


def test_a_kept_path_that_a_successful_script_never_made_is_named(coordinator):
    block, warnings = ProcessBlock(BlockOrder("block", ["a"], WorkerShape(1, 0, 0))), []
    try:
        for command in ("touch a.pt b.pt", "false"):
            block.assign(coordinator.assignment(command, {}, outputs=["a.pt", "bb.pt"], elastic=False))
            warnings += [
                one.message for one in coordinator.answer().finish().heard if isinstance(one, Warned)
            ]
    finally:
        block.kill()
    (warning,) = warnings
    assert warning.startswith("`outputs` names 'bb.pt', but the script left no such file")
