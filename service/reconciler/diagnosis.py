"""Turns a script's error into a reason of one line, and the number of retries that it is worth."""

import re

from shoal.protocol.divergence import DIVERGED
from shoal.protocol.worker_settings import CANNOT_CONTINUE
from shoal.service.coordinator.plain_script.monitor import HUNG
from shoal.service.coordinator.supervision import INPUT_UNUSABLE, INSTALL_FAILED

_OUT_OF_MEMORY = re.compile(
    r"MemoryError|out of memory|DefaultCPUAllocator|Cannot allocate memory|is killed by signal: Killed"
)
_BCE_UNDER_AUTOCAST = (
    "BCELoss cannot run under autocast, which a Loop turns on by default on GPUs. "
    "Use BCEWithLogitsLoss, or give the Loop bf16=False."
)


def diagnose(error: str, retries: int) -> tuple[str, int]:
    """`error` holds the script's last output, an empty line, and how its worker ended."""
    output, _, ending = error.rpartition("\n\n")
    lines = (output or ending).strip().splitlines() or [""]
    # In a traceback the last line names the exception. CUDA follows it with advice.
    if lines[-1].startswith(INSTALL_FAILED):
        return lines[-1][:300], retries
    if lines[-1].startswith(INPUT_UNUSABLE):
        return lines[-1][:300], 0
    if error.startswith(DIVERGED):  # The same seeds would lead to the same place.
        return error, 0
    if error.startswith(CANNOT_CONTINUE):
        return error, 0
    if error.startswith(HUNG):
        return error, retries
    if any("are unsafe to autocast" in line for line in lines[-8:]):
        return _BCE_UNDER_AUTOCAST, 0
    if cause := next((line for line in (ending, *lines[:-7:-1]) if _OUT_OF_MEMORY.search(line)), None):
        advice = (
            "Lower the batch (with a Loop, `micro_batch`), or raise `workers.memory_gb` if it is not a GPU's."
        )
        if " allowed;" in cause:  # How torch mentions a limit on the process.
            advice = "Lower the batch (with a Loop, `micro_batch`), or raise `workers.gpus` if it is below 1."
        # A neighbour may have taken the memory, so there is one more try. A second would go the same way.
        return f"Out of memory. {advice} {cause[:300]}", min(retries, 1)
    return f"The script failed: {lines[-1][:300]}", retries
