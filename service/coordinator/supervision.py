"""What a supervisor and its job's coordinator say to each other.

A supervisor opens a `Channel` and sends `Supervising` once it has started the command. If the connection
ends, the attempt is over for it: it kills the command.
"""

from dataclasses import dataclass

HEARTBEAT_S = 0.5
INSTALL_FAILED = "The requirements could not be installed"
"""How the last line of `Closing.error` begins, if that is the cause."""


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


@dataclass(frozen=True)
class Terminate:
    """Send the command's processes SIGTERM, and SIGKILL after the grace period."""

    grace_s: float


FromSupervisor = Supervising | Started | Heartbeat | Printed | Noticed | Warned | Exited | Closing
