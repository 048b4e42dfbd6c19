"""Which of a job's files are kept, and what each is called in storage.

`output/a` is stored as `a`, and `out/a`, under the kept path `out`, as `out/a`. A file in `output` whose name
would thus be taken for a kept path's has `output/` before it: `output/out/a` is stored as `output/out/a`.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from shoal.storage.stores import FileVersion

OUTPUT = "output"
_LEADING_OUTPUTS = re.compile(f"^({OUTPUT}/)*")
_UNLISTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]|(?<=\.\.)\\|\\(?=\.\.)")
"""Bytes that are not UTF-8, what S3's listings in XML cannot hold, and a backslash that storage refuses."""

LocalFiles = dict[str, tuple[Path, FileVersion]]
"""Each file's path and version, by a name that is always valid text."""


class Layout:
    """`kept` holds paths in the working folder `work`, of folders or files, which may overlap."""

    def __init__(self, output: Path, work: Path, kept: Iterable[str]) -> None:
        self._output, self._work = output, work
        inside = {path for path in map(PurePosixPath, kept) if not (path.is_absolute() or ".." in path.parts)}
        others = {path for path in inside if not path.is_relative_to(OUTPUT)}
        self._kept = sorted(path for path in others if others.isdisjoint(path.parents))

    @property
    def kept(self) -> list[str]:
        """The outermost of the kept paths, apart from `output`."""
        return [str(path) for path in self._kept]

    @property
    def roots(self) -> list[Path]:
        return [self._output, *(self._work / path for path in self._kept)]

    def files(self) -> LocalFiles:
        own = files_under(self._output, self._output)
        files = {(f"{OUTPUT}/{name}" if self._clashes(name) else name): file for name, file in own.items()}
        for path in self._kept:
            files |= files_under(self._work / path, self._work, apart_from=self._output)
        return files

    def path_of(self, name: str) -> Path:
        """Where a stored file belongs."""
        if name.startswith(f"{OUTPUT}/"):
            return self._output / (name.removeprefix(f"{OUTPUT}/") if self._clashes(name) else name)
        return (self._work if self.is_kept(name) else self._output) / name

    def is_kept(self, name: str) -> bool:
        """Whether a path in the working folder lies under a kept one."""
        return any(PurePosixPath(name).is_relative_to(path) for path in self._kept)

    def _clashes(self, name: str) -> bool:
        if not self._kept:
            return False
        name = _LEADING_OUTPUTS.sub("", name)
        return self.is_kept(name) or any(path.is_relative_to(name) for path in self._kept)


def files_under(place: Path, base: Path, *, apart_from: Path | None = None) -> LocalFiles:
    """A file, or the files in a folder, by their paths from `base`."""
    files = {}
    for path in _walk(place, apart_from):
        # The script may remove the file, or put another in the place of its folder, at any moment.
        with suppress(FileNotFoundError, NotADirectoryError):
            if path.is_file():
                files[name_of(path, base)] = path, version_of(path)
    return files


def name_of(path: Path, base: Path) -> str:
    """A file's path from `base`, with what storage could not list written as in a URL."""
    name = os.fsencode(path.relative_to(base)).decode(errors="surrogateescape")
    return _UNLISTABLE.sub(lambda found: quote(found[0], errors="surrogateescape"), name)


def version_of(path: Path) -> FileVersion:
    status = path.stat()
    return FileVersion(status.st_size, status.st_mtime_ns)


def _walk(place: Path, apart_from: Path | None) -> Iterator[Path]:
    yield place
    for parent, folders, names in os.walk(place):
        if apart_from:  # A kept folder may hold the job's code too.
            folders[:] = [one for one in folders if one != "__pycache__" and Path(parent, one) != apart_from]
        yield from (Path(parent, name) for name in names)
