"""What the REST API takes and returns for looking inside a running job."""

import re
from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, field_validator
from pydantic_core import PydanticCustomError

from shoal.spec_fields import Section
from shoal.wire import Reply

MAX_EXEC_OUTPUT_BYTES = 4_000_000
MAX_EXEC_COMMAND_BYTES = 64_000
MAX_EXEC_S = 3600
DEFAULT_EXEC_S = 600


def _checked_worker(name: str) -> str:
    if not re.fullmatch(r"b[0-9]{1,18}(/[0-9]{1,6})?", name):
        raise PydanticCustomError("worker", "give a block such as b3, or a worker such as b3/0")
    return name


WorkerName = Annotated[
    str,
    AfterValidator(_checked_worker),
    Field(description="A block such as `b3`, or a worker such as `b3/0`."),
]


class WorkerUse(Reply):
    """What all the processes of one worker used, in the `seconds` before `at`."""

    id: int = Field(description="Pass it as `cursor` to get the later items.")
    at: datetime
    seconds: float
    block: str
    rank: int
    host: str | None
    cpus: float = Field(description="How many cores were busy, on average.")
    memory_bytes: int = Field(description="The most that was measured. A shared page counts once.")
    gpu_busy: float | None = Field(description="From 0 to 1: the mean over the worker's own GPUs.")
    gpu_memory_bytes: int | None = Field(description="The most that was measured, summed over those GPUs.")
    gpu_with_others: bool = Field(description="The GPU's figures include other jobs that share it.")


class NewStacks(Section):
    """Whose stacks to read. By default, every worker's."""

    worker: WorkerName | None = None


class Thread(Reply):
    """A thread of one of a worker's processes."""

    worker: str
    host: str | None
    pid: int
    process: str = Field(description="Its process's name, such as `python` or `pt_data_worker`.")
    name: str
    active: bool = Field(description="Whether it was running, and not waiting.")


class Stack(Reply):
    """A Python stack, and all the threads that have it."""

    frames: list[str] = Field(description="Each is `FUNCTION (FILE:LINE)`. The innermost comes last.")
    threads: list[Thread]


class Stacks(Reply):
    """A request for stacks. Its `stacks` and `problems` are empty until it is `done`."""

    id: int
    at: datetime
    done: bool
    stacks: list[Stack] = Field([], description="Main threads come first, and then the rarest stacks.")
    problems: dict[str, list[str]] = Field({}, description="Why stacks are missing, and on which workers.")


class NewExec(Section):
    """A command to run beside one of a job's workers."""

    command: list[str] = Field(min_length=1, description="A program and its arguments. No shell reads them.")
    worker: WorkerName | None = Field(None, description="By default the job's first, or the block's.")
    time_limit_s: float = Field(DEFAULT_EXEC_S, gt=0, le=MAX_EXEC_S)
    gpus: bool = Field(False, description="Let it use the worker's GPUs, whose memory training may need.")

    @field_validator("command")
    @classmethod
    def _can_be_run(cls, command: list[str]) -> list[str]:
        if not command[0]:
            raise ValueError("the program's name is empty")
        if any("\0" in word for word in command):
            raise ValueError("an argument cannot hold a NUL character")
        try:
            size = len(" ".join(command).encode())
        except UnicodeEncodeError:
            raise ValueError("an argument is not UTF-8 text") from None
        if size > MAX_EXEC_COMMAND_BYTES:
            raise ValueError(f"it is longer than {MAX_EXEC_COMMAND_BYTES:,} bytes")
        return command


class Printed(Reply):
    """A piece of a command's output."""

    stream: Literal["stdout", "stderr"]
    text: str


class Exec(Reply):
    """A command beside a worker, and a part of its output."""

    id: int
    worker: str
    host: str | None
    output: list[Printed] = Field([], description="What it has printed since the cursor.")
    cursor: str = Field("0", description="Pass it as `cursor` to get the output that follows.")
    done: bool = Field(False, description="The command is over, and no output follows.")
    exit_status: int | None = Field(None, description="Null unless it has ended by itself.")
    problem: str | None = Field(None, description="Why it did not start, or did not run to its own end.")
