"""Outside `runtime/`, whose fixtures need packages that `make gpu` does not."""

import ctypes
import os

import pynvml
import pytest
import torch

from shoal.service.coordinator.supervision import GpuUse
from shoal.service.runtime.node.gpu_use import open_gpus
from tests.support.nvml import Nvml
from tests.support.processes import wait_until


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    nvml = Nvml(tmp_path)
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(nvml.library))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return nvml


def measure(gpu, *pids):
    gpu.sample()
    return gpu.read(pids)


@pytest.mark.slow
def test_a_workers_own_gpus_are_read_by_index_or_uuid_and_their_samples_averaged(nvml):
    for index in range(4):
        nvml.set(index, 10 * index, 1000 * index)
    third, first = open_gpus(["3", "GPU-1"], shared=False)
    assert [measure(third), measure(first)] == [GpuUse(0.3, 3000), GpuUse(0.1, 1000)]
    third.sample()
    nvml.set(3, 70, 5000)
    assert measure(third) == GpuUse(0.5, 5000)
    nvml.set(3, None, 5000)  # As under MIG.
    assert measure(third) == GpuUse(None, 5000)
    assert open_gpus(["another maker's"], shared=False) == []


@pytest.mark.slow
def test_on_a_shared_gpu_only_the_workers_processes_count_or_else_that_is_said(nvml):
    (gpu,) = open_gpus(["0"], shared=True)
    nvml.set(0, 95, 9000, [(11, 20, 1000), (12, 5, 500), (99, 70, 7000)])
    assert measure(gpu, 10, 11, 12) == GpuUse(0.25, 1500)
    assert measure(gpu, 1, 2) == GpuUse(0.95, 9000, with_others=True)
    nvml.set(0, 0, 9000, [(11, 0, 1000), (99, 0, 7000)])
    assert measure(gpu, 11) == GpuUse(0, 1000)


def test_a_node_without_the_library_has_no_gpus_to_read(monkeypatch, capsys):
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "CDLL", lambda name: ctypes.CDLL(f"/absent/{name}"))
    assert open_gpus(["0"], shared=False) == []
    assert capsys.readouterr() == ("", "")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("shared", [False, True])
def test_a_real_gpu_is_seen_to_work_and_to_hold_memory(shared):
    device = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    (gpu,) = open_gpus([device], shared=shared)
    matrix = torch.ones(8192, 8192, device="cuda")

    def is_seen():
        for _ in range(20):
            (matrix @ matrix).sum().item()
        use = measure(gpu, os.getpid())
        return use.busy > 0.05 and use.memory_bytes >= matrix.nbytes

    wait_until(is_seen, 60)
