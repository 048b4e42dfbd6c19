"""A block as its coordinator knows it: its processes, how to reach them, and how each has ended."""

import re
import signal
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shoal.protocol.messages import Leave, Stop, ToWorker
from shoal.protocol.worker_settings import EXIT_CUT_OFF
from shoal.service.coordinator.control import Ending, HardwareFault
from shoal.service.coordinator.hardware import ABORTING, Symptom, silent_abort, symptom_in
from shoal.service.coordinator.supervision import Closing, Exited, Terminate, ToSupervisor

_FROM_OUTSIDE = {-signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP}
_SELF_EXIT_S = 5.0
"""How long a broken block's other commands may take to exit by themselves, and so to show the first cause."""
KILL_GRACE_S = 3.0
_TRACEBACK = "Traceback (most recent call last)"
_MOST_ERROR_CHARS = 16_000
_LAUNCHER_ERROR = re.compile(r"ChildFailedError|ProcessExitedException")
_CAUSED_BY_SIGTERM = re.compile(
    r"sigterm|terminat|signal|interrupt|exited unexpectedly|BrokenProcessPool|Connection (reset|closed)",
    re.IGNORECASE,
)
"""Errors that a script raises on SIGTERM, or on finding that the signal has ended its other processes."""

WorkerId = tuple[str, int]
"""A worker, by its block's name and its rank."""


class Site(NamedTuple):
    """Where a federated job's block is, and how many samples it has found there."""

    name: str
    size: int


@dataclass
class WorkerHandle:
    pid: int
    send: Callable[[ToWorker], None]
    hang_up: Callable[[], None]
    ready: bool = False
    exiting: Stop | None = None
    """The message that it sent when its script left the loop. It then waits for training to be wound up."""


@dataclass
class SupervisorHandle:
    pid: int
    send: Callable[[ToSupervisor], None]
    hang_up: Callable[[], None]
    heard_at: float
    started_at: float | None
    """None while it installs the job's requirements."""
    exit: Exited | None = None
    error: str | None = None
    outputs_stored: bool = True
    over: bool = False
    """Whether it has closed, or is presumed dead."""
    printed: deque[str] = field(default_factory=lambda: deque(maxlen=200))
    symptom: Symptom | None = None

    def note_closing(self, closing: Closing, *, has_gpus: bool, training: bool) -> None:
        self.over, self.error, self.outputs_stored = True, closing.error, closing.outputs_stored
        exit, printed = self.exit, list(self.printed)
        self.printed.clear()
        if exit is None or exit.code == 0 or (exit.code < 0 and exit.code != -signal.SIGABRT):
            return
        lines = (self.error or "").splitlines()
        # C++ prints its error first, and then more frames than the last lines hold.
        if exit.code < 0 and (starts := [at for at, line in enumerate(printed) if ABORTING in line]):
            lines = printed[starts[-1] :]
            self.error = "\n".join(lines)[:_MOST_ERROR_CHARS]
        by_launcher = _LAUNCHER_ERROR.search(self.error or "")
        symptom = symptom_in(printed if by_launcher else lines, has_gpus=has_gpus)
        if exit.code < 0 and (training or has_gpus):
            symptom = symptom or silent_abort(lines)
        # In these cases a failed collective is the consequence of something else.
        if symptom and (symptom.of == "device" or not (by_launcher or exit.code == EXIT_CUT_OFF)):
            self.symptom = symptom

    @property
    def clean(self) -> bool:
        """Whether nothing has gone wrong so far."""
        return not (self.exit.code or self.error) if self.exit else not self.over

    @property
    def failed_by_itself(self) -> bool:
        return self.exit is not None and not self.exit.terminated and self.exit.code not in (0, EXIT_CUT_OFF)

    @property
    def raised_own_error(self) -> bool:
        """Whether the command ended with a Python exception that SIGTERM does not explain."""
        error = self.error or ""
        raised = self.exit is not None and self.exit.code == 1 and _TRACEBACK in error
        said = [line for line in error.splitlines() if not line.startswith(" ")]
        return raised and not any(map(_CAUSED_BY_SIGTERM.search, said))


@dataclass(eq=False)
class BlockHandle:
    """A block leaves the job once, by `finish`, `dismiss` or `break_off`. It ends when its commands do."""

    name: str
    size: int
    workers: dict[int, WorkerHandle] = field(default_factory=dict)
    sharded: bool = False
    site: Site | None = None
    supervisors: dict[int, SupervisorHandle] = field(default_factory=dict)
    exits: list[int] = field(default_factory=list)
    """Ranks, in the order in which their commands ended."""
    retiring: str | None = None
    notice: str | None = None
    out: Literal["finishing", "dismissed", "broken"] | None = None
    """Why it will never train again."""
    reason: str = ""
    external_fault: bool = False
    """Whether something outside broke it. Errors that its workers then raise are not the script's fault."""
    found_fault: HardwareFault | None = None
    """A fault that was seen while its commands were running."""
    stopping: bool = False
    """Its script has no session, and has been told to stop by SIGTERM. Dying of that is finishing."""
    interrupted: bool = False
    """Its script has no session, and has been told by SIGTERM to save and go. No exit status then counts."""
    terminate_at: float | None = None
    cost_s: float | None = 0
    """How long the others waited in the round that it left. None until that round is over."""
    cost_samples: int = 0

    @property
    def replicas(self) -> list[range]:
        """The ranks that hold each of the block's copies of the model."""
        return [range(self.size)] if self.sharded else [range(rank, rank + 1) for rank in range(self.size)]

    @property
    def fault(self) -> HardwareFault | None:
        """Set if the block seems to have been lost to its hardware."""
        if self.found_fault or self.out == "dismissed":
            return self.found_fault
        collective = None
        for rank in self.exits:
            supervisor = self.supervisors[rank]
            if symptom := supervisor.symptom:
                # A collective may have failed for any of its ranks.
                blamed = rank if symptom.of == "device" else None
                fault = HardwareFault(blamed, f"worker {rank}: {symptom.line}", self._error_of(rank))
                if symptom.of == "device":
                    return fault
                collective = collective or fault
            elif supervisor.failed_by_itself:
                return None
        explained = self.external_fault or self.stopping or self._one_exited_cleanly
        return collective if self.ended and not explained else None

    @property
    def _one_exited_cleanly(self) -> bool:
        return any(one.exit == Exited(0, terminated=False) for one in self.supervisors.values())

    def _error_of(self, rank: int) -> str:
        supervisor = self.supervisors[rank]
        assert supervisor.exit is not None
        ending = f"Block {self.name}: {describe_exit(rank, supervisor.exit)}"
        return "\n\n".join(filter(None, [supervisor.error, ending]))

    @property
    def cause(self) -> str:
        if fault := self.fault:
            return fault.reason
        return self.reason or next((s.error for s in self.supervisors.values() if s.error), "")

    @property
    def entered_loop(self) -> bool:
        return sum(worker.ready for worker in self.workers.values()) == self.size

    @property
    def ready(self) -> bool:
        return self.out is None and self.entered_loop

    @property
    def ended(self) -> bool:
        return self.out is not None and all(supervisor.over for supervisor in self.supervisors.values())

    @property
    def was_stopped(self) -> bool:
        """Whether the signal came before its script had ended by itself."""
        return self.stopping and any(one.exit and one.exit.terminated for one in self.supervisors.values())

    def stop(self, grace_s: float) -> None:
        self.out, self.stopping = "finishing", True
        self.terminate(grace_s, spare_outputs=True)

    @property
    def outran_interruption(self) -> bool:
        """Whether its script succeeded by itself before the signal. A node under notice sends its own."""
        exits = [self.supervisors[rank].exit for rank in self.exits]
        unaided = exits == [Exited(0, terminated=False)] * self.size
        return self.interrupted and unaided and not (self.notice or self.external_fault)

    def interrupt(self, reason: str, grace_s: float) -> None:
        """A script whose node is going away has no time to finish a file first."""
        self.out, self.reason, self.retiring, self.interrupted = "dismissed", reason, reason, True
        self.terminate(grace_s, spare_outputs=self.notice is None, expects_save=True)

    def finish(self) -> None:
        """Notes that its scripts have only the code after the loop left to run."""
        self.out = "finishing"

    def dismiss(self, reason: str, grace_s: float = 0) -> None:
        """A script that is in its loop is asked to leave. Any other gets SIGTERM."""
        self.out, self.reason = "dismissed", reason
        if self.entered_loop:
            self.send(Leave())
        else:
            self.terminate(grace_s)
            self.cut_off()

    def break_off(self, reason: str, now: float, *, external_fault: bool) -> None:
        """Cuts the block off at once. `script_error` decides whose fault it was when it has ended."""
        if external_fault and not self.external_fault:
            self.external_fault, self.reason = True, reason
        if self.out is None:
            self.out, self.reason = "broken", self.reason or reason
            self.terminate_at = now + _SELF_EXIT_S
            self.cut_off()
        if self.external_fault:
            self.terminate(KILL_GRACE_S)

    def send(self, message: ToWorker) -> None:
        for worker in self.workers.values():
            worker.send(message)

    def cut_off(self) -> None:
        """Closes the workers' connections, which makes them exit."""
        for worker in self.workers.values():
            worker.hang_up()

    def terminate(self, grace_s: float, *, spare_outputs: bool = False, expects_save: bool = False) -> None:
        self.terminate_at = None
        for supervisor in self.supervisors.values():
            if supervisor.exit is None:
                supervisor.send(Terminate(grace_s, spare_outputs, expects_save))

    def note_exit(self, rank: int, exit: Exited) -> None:
        self.supervisors[rank].exit = exit
        self.exits.append(rank)
        if exit.code in _FROM_OUTSIDE and not (exit.terminated or exit.out_of_memory or self.external_fault):
            self.external_fault = True
            self.reason = describe_exit(rank, exit)

    def script_error(self) -> str | None:
        """The first error that is the script's own."""
        if self.external_fault or self.out == "dismissed" or self.fault:
            return None
        # A worker whose collective has failed may well exit before the one that caused it.
        for rank in sorted(self.exits, key=lambda rank: self.supervisors[rank].symptom is not None):
            supervisor = self.supervisors[rank]
            exit = supervisor.exit
            stopped = self.stopping and exit is not None and exit.terminated
            if stopped and not supervisor.raised_own_error:
                return None  # The other ranks may fail for want of this one.
            if exit and (stopped or not exit.terminated) and exit.code not in (0, EXIT_CUT_OFF):
                return self._error_of(rank)
        if self.out == "broken" and self.entered_loop and self._one_exited_cleanly:
            return f"Block {self.name}: a worker's command exited in the middle of training"
        return None

    def ending(self) -> Ending | None:
        """How the block ended, or how it is likely to end."""
        if self.out is None:
            return None
        if self.script_error():
            return "failed"
        if self.fault and not self.was_stopped:
            return "lost"
        if self.out == "dismissed":
            return "retired"
        if self.out == "finishing" and all(s.clean for s in self.supervisors.values()):
            return "finished"
        stored = all(supervisor.outputs_stored for supervisor in self.supervisors.values())
        if self.was_stopped and stored and not self.external_fault:
            return "finished"
        return "lost" if self.external_fault or self.ended else None


def describe_exit(rank: int, exit: Exited) -> str:
    if exit.out_of_memory:
        return f"worker {rank} was killed by the kernel, which was out of memory"
    if exit.code >= 0:
        return f"worker {rank} exited with status {exit.code}"
    name = next((known.name for known in signal.Signals if known == -exit.code), f"signal {-exit.code}")
    return f"worker {rank} was killed by {name}"
