"""Trains on Parquet or tar shards, in a folder or on S3. With no server: `python train.py /tmp/digits`."""

import io
import sys
import tarfile
from itertools import groupby

import numpy as np
import torch
from PIL import Image
from pyarrow import parquet
from torch import nn
from torch.nn.functional import cross_entropy

from shoal.trainers import Loop, Shards, job_params


def read_parquet(path):
    # One batch of rows is in memory at a time, however large the file is.
    for rows in parquet.ParquetFile(path, pre_buffer=False).iter_batches(1024):
        for row in rows.to_pylist():
            yield torch.tensor(row["pixels"]) / 16, row["digit"]


def read_tar(path):
    with tarfile.open(path, "r|*") as tar:
        for _, members in groupby(tar, lambda member: member.name.partition(".")[0]):
            files = {member.name.partition(".")[2]: tar.extractfile(member).read() for member in members}
            pixels = np.array(Image.open(io.BytesIO(files["png"])))
            yield torch.from_numpy(pixels).flatten() / 16, int(files["cls"])


def read(path):
    """The path is always that of a local file. A shard on S3 has been fetched into the node's cache."""
    return read_parquet(path) if path.endswith(".parquet") else read_tar(path)


def score(batch):
    pixels, digits = batch
    return {"accuracy": (model(pixels).argmax(dim=1) == digits).float().mean()}


data = job_params().get("data") or sys.argv[1]
train, validation = Shards(f"{data}/train", read), Shards(f"{data}/validation", read)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

loop = Loop(model, optimizer, train, batch_size=64, epochs=5, loader_workers=1)
for _ in loop.epochs():
    for pixels, digits in loop.batches():
        loop.step(cross_entropy(model(pixels), digits))
    loop.report(**loop.evaluate(validation, score))

if loop.is_leader:
    torch.save(model.state_dict(), loop.output_dir / "model.pt")
