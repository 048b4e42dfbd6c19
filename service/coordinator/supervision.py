"""What a supervisor and its job's coordinator say to each other.

A supervisor opens a `Channel` and sends `Supervising` once it has started the command. If the connection
ends, the attempt is over for it: it kills the command.
"""

from dataclasses import dataclass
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


FromSupervisor = Supervising | Started | Heartbeat | Printed | Reported | Noticed | Warned | Exited | Closing
