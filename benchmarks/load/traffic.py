"""Sends HTTP requests at little cost in CPU, since it shares the cores with the server that it measures."""

import http.client
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

_IDLE_S = 2
"""A connection that has idled longer is not used again, as the server may be about to close it."""


class Api:
    """An HTTP client with a connection for each thread. Any reply but a success ends the benchmark."""

    def __init__(self, url: str, token: str = "") -> None:
        self._address = urlsplit(url).netloc
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self._local = threading.local()

    def get(self, path: str) -> bytes:
        return self._ask("GET", path, b"", {})

    def post(self, path: str, body: object = None, key: str | None = None) -> Any:
        headers = {"Idempotency-Key": key} if key else {}
        return json.loads(self._ask("POST", path, json.dumps(body).encode() if body else b"", headers))

    def _ask(self, method: str, path: str, body: bytes, headers: dict[str, str]) -> bytes:
        local = self._local
        if time.monotonic() > getattr(local, "fresh_until", 0):
            local.connection = http.client.HTTPConnection(self._address, timeout=60)
        local.connection.request(method, path, body or None, self._headers | headers)
        reply = local.connection.getresponse()
        content: bytes = reply.read()
        local.fresh_until = time.monotonic() + _IDLE_S
        if reply.status >= 300:
            raise RuntimeError(f"{method} {path} was answered with {reply.status}: {content[:300]!r}")
        return content


def max_rate(call: Callable[[int], object], count: int, clients: int) -> float:
    """Calls a second, when each client makes its next as soon as its last is answered."""
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(call, range(count)))
    return count / (time.perf_counter() - began)


def latencies_at_rates(seconds: float, *streams: tuple[Callable[[int], object], float]) -> list[list[float]]:
    """Makes each stream's calls at its rate, all at once, and gives their latencies in seconds.

    A latency runs from when the call was due, so a stall counts against every call that it holds up.
    """

    def timed(call: Callable[[int], object], number: int, due: float) -> float:
        call(number)
        return time.perf_counter() - due

    schedule = sorted(
        (number / per_s, index, number)
        for index, (_, per_s) in enumerate(streams)
        for number in range(round(seconds * per_s))
    )
    began, made = time.perf_counter(), []
    with ThreadPoolExecutor(16) as pool:
        for after_s, index, number in schedule:
            time.sleep(max(0, began + after_s - time.perf_counter()))
            made.append((index, pool.submit(timed, streams[index][0], number, began + after_s)))
    return [[call.result() for index, call in made if index == stream] for stream in range(len(streams))]
