"""A job's only worker against a bare PyTorch loop, on one GPU: ResNet-50, and a transformer of 1.1 billion.

Both sides train on one batch that is already on the GPU, so that the loop is all that differs.
"""

import argparse
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple
from unittest import mock

import torch
import torch._dynamo  # Or each run's first optimiser would spend seconds importing it.
import torchvision
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.harness import note, print_table
from benchmarks.one_worker import as_worker, in_process
from shoal.trainers import Loop

ROUND_STEPS = 8
SYNCS = {"exact": {}, "local steps": {"local_steps": 2, "block_rounds": 4}}


@dataclass
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[], Tensor]
    batch_size: int
    steps: int


def resnet(toy: bool) -> Workload:
    batch, side = (2, 1) if toy else (256, 224)
    model = nn.Sequential(nn.Conv2d(3, 1000, 1), nn.Flatten()) if toy else torchvision.models.resnet50()
    model = model.to(memory_format=torch.channels_last)
    images = torch.randn(batch, 3, side, side).to(memory_format=torch.channels_last)
    labels = torch.randint(1000, [batch])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    return Workload(model, optimizer, lambda: cross_entropy(model(images), labels), batch, steps=48)


def transformer(toy: bool) -> Workload:
    vocabulary, width, depth, length = (50, 32, 1, 4) if toy else (32_000, 2048, 20, 1024)
    layer = nn.TransformerEncoderLayer(width, 16, 4 * width, 0, "gelu", batch_first=True, norm_first=True)
    layers = nn.TransformerEncoder(layer, depth, nn.LayerNorm(width), enable_nested_tensor=False)
    embed, head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
    model = nn.ModuleList([embed, layers, head])
    tokens = torch.randint(vocabulary, [8, length + 1])
    mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)

    def loss() -> Tensor:
        logits = head(layers(embed(tokens[:, :-1]), mask, is_causal=True))
        return cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    return Workload(model, torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True), loss, 8, steps=24)


def bare_steps(work: Workload) -> Iterator[None]:
    device = next(work.model.parameters()).device.type
    while True:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = work.loss()
        loss.backward()
        work.optimizer.step()
        work.optimizer.zero_grad()
        yield


def loop_steps(work: Workload) -> Iterator[None]:
    loop = Loop(work.model, work.optimizer, range(10**6), batch_size=work.batch_size, epochs=1)
    for _ in loop.epochs():
        for _ in loop.batches():
            loop.step(work.loss())
            yield


class Result(NamedTuple):
    step_s: float
    peak_gb: float
    waits: float
    """For the GPU, in each step."""


def measure(
    make: Callable[[bool], Workload], steps_of: Callable[[Workload], Iterator[None]], toy: bool
) -> Result:
    torch.backends.cudnn.benchmark = True
    with torch.device("cpu" if toy else "cuda"):
        work = make(toy)
    steps = steps_of(work)

    def run(count: int) -> float:
        for _ in range(count):
            next(steps)
        if not toy:
            torch.cuda.synchronize()
        return time.perf_counter()

    began_s = run(ROUND_STEPS if toy else 2 * ROUND_STEPS)
    if not toy:
        torch.cuda.reset_peak_memory_stats()
    count = ROUND_STEPS if toy else work.steps
    step_s = (run(count) - began_s) / count
    if toy:
        return Result(step_s, 0, 0)
    return Result(step_s, torch.cuda.max_memory_allocated() / 1e9, count_waits(steps) / ROUND_STEPS)


def count_waits(steps: Iterator[None]) -> int:
    """In one round. torch warns of every wait but one for an event."""
    event = torch.cuda.Event
    with (
        mock.patch.object(event, "synchronize", autospec=True, side_effect=event.synchronize) as for_events,
        warnings.catch_warnings(record=True, action="always") as warned,
    ):
        torch.cuda.set_sync_debug_mode("warn")
        for _ in range(ROUND_STEPS):
            next(steps)
    others = sum("synchronizing CUDA operation" in str(warning.message) for warning in warned)
    return int(for_events.call_count) + others


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--toy", action="store_true", help="Tiny models on the CPU, to see that it runs.")
    args = parser.parse_args()
    if args.toy:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not in_process(torch.cuda.is_available):
        sys.exit(f"torch {torch.__version__} finds no GPU. With --toy this runs on the CPU, at a tiny size.")

    rows = [["model", "loop", "step", "of bare PyTorch's speed", "peak memory", "waits a step"]]
    for name, make in {"ResNet-50": resnet, "1.1B transformer": transformer}.items():
        trials = []
        for _ in range(args.repeats):
            # No checkpoint falls due, and the run ends long before its budget.
            ours = [
                as_worker(measure, make, loop_steps, args.toy, sync=sync, checkpoints={"every_s": 10**6})
                for sync in SYNCS.values()
            ]
            trials.append([in_process(measure, make, bare_steps, args.toy), *ours])
            note(f"{name}: {trials[-1]}")
        results = [Result(*map(median, zip(*runs, strict=True))) for runs in zip(*trials, strict=True)]
        for way, (step_s, peak_gb, waits) in zip(["bare PyTorch", *SYNCS], results, strict=True):
            speed = results[0].step_s / step_s
            rows.append(
                [name, way, f"{1000 * step_s:.1f} ms", f"{speed:.1%}", f"{peak_gb:.1f} GB", f"{waits:g}"]
            )
    print_table(rows)
    print("Tiny stand-ins for the models, on the CPU" if args.toy else in_process(gpu_name))


def gpu_name() -> str:
    return f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"


if __name__ == "__main__":
    main()
