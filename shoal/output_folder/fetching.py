"""Bringing a job's stored files into a folder, whose script may already have some of them open."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from shoal.output_folder import open_files
from shoal.output_folder.record import Record, local_files, mark_of
from shoal.output_folder.stored_files import StoredFiles


def fetch_files(files: StoredFiles, folder: Path, scratch: Path, record: Record) -> None:
    """Each stored file replaces the local one, unless the script has only appended to it."""
    listing = files.listing()
    open_files.flush(folder)
    local = local_files(folder)
    untouched = {name for name, (_, mark) in local.items() if mark == record.marks.get(name)}
    for name in (record.fetched.keys() & untouched) - listing.keys():
        local[name][0].unlink()  # The leader has deleted it since the last fetch.
        del record.fetched[name], record.marks[name]
    for name, stored in listing.items():
        if name in local and record.has_put(name, stored):
            continue
        if name in untouched and stored == record.fetched.get(name):
            continue
        path = local[name][0] if name in local else folder / name
        # The file has been deleted since the listing, or the script has put a folder in its place.
        vanished = suppress(FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
        # A download that fails must not leave half a file, which would later be stored as a change.
        with vanished, tempfile.TemporaryDirectory(dir=scratch) as downloads:
            download = Path(downloads, "file")
            with files.read(name) as source, download.open("wb") as target:
                shutil.copyfileobj(source, target)
            if name in local and name not in untouched and _must_stay(path, download):
                record.marks.pop(name, None)
            else:
                _put_in_place(download, path)
                if stored.modified_ns:
                    os.utime(path, ns=(stored.modified_ns, stored.modified_ns))
                record.marks[name] = mark_of(path)
            record.fetched[name] = stored
            record.put.pop(name, None)


def _must_stay(path: Path, download: Path) -> bool:
    # A program such as `tee` would go on at its old offset, and write over the middle of the stored text.
    return _continues(path, download) or open_files.is_overwritten_by_another_process(path)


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
