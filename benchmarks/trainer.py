"""A job's only worker with `elastic(Trainer)` against the stock `Trainer`: distilgpt2 with LoRA.

Runs of the two take turns, on a GPU in bfloat16 if there is one. Each is timed after its warm-up.
"""

import argparse
import os
import tempfile
import time
from contextlib import redirect_stdout
from statistics import median
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from benchmarks.harness import note, print_table
from benchmarks.one_worker import as_worker, in_process
from shoal.trainers.huggingface import elastic

WARM_UP_STEPS = 4
ACCUMULATION = 2
SYNCS: dict[str, dict[str, Any]] = {"exact": {"sync": {"local_steps": 1}}, "default sync": {}}


class StepTimes(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if args.device.type == "cuda" and state.global_step in (WARM_UP_STEPS, state.max_steps):
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def pad(rows: list[Any]) -> dict[str, torch.Tensor]:
    labels = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], True, -100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels.ne(-100).long(), "labels": labels}


def samples_per_s(is_elastic: bool, steps: int | None) -> float:
    """The weights and tokens are random, which takes as long and needs no download."""
    on_gpu = torch.cuda.is_available()
    batch, longest, steps = (32, 256, steps or 100) if on_gpu else (4, 32, steps or 10)
    transformers.set_seed(0)
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    model = get_peft_model(GPT2LMHeadModel(GPT2Config(n_layer=6)), LoraConfig(r=8, fan_in_fan_out=True))
    lengths = torch.randint(longest // 4, longest + 1, [(WARM_UP_STEPS + steps) * ACCUMULATION * batch])
    data = [{"input_ids": torch.randint(50_000, [length])} for length in lengths.tolist()]
    times = StepTimes()
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        args = TrainingArguments(
            folder,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=ACCUMULATION,
            num_train_epochs=1,
            bf16=on_gpu,
            logging_steps=10,
            label_names=["labels"],
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=on_gpu,
        )
        kind = elastic(Trainer) if is_elastic else Trainer
        kind(model=model, args=args, train_dataset=data, data_collator=pad, callbacks=[times]).train()
    return steps * ACCUMULATION * batch / (times.ends[-1] - times.ends[WARM_UP_STEPS - 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of each contender")
    parser.add_argument("--steps", type=int, help="timed in each run: 100 on a GPU, and otherwise 10")
    options = parser.parse_args()
    rates: dict[str, list[float]] = {name: [] for name in ("stock Trainer", *SYNCS)}
    for run in range(options.runs):
        names = list(rates)
        for name in names[run % len(names) :] + names[: run % len(names)]:
            if name in SYNCS:
                rates[name].append(as_worker(samples_per_s, True, options.steps, **SYNCS[name]))
            else:
                rates[name].append(in_process(samples_per_s, False, options.steps))
            note(f"{name}: {rates[name][-1]:.2f} samples/s")
    stock = median(rates["stock Trainer"])
    rows = [
        [name, f"{median(own):.2f}", f"{min(own):.2f} to {max(own):.2f}", f"{median(own) / stock:.1%}"]
        for name, own in rates.items()
    ]
    print_table([["contender", "samples/s, median", "range", "of the stock Trainer"], *rows])


if __name__ == "__main__":
    main()
