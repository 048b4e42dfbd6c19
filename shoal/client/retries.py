"""Decides which failed calls are repeated, and how soon."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from shoal.errors import TooMany, Unavailable

Result = TypeVar("Result")

_PAUSE_S = 0.5
_log = logging.getLogger(__name__)


class Unreachable(Unavailable):
    """No connection could be made, so the request was never sent."""


def retry(
    call: Callable[[], Result], on: type[TooMany | Unavailable], patience_s: float, has_answered: bool = False
) -> Result:
    """Repeats a call that fails with the error `on`, for up to `patience_s`.

    An unreachable server is waited for only if it `has_answered` before. Otherwise the URL is likely wrong.
    """
    deadline, has_warned = time.monotonic() + patience_s, False
    while True:
        try:
            return call()
        except on as error:
            pause_s = error.retry_after_s if isinstance(error, TooMany) else _PAUSE_S
            if time.monotonic() + pause_s > deadline or (isinstance(error, Unreachable) and not has_answered):
                raise
            if not has_warned:
                _log.warning("Trying again for up to %g s: %s", patience_s, error)
        has_answered = has_warned = True
        time.sleep(pause_s)
