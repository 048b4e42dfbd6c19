"""Runs an example's own script as a forked job's worker."""

import runpy
import sys
from pathlib import Path

from shoal.trainers import Loop

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, gate):
    """Returns the script's variables. It waits at the gate before each `loop.step`."""
    step = Loop.step

    def gated_step(loop, *arguments, **options):
        gate.wait(loop)
        step(loop, *arguments, **options)

    Loop.step = gated_step
    sys.path.insert(0, str(EXAMPLES / name))
    return runpy.run_path(str(EXAMPLES / name / "train.py"), run_name="__main__")
