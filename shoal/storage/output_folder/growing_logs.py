"""Lets a log be stored while the script goes on appending to it, and so never leaves it alone."""

import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from shoal.storage.output_folder.index import FolderIndex

NOT_IN_TEXT = re.compile(rb"[\x00-\x06\x0e-\x1a]")
_SAMPLE_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 20
_LONG_BYTES = 64 << 20
"""Each store sends the whole log, so a longer one waits until it has grown by a quarter."""


@contextmanager
def open_so_far(name: str, path: Path, scratch: Path, index: FolderIndex) -> Iterator[BinaryIO | None]:
    """A copy of a log's whole lines, if it has only grown since the last look. Otherwise None."""
    with ExitStack() as stack:
        so_far: BinaryIO | None = None
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            log = stack.enter_context(path.open("rb", buffering=0))  # Each read must see the file as it is.
            if (size := _size_to_store(name, log, index)) is not None:
                copy = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
                log.seek(0)
                while chunk := log.read(min(_CHUNK_BYTES, size - copy.tell())):
                    copy.write(chunk)
                # The script may have begun the file again meanwhile.
                if copy.tell() == size and _continues(log, *index.logs[name]):
                    copy.seek(0)
                    so_far = copy
        yield so_far


def _size_to_store(name: str, log: BinaryIO, index: FolderIndex) -> int | None:
    size, earlier = log.seek(0, 2), index.logs.pop(name, None)
    ending = _ending(log, size)
    # TensorBoard's readers stop at a record that is cut short.
    has_records = "tfevents" in name.rpartition("/")[2]
    if not (has_records or (b"\n" in ending and not NOT_IN_TEXT.search(ending))):
        return None
    index.logs[name] = size, zlib.crc32(ending)
    if not (earlier and 0 < earlier[0] < size and _continues(log, *earlier)):
        return None
    if size > _LONG_BYTES and name in index.put and size < 1.25 * index.put[name].size:
        return None
    return size if has_records else size - len(ending.rpartition(b"\n")[2])


def _continues(log: BinaryIO, size: int, checksum: int) -> bool:
    return zlib.crc32(_ending(log, size)) == checksum


def _ending(log: BinaryIO, size: int) -> bytes:
    return log.read(size - log.seek(max(size - _SAMPLE_BYTES, 0)))
