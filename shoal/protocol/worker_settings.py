"""What a supervisor tells the command that it starts."""

import os
from pathlib import Path

from pydantic import BaseModel, JsonValue

VARIABLE = "SHOAL_WORKER"
"""Names a JSON file of `WorkerSettings`, readable by its owner alone."""

EXIT_CUT_OFF = 75
"""How a worker exits when it has lost its block or its coordinator, which is not the script's fault."""


class WorkerSettings(BaseModel):
    job_id: str
    coordinator: str
    secret: str
    block: str
    rank: int
    size: int
    params: dict[str, JsonValue]
    storage: str
    output_dir: Path
    """This worker's own, or its node's if the job is not elastic. Its files are stored with the job."""
    block_dir: Path
    """Shared by the block's workers, who meet there, and empty at first."""
    hang_after_s: float
    start_from: tuple[str, str] | None = None
    """A job and its checkpoint, whose weights the model begins with."""
    elastic: bool = True
    output_scratch: Path | None = None
    """Where the record of what has been stored from `output_dir` is kept; by default, in its parent."""


def read_worker_settings() -> WorkerSettings | None:
    """This process's settings, or None if it was not started by Shoal."""
    path = os.environ.get(VARIABLE)
    return WorkerSettings.model_validate_json(Path(path).read_bytes()) if path else None
