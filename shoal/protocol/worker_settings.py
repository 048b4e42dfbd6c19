"""What a supervisor tells the command that it starts."""

import json
import os
from pathlib import Path

from pydantic import BaseModel, JsonValue

from shoal.protocol.version import PROTOCOL, ProtocolMismatch, describe_mismatch
from shoal.spec import Federated

VARIABLE = "SHOAL_WORKER"
"""Names a JSON file of `WorkerSettings`, readable by its owner alone."""

EXEC_VARIABLE = "SHOAL_EXEC"
"""Set in place of `VARIABLE` for a command of `shoal exec`, which runs beside a worker and is not one."""

PARAMS_READ = "params-read"
"""A file in `output_scratch`, which shows that the script has read its `params`."""

EXIT_CUT_OFF = 75
"""How a worker exits when it has lost its block or its coordinator, which is not the script's fault."""

GPU_UNUSABLE = "This worker cannot use its GPU"
"""How the error of a worker begins that was given a GPU which does not work."""

CANNOT_CONTINUE = "It cannot go on from the earlier job's checkpoint"
"""How the error of a job begins whose script does not fit the state that it has inherited."""


class WorkerSettings(BaseModel):
    protocol: int = PROTOCOL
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
    first_job: str | None = None
    """If the job continues others, the first of them. Its id seeds what the script leaves unseeded."""
    tenant: str = "default"
    first_workers: int = 1
    """The job's `workers.min` at its first start, by which a framework's own batch is multiplied."""
    elastic: bool = True
    sharded: bool = False
    federated: Federated | None = None
    site: str | None = None
    """In a federated job, the site whose data this worker's node holds."""
    output_scratch: Path | None = None
    """Where the record of what has been stored from `output_dir` is kept; by default, in its parent."""
    work_dir: Path | None = None
    """Where the command starts; by default, the parent of `output_dir`."""


def read_worker_settings() -> WorkerSettings | None:
    """This process's settings, or None if it was not started by Shoal."""
    if not (path := os.environ.get(VARIABLE)):
        return None
    fields = json.loads(Path(path).read_bytes())
    if (protocol := fields.get("protocol", 1)) != PROTOCOL:
        mismatch = describe_mismatch("This job's node", protocol)
        raise ProtocolMismatch(f"{mismatch} The script must import the Shoal that is installed on the node.")
    return WorkerSettings.model_validate(fields)


def refuse_to_train_beside_a_worker() -> None:
    """Such a script would train alone, and then write its results over the job's."""
    if os.environ.get(EXEC_VARIABLE):
        raise RuntimeError(
            "A script cannot train under `shoal exec JOB -- COMMAND`, in the folder of a running job. "
            "Submit it as a job of its own."
        )
