"""What two LoRA fine-tunes of distilgpt2 store, with their base stored once and with plain checkpoints."""

import math
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from benchmarks.harness import print_table
from shoal.storage.checkpoints import WEIGHTS, CheckpointStore
from shoal.storage.stores import Storage
from shoal.trainers import Loop
from tests.support.threaded_job import ThreadedJob

RANK = 4
EPOCHS = 3
BEST = {"best": {"metric": "epoch", "mode": "max"}}
"""Every epoch is the best so far, and so is saved."""


class LowRank(nn.Module):
    def __init__(self, base: nn.Module, inputs: int, outputs: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.randn(inputs, RANK) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(RANK, outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.base(inputs) + inputs @ self.down @ self.up


def fine_tune(*_: object) -> dict[str, Tensor]:
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", local_files_only=True)
    model.requires_grad_(False)
    for block in model.transformer.h:
        block.attn.c_attn = LowRank(block.attn.c_attn, *block.attn.c_attn.weight.shape)
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad])
    loop = Loop(model, optimizer, torch.randint(model.config.vocab_size, (4, 8)), batch_size=2, epochs=EPOCHS)
    for epoch in loop.epochs():
        for tokens in loop.batches():
            loop.step(model(tokens, labels=tokens).loss)
        loop.report(epoch=epoch)
    return model.state_dict()


def two_jobs(folder: Path) -> list[str]:
    storage, stored = Storage(str(folder / "storage")), []
    for job_id in ("first", "second"):
        (folder / job_id).mkdir()
        options = {"storage": storage.url, "job_id": job_id, "sync": {}, "checkpoints": BEST}
        with ThreadedJob(folder / job_id, fine_tune, **options) as job:
            job.add()
            (trained,) = job.results()
        content = CheckpointStore(storage, job_id).get(job.checkpoints[-1], WEIGHTS)
        torch.testing.assert_close(safetensors.torch.load(content), dict(trained), rtol=0, atol=0)
        if len(job.checkpoints) != EPOCHS:
            raise RuntimeError(f"{len(job.checkpoints)} checkpoints were written, not {EPOCHS}")
        stored.append(sum(file.size for file in storage.listing().values()))
    sizes = [job.checkpoints[-1].size_bytes, *stored, len(content)]
    return [f"{size / 1e6:,.2f} MB" for size in sizes]


def main() -> None:
    rows = [["", "one checkpoint", "after one job", "after two jobs", "a download"]]
    plain = patch("shoal.trainers.state.frozen._LEAST_TOTAL_BYTES", math.inf)
    for way, setting in {"plain checkpoints": plain, "the base stored once": nullcontext()}.items():
        with tempfile.TemporaryDirectory() as scratch, setting:
            rows.append([way, *two_jobs(Path(scratch))])
    print_table(rows)


if __name__ == "__main__":
    main()
