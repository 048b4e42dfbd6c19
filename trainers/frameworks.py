"""What `Loop` and the adapters for other frameworks all ask about their job and their worker."""

import os

import torch

from shoal.protocol.worker_settings import GPU_UNUSABLE, read_worker_settings


def first_workers() -> int:
    """The job's `workers.min` at its first start, which scaling the job does not change. Outside Shoal, 1."""
    settings = read_worker_settings()
    return settings.first_workers if settings else 1


def device() -> torch.device:
    """This worker's GPU, which becomes torch's current one, or else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    gpu = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(gpu)
    return gpu


def why_not_on_gpu() -> str:
    """For a worker that has a GPU and is about to train without it. Raises unless its script chose so."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "The script has chosen to train on the CPU, but the job holds GPUs. Set workers.gpus to 0."
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise RuntimeError(
            f"torch {torch.__version__} has no CUDA. Install one that has, or set workers.gpus to 0"
        )
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        raise RuntimeError(f"{GPU_UNUSABLE} with torch {torch.__version__}: {error}") from None
    raise RuntimeError(f"{GPU_UNUSABLE}: torch {torch.__version__} finds none")
