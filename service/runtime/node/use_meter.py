"""Measures the CPU, memory and GPUs that all the processes of a job's command use."""

import threading
import time
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress

import psutil

from shoal.service.coordinator.supervision import Used
from shoal.service.runtime.node.environment import WorkerPlacement
from shoal.service.runtime.node.gpu_meter import GpuMeter
from shoal.service.runtime.node.process_tree import ProcessTree
from shoal.spec import JobSpec

_FIRST_REPORT_S = 1.0
_REPORT_S = 10.0
"""The time between reports doubles up to this, so that a short job has a curve too."""
_MEMORY_TIME_SHARE = 0.01
"""The kernel walks a process's page tables to measure it, so a very large one is measured less often."""


class UseMeter:
    """Reports from a thread of its own, until it is closed."""

    def __init__(
        self, command: ProcessTree, placement: WorkerPlacement, spec: JobSpec, send: Callable[[Used], None]
    ) -> None:
        self._command = command
        self._devices = placement.gpus[placement.rank]
        self._shares_gpu = spec.workers.shares_gpu
        self._send = send
        self._memory_bytes = 0
        self._memory_due_s = 0.0
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="use", daemon=True).start()

    def close(self) -> None:
        # The thread is not waited for, since a broken driver or a huge process can hold it up.
        self._closed.set()

    def _run(self) -> None:
        meter = closing(GpuMeter(self._devices, shared=self._shares_gpu)) if self._devices else nullcontext()
        since_s, cpu_before_s, wait_s = time.monotonic(), 0.0, _FIRST_REPORT_S
        with meter as gpus:
            while not self._closed.wait(wait_s):
                processes = self._command.processes()
                now_s, cpu_s = time.monotonic(), sum(map(_cpu_s, processes))
                # The total falls when an orphan ends, because none of these processes inherits its time.
                cpus = max(cpu_s - cpu_before_s, 0) / (now_s - since_s)
                on_gpus = gpus.read({process.pid for process in processes}) if gpus else []
                if memory_bytes := self._memory_of(processes):  # There is none once the command has ended.
                    self._send(Used(now_s - since_s, cpus, memory_bytes, on_gpus))
                since_s, cpu_before_s, wait_s = now_s, cpu_s, min(2 * wait_s, _REPORT_S)

    def _memory_of(self, processes: list[psutil.Process]) -> int:
        if time.monotonic() >= self._memory_due_s:
            before_s = time.thread_time()
            self._memory_bytes = sum(map(_memory_bytes, processes))
            self._memory_due_s = time.monotonic() + (time.thread_time() - before_s) / _MEMORY_TIME_SHARE
        return self._memory_bytes


def _cpu_s(process: psutil.Process) -> float:
    """With that of its children that have ended, however briefly they lived."""
    with suppress(psutil.Error):
        times = process.cpu_times()
        return times.user + times.system + times.children_user + times.children_system
    return 0


def _memory_bytes(process: psutil.Process) -> int:
    """Its proportional set size, which counts a page that loaders share with their parent just once."""
    with suppress(psutil.Error):
        with suppress(psutil.AccessDenied, AttributeError):  # Only Linux has it.
            return process.memory_full_info().pss
        return process.memory_info().rss
    return 0
