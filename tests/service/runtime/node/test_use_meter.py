import os
import subprocess
from contextlib import closing
from queue import SimpleQueue

import psutil
import pytest

from shoal.service.coordinator.supervision import GpuUse
from shoal.service.runtime.node.environment import WorkerPlacement
from shoal.service.runtime.node.process_tree import ProcessTree
from shoal.service.runtime.node.use_meter import UseMeter
from shoal.spec import JobSpec
from tests.support.nvml import CRASH, Nvml
from tests.support.processes import wait_until


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["hangs", "crashes"])
def test_a_broken_driver_costs_only_the_figures_of_the_gpus(tmp_path, monkeypatch, fault):
    nvml = Nvml(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr("shoal.service.runtime.node.gpu_meter._PATIENCE_S", 0.1)
    monkeypatch.setattr("shoal.service.runtime.node.use_meter._FIRST_REPORT_S", 0.1)
    monkeypatch.setattr("shoal.service.runtime.node.use_meter._REPORT_S", 0.1)
    placement, reports = WorkerPlacement(0, ["node"], 1, [["0"]], "", tmp_path), SimpleQueue()
    nvml.set(0, 50, 1000)
    earlier = set(psutil.Process().children())
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as command,
        closing(UseMeter(ProcessTree(command.pid), placement, JobSpec(command="cat"), reports.put)),
    ):
        wait_until(lambda: reports.get(timeout=60).gpus == [GpuUse(0.5, 1000)])
        if fault == "hangs":
            os.mkfifo(tmp_path / "unwritten")
            (tmp_path / "unwritten").rename(tmp_path / "gpu-0")
        else:
            nvml.set(0, CRASH, 0)
        wait_until(lambda: reports.get(timeout=60).gpus == [GpuUse(None, None)])
        assert all(reports.get(timeout=60).memory_bytes for _ in range(3))
    wait_until(lambda: set(psutil.Process().children()) <= earlier)
