"""A job's only worker against a bare PyTorch loop, on one GPU: ResNet-50, and a transformer of 1.1 billion.

Both sides train on one batch that is already on the GPU, so that the loop is all that differs.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import torch
import torch._dynamo  # Or each run's first optimiser would spend seconds importing it.
import torchvision
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.harness import note, print_table
from benchmarks.one_worker import as_worker, in_process
from shoal.trainers import Loop

WARM_UP_STEPS = 8
VOCABULARY, WIDTH, TOKENS = 32_000, 2048, 1024
SYNCS = {"exact": {}, "local steps": {"local_steps": 2, "block_rounds": 4}}


@dataclass
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[], Tensor]
    batch_size: int
    steps: int


def resnet() -> Workload:
    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    images = torch.randn(256, 3, 224, 224).to(memory_format=torch.channels_last)
    labels = torch.randint(1000, [256])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    return Workload(model, optimizer, lambda: cross_entropy(model(images), labels), 256, steps=32)


def transformer() -> Workload:
    layer = nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, 0, "gelu", batch_first=True, norm_first=True)
    layers = nn.TransformerEncoder(layer, 20, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
    embed, head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
    model = nn.ModuleList([embed, layers, head])
    tokens = torch.randint(VOCABULARY, [8, TOKENS + 1])
    mask = nn.Transformer.generate_square_subsequent_mask(TOKENS)

    def loss() -> Tensor:
        logits = head(layers(embed(tokens[:, :-1]), mask, is_causal=True))
        return cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    return Workload(model, torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True), loss, 8, steps=16)


def bare_steps(work: Workload) -> Iterator[None]:
    while True:
        with torch.autocast("cuda", torch.bfloat16):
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


def measure(make: Callable[[], Workload], steps_of: Callable[[Workload], Iterator[None]]) -> Result:
    torch.backends.cudnn.benchmark = True
    with torch.device("cuda"):
        work = make()
    steps = steps_of(work)

    def run(count: int) -> float:
        for _ in range(count):
            next(steps)
        torch.cuda.synchronize()
        return time.perf_counter()

    began_s = run(WARM_UP_STEPS)
    torch.cuda.reset_peak_memory_stats()
    step_s = (run(work.steps) - began_s) / work.steps
    with warnings.catch_warnings(record=True, action="always") as warned:
        torch.cuda.set_sync_debug_mode("warn")
        for _ in range(WARM_UP_STEPS):
            next(steps)
    waits = sum("synchronizing CUDA operation" in str(warning.message) for warning in warned)
    return Result(step_s, torch.cuda.max_memory_allocated() / 1e9, waits / WARM_UP_STEPS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    rows = [["model", "loop", "step", "of bare PyTorch's speed", "peak memory", "waits a step"]]
    for name, make in {"ResNet-50": resnet, "transformer": transformer}.items():
        trials = []
        for _ in range(args.repeats):
            # No checkpoint falls due, and the run ends long before its budget.
            ours = [
                as_worker(measure, make, loop_steps, sync=sync, checkpoints={"every_s": 10**6})
                for sync in SYNCS.values()
            ]
            trials.append([in_process(measure, make, bare_steps), *ours])
            note(f"{name}: {trials[-1]}")
        results = [Result(*map(median, zip(*runs, strict=True))) for runs in zip(*trials, strict=True)]
        for way, (step_s, peak_gb, waits) in zip(["bare PyTorch", *SYNCS], results, strict=True):
            speed = results[0].step_s / step_s
            rows.append(
                [name, way, f"{1000 * step_s:.1f} ms", f"{speed:.1%}", f"{peak_gb:.1f} GB", f"{waits:g}"]
            )
    print_table(rows)
    print(in_process(torch.cuda.get_device_name))


if __name__ == "__main__":
    main()
