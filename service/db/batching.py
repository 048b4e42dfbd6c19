"""Lets requests that arrive together share one trip to the database, for little more than the cost of one."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Work = Callable[[list[Item]], Sequence[Result | Exception]]
"""Returns each item's outcome. An exception that it raises is the outcome of every item."""


class Batcher:
    """No item waits for others to arrive: a batch is whatever came while the previous one was running."""

    def __init__(self, name: str) -> None:
        self._waiting: deque[tuple[Any, Future[Any]]] = deque()
        self._thread = ThreadPoolExecutor(1, name)

    def add(self, item: Item, work: Work[Item, Result]) -> Future[Result]:
        """Queues an item. All callers of one batcher must give the same `work`."""
        future: Future[Result] = Future()
        self._waiting.append((item, future))
        self._thread.submit(self._run, work)
        return future

    def _run(self, work: Work[Item, Result]) -> None:
        taken = [self._waiting.popleft() for _ in range(len(self._waiting))]
        batch = [(item, future) for item, future in taken if future.set_running_or_notify_cancel()]
        try:
            outcomes = work([item for item, _ in batch]) if batch else []
        except Exception as error:
            outcomes = [error] * len(batch)
        for (_, future), outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
