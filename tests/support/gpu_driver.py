"""A stand-in for NVIDIA's driver. It has every GPU that it is asked for, except one called `broken`."""

import subprocess

_SOURCE = """
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return strcmp(getenv("CUDA_VISIBLE_DEVICES"), "broken") ? 0 : 100; }
int cuDeviceGetCount(int *count) {
    *count = strstr(getenv("CUDA_VISIBLE_DEVICES"), "broken") ? 1 : 8;
    return 0;
}
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_NO_DEVICE"; return 0; }
"""


def install(folder, monkeypatch):
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(compiler, input=_SOURCE, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=":")
