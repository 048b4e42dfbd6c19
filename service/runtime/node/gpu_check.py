"""Asks NVIDIA's driver whether a worker's GPUs work, since most scripts take the CPU if they do not.

The question is put by a program of its own, which is this file: a broken driver may hang or crash its caller.
"""

import ctypes
import os
import subprocess
import sys
from functools import cache

_PATIENCE_S = 120


@cache
def check_gpus(devices: tuple[str, ...]) -> None:
    """Raises `OSError` if one cannot be used. Those that have passed are not asked about again."""
    from shoal.protocol.worker_settings import GPU_UNUSABLE

    if not devices:
        return
    program = [sys.executable, "-I", __file__, str(len(devices))]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(devices)}
    asking = subprocess.Popen(program, env=env, stdout=subprocess.PIPE, text=True)
    try:
        problem = asking.communicate(timeout=_PATIENCE_S)[0].strip()
    except subprocess.TimeoutExpired:
        asking.kill()  # It is not waited for: a process that is stuck in the driver may never end.
        problem = f"the driver did not answer in {_PATIENCE_S} s"
    if problem or asking.returncode:
        raise OSError(f"{GPU_UNUSABLE}: {problem or 'the driver crashed'}")


def _problem(expected: int) -> str:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        # Without this device the node's GPUs are another maker's.
        return str(error) if os.path.exists("/dev/nvidiactl") else ""
    count, name = ctypes.c_int(), ctypes.c_char_p()
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        driver.cuGetErrorName(status, ctypes.byref(name))
        return f"the driver says {name.value.decode() if name.value else status}"
    return f"the driver finds {count.value} of its {expected}" if count.value < expected else ""


if __name__ == "__main__":
    print(_problem(int(sys.argv[1])))
