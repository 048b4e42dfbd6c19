"""A search's driver, as the server sees it: a child process at the far end of a pipe."""

import threading
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from queue import SimpleQueue

from shoal.service.runtime.node.environment import without_credentials
from shoal.service.runtime.processes import ChildProcess
from shoal.service.tuning.protocol import Decisions, SearchUpdate


class DriverProcess:
    """A `SearchDriver`. It ends with the server. `wake` is called when there are new decisions."""

    def __init__(self, search_id: str, log: Path, wake: Callable[[], None]) -> None:
        self._decisions = Decisions()
        self._updates: SimpleQueue[SearchUpdate | None] = SimpleQueue()
        # The driver needs no cluster. By default, a call that does need one would start a new cluster.
        env = without_credentials() | {"RAY_ENABLE_AUTO_CONNECT": "0"}
        self._child = ChildProcess("shoal.service.tuning.driver", env, log)
        threading.Thread(target=self._exchange, args=[wake], name=f"search-{search_id}", daemon=True).start()

    def update(self, update: SearchUpdate) -> None:
        self._updates.put(update)

    def decisions(self) -> Decisions | None:
        return self._decisions if self._child.process.poll() is None else None

    def close(self) -> None:
        self._updates.put(None)
        self._child.process.kill()

    def _exchange(self, wake: Callable[[], None]) -> None:
        """Sends each update in turn, and adds the driver's reply to its earlier decisions."""
        with closing(self._child), suppress(OSError, EOFError):
            while update := self._updates.get():
                self._child.connection.send(update)
                old, new = self._decisions, self._child.connection.recv()
                if new != Decisions():
                    # The object is replaced whole, because the reconciler may be reading it.
                    self._decisions = Decisions(
                        old.proposals | new.proposals, old.stops | new.stops, old.passed | new.passed
                    )
                    wake()
