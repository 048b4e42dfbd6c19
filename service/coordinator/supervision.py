"""What a supervisor and its job's coordinator say to each other.

A supervisor opens a `Channel` and sends `Supervising` once it has started the command. If the connection
ends, the attempt is over for it: it kills the command.
"""

from dataclasses import dataclass, field
from typing import Literal

HEARTBEAT_S = 0.5
INSTALL_FAILED = "The requirements could not be installed"
"""How the last line of `Closing.error` begins, if that is the cause."""
INPUT_UNUSABLE = "Its inputs could not be provided"
"""Likewise."""


@dataclass(frozen=True)
class Supervising:
    secret: str
    block: str
    rank: int
    size: int
    pid: int
    installing: bool = False
    """The process installs the job's requirements. If it succeeds, `Started` follows."""


@dataclass(frozen=True)
class Started:
    pid: int


@dataclass(frozen=True)
class Heartbeat:
    """Sent every `HEARTBEAT_S` until `Closing`, except while the command is stopped by a signal."""


@dataclass(frozen=True)
class Printed:
    lines: list[str]


@dataclass(frozen=True)
class ScriptReport:
    """Values from a call of `shoal.report` or from a TensorBoard event, within the supervisor's limits."""

    writer: str
    """Tells apart the command's threads and event files."""
    origin: Literal["step", "count", "tensorboard"]
    """With `count`, the script gave no step, and `step` numbers the name's values."""
    step: int
    values: dict[str, float]
    total_steps: int | None = None


@dataclass(frozen=True)
class Reported:
    """The last of these may follow `Exited`."""

    reports: list[ScriptReport]


@dataclass(frozen=True)
class GpuUse:
    """What one of a worker's GPUs did. A figure is None if the driver does not give it."""

    busy: float | None
    """The share of the time in which a kernel ran, from 0 to 1."""
    memory_bytes: int | None
    with_others: bool = False
    """The GPU is shared, and the driver does not tell this worker's part from the other jobs'."""


@dataclass(frozen=True)
class Used:
    """What the command's processes used in the last `seconds`."""

    seconds: float
    cpus: float
    memory_bytes: int
    gpus: list[GpuUse]


@dataclass(frozen=True)
class Thread:
    pid: int
    process: str
    name: str
    active: bool


@dataclass(frozen=True)
class Stack:
    frames: list[str]
    """The innermost comes last, as in a traceback."""
    threads: list[Thread]


@dataclass(frozen=True)
class Answered:
    """A part of the answer to `Inspect`. The first is empty, and only says that the work has begun."""

    inspection: int
    stdout: str = ""
    stderr: str = ""
    stacks: list[Stack] = field(default_factory=list)
    last: bool = False
    exit_status: int | None = None
    problem: str | None = None
    """Why the command did not run to its own end, or why some stacks are missing."""


@dataclass(frozen=True)
class Noticed:
    """The block's node will be taken away in `seconds_left`."""

    reason: str
    seconds_left: float


@dataclass(frozen=True)
class Warned:
    """Something that the job's owner should know, for the job's events."""

    message: str


@dataclass(frozen=True)
class Exited:
    """Sent the moment the command ends, because the survivors may be waiting to hear of it."""

    code: int
    """The exit status, or minus the signal that ended it."""
    terminated: bool
    """Whether the supervisor had signalled it, on `Terminate`."""
    out_of_memory: bool = False


@dataclass(frozen=True)
class Closing:
    """The last message, after all output has been sent and the output folder has been stored."""

    error: str | None = None
    """A failed command's last traceback or lines; or why it could not be started, or its files stored."""
    outputs_stored: bool = True


@dataclass(frozen=True)
class Terminate:
    """Send the command's processes SIGTERM, and SIGKILL after the grace period."""

    grace_s: float
    spare_outputs: bool = False
    """First let the command finish any output file that it is in the middle of, for another such period."""
    expects_save: bool = False
    """The script's work is cut short, and the job is warned if it then saves nothing."""


@dataclass(frozen=True)
class Inspect:
    """Run a user's command beside the job's, or without one, read the stacks of the job's processes."""

    id: int
    command: list[str] | None
    time_limit_s: float
    gpus: bool = False
    """Whether the command may see the worker's GPUs."""


@dataclass(frozen=True)
class EndInspection:
    id: int


FromSupervisor = (
    Supervising
    | Started
    | Heartbeat
    | Printed
    | Reported
    | Used
    | Answered
    | Noticed
    | Warned
    | Exited
    | Closing
)
ToSupervisor = Terminate | Inspect | EndInspection
