"""A job's folder as a gzipped tar archive: packing it, checking an uploaded one, and unpacking it."""

import gzip
import io
import os
import shutil
import tarfile
import zlib
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import IO, BinaryIO

from shoal.errors import Invalid, TooLarge
from shoal.text import format_bytes
from shoal.upload.selection import Selection

MAX_BYTES = 100_000_000
MAX_UNPACKED_BYTES = 500_000_000
MAX_ENTRIES = 20_000

_MAX_HEADER_BYTES = 64 * 1024


def pack(folder: Path, target: IO[bytes]) -> list[str]:
    """Writes a folder's archive, and returns sentences that say what it left out.

    The same files give the same bytes, whenever and by whom they are packed.
    """
    folder = folder.resolve()
    selection = Selection(folder)
    members: list[tarfile.TarInfo] = []
    for path in selection.paths():
        members.append(_describe(path, folder))
        if len(members) > MAX_ENTRIES:
            raise _too_large(f"has more than {MAX_ENTRIES:,} files", members, by_size=False)
    if sum(member.size for member in members) > MAX_UNPACKED_BYTES:
        raise _too_large(f"holds more than {format_bytes(MAX_UNPACKED_BYTES)}", members)
    with (
        gzip.GzipFile("", "wb", compresslevel=6, fileobj=target, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w") as archive,
    ):
        for member in members:
            if member.isfile():
                with (folder / member.name).open("rb") as file:
                    archive.addfile(member, file)
            else:
                archive.addfile(member)
    if target.tell() > MAX_BYTES:
        raise _too_large(f"packs to more than {format_bytes(MAX_BYTES)}", members)
    return selection.omissions()


def check(source: BinaryIO) -> None:
    """Raises `TooLarge` or `Invalid` unless the archive is whole, within the limits, and safe to unpack."""
    _unpack(source, None)


def extract(source: BinaryIO, target: Path) -> None:
    """Unpacks an archive into a new or empty folder, with the same checks as `check`."""
    target.mkdir(parents=True, exist_ok=True)
    _unpack(source, target)


def _describe(path: Path, folder: Path) -> tarfile.TarInfo:
    member = tarfile.TarInfo(path.relative_to(folder).as_posix())
    if path.is_symlink():
        destination = Path(os.path.realpath(path))
        if not destination.is_relative_to(folder):
            raise Invalid(
                f"{member.name} links to {destination}, outside the folder that is uploaded: "
                "copy it in, or list it in .shoalignore"
            )
        member.type, member.linkname = tarfile.SYMTYPE, os.path.relpath(destination, path.parent)
    elif path.is_dir():
        member.type, member.mode = tarfile.DIRTYPE, 0o755
    else:
        status = path.stat()
        member.size, member.mode = status.st_size, _plain_mode(status.st_mode)
    return member


def _plain_mode(mode: int) -> int:
    return 0o755 if mode & 0o100 else 0o644


def _too_large(excess: str, members: list[tarfile.TarInfo], *, by_size: bool = True) -> TooLarge:
    """An error that names the largest top-level folders and, `by_size`, the largest files in them."""
    weights: Counter[str] = Counter()
    for member in members:
        top, slash, _ = member.name.partition("/")
        weights[top + slash] += member.size if by_size else 1
        if slash and by_size:
            weights[member.name] = member.size
    largest = ", ".join(
        f"{name} ({format_bytes(weight) if by_size else format(weight, ',')})"
        for name, weight in weights.most_common(5)
        if weight
    )
    return TooLarge(f"the folder {excess}. The largest: {largest}. List what is not needed in .shoalignore")


class _BoundedGunzip(io.BufferedIOBase):
    """Unzips no further than `end`, since `tarfile` would hold a header of any size in memory."""

    def __init__(self, source: BinaryIO) -> None:
        self._unzipped = gzip.GzipFile(fileobj=source, mode="rb")
        self.end = _MAX_HEADER_BYTES

    def read(self, size: int | None = -1) -> bytes:
        data = self._unzipped.read(size)
        if self._unzipped.tell() > min(self.end, 2 * MAX_UNPACKED_BYTES):
            raise Invalid("the archive has oversized headers, or data that belongs to no file")
        return data


def _unpack(source: BinaryIO, target: Path | None) -> None:
    stream, layout, total_bytes = _BoundedGunzip(source), _Layout(), 0
    try:
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            for member in archive:
                path = layout.add(member)
                total_bytes += member.size
                if total_bytes > MAX_UNPACKED_BYTES:
                    raise TooLarge(f"the archive unpacks to more than {format_bytes(MAX_UNPACKED_BYTES)}")
                stream.end = member.offset_data + member.size + _MAX_HEADER_BYTES
                if target is not None:
                    _write(archive, member, target / path, target)
        while stream.read(tarfile.RECORDSIZE):  # gzip's checksum is at the very end.
            pass
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise Invalid(f"the upload is not a whole gzipped tar archive: {error}") from error


def _write(archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path, root: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if member.isdir():
        path.mkdir(exist_ok=True)
    elif member.issym():
        path.symlink_to(member.linkname)
    elif member.islnk():
        path.hardlink_to(root / member.linkname)
    elif content := archive.extractfile(member):
        with path.open("xb") as file:
            shutil.copyfileobj(content, file)
        path.chmod(_plain_mode(member.mode))


class _Layout:
    """Checks each entry against those before it. Nothing may lie under a link, so a path's depth is real."""

    def __init__(self) -> None:
        self._kinds = {PurePosixPath(): "folder"}
        self._entries = 0

    def add(self, member: tarfile.TarInfo) -> PurePosixPath:
        path = PurePosixPath(member.name)
        if fault := self._fault(member, path):
            raise Invalid(f"the archive's entry {member.name[:200]!r} {fault}")
        self._kinds |= dict.fromkeys(path.parents, "folder")
        self._kinds[path] = "folder" if member.isdir() else "link" if member.issym() else "file"
        self._entries += 1
        if max(self._entries, len(self._kinds)) > MAX_ENTRIES + 1:  # The root is not counted.
            raise TooLarge(f"the archive has more than {MAX_ENTRIES:,} files")
        return path

    def _fault(self, member: tarfile.TarInfo, path: PurePosixPath) -> str | None:
        if path.is_absolute() or ".." in path.parts:
            return "would be written outside the folder"
        if not (_is_usable(member.name) and _is_usable(member.linkname)):
            return "has a name that is too long or unusable"
        if member.size < 0 or not (member.isfile() or member.isdir() or member.issym() or member.islnk()):
            return "is not a file, a folder or a link"
        if any(self._kinds.get(parent, "folder") != "folder" for parent in path.parents):
            return "lies under a link or a file"
        if path in self._kinds and not (member.isdir() and self._kinds[path] == "folder"):
            return "appears twice"
        if member.issym() and not _stays_inside(path, member.linkname):
            return "links outside the folder"
        if member.islnk() and self._kinds.get(PurePosixPath(member.linkname)) != "file":
            return "links to a file that the archive does not hold"
        return None


def _is_usable(name: str) -> bool:
    raw = os.fsencode(name)
    return len(raw) <= 1024 and b"\0" not in raw and all(len(part) <= 255 for part in raw.split(b"/"))


def _stays_inside(link: PurePosixPath, destination: str) -> bool:
    """Whether a link stays in the folder. `..` may only come first, or it could follow another link."""
    path = PurePosixPath(destination)
    climbs = path.parts.count("..")
    return (
        bool(destination)
        and not path.is_absolute()
        and climbs < len(link.parts)
        and ".." not in path.parts[climbs:]
    )
