"""Brings shards from S3 into the node's cache, one by one and ahead of need."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from shoal.trainers.data.cache import cached_file
from shoal.trainers.data.streams.paths import is_on_s3, locate_on_s3, shard_name

_RETRY_AFTER_S = (0, 1, 2, 4, 8, 16)


class ShardFiles:
    def __init__(self, paths: list[Any]) -> None:
        self._paths = paths
        self._fetches: dict[int, threading.Thread] = {}

    def fetch_ahead(self, indices: Iterable[int]) -> None:
        """These are guesses, so the cache may evict them again, and a failure is ignored."""
        for index in indices:
            if is_on_s3(self._paths[index]) and not self.is_fetching(index):
                self._fetches = {other: one for other, one in self._fetches.items() if one.is_alive()}
                self._fetches[index] = threading.Thread(target=self._fetch, args=[index], name="fetch shard")
                self._fetches[index].start()

    def is_fetching(self, index: int) -> bool:
        return index in self._fetches and self._fetches[index].is_alive()

    @contextmanager
    def local(self, index: int) -> Iterator[Any]:
        """What `read` is given for this shard. A copy of one on S3 stays in the cache until the exit."""
        path = self._paths[index]
        with ExitStack() as in_use:
            yield self._fetch_now(path, in_use) if is_on_s3(path) else path

    def _fetch(self, index: int) -> None:
        with suppress(OSError, ValueError), cached_file(*locate_on_s3(self._paths[index])):
            pass

    def _fetch_now(self, url: str, in_use: ExitStack) -> str:
        pauses_s = iter(_RETRY_AFTER_S)
        while True:
            try:
                return str(in_use.enter_context(cached_file(*locate_on_s3(url))))
            except OSError as error:
                if isinstance(error, FileNotFoundError) or (pause_s := next(pauses_s, None)) is None:
                    raise type(error)(f"Fetching the shard {shard_name(url)} failed: {error}") from None
            # S3 may be away for a moment, or shards that are being fetched ahead may fill the cache.
            for fetch in self._fetches.values():
                fetch.join()
            time.sleep(pause_s)
