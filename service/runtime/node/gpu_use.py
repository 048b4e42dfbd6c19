"""Reads what a worker's GPUs do, from NVIDIA's management library. It imports no server package."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any, TypeVar

import pynvml

from shoal.service.coordinator.supervision import GpuUse

_Figure = TypeVar("_Figure")


class Gpu:
    """The driver's utilisation covers a second at most, so `sample` often and `read` the mean."""

    def __init__(self, handle: Any, *, shared: bool) -> None:
        self._handle = handle
        self._shared = shared
        self._samples: list[float] = []
        self._read_at_us = time.time_ns() // 1000

    def sample(self) -> None:
        with suppress(pynvml.NVMLError):
            self._samples.append(pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu / 100)

    def read(self, pids: Collection[int]) -> GpuUse:
        """The use since the last call. Of a shared GPU it is that of these processes, where that is known."""
        samples, self._samples = self._samples, []
        since_us, self._read_at_us = self._read_at_us, time.time_ns() // 1000
        if self._shared and (own := _if_given(lambda: self._use_by(pids, since_us))):
            return own
        # The first version of the call counts what the driver reserves as used.
        memory = _if_given(lambda: pynvml.nvmlDeviceGetMemoryInfo(self._handle, pynvml.nvmlMemory_v2).used)
        return GpuUse(fmean(samples) if samples else None, memory, with_others=self._shared)

    def _use_by(self, pids: Collection[int], since_us: int) -> GpuUse | None:
        """None if the driver lists none of them. In a container it may give the host's ids for them."""
        own = [one for one in pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle) if one.pid in pids]
        if not own:
            return None
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self._handle, since_us)
        except pynvml.NVMLError_NotFound:  # No process has run a kernel since then.
            samples = []
        percent = sum(fmean([one.smUtil for one in samples if one.pid == each.pid] or [0]) for each in own)
        return GpuUse(min(percent / 100, 1), sum(each.usedGpuMemory or 0 for each in own))


def open_gpus(devices: Sequence[str], *, shared: bool) -> list[Gpu]:
    """`devices` are entries of `CUDA_VISIBLE_DEVICES`, which NVML itself ignores: indices or UUIDs.

    A node without NVIDIA's driver has none.
    """
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return [Gpu(_handle(device), shared=shared) for device in devices]
    return []


def _handle(device: str) -> Any:
    if device.isdecimal():
        return pynvml.nvmlDeviceGetHandleByIndex(int(device))
    return pynvml.nvmlDeviceGetHandleByUUID(device)


def _if_given(ask: Callable[[], _Figure]) -> _Figure | None:
    try:
        return ask()
    except pynvml.NVMLError:
        return None
