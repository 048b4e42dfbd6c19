"""A summary of a few samples of a data set, by which a worker can tell whether it has the job's data."""

import time
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.trainers.seeds import preserving_random_state, seed_all

_SAMPLES, _LEAVES, _VALUES = 16, 32, 4096
_LONGEST_S = 2.0
_TOLERANCE = 1e-3
"""Processors differ in how they round when they resize an image."""

Summary = dict[str, tuple[float, float]]
"""For each leaf of a sample, by its path: a weighted sum, and the size against which sums are compared."""


class DatasetFingerprint:
    """Augmentation does not change it: global generators are seeded, and what still varies is left out."""

    def __init__(self, dataset: Any) -> None:
        self._summaries: dict[int, Summary] = {}
        varying: set[str] = set()
        deadline_s = time.monotonic() + _LONGEST_S
        with preserving_random_state():
            for index in np.random.RandomState(0).randint(len(dataset), size=_SAMPLES).tolist():
                first, second = _read(dataset, index), _read(dataset, index)
                varying |= {path for path in first | second if first.get(path) != second.get(path)}
                self._summaries[index] = first
                if time.monotonic() > deadline_s:
                    break
        for own in self._summaries.values():
            for path in varying & own.keys():
                del own[path]

    def state_dict(self) -> dict[int, Summary]:
        return self._summaries

    def load_state_dict(self, job_summaries: dict[int, Summary]) -> None:
        shared = self._summaries.keys() & job_summaries.keys()
        paths = {index: differs(self._summaries[index], job_summaries[index]) for index in sorted(shared)}
        differing = {index: path for index, path in paths.items() if path}
        # A generator of the data set's own may augment one sample alike twice, by chance.
        if len(differing) >= min(2, max(1, len(shared))):
            index, path = next(iter(differing.items()))
            raise RuntimeError(
                f"This worker's data set is not the job's: {len(differing)} of {len(shared)} samples differ, "
                f"such as dataset[{index}]{path.strip()}. Seed any random split, sort lists of files and "
                "labels, and give every node the same data"
            )
        self._summaries = job_summaries


def differs(own: Summary, theirs: Summary) -> str | None:
    """The path of a leaf in which two samples differ, if there is one."""
    for path in sorted(own.keys() & theirs.keys()):
        (total, size), (other, _) = own[path], theirs[path]
        if abs(total - other) > _TOLERANCE * size:
            return path or " "
    return None


def summarise(sample: Any) -> Summary:
    return dict(islice(_leaves(sample, ""), _LEAVES))


def _read(dataset: Any, index: int) -> Summary:
    seed_all(index % 2**32)
    try:
        return summarise(dataset[index])
    except Exception:  # It may not be ready until an epoch begins. A real fault will show in training.
        return {}


def _leaves(value: Any, path: str) -> Iterator[tuple[str, tuple[float, float]]]:
    match value:
        case str() if not value.startswith("/"):  # Each worker has the job's files under a path of its own.
            yield path, (float(zlib.crc32(value.encode(errors="replace"))), 0.0)
        case Mapping():
            for key, item in value.items():
                yield from _leaves(item, f"{path}[{key!r}]")
        case list() | tuple() if not (len(value) > _LEAVES and isinstance(value[0], Real)):
            for index, item in enumerate(value):
                yield from _leaves(item, f"{path}[{index}]")
        case Tensor():
            flat = value.detach().to_dense().reshape(-1)
            kind = torch.float64 if flat.is_floating_point() else torch.int64
            yield path, _weighted_sum(flat[:: 1 + len(flat) // _VALUES].to("cpu", kind).numpy())
        case _ if (array := np.asarray(value)).dtype.kind in "biuf":  # Numbers, arrays and PIL's images.
            yield path, _weighted_sum(array.reshape(-1)[:: 1 + array.size // _VALUES])


def _weighted_sum(values: Any) -> tuple[float, float]:
    exact = values.dtype.kind != "f" and len(values) == 1
    values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    size = 0.0 if exact else float(np.linalg.norm(values))
    return float(values @ np.cos(np.arange(len(values)) ** 2)), size
