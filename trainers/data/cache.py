"""The node's cache of data sets, which all its jobs and trials share."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shoal.home import cache_folder
from shoal.storage.stores import Storage

_DEFAULT_GB = 100
_PARALLEL = 16


def cached(url: str) -> Path:
    """A folder on this node with the files under an `s3://` prefix, which stays while this process lives.

    One worker fetches them, and the others wait for it. They are fetched again if any has changed.
    """
    storage = Storage(url)
    files = storage.listing()
    if not files:
        raise FileNotFoundError("there are no files under that prefix")

    def fetch(folder: Path, key: str) -> None:
        with storage.read(key) as source:  # It refuses a key that would lead out of the folder.
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            with (folder / key).open("wb") as target:
                shutil.copyfileobj(source, target)

    def fill(folder: Path) -> None:
        with ThreadPoolExecutor(_PARALLEL) as threads:
            list(threads.map(lambda key: fetch(folder, key), files))

    name = hashlib.sha256(repr((storage.place, sorted(files.items()))).encode()).hexdigest()[:32]
    return entry(name, fill, sum(file.size for file in files.values()))


def entry(name: str, fill: Callable[[Path], object], size: int = 0) -> Path:
    """The cache's folder of this name. If it is missing, room is made for `size` bytes and it is filled."""
    root = cache_folder("datasets")
    folder, unfinished = root / name, root / f"{name}.partial"
    # This descriptor is never closed: its lock says that the folder is in use, until the process ends.
    fcntl.flock(os.open(root / f"{name}.used", os.O_CREAT | os.O_RDWR), fcntl.LOCK_SH)
    (root / f"{name}.used").touch()
    with (root / f"{name}.filling").open("w") as filling:
        fcntl.flock(filling, fcntl.LOCK_EX)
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


def _make_room(root: Path, name: str, size: int) -> None:
    """Deletes the folders that have gone unused for longest, and reserves the room."""
    limit = _limit()
    with (root / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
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
