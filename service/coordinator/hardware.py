"""Tells from a failed command's output whether its hardware may be to blame. Any script can print these."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from shoal.protocol.worker_settings import GPU_UNUSABLE

_SCRIPTS = re.compile(
    r"out of memory|OutOfMemoryError|ALLOC_FAILED|ALLOCATION_FAILED|device-side assert|Assertion `.*` failed"
    r"|CUDA error: (invalid (argument|configuration|device ordinal)|too many resources|initialization error)"
    r"|(stream is|during) captur|STATUS_(INVALID_VALUE|BAD_PARAM|NOT_SUPPORTED)"
    r"|ncclInvalid(Usage|Argument)|EADDRINUSE"
)
"""Errors that would be the same on any node."""
_DEVICE = re.compile(
    r"AcceleratorError:|CUDA (driver )?error:|Triton Error \[CUDA\]"
    r"|CUDA_ERROR_(ECC|LAUNCH_FAILED|NVLINK|HARDWARE)"
    r"|(CUBLAS|CUDNN)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|NOT_INITIALIZED|MAPPING_ERROR)"
    r"|ncclUnhandledCudaError|uncorrectable (ECC|NVLink)|fallen off the bus|GPU is lost"
)
_NO_GPU = re.compile(
    rf"{GPU_UNUSABLE}|No CUDA GPUs are available|Found no NVIDIA driver|driver on your system is too old"
    r"|CUDA unknown error|CUDA driver initialization failed|Unexpected error from cudaGetDeviceCount"
)
_COLLECTIVE = re.compile(
    r"nccl(System|Internal|Remote)Error|NCCL communicator was aborted|ProcessGroupNCCL's watchdog got stuck"
    r"|Watchdog caught collective|watchdog thread terminated with exception|Dist(Network|Store)Error"
    r"|[Gg]loo.*(Connection (closed|reset|refused)|Broken pipe|[Tt]imed out|(Read|Write) error)"
    r"|connectFullMesh failed"
)
_OWN_ABORT = re.compile(
    r"(free|malloc|realloc|munmap_chunk)\(\): |double free|corrupted (size|double-linked)|stack smashing"
    r"|Fatal Python error: (?!Aborted)|OMP: Error|LLVM ERROR|Check failed|panicked at"
)
"""What libraries print before they abort for a bug in the program."""
ABORTING = "terminate called"
"""How C++ begins to print the exception for which it aborts."""
_FALLS_BACK = "UserWarning: CUDA initialization: "
_RANK = re.compile(r"^\[rank\d+\]: ?")


@dataclass(frozen=True)
class Symptom:
    of: Literal["device", "collective"]
    """A collective fails on healthy workers too, when another has died or hangs."""
    line: str


def symptom_in(output: Iterable[str], *, has_gpus: bool) -> Symptom | None:
    """None if the error is the script's own."""
    lines = [_RANK.sub("", line).replace("  what():  ", "") for line in output]
    said = [line for line in lines if not line.startswith(" ")]  # A traceback quotes source code.
    if any(map(_SCRIPTS.search, said)):
        return None
    for line in said:
        if _DEVICE.search(line) or (has_gpus and _NO_GPU.search(line)):
            return Symptom("device", line[:500])
    return next((Symptom("collective", line[:500]) for line in said if _COLLECTIVE.search(line)), None)


def silent_abort(output: list[str]) -> Symptom | None:
    """For a command that SIGABRT has ended. Drivers and NCCL may abort without a word of why."""
    explained = any(ABORTING in line or _SCRIPTS.search(line) or _OWN_ABORT.search(line) for line in output)
    return None if explained else Symptom("device", "it was ended by SIGABRT, and gave no cause")


def fallback_in(output: Iterable[str]) -> str | None:
    """The reason in torch's warning that CUDA did not start, after which most scripts take the CPU."""
    reasons = (line.partition(_FALLS_BACK)[2] for line in output)
    return next((reason[:500] for reason in reasons if reason and _NO_GPU.search(reason)), None)
