"""The order in which one tenant's requests are served."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from shoal.schedulers.snapshot import Job

Request = TypeVar("Request")

Entry = tuple[int, tuple[float, ...], int, Request]
"""A request's tier, its rank, the index of its job, and the request."""

_Turn = tuple[int, int, float, tuple[float, ...], int]
"""Of a user's first request: its tier, −priority, the user's share, its rank, and the index of its job."""


class Queue(Generic[Request]):
    """Requests by tier, then by rank. `requests[0]` is the one to serve; if there is none, all are done."""

    shared = False  # Whether several users take turns.

    def __init__(self) -> None:
        self.requests: list[Entry[Request]] = []
        self.held_up = False

    def push(self, entry: Entry[Request]) -> None:
        heapq.heappush(self.requests, entry)

    def pop(self) -> None:
        heapq.heappop(self.requests)

    def next_turn(self) -> None:
        """Called once the queue is filled, and whenever its first request has been dealt with."""


class SharedQueue(Queue[Request]):
    """A heap for each user. Within a tier and a priority, it is the turn of the user with the least share.

    Only a request that the policy itself ranks higher passes a running job's minimum, so shares stop no job.
    The callbacks take a job's index: `share` gives its user's share with the job's next worker, and
    `lacks_minimum` says whether it is running and has not been granted any workers yet.
    """

    shared = True

    def __init__(
        self, jobs: Sequence[Job], share: Callable[[int], float], lacks_minimum: Callable[[int], bool]
    ) -> None:
        super().__init__()
        self._jobs, self._share, self._lacks_minimum = jobs, share, lacks_minimum
        self._by_user: dict[str, list[Entry[Request]]] = defaultdict(list)
        self._queued: set[int] = set()
        self._changed: set[str] = set()  # The users whose place in `_turns` is out of date.
        self._latest: dict[str, _Turn | None] = {}
        # Items of these two heaps that no longer apply are dropped when they reach the top.
        self._turns: list[_Turn] = []
        self._minimums: list[tuple[int, tuple[float, ...], int]] = []

    def push(self, entry: Entry[Request]) -> None:
        index = entry[2]
        heapq.heappush(self._by_user[self._jobs[index].user], entry)
        self._queued.add(index)
        self._changed.add(self._jobs[index].user)
        if self._lacks_minimum(index):
            heapq.heappush(self._minimums, entry[:3])

    def pop(self) -> None:
        self._queued.remove(heapq.heappop(self.requests)[2])

    def next_turn(self) -> None:
        for user in self._changed:
            self._latest[user] = None
            if requests := self._by_user[user]:
                tier, rank, index, _ = requests[0]
                self._latest[user] = turn = tier, -self._jobs[index].priority, self._share(index), rank, index
                heapq.heappush(self._turns, turn)
        while self._turns and self._turns[0] is not self._latest[self._jobs[self._turns[0][-1]].user]:
            heapq.heappop(self._turns)
        if not self._turns:
            return

        tier, _, _, rank, index = self._turns[0]
        minimum = self._first_minimum()
        if minimum and minimum < (tier, rank, index) and not self._lacks_minimum(index):
            index = minimum[2]
        user = self._jobs[index].user
        self.requests, self._changed = self._by_user[user], {user}

    def _first_minimum(self) -> tuple[int, tuple[float, ...], int] | None:
        while self._minimums:
            index = self._minimums[0][2]
            if index in self._queued and self._lacks_minimum(index):
                return self._minimums[0]
            heapq.heappop(self._minimums)
        return None
