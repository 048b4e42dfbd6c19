"""Keeps a worker that has a part of a GPU to that part of its memory.

torch's allocator takes the limit from a variable. So it holds in any script, and does not start CUDA early.
"""

import re
from pathlib import Path

from shoal.service.runtime.node.scripts import UploadedCode
from shoal.spec import JobSpec

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
"""torch reads only the first of these that is set."""

_OPTION = "per_process_memory_fraction"
_OWN_LIMIT = re.compile(rf"{_OPTION}\s*:\s*(\d*\.?\d+)\s*(,|$)")


def with_memory_limit(env: dict[str, str], gpus: float) -> dict[str, str]:
    """The variables with the limit added. The allocator's other options are kept, and so is a lower limit."""
    if not 0 < gpus < 1:
        return env
    options = next((env[name] for name in _VARIABLES if name in env), "")
    limit = min([gpus, *(float(own[1]) for own in _OWN_LIMIT.finditer(options))])
    others = _OWN_LIMIT.sub("", options).strip(", ")
    return env | {_VARIABLES[0]: ",".join(filter(None, (others, f"{_OPTION}:{limit}")))}


def lost_limit_warning(spec: JobSpec, folder: Path) -> str | None:
    """Many scripts set the allocator's options themselves, which would replace the limit."""
    if not (spec.command and spec.workers.shares_gpu):
        return None
    scripts = UploadedCode(folder).scripts(spec.command, through_python=True, likeliest=True)
    texts = [spec.command, *(script.text for script in scripts)]
    if name := next((name for name in _VARIABLES if any(name in text for text in texts)), None):
        return (
            f"The script names {name}. Shoal sets {_VARIABLES[0]} to keep it to {spec.workers.gpus:g} of the "
            "GPU's memory, so if the script sets either, the limit or the script's options are lost. "
            "Give its options in the spec's `env`, where both hold."
        )
    return None
