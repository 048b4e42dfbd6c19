"""Reads the files of MNIST and CIFAR, packed or unpacked, and never writes beside them.

torchvision's readers want a layout of their own, unpacked, which a read-only or packaged copy does not have.
"""

import gzip
import pickle
import struct
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shoal.errors import Invalid
from shoal.text import decode
from shoal.trainers.recipes import RecipeError
from shoal.trainers.recipes.images import ImagesInMemory

Parts = tuple[ImagesInMemory, ImagesInMemory, list[str]]
"""The training images, the test images, and the names of the classes."""

_CIFAR_PIXELS = 3 * 32 * 32
_MALFORMED = (EOFError, KeyError, ValueError, pickle.PickleError, struct.error, tarfile.TarError, zlib.error)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, Invalid, *_MALFORMED) as error:
        raise RecipeError(f"{path} is damaged or cannot be read: {error}") from error


def read_idx(path: Path, name: str, classes: list[str]) -> Parts:
    """Reads the four IDX files in `path`, or in `path/name/raw`, where torchvision keeps them."""
    folder = next((f for f in (path / name / "raw", path / "raw") if f.is_dir()), path)

    def part(prefix: str) -> ImagesInMemory:
        images = _idx_array(_find_idx(folder, f"{prefix}-images", 3), 3)
        labels = _idx_array(_find_idx(folder, f"{prefix}-labels", 1), 1)
        if len(images) != len(labels):
            raise RecipeError(f"{folder} has {len(images)} {prefix} images, but {len(labels)} labels")
        if not len(images) or images.shape[1] != images.shape[2]:
            raise RecipeError(f"{folder} has {prefix} images that are not square, or has none")
        if labels.max() >= len(classes):
            raise RecipeError(f"{folder} has a label {labels.max()}, but {name} has {len(classes)} classes")
        return ImagesInMemory(images[:, None], labels)

    return part("train"), part("t10k"), classes


def _find_idx(folder: Path, stem: str, dimensions: int) -> Path:
    # Unpacking on Windows restores the files' original names, which have a dot before `idx`.
    names = [f"{stem}{mark}idx{dimensions}-ubyte{suffix}" for mark in "-." for suffix in ("", ".gz")]
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise RecipeError(f"{folder} has no file {names[0]} or {names[1]}")


def _idx_array(path: Path, dimensions: int) -> Tensor:
    with _reading(path):
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):  # Browsers unpack a download and leave its name as it was.
            content = gzip.decompress(content)
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", content)
        if magic != 0x800 + dimensions:
            raise ValueError("it is not an IDX file of bytes")
        return torch.tensor(np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape))


def read_cifar(path: Path, classes: int) -> Parts:
    """Reads the Python or the binary version, from its archive, its folder, or the folder above either."""
    train, test, meta, listing = {
        10: ([f"data_batch_{n}" for n in range(1, 6)], "test_batch", "batches.meta", "batches.meta.txt"),
        100: (["train"], "test", "meta", "fine_label_names.txt"),
    }[classes]
    python, binary = [*train, test, meta], [*(f"{name}.bin" for name in [*train, test]), listing]
    field = "label" if classes == 10 else "fine_label"

    for place in [path, *sorted(path.glob(f"cifar-{classes}-*"))]:
        with _reading(place):
            files = _contents(place, {*python, *binary})
            if files.keys() >= set(python):
                *pickled, names = (pickle.loads(files[name], encoding="latin1") for name in python)
                batches = [(np.asarray(batch["data"]), np.array(batch[f"{field}s"])) for batch in pickled]
                return _cifar_parts(batches, names[f"{field}_names"], classes)
            if files.keys() >= set(binary):
                # Each record is a label and the pixels; in CIFAR-100 a coarse label comes first.
                start = 1 if classes == 10 else 2
                tables = [np.frombuffer(files[name], np.uint8) for name in binary[:-1]]
                records = [table.reshape(-1, start + _CIFAR_PIXELS) for table in tables]
                batches = [(rows[:, start:], rows[:, start - 1]) for rows in records]
                lines = decode(files[listing], listing).splitlines()
                return _cifar_parts(batches, [line.strip() for line in lines if line.strip()], classes)
    raise RecipeError(
        f"{path} holds neither cifar-{classes}-python.tar.gz nor all of its files: {', '.join(python)}"
    )


def _contents(place: Path, names: set[str]) -> dict[str, bytes]:
    """Reads whichever of the named files are in a folder or an archive."""
    if place.is_dir():
        return {name: (place / name).read_bytes() for name in names if (place / name).is_file()}
    if not place.name.endswith((".tar", ".tar.gz", ".tgz")):
        return {}
    with tarfile.open(place) as archive:
        members = ((Path(member.name).name, archive.extractfile(member)) for member in archive)
        return {name: file.read() for name, file in members if file and name in names}


def _cifar_parts(batches: list[tuple[np.ndarray, np.ndarray]], names: list[str], classes: int) -> Parts:
    """The last batch is for testing. Copies that were saved again can have other shapes and numberings."""
    if len(names) != classes:
        raise ValueError(f"it names {len(names)} classes, not {classes}")
    for pixels, labels in batches:
        if pixels.dtype != np.uint8 or pixels.shape[1:] not in ((_CIFAR_PIXELS,), (3, 32, 32)):
            raise ValueError(f"its images are {pixels.dtype} {pixels.shape[1:]}, not rows of 3,072 bytes")
        if labels.shape != (len(pixels),) or not len(labels):
            raise ValueError(f"a batch has {len(pixels)} images and {labels.size} labels")
        if not 0 <= labels.min() <= labels.max() < classes:
            raise ValueError(f"its labels run from {labels.min()} to {labels.max()}, not 0 to {classes - 1}")
    return _cifar_part(batches[:-1]), _cifar_part(batches[-1:]), names


def _cifar_part(batches: list[tuple[np.ndarray, np.ndarray]]) -> ImagesInMemory:
    pixels, labels = (np.concatenate(arrays) for arrays in zip(*batches, strict=True))
    return ImagesInMemory(torch.from_numpy(pixels.reshape(-1, 3, 32, 32)), torch.from_numpy(labels))
