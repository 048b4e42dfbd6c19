"""What `Loop` and the adapters for other frameworks all ask about their job and their worker."""

import os

import torch

from shoal.protocol.worker_settings import read_worker_settings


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
