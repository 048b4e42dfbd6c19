"""Counts the copies of the weights that averaging keeps on a device, and a step's waits for that device.

The CPU stands in for a GPU, so the counts are the same on any machine. The model is small, and the pieces
that go between blocks are the same share of it as they are of a model of a billion parameters.

    python -m benchmarks.device_use
"""

import json
import re
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.harness import print_table
from shoal.sync_spec import default_sync
from shoal.trainers import Loop
from shoal.trainers.sync import layout
from shoal.trainers.sync.link_stream import LinkStream
from tests.support.forked_job import run_forked

SYNCS = {
    "exact": {},
    "default": default_sync().model_dump(),
    "overlap": {"local_steps": 2, "block_rounds": 2, "overlap": True, "compression": "bf16"},
    "4 fragments": {
        "local_steps": 2,
        "block_rounds": 2,
        "fragments": 4,
        "max_period": 4,
        "compression": "qsgd8",
    },
}
_WIDTH, _LAYERS, _BATCH, _STEPS = 256, 2, 8, 13
_ROUND_STEPS = 4
_INNARDS = re.compile("/torch/(?!optim/)")
_READS = {"item", "tolist", "__float__", "__int__", "__bool__", "numpy", "cpu"}


class Use(NamedTuple):
    """The most of any worker."""

    copies: float
    """At the peak, in units of the whole model's weights in fp32."""
    waits: float
    """Of the training thread, in each step."""


def _caller() -> tuple[str, str]:
    """The file and the function that called torch, or that called the optimiser."""
    frame: Any = sys._getframe(1).f_back
    while frame and (
        frame.f_code.co_name == "__torch_function__" or _INNARDS.search(frame.f_code.co_filename)
    ):
        frame = frame.f_back
    return (
        (frame.f_code.co_filename, frame.f_code.co_name) if frame else ("", "")
    )  # Gloo's threads have none.


def _tensors(tree: Any) -> list[Tensor]:
    return [one for one in tree_leaves(tree) if isinstance(one, Tensor)]


class Memory:
    """The bytes that `trainers/sync` has allocated, on any thread, other than those meant for the host."""

    def __init__(self) -> None:
        self.peak = self._live = 0
        self._lock = threading.RLock()

    def add(self, size: int) -> None:
        with self._lock:
            self._live += size
            self.peak = max(self.peak, self._live)


class Allocations(TorchDispatchMode):
    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self._memory = memory

    def __torch_dispatch__(self, operator: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = operator(*arguments, **keywords or {})
        if not any(value.alias_info for value in operator._schema.returns):
            file, function = _caller()
            if "/trainers/sync/" in file and function != "on_host":
                for storage in (one.untyped_storage() for one in _tensors(result) if type(one) is Tensor):
                    self._memory.add(storage.nbytes())
                    weakref.finalize(storage, self._memory.add, -storage.nbytes())
        return result


class Waits(TorchFunctionMode):
    """Counts Shoal's reads of the device, and its blocking copies to it.

    A tensor is the host's if it was made without a `torch.device`, or only from the host's tensors.
    """

    count = 0

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, keywords = getattr(function, "__name__", ""), keywords or {}
        given = tree_leaves([arguments, keywords])
        on_host = [hasattr(one, "on_host") for one in _tensors(given)]
        to_device = any(isinstance(one, torch.device) for one in given)
        to_host = name == "cpu" or any(isinstance(one, str) and one == "cpu" for one in given)
        reads = (name in _READS or to_host) and not all(on_host)
        uploads = on_host == [False, True] if name == "copy_" else to_device and name == "tensor"
        uploads |= name == "to" and to_device and all(on_host)
        if (reads or uploads) and not keywords.get("non_blocking") and "/trainers/" in _caller()[0]:
            self.count += 1
        result = function(*arguments, **keywords)
        if isinstance(result, Tensor) and (to_host or (all(on_host) and not to_device)):
            result.on_host = True  # type: ignore[attr-defined]
        return result


def _train(results: Path, sharded: bool) -> None:
    model = nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS)))
    size = sum(parameter.nbytes for parameter in model.parameters())
    layout._BUCKET_BYTES = layout._BUCKET_BYTES * size // 4_000_000_000
    if sharded:
        torch.distributed.init_process_group("gloo")
        fully_shard(model)
    memory, waits, counts = Memory(), Waits(), []
    real: Callable[[LinkStream], Any] = LinkStream.current

    @contextmanager
    def watched(stream: LinkStream) -> Iterator[None]:
        with real(stream), Allocations(memory), Waits():
            yield

    LinkStream.current = watched  # type: ignore[method-assign, assignment]
    torch.Tensor.is_cpu = False  # Or Shoal would take its short cuts for a CPU.
    data = torch.randn(_BATCH * _STEPS, _WIDTH, generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.AdamW(model.parameters())
    loop = Loop(model, optimizer, data, batch_size=_BATCH, epochs=1, max_grad_norm=1)
    with Allocations(memory), waits:
        for _ in loop.epochs():
            for batch in loop.batches():
                counts.append(waits.count)
                loop.step(model(batch).square().mean())
    # The first round has the warm-up in it, and one of the others may have a checkpoint.
    rounds = pairwise(counts[_ROUND_STEPS::_ROUND_STEPS])
    fewest = min((later - earlier for earlier, later in rounds), default=0)
    use = Use(memory.peak / size, fewest / _ROUND_STEPS)
    with tempfile.NamedTemporaryFile("w", dir=results, delete=False) as file:
        json.dump(use, file)


def measure(folder: Path, sync: str, blocks: list[int], *, sharded: bool = False, check: bool = False) -> Use:
    (results := folder / "results").mkdir()
    workers = {"min": sum(blocks)} | ({"per_block": blocks[0], "sharded": True} if sharded else {})
    spec = {"sync": SYNCS[sync], "workers": workers, "check": check}
    job = run_forked(folder, _train, results, sharded, blocks=blocks, **spec)
    if job.last.outcome != "succeeded":
        raise RuntimeError(job.last.error)
    return Use(*map(max, zip(*(json.loads(path.read_text()) for path in results.iterdir()), strict=True)))


def main() -> None:
    shapes = {
        "one worker": ([1], False),
        "one block of 2": ([2], False),
        "two blocks of 1": ([1, 1], False),
        "two blocks of 2": ([2, 2], False),
        "two blocks of 2, FSDP2": ([2, 2], True),
    }
    rows = [["", *(f"copies, {sync}" for sync in SYNCS), *(f"waits a step, {sync}" for sync in SYNCS)]]
    for name, (blocks, sharded) in shapes.items():
        uses = []
        for sync in SYNCS:
            with tempfile.TemporaryDirectory() as folder:
                uses.append(measure(Path(folder), sync, blocks, sharded=sharded))
        rows.append([name, *(f"{use.copies:.2f}" for use in uses), *(f"{use.waits:.2f}" for use in uses)])
    print_table(rows)


if __name__ == "__main__":
    main()
