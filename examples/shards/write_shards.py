"""Writes scikit-learn's digits as shards: `python write_shards.py /tmp/digits parquet`, or `tar`."""

import io
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet
from sklearn.datasets import load_digits


def write_parquet(path, images, digits):
    parquet.write_table(pa.table({"pixels": list(images.reshape(-1, 64)), "digit": digits}), path)


def write_tar(path, images, digits):
    """As in WebDataset, a sample is a run of files whose names differ only in the suffix."""
    with tarfile.open(path, "w") as tar:
        for number, (image, digit) in enumerate(zip(images, digits, strict=True)):
            png = io.BytesIO()
            Image.fromarray(image).save(png, "png")
            for suffix, data in {"png": png.getvalue(), "cls": str(digit).encode()}.items():
                member = tarfile.TarInfo(f"{number:06}.{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


folder, kind = Path(sys.argv[1]), sys.argv[2]
write = {"parquet": write_parquet, "tar": write_tar}[kind]
data = load_digits()
order = np.random.default_rng(0).permutation(len(data.target))
for number, rows in enumerate(np.array_split(order, 20)):
    path = folder / ("train" if number < 16 else "validation") / f"{number:02}.{kind}"
    path.parent.mkdir(parents=True, exist_ok=True)
    write(path, data.images[rows].astype(np.uint8), data.target[rows])
