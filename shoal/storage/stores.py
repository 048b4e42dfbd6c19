"""Where uploads, checkpoints and outputs are kept: a directory, or a bucket on S3."""

import ctypes
import io
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from pyarrow import fs

CHUNK_BYTES = 10 << 20
"""The size of pyarrow's parts on S3, so that it buffers nothing of an upload that is abandoned."""
_PARTIAL = ".shoal-partial"
_S3_OPTIONS = ("endpoint", "region", "endpoint_override", "scheme")


def upload_key(digest: str) -> str:
    """The key of a submitted folder, which is stored as a gzipped tar archive."""
    return f"uploads/{digest}.tar.gz"


def job_prefix(job_id: str) -> str:
    """The prefix of all that a job stores for itself."""
    return f"jobs/{job_id}"


def output_prefix(job_id: str) -> str:
    """The prefix of the files that a job's workers left in their output folders."""
    return f"{job_prefix(job_id)}/output"


class FileVersion(NamedTuple):
    """A file's size and time, which tell whether it has changed."""

    size: int
    modified_ns: int = 0
    """It is 0 where the time is unknown."""


class Storage:
    """Files by key, such as `jobs/12/output/model.pt`. A file appears or is replaced whole, or not at all.

    `url` is a directory's path, or `s3://[KEY:SECRET@]BUCKET[/PREFIX][?endpoint=URL&region=NAME]`; one that
    makes no sense is a `ValueError`. Every later failure is an `OSError`, and that of a missing file is
    `FileNotFoundError`. `place` is the directory, or the bucket and prefix, without the URL's secret.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        scheme, separator, rest = url.partition("://")
        if not separator or scheme.lower() == "file":
            path = Path(unquote(rest) if separator else url)
            self._fs, self.place = fs.LocalFileSystem(), str(path.expanduser().absolute())
        elif scheme.lower() == "s3":
            self._fs, self.place = _open_s3(urlsplit(url.strip()))
        else:
            raise ValueError(f"storage is a directory or an s3:// URL, not {scheme}://")

    @contextmanager
    def read(self, key: str, buffer_bytes: int = CHUNK_BYTES) -> Iterator[BinaryIO]:
        # On S3 each read is a request.
        with io.BufferedReader(self._fs.open_input_file(self._path(key)), buffer_bytes) as file:
            yield file

    def put(self, key: str, source: BinaryIO) -> None:
        if isinstance(self._fs, fs.LocalFileSystem):
            _put_on_disk(Path(self._path(key)), source)
        else:
            _put_on_s3(self._fs, self._path(key), source)

    def sizes(self, prefix: str) -> dict[str, int]:
        """The size in bytes of each file under a prefix, by its key relative to that prefix."""
        return {key: file.size for key, file in self.listing(prefix).items()}

    def version(self, key: str) -> FileVersion | None:
        """None if there is no such file."""
        info = self._fs.get_file_info(self._path(key))
        return FileVersion(info.size, info.mtime_ns or 0) if info.is_file else None

    def listing(self, prefix: str | None = None) -> dict[str, FileVersion]:
        folder = self.place if prefix is None else self._path(prefix)
        found = self._fs.get_file_info(fs.FileSelector(folder, recursive=True, allow_not_found=True))
        return {
            info.path.removeprefix(f"{folder}/"): FileVersion(info.size, info.mtime_ns or 0)
            for info in found
            if info.is_file and not info.path.endswith(_PARTIAL)
        }

    def delete(self, prefix: str) -> None:
        """Removes every file under a prefix, if there is any."""
        with suppress(FileNotFoundError):
            self._fs.delete_dir(self._path(prefix))

    def delete_file(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.delete_file(self._path(key))

    def _path(self, key: str) -> str:
        # SeaweedFS, for one, takes a backslash for a slash.
        if "\0" in key or {"", "."} & set(key.split("/")) or ".." in key.replace("\\", "/").split("/"):
            raise FileNotFoundError(f"no file can have the key {key!r}")
        return f"{self.place}/{key}"


def _open_s3(url: SplitResult) -> tuple[fs.S3FileSystem, str]:
    options = dict(parse_qsl(url.query))
    # Neither message may quote the URL: a secret with a bare / or ? in it ends up in the wrong part.
    if "@" in url.path + url.query + url.fragment or not url.hostname:
        raise ValueError("an S3 URL is s3://BUCKET/PREFIX or s3://KEY:SECRET@BUCKET/PREFIX, percent-encoded")
    if unknown := options.keys() - _S3_OPTIONS:
        raise ValueError(f"an S3 URL takes the options endpoint and region, not {min(unknown)}")
    endpoint = options.get("endpoint") or options.get("endpoint_override")
    endpoint = endpoint or _setting("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
    region = options.get("region") or _setting("AWS_REGION", "AWS_DEFAULT_REGION")
    if url.username:
        keys = {"access_key": unquote(url.username), "secret_key": unquote(url.password or "")}
    elif _setting("AWS_ACCESS_KEY_ID") and _setting("AWS_SECRET_ACCESS_KEY"):
        keys = {
            "access_key": os.environ["AWS_ACCESS_KEY_ID"],
            "secret_key": os.environ["AWS_SECRET_ACCESS_KEY"],
            "session_token": os.environ.get("AWS_SESSION_TOKEN", ""),
        }
    else:
        keys = {}
    s3 = fs.S3FileSystem(
        **keys,
        endpoint_override=endpoint and endpoint.rstrip("/"),
        scheme=options.get("scheme"),
        region=region or ("us-east-1" if endpoint else None),
        # Callers retry, and meanwhile can say that storage is away.
        connect_timeout=3,
        request_timeout=10,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=2),
        allow_delayed_open=True,
    )
    return s3, "/".join([url.hostname, *filter(None, unquote(url.path).split("/"))])


def _setting(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _put_on_s3(s3: fs.S3FileSystem, path: str, source: BinaryIO) -> None:
    chunk = source.read(CHUNK_BYTES)
    file = s3.open_output_stream(path, compression=None)
    try:
        while chunk:
            file.write(chunk)
            chunk = source.read(CHUNK_BYTES)
    except BaseException:
        # pyarrow cannot abort an upload: closing the stream, or just dropping it, publishes what there is
        # over the old object. So the stream is never freed, not even at exit, and S3 never completes it.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(file))
        raise
    file.close()


def _put_on_disk(path: Path, source: BinaryIO) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(uuid.uuid4().hex + _PARTIAL)
    try:
        with partial.open("wb") as file:
            shutil.copyfileobj(source, file, CHUNK_BYTES)
            file.flush()
            os.fsync(file.fileno())
        if path.is_dir():  # Deleted files leave their folders behind, which a bucket would not have.
            for folder, _, _ in os.walk(path, topdown=False):
                os.rmdir(folder)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
