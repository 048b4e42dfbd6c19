"""A summary of a stream's shards, by which a worker can tell whether it has the job's data."""

import hashlib
import os
from itertools import islice
from numbers import Real
from typing import Any

from shoal.trainers.data.fingerprint import Summary, differs, summarise
from shoal.trainers.data.streams.paths import is_on_s3, is_path, locate_on_s3, shard_name
from shoal.trainers.data.streams.shards import DatasetShards, Shards
from shoal.trainers.seeds import preserving_random_state, seed_all

_SAMPLES, _SIZES_ON_S3 = 8, 8
_FIRST_SAMPLES = "first samples"


class ShardsFingerprint:
    """Files are known by name and size, and are not read. A data set is known by its first samples."""

    def __init__(self, shards: Shards, shuffle: bool) -> None:
        paths = shards.paths
        self._state: dict[str, Any] = {
            "number of shards": len(paths),
            "shuffle": shuffle,
            "buffer": shards.buffer,
            "interleave": shards.interleave,
            "digest of names": _digest([_portable_name(path) for path in paths]),
        }
        if sizes := [os.path.getsize(path) for path in paths if is_path(path) and os.path.isfile(path)]:
            self._state["digest of file sizes"] = _digest(sizes)
        if urls := [path for path in paths if is_on_s3(path)]:
            some = map(locate_on_s3, urls[:: -(-len(urls) // _SIZES_ON_S3)])
            versions = [storage.version(key) for storage, key in some]
            self._state["digest of sizes on S3"] = _digest([one and one.size for one in versions])
        if isinstance(shards, DatasetShards):
            self._state[_FIRST_SAMPLES] = _steady_samples(shards)

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, job_state: dict[str, Any]) -> None:
        if difference := self._difference(job_state):
            raise RuntimeError(
                f"This worker's shards are not the job's: {difference}. Give every node the same files and "
                "settings, and seed any shuffle or split"
            )
        self._state = job_state

    def _difference(self, job_state: dict[str, Any]) -> str | None:
        if "number of shards" not in job_state:
            return "the job's data set is read by index"
        for name, own in self._state.items():
            theirs = job_state.get(name, own)
            if name != _FIRST_SAMPLES and own != theirs:
                return f"its {name} is {own}, and the job's is {theirs}"
            if name == _FIRST_SAMPLES and any(map(differs, own, theirs)):
                return "its data set begins with other samples"
        return None


def _portable_name(shard: Any) -> Any:
    """Each worker has the job's files in a folder of its own, and an object's `repr` may hold its address."""
    if is_path(shard):
        return os.path.basename(shard_name(shard))
    if isinstance(shard, tuple | list):
        return [_portable_name(part) for part in shard]
    return float(shard) if isinstance(shard, Real) else None


def _digest(values: list[Any]) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=6).hexdigest()


def _steady_samples(shards: Shards) -> list[Summary]:
    """Leaves out what differs between two readings, as augmentation with a generator of its own does."""
    first, second = _first_samples(shards), _first_samples(shards)
    pairs = list(zip(first, second, strict=False))
    varying = {path for one, other in pairs for path in one | other if one.get(path) != other.get(path)}
    steady = [{path: leaf for path, leaf in one.items() if path not in varying} for one in first]
    # If nothing is left that tells the samples apart, they may well have come in another order.
    if len(first) != len(second) or (varying and all(one == steady[0] for one in steady)):
        raise ValueError(
            "The data set must yield the same samples each time it is read, so that another worker can go on "
            "where one stopped, and it does not. In __iter__, start from the beginning, and draw random "
            "numbers from the global generators or from one that is seeded there"
        )
    return steady


def _first_samples(shards: Shards) -> list[Summary]:
    with preserving_random_state():
        seed_all(0)
        return [summarise(sample) for sample in islice(shards.shard(0), _SAMPLES)]
