"""Finds and flushes the output files that the script is in the middle of writing."""

import fcntl
import gc
import io
import os
from contextlib import suppress
from pathlib import Path

import psutil

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def flush(*places: Path) -> None:
    """Writes out what this process has buffered for these files, and for any file in these folders."""
    if descriptors := _writing_descriptors(*places):
        # Python keeps no list of its open files. `isinstance` would wake other libraries' lazy objects.
        for file in [one for one in gc.get_objects() if type(one) in _BUFFERED]:
            if _descriptor_of(file) in descriptors:
                with suppress(ValueError):  # Another thread has closed it since.
                    file.flush()


def seek_to_end(path: Path) -> None:
    """Makes this process's next write to the file follow what it now holds."""
    for descriptor in _writing_descriptors(path):
        os.lseek(descriptor, 0, os.SEEK_END)


def is_written_by_this_process(path: Path) -> bool:
    return bool(_writing_descriptors(path))


def is_overwritten_by_another_process(path: Path) -> bool:
    """Whether another of the command's processes writes to the file at an offset of its own."""
    if _writing_descriptors(path):
        return False  # Parents and children that inherited the file share this process's offset.
    target = os.path.realpath(path)
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            files = process.open_files() if os.getsid(process.pid) == os.getsid(0) else []
            # Only Linux tells the mode.
            if any(file.path == target and getattr(file, "mode", "w") in ("w", "r+") for file in files):
                return True
    return False


def _descriptor_of(file: io.IOBase) -> int | None:
    """A file's descriptor. None if it is closed, or wraps something such as an archive's member."""
    try:
        return file.fileno()
    except (ValueError, AttributeError, OSError):
        return None


def _writing_descriptors(*places: Path) -> list[int]:
    """The descriptors through which this process writes to these files, or to any in these folders."""
    targets, descriptors = [os.path.realpath(place) for place in places], []
    for file in psutil.Process().open_files():
        with suppress(OSError):  # Another thread has closed it since.
            writes = fcntl.fcntl(file.fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            if writes and any(map(Path(file.path).is_relative_to, targets)):
                descriptors.append(file.fd)
    return descriptors
