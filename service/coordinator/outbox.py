"""Keeps a coordinator's logs, metrics and events until the control plane has acknowledged them."""

from collections import deque
from collections.abc import Callable
from itertools import islice

from shoal.service.coordinator.control import (
    Damaged,
    Event,
    LogLine,
    MetricPoint,
    Records,
    StepTiming,
    WorkerAnswer,
    WorkerUse,
)
from shoal.storage.checkpoints import Manifest

Clock = Callable[[], float]
Record = LogLine | MetricPoint | Event | StepTiming | Manifest | Damaged | WorkerUse | WorkerAnswer

_PAGE_RECORDS = 5000
_PAGE_CHARACTERS = 2 << 20
_MAX_LOG_CHARACTERS = 128 << 20
_LINE_OVERHEAD = 200
_MAX_RECORDS_BEFORE_USE = 100_000


def _weight(record: Record) -> int:
    if isinstance(record, WorkerAnswer):
        said = record.answered
        stacks = (sum(map(len, one.frames)) + _LINE_OVERHEAD * len(one.threads) for one in said.stacks)
        return len(said.stdout) + len(said.stderr) + sum(stacks)
    return len(record.text) + _LINE_OVERHEAD if isinstance(record, LogLine) else 0


class Outbox:
    """Records are numbered from 1. Only log lines and workers' use are dropped, when too much is waiting."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._records: deque[Record] = deque()
        self._acknowledged = 0
        self._log_characters = 0
        self._dropping = False

    def add(self, record: Record) -> None:
        self._records.append(record)
        self._log_characters += _weight(record)

    def log(self, block: str, rank: int, lines: list[str]) -> None:
        full = self._log_characters > _MAX_LOG_CHARACTERS
        if full:
            lines = (
                [] if self._dropping else ["[shoal] Output is being dropped: too much waits to be stored."]
            )
        self._dropping = full
        for text in lines:
            self.add(LogLine(self.clock(), block, rank, text))

    def add_use(self, use: WorkerUse) -> None:
        if len(self._records) < _MAX_RECORDS_BEFORE_USE:
            self.add(use)

    def after(self, acknowledged: int) -> Records:
        """Forgets the records up to that number, and gives a page of those that follow."""
        while self._acknowledged < acknowledged and self._records:
            self._log_characters -= _weight(self._records.popleft())
            self._acknowledged += 1
        page: list[Record] = []
        characters = 0
        for record in islice(self._records, _PAGE_RECORDS):
            page.append(record)
            characters += _weight(record)
            if characters > _PAGE_CHARACTERS:
                break
        return Records(
            through=self._acknowledged + len(page),
            more=len(page) < len(self._records),
            logs=[record for record in page if isinstance(record, LogLine)],
            metrics=[record for record in page if isinstance(record, MetricPoint)],
            events=[record for record in page if isinstance(record, Event)],
            timings=[record for record in page if isinstance(record, StepTiming)],
            checkpoints=[record for record in page if isinstance(record, Manifest)],
            damaged=[record for record in page if isinstance(record, Damaged)],
            use=[record for record in page if isinstance(record, WorkerUse)],
            answers=[record for record in page if isinstance(record, WorkerAnswer)],
        )
