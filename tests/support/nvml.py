"""A stand-in for NVIDIA's management library, for the real `pynvml` to load.

It has four GPUs, whose UUIDs are `GPU-0` and so on. What each does is read from a file at every call.
"""

import subprocess

CRASH = -2
"""A percentage at which the library ends its caller."""

_SOURCE = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
enum { OK, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7 };
typedef unsigned long long u64;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory;
typedef struct { unsigned pid; u64 memory; unsigned instances[2]; } Process;
typedef struct { unsigned pid; u64 at; unsigned busy, others[3]; } Sample;
typedef struct { int busy; u64 memory; unsigned count; Process processes[8]; Sample samples[8]; } Gpu;

static Gpu state(long handle) {
    Gpu gpu = {0};
    char path[4096];
    snprintf(path, sizeof path, FOLDER "/gpu-%ld", handle - 1);
    FILE *file = fopen(path, "r");
    if (!file) return gpu;
    fscanf(file, "%d %llu", &gpu.busy, &gpu.memory);
    for (Sample *one = gpu.samples; gpu.count < 8; one++, gpu.count++) {
        if (fscanf(file, "%u %u %llu", &one->pid, &one->busy, &gpu.processes[gpu.count].memory) != 3) break;
        gpu.processes[gpu.count].pid = one->pid;
    }
    fclose(file);
    if (gpu.busy == -2) _Exit(1);
    return gpu;
}
int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
    *handle = index + 1;
    return index < 4 ? OK : INVALID;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
    return strncmp(uuid, "GPU-", 4) ? NOT_FOUND : nvmlDeviceGetHandleByIndex_v2(atoi(uuid + 4), handle);
}
int nvmlDeviceGetUtilizationRates(long handle, unsigned *rates) {
    rates[0] = state(handle).busy;
    return (int)rates[0] < 0 ? NOT_SUPPORTED : OK;
}
int nvmlDeviceGetMemoryInfo_v2(long handle, Memory *memory) {
    memory->used = state(handle).memory;
    return OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, Process *processes) {
    Gpu gpu = state(handle);
    *count = gpu.count;
    if (processes) memcpy(processes, gpu.processes, gpu.count * sizeof *processes);
    return gpu.count && !processes ? TOO_SMALL : OK;
}
int nvmlDeviceGetProcessUtilization(long handle, Sample *samples, unsigned *count, u64 since) {
    Gpu gpu = state(handle);
    if (!gpu.busy) return NOT_FOUND;
    *count = gpu.count;
    if (samples) memcpy(samples, gpu.samples, gpu.count * sizeof *samples);
    return samples ? OK : TOO_SMALL;
}
"""


class Nvml:
    def __init__(self, folder):
        self.folder = folder
        self.library = folder / "libnvidia-ml.so.1"
        compiler = ["cc", "-shared", "-fPIC", f'-DFOLDER="{folder}"', "-x", "c", "-", "-o", self.library]
        subprocess.run(compiler, input=_SOURCE, text=True, check=True)

    def set(self, index, percent, memory, processes=()):
        """`percent` is None where it is not supported. A process is its id, its percent and its memory."""
        numbers = [-1 if percent is None else percent, memory, *(n for one in processes for n in one)]
        (self.folder / "next").write_text(" ".join(map(str, numbers)))
        (self.folder / "next").rename(self.folder / f"gpu-{index}")
