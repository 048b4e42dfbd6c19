"""The node's cache of data sets, which all its jobs and trials share."""

import fcntl
import hashlib
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from shoal.home import cache_folder
from shoal.storage.stores import Storage

_DEFAULT_GB = 100
_PARALLEL = 16
_CHUNK_BYTES = 1 << 20


def cached(url: str) -> Path:
    """A folder on this node with the files under an `s3://` prefix, which stays while this process lives.

    One worker fetches them, and the others wait for it. They are fetched again if any has changed.
    """
    storage = Storage(url)
    files = storage.listing()
    if not files:
        raise FileNotFoundError("there are no files under that prefix")

    def fill(folder: Path) -> None:
        with ThreadPoolExecutor(_PARALLEL) as threads:
            list(threads.map(lambda key: _download(storage, key, folder / key), files))

    return entry(_name(storage.place, sorted(files.items())), fill, sum(file.size for file in files.values()))


@contextmanager
def cached_file(storage: Storage, key: str) -> Iterator[Path]:
    """A copy of one file on this node, under the same name. After the exit it may be evicted."""
    if not (version := storage.version(key)):
        raise FileNotFoundError("there is no such file")
    name, file_name = _name(storage.place, key, version), key.rpartition("/")[2]
    lock = _mark_in_use(name)
    try:
        yield _filled(name, lambda new: _download(storage, key, new / file_name), version.size) / file_name
    finally:
        fcntl.flock(lock, fcntl.LOCK_UN)  # Closing is not enough if this process has forked meanwhile.
        os.close(lock)


def entry(name: str, fill: Callable[[Path], object], size: int = 0) -> Path:
    """The cache's folder of this name. If it is missing, room is made for `size` bytes and it is filled."""
    _mark_in_use(name)  # The descriptor is never closed, so the folder stays until the process ends.
    return _filled(name, fill, size)


def _name(*identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def _download(storage: Storage, key: str, path: Path) -> None:
    with storage.read(key) as source:  # It refuses a key that would lead out of the folder.
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as target:
            while chunk := source.read(_CHUNK_BYTES):
                if not threading.main_thread().is_alive():  # Python is waiting for this thread, to exit.
                    raise InterruptedError("the script has ended")
                target.write(chunk)


def _mark_in_use(name: str) -> int:
    """Returns a descriptor whose lock keeps the folder from being evicted."""
    used = cache_folder("datasets") / f"{name}.used"
    lock = os.open(used, os.O_CREAT | os.O_RDWR)
    fcntl.flock(lock, fcntl.LOCK_SH)
    used.touch()
    return lock


def _filled(name: str, fill: Callable[[Path], object], size: int) -> Path:
    root = cache_folder("datasets")
    folder, unfinished = root / name, root / f"{name}.partial"
    with _locked(root / f"{name}.filling"):
        if not folder.exists():
            shutil.rmtree(unfinished, ignore_errors=True)  # Left by a worker that was killed.
            _make_room(root, name, size)
            unfinished.mkdir()
            fill(unfinished)
            (root / f"{name}.size").write_text(
                str(sum(f.stat().st_size for f in unfinished.rglob("*") if f.is_file()))
            )
            unfinished.rename(folder)
    return folder


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Another thread may have forked meanwhile.


def _make_room(root: Path, name: str, size: int) -> None:
    """Deletes the folders that have gone unused for longest, and reserves the room."""
    limit = _limit()
    with _locked(root / "lock"):
        others = {path.stem: int(path.read_text() or 0) for path in root.glob("*.size") if path.stem != name}
        for other in sorted(others, key=lambda other: (root / f"{other}.used").stat().st_mtime):
            if size <= limit < size + sum(others.values()) and _evict(root, other):
                del others[other]
        if size + sum(others.values()) > limit:
            raise OSError(
                f"the data takes {size / 1e9:.3g} GB, and this node's cache has {limit / 1e9:g} GB, "
                f"of which {sum(others.values()) / 1e9:.3g} GB is taken: raise SHOAL_DATA_CACHE_GB"
            )
        (root / f"{name}.size").write_text(str(size))


def _evict(root: Path, name: str) -> bool:
    with (root / f"{name}.used").open() as used:
        try:
            fcntl.flock(used, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        unfinished = root / f"{name}.partial"
        if (root / name).exists():
            (root / name).rename(unfinished)  # Half a folder must never pass for a whole one.
        shutil.rmtree(unfinished, ignore_errors=True)
        (root / f"{name}.size").unlink()
    return True


def _limit() -> float:
    text = os.environ.get("SHOAL_DATA_CACHE_GB") or str(_DEFAULT_GB)
    try:
        return float(text) * 1e9
    except ValueError:
        raise ValueError(f"SHOAL_DATA_CACHE_GB must be a number, not {text!r}") from None
