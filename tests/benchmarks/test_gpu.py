import subprocess
import sys
from pathlib import Path

import pytest

# A process that has asked CUDA anything cannot hand it to its forks, in which the benchmark measures.
TOY_RUN = """
import os, sys, torch
parent, count = os.getpid(), getattr(torch._C, "_cuda_getDeviceCount", int)
torch._C._cuda_getDeviceCount = lambda: count() if os.getpid() != parent else sys.exit("CUDA was started")
from benchmarks import gpu
gpu.main()
"""


@pytest.mark.slow
def test_the_gpu_benchmark_prints_its_table_at_toy_size():
    command = [sys.executable, "-c", TOY_RUN, "--toy", "--repeats", "1"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    rows = [line.split(" | ") for line in printed.splitlines() if line.startswith("| ")]
    assert [row[1] for row in rows] == ["loop", *["bare PyTorch", "exact", "local steps"] * 2]
    assert rows[1][3] == rows[4][3] == "100.0%"
