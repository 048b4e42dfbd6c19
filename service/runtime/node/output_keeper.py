"""When the supervisor stores an output folder: from time to time, and when its last writer has ended."""

import fcntl
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shoal.storage.output_folder import OutputFolder

STORE_EVERY_S = 30.0

_log = logging.getLogger(__name__)


class FolderWriter:
    """One of the workers that share a folder. They know of each other by their locks on one file."""

    def __init__(self, lock_file: Path) -> None:
        self._lock = lock_file.open("w")
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    def leave(self) -> bool:
        """Stops being a writer, and returns whether this worker was the last one."""
        if not self._lock.closed:
            with self._lock, suppress(BlockingIOError):
                fcntl.flock(self._lock, fcntl.LOCK_UN)
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
        return False


@contextmanager
def stored_periodically(
    folder: OutputFolder, still_wanted: Callable[[], bool], warn: Callable[[str], None]
) -> Iterator[None]:
    """Stores the folder at intervals, in case the node is lost without notice."""
    over = threading.Event()

    def repeat() -> None:
        while not over.wait(STORE_EVERY_S):
            try:
                for warning in folder.store("running", lambda: still_wanted() and not over.is_set()):
                    warn(warning)
            except OSError as error:
                _log.warning("the output of job %s cannot be stored yet: %s", folder.job_id, error)

    threading.Thread(target=repeat, name="output folder", daemon=True).start()
    try:
        yield
    finally:
        over.set()
