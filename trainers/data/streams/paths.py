"""Finds the shards that a script names, and puts them in an order on which all workers agree."""

import glob
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from shoal.storage.stores import Storage

_LONGEST_NAME = 200


def list_shards(paths: Any) -> list[Any]:
    if is_path(paths):
        found = _on_s3(paths) if is_on_s3(paths) else _on_disk(paths)
        if not found:
            raise FileNotFoundError(f"There are no shards at {shard_name(paths)}")
    elif isinstance(paths, Iterable):
        found = sorted(paths, key=repr) if isinstance(paths, set | frozenset) else list(paths)
    else:
        raise TypeError(f"Shards takes a list of paths, a folder or a pattern, not {type(paths).__name__}")
    if not found:
        raise ValueError("Shards was given no paths. If they come from a pattern, it matched nothing")
    if not all(map(is_path, found)):
        return found
    _check_that_files_exist(found)
    # A folder lists its files in a different order on each node.
    return sorted(found, key=_natural_order)


def is_path(shard: Any) -> bool:
    return isinstance(shard, str | os.PathLike)


def is_on_s3(shard: Any) -> bool:
    return isinstance(shard, str) and shard.lower().startswith("s3://")


def shard_name(shard: Any) -> str:
    """What a message may say of a shard. A URL loses its user, its password and its query."""
    if not is_path(shard):
        return re.sub(r"\w+://[^'\"\s]*", lambda url: shard_name(url[0]), repr(shard))[:_LONGEST_NAME]
    scheme, separator, rest = str(os.fspath(shard)).partition("://")
    if re.search(r"\?.*@", rest):  # Either side of these signs may be the secret.
        return f"{scheme}://..."
    return scheme + separator + rest.rpartition("@")[2].partition("?")[0]


def locate_on_s3(url: str) -> tuple[Storage, str]:
    """The bucket, and the key in it."""
    Storage(url)  # It refuses a malformed URL without quoting it.
    bucket, key, query = _split(url)
    return Storage(bucket + query), key


def _split(url: str) -> tuple[str, str, str]:
    address, mark, query = url.partition("?")
    bucket, _, key = address[len("s3://") :].partition("/")
    return f"s3://{bucket}", unquote(key).strip("/"), mark + query


def _on_s3(url: str) -> list[str]:
    storage, key = locate_on_s3(url)
    is_pattern = glob.has_magic(key)
    if key and not is_pattern and storage.version(key):
        return [url]
    prefix = re.split(r"[*?[]", key)[0].rpartition("/")[0] if is_pattern else key
    keys = [f"{prefix}/{name}".lstrip("/") for name in storage.listing(prefix or None) if _is_data(name)]
    bucket, _, query = _split(url)
    return [f"{bucket}/{quote(one)}{query}" for one in keys if not is_pattern or _matches(one, key)]


def _matches(key: str, pattern: str) -> bool:
    """As on disk, only `**` reaches into folders."""
    if "**" in pattern:
        return fnmatchcase(key, pattern.replace("**/", "*"))
    return key.count("/") == pattern.count("/") and fnmatchcase(key, pattern)


def _on_disk(path: Any) -> list[Any]:
    text = os.path.expanduser(path)
    if "://" in text:
        return [path]
    if os.path.isdir(text):
        names = glob.glob("**", root_dir=text, recursive=True)
        found = [os.path.join(text, name) for name in names if _is_data(name)]
    else:
        found = [text] if os.path.exists(text) else glob.glob(text, recursive=True)
    files = [one for one in found if not os.path.isdir(one)]
    return files if isinstance(path, str) else [Path(one) for one in files]


def _is_data(name: str) -> bool:
    """Spark and others leave files such as `_SUCCESS` and `.part-0.crc` beside the shards."""
    return not any(part.startswith((".", "_")) for part in name.split("/"))


def _check_that_files_exist(paths: list[Any]) -> None:
    """Otherwise the job would fail hours later. Strings may be names of any kind, unless some are files."""
    local = [path for path in paths if "://" not in os.fspath(path)]
    missing = [path for path in local if not os.path.exists(path)]
    if missing and (isinstance(missing[0], os.PathLike) or any(map(os.path.isfile, local))):
        raise FileNotFoundError(
            f"{len(missing)} of the {len(paths)} shards do not exist, such as {shard_name(missing[0])}"
        )


def _natural_order(path: Any) -> tuple[list[Any], str]:
    """Puts `part-2` before `part-10`."""
    name = shard_name(path)
    parts = re.split(r"(\d+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name
