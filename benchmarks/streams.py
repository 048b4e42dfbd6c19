"""Samples a second from `Shards` against a plain `DataLoader`, and memory from 1 to 10 million samples.

The loop's body does nothing, so only the cost of delivering samples is measured.
"""

import argparse
import gc
import io
import re
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby, product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
import torch._dynamo  # Or each run's first optimiser would spend seconds importing it.
from pyarrow import parquet
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks import one_worker
from benchmarks.harness import note, print_table
from benchmarks.one_worker import in_process
from shoal.trainers import Loop, Shards

TOKENS = 256
INTERLEAVE = 8
ROW_GROUP = 4096
Read = Callable[[Path], Iterable[Any]]


def write_parquet(path: Path, samples: int, width: int = TOKENS) -> None:
    tokens = np.random.default_rng(0).integers(50_000, size=samples * width, dtype=np.int32)
    columns = {"tokens": pa.FixedSizeListArray.from_arrays(tokens, width), "label": np.arange(samples) % 10}
    parquet.write_table(pa.table(columns), path, row_group_size=ROW_GROUP)


def parquet_batches(path: Path) -> Iterator[pa.RecordBatch]:
    return parquet.ParquetFile(path, pre_buffer=False).iter_batches(1024, use_threads=False)


def read_rows(path: Path) -> Iterator[Any]:
    for rows in parquet_batches(path):
        for row in rows.to_pylist():
            yield torch.tensor(row["tokens"]), row["label"]


def read_columns(path: Path) -> Iterator[Any]:
    for rows in parquet_batches(path):
        tokens = rows["tokens"].flatten().to_numpy().reshape(len(rows), -1).astype(np.int64)
        yield from zip(torch.from_numpy(tokens), rows["label"].to_pylist(), strict=True)


def read_labels(path: Path) -> Iterator[int]:
    for rows in parquet_batches(path):
        yield from rows["label"].to_pylist()


def write_tar(path: Path, samples: int) -> None:
    random = np.random.default_rng(0)
    with tarfile.open(path, "w") as tar:
        for number in range(samples):
            for suffix, data in {"rgb": random.bytes(3 * 32 * 32), "cls": b"%d" % (number % 10)}.items():
                member = tarfile.TarInfo(f"{number:06}.{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


def read_tar(path: Path) -> Iterator[Any]:
    with tarfile.open(path) as tar:
        for _, members in groupby(tar, lambda member: member.name.partition(".")[0]):
            image, label = (bytearray(tar.extractfile(member).read()) for member in members)
            yield torch.frombuffer(image, dtype=torch.uint8).view(3, 32, 32), int(label)


@dataclass(frozen=True)
class Files(IterableDataset[Any]):
    """The plain way to stream files. It does not shuffle, and `Shards` does."""

    paths: list[Path]
    read: Read
    samples_each: int

    def __iter__(self) -> Iterator[Any]:
        loader = get_worker_info()
        for path in self.paths[loader.id :: loader.num_workers] if loader else self.paths:
            yield from self.read(path)


def make_files(folder: Path, write: Callable[[Path, int], None], read: Read, shards: int, each: int) -> Files:
    folder = Path(tempfile.mkdtemp(dir=folder))
    paths = [folder / str(number) for number in range(shards)]
    in_process(write, paths[0], each)
    for path in paths[1:]:
        path.hardlink_to(paths[0])
    return Files(paths, read, each)


class Run(NamedTuple):
    files: Files
    batch_size: int
    processes: int = 0
    whole_pass: bool = False


class Result(NamedTuple):
    samples_per_s: float
    peak_mb: float
    coordinator_peak_mb: float = 0


def drain(batches: Iterable[Any], run: Run) -> Result:
    """Times two whole turns of the open shards in mid-stream, so that reading ahead gains nothing."""
    batches, turn = iter(batches), INTERLEAVE * run.files.samples_each // run.batch_size
    skip(batches, turn // 2)
    began_s = time.perf_counter()
    skip(batches, 2 * turn)
    seconds = time.perf_counter() - began_s
    if run.whole_pass:
        skip(batches, turn * len(run.files.paths) // INTERLEAVE - turn // 2 - 2 * turn)
    return Result(2 * turn * run.batch_size / seconds, peak_mb())


def skip(batches: Iterator[Any], count: int) -> None:
    for _ in range(count):
        next(batches)


def data_loader(run: Run) -> Result:
    return drain(DataLoader(run.files, run.batch_size, num_workers=run.processes), run)


def alone(run: Run) -> Result:
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    shards = Shards(run.files.paths, run.files.read, interleave=INTERLEAVE)
    loop = Loop(model, optimizer, shards, batch_size=run.batch_size, epochs=1, loader_workers=run.processes)
    (result,) = [drain(loop.batches(), run) for _ in loop.epochs()]
    return result


def as_worker(run: Run) -> Result:
    return one_worker.as_worker(alone, run)._replace(coordinator_peak_mb=peak_mb())


def peak_mb() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def speed(folder: Path, repeats: int) -> None:
    shards = 5 * INTERLEAVE
    columns = make_files(folder, write_parquet, read_columns, shards, ROW_GROUP)
    cases = [
        ("tar", make_files(folder, write_tar, read_tar, shards, 512), 64),
        ("Parquet, by row", make_files(folder, write_parquet, read_rows, shards, 1536), 64),
        ("Parquet, by column", columns, 64),
        ("Parquet, by column", columns, 1024),
    ]
    rows = [["files", "batch", "loader processes", "`DataLoader`, samples/s", "script alone", "as a worker"]]
    for (kind, files, batch_size), processes in product(cases, (0, 1)):
        note(f"{kind}, batch {batch_size}, {processes} loader processes")
        run, ways = Run(files, batch_size, processes), (data_loader, alone, as_worker)
        trials = [[in_process(way, run).samples_per_s for way in ways] for _ in range(repeats)]
        peer, *ours = map(median, zip(*trials, strict=True))
        shares = [f"{own / peer:.0%}" for own in ours]
        rows.append([kind, f"{batch_size:,}", str(processes), f"{peer:,.0f}", *shares])
    print_table(rows)


def memory(folder: Path) -> None:
    rows = [["samples", "shards", "worker's peak", "coordinator's peak"]]
    for shards, each in [(40, 25_000), (400, 25_000), (40, 250_000)]:
        note(f"{shards} shards of {each:,} samples")
        files = make_files(folder, partial(write_parquet, width=4), read_labels, shards, each)
        _, worker_mb, coordinator_mb = in_process(as_worker, Run(files, 1000, whole_pass=True))
        rows.append([f"{shards * each:,}", str(shards), f"{worker_mb:.0f} MB", f"{coordinator_mb:.0f} MB"])
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "memory"])
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()

    torch.set_num_threads(1)
    gc.collect()  # Or each forked run would begin with a collection of all that was imported.
    with tempfile.TemporaryDirectory() as folder:
        if args.only != "memory":
            speed(Path(folder), args.repeats)
        if args.only != "speed":
            memory(Path(folder))


if __name__ == "__main__":
    main()
