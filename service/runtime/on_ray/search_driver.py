"""A search's driver, as the server sees it: a child process at the far end of a pipe."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from queue import SimpleQueue

from shoal.service.runtime.guard import Guard, socket_folder
from shoal.service.runtime.node.environment import without_credentials
from shoal.service.runtime.on_ray.local_cluster import ClusterAccess
from shoal.service.tuning.protocol import Decisions, SearchUpdate


class DriverProcess:
    """A `SearchDriver`. It ends with the server. `wake` is called when there are new decisions."""

    def __init__(self, search_id: str, access: ClusterAccess, log: Path, wake: Callable[[], None]) -> None:
        self._advice: Decisions | None = Decisions()
        self._outbox: SimpleQueue[SearchUpdate | None] = SimpleQueue()
        self._connection, far_end = Pipe()
        folder = socket_folder()
        self._guard = Guard(folder)
        arguments = [search_id, access.address, str(folder), str(far_end.fileno())]
        # It needs Ray's own settings, which may hold the token of someone else's cluster.
        for_ray = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        with far_end, log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "shoal.service.tuning.driver", *arguments],
                cwd="/",
                env=without_credentials() | for_ray | access.env,
                pass_fds=[far_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._guard.watch(self._process.pid)
        threading.Thread(target=self._speak, name=f"brief-{search_id}", daemon=True).start()
        threading.Thread(target=self._listen, args=[wake], name=f"hear-{search_id}", daemon=True).start()

    def update(self, update: SearchUpdate) -> None:
        self._outbox.put(update)

    def decisions(self) -> Decisions | None:
        return self._advice

    def close(self) -> None:
        self._outbox.put(None)
        self._process.kill()

    def _speak(self) -> None:
        with suppress(OSError):
            while update := self._outbox.get():
                self._connection.send(update)

    def _listen(self, wake: Callable[[], None]) -> None:
        heard = Decisions()
        with suppress(OSError, EOFError):
            while True:
                news: Decisions = self._connection.recv()
                # It is replaced whole, because the reconciler may be reading it.
                self._advice = heard = Decisions(
                    heard.proposals | news.proposals, heard.stops | news.stops, heard.passed | news.passed
                )
                wake()
        self._advice = None
        self.close()
        self._guard.watch()
        self._guard.close()
        self._process.wait()
        wake()
