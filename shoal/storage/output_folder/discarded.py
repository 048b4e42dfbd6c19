"""Finds the large files that a job wrote in its working folder, and that are not kept."""

import json
import os
import re
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from shoal.storage.output_folder.layout import Layout, name_of
from shoal.storage.stores import FileVersion
from shoal.text import format_bytes

LARGE_BYTES = 1_000_000
"""For a file at the top of the working folder, or for all that the job wrote in a folder there."""
MOST_ENTRIES = 100_000
_MOST_S = 2.0
_MOST_NAMED = 5

_NOT_A_RESULT = re.compile(
    r"(.*[._-])?caches?([._-].*)?|__pycache__|(site|dist)-packages|node_modules|\.git|\.local|\.keras"
    r"|.*\.egg-info|(models|datasets)--.*",
    re.IGNORECASE,
)
"""The names of folders of caches and packages."""
_MARKS_ITS_FOLDER = re.compile(r"pyvenv\.cfg|conda-meta|CACHEDIR\.TAG|.*\.dist-info|bdist\..*")


def discard_warning(work: Path, layout: Layout, uploaded: set[FileVersion], outputs: list[str]) -> str | None:
    """`uploaded` holds the versions of the files that came with the job, and `outputs` is its spec's."""
    search = _Search(work, set(layout.roots))
    by_top: dict[str, dict[str, int]] = defaultdict(dict)
    for name, version in search.files():
        if version not in uploaded:
            top, slash, _ = name.partition("/")
            by_top[top + slash][name] = version.size
    totals = {top: sum(sizes.values()) for top, sizes in by_top.items()}
    large = sorted((top for top in totals if totals[top] >= LARGE_BYTES), key=lambda top: (-totals[top], top))
    if not large:
        return None
    named, others = large[:_MOST_NAMED], large[_MOST_NAMED:]
    found = [_describe(top, by_top[top]) for top in named]
    if others:
        found.append(f"{len(others):,} more ({format_bytes(sum(totals[top] for top in others))})")
    if search.cut_short:
        found.append("and maybe more, since there were too many files to look at")
    wanted = ["."] if others or not all(map(_suits_a_spec, named)) else [*outputs, *named]
    return (
        f"The job wrote files outside ./output, which were discarded: {'; '.join(found)}. "
        f"To keep them, put this in its spec: outputs: [{', '.join(map(_as_yaml, wanted))}]"
    )


class _Search:
    """Goes breadth first, so that one huge folder does not hide the files above it."""

    def __init__(self, work: Path, kept: set[Path]) -> None:
        self._work, self._kept = work, kept
        self.cut_short = False

    def files(self) -> Iterator[tuple[str, FileVersion]]:
        folders = deque({self._work} - self._kept)
        entries_left, deadline_s = MOST_ENTRIES, time.monotonic() + _MOST_S
        while folders:
            # A folder gets half of what is left, so that those after it are looked at too.
            for entry in self._entries(folders.popleft(), entries_left // 2):
                entries_left, path = entries_left - 1, Path(entry.path)
                if time.monotonic() > deadline_s:
                    self.cut_short = True
                    return
                if path in self._kept:
                    continue
                with suppress(OSError):
                    if entry.is_file(follow_symlinks=False):
                        status = entry.stat()
                        yield name_of(path, self._work), FileVersion(status.st_size, status.st_mtime_ns)
                    elif entry.is_dir(follow_symlinks=False) and not _NOT_A_RESULT.fullmatch(entry.name):
                        folders.append(path)

    def _entries(self, folder: Path, most: int) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as listing:
                entries = list(islice(listing, most + 1))
        except OSError:
            return []
        if folder != self._work and any(_MARKS_ITS_FOLDER.fullmatch(entry.name) for entry in entries):
            return []
        self.cut_short |= len(entries) > most
        return entries[:most]


def _describe(top: str, sizes: dict[str, int]) -> str:
    largest = min(sizes, key=lambda name: (-sizes[name], name))
    text = f"{largest:.200} ({format_bytes(sizes[largest])})"
    if len(sizes) == 1:
        return text
    return f"{text} and {len(sizes) - 1:,} more in {top} ({format_bytes(sum(sizes.values()))} in all)"


def _suits_a_spec(path: str) -> bool:
    return path.isprintable() and bool(re.fullmatch(r"(?![~ ])[^*?$\\%]{1,200}(?<! )", path))


def _as_yaml(path: str) -> str:
    plain = re.fullmatch(r"\.|[A-Za-z_][\w.-]*[./][\w./-]*", path)
    return path if plain else json.dumps(path, ensure_ascii=False)
