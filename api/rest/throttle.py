"""Holds each token to a rate of requests. The count is this replica's own, so that it costs no write."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable

from shoal.errors import TooMany

BURST_S = 2
"""A token that has been quiet may spend this many seconds' requests at once."""


class Throttle:
    """Each request puts its token further in debt, and time pays the debt off."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._paid_off_at: OrderedDict[str, float] = OrderedDict()
        """When each token's debt is paid off, the least recently used token first."""

    def admit(self, token_id: str, per_s: int) -> None:
        """Counts a request, or refuses it. A refusal is not counted."""
        with self._lock:
            now = self._clock()
            while self._paid_off_at and next(iter(self._paid_off_at.values())) <= now:
                self._paid_off_at.popitem(last=False)
            debt_s = max(self._paid_off_at.get(token_id, now) - now, 0) + 1 / per_s
            if debt_s > BURST_S:
                raise TooMany(f"This token may make {per_s:,} requests a second.")
            self._paid_off_at[token_id] = now + debt_s
            self._paid_off_at.move_to_end(token_id)
