"""Downloads a job's stored files into a folder, whose script may already have some of them open."""

import filecmp
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Literal

from shoal.storage.output_folder import open_files
from shoal.storage.output_folder.growing_logs import NOT_IN_TEXT
from shoal.storage.output_folder.index import FolderIndex
from shoal.storage.output_folder.layout import Layout, version_of
from shoal.storage.output_folder.stored_files import StoredFiles
from shoal.storage.stores import FileVersion

_Choice = Literal["stored", "local", "both"]


def fetch_files(
    files: StoredFiles,
    listing: dict[str, FileVersion],
    layout: Layout,
    scratch: Path,
    index: FolderIndex,
    first_led_ns: int,
) -> None:
    """Each stored file replaces the local one, unless `_choose` finds a reason to keep that."""
    open_files.flush(*layout.roots)
    local = layout.files()
    untouched = {name for name, (_, version) in local.items() if version == index.synced.get(name)}
    for name in (index.fetched.keys() & untouched) - listing.keys():
        local[name][0].unlink()  # The leader has deleted it since the last fetch.
        del index.fetched[name], index.synced[name]
    for name, stored in listing.items():
        if name in local and index.has_put(name, stored):
            continue
        if name in untouched and stored == index.fetched.get(name):
            continue
        path = local[name][0] if name in local else layout.path_of(name)
        # The file has been deleted since the listing, or the script has put a folder in its place.
        vanished = suppress(FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
        # A download that fails must not leave half a file, which would later be stored as a change.
        with vanished, tempfile.TemporaryDirectory(dir=scratch) as downloads:
            download = Path(downloads, "file")
            with files.read(name) as source, download.open("wb") as target:
                shutil.copyfileobj(source, target)
            choice: _Choice = "stored"
            if name in local and name not in untouched:
                choice = _choose(name, path, download, stored, index, first_led_ns)
            index.displacing = [one for one in index.displacing if one != name]
            if choice == "both":
                index.displacing.append(name)
            if choice != "stored":
                index.synced.pop(name, None)
            else:
                _put_in_place(download, path)
                if stored.modified_ns:
                    os.utime(path, ns=(stored.modified_ns, stored.modified_ns))
                index.synced[name] = version_of(path)
            index.fetched[name] = stored
            index.put.pop(name, None)


def _choose(
    name: str, path: Path, download: Path, stored: FileVersion, index: FolderIndex, first_led_ns: int
) -> _Choice:
    """Which version to keep of a file that the script has changed. With `both`, the local keeps the name."""
    if _continues(path, download):
        return "local"
    # A program such as `tee` would go on at its old offset, and write over the middle of the stored text.
    if open_files.is_overwritten_by_another_process(path):
        return "both"
    if open_files.is_written_by_this_process(path):
        # Only text can go on at the end of another version. An archive, for one, would be damaged.
        return "both" if NOT_IN_TEXT.search(_beginning(download)) else "stored"
    version = version_of(path)
    # What a script wrote on its way to the `Loop` is newer too, but knows nothing of the training so far.
    if not index.joined_ns or version.modified_ns <= max(index.joined_ns, stored.modified_ns):
        return "stored"
    if index.joined_ns < stored.modified_ns and version.size >= stored.size:
        if index.joined_ns < first_led_ns:
            return "local"
        # A worker that came later lacks the first rows of a log, and maybe the start of any file that grows.
        if not _has_lines(path):
            return "local" if version.size == stored.size else "both"
    if not filecmp.cmp(path, download, shallow=False):
        index.warnings.append(
            f"The new leader had written its own output file {name}, which may have lacked what came before. "
            "It was replaced by the stored version, although that is older."
        )
    return "stored"


def _beginning(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1 << 16)


def _has_lines(path: Path) -> bool:
    beginning = _beginning(path)
    return b"\n" in beginning and not NOT_IN_TEXT.search(beginning)


def _continues(path: Path, beginning: Path) -> bool:
    if path.stat().st_size <= beginning.stat().st_size:
        return False
    with path.open("rb") as whole, beginning.open("rb") as part:
        return all(whole.read(len(chunk)) == chunk for chunk in iter(lambda: part.read(1 << 20), b""))


def _put_in_place(download: Path, path: Path) -> None:
    if path.is_symlink() or not os.access(path, os.W_OK):
        path.parent.mkdir(parents=True, exist_ok=True)
        download.replace(path)
    else:
        # It stays the same file, so that what the script writes through an open handle still lands in it.
        shutil.copyfile(download, path)
        open_files.seek_to_end(path)
