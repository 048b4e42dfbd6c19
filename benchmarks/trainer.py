"""A job's only worker with `elastic(Trainer)` against the stock `Trainer`: distilgpt2 with LoRA.

It runs on a GPU in bfloat16 if there is one. A shared machine's speed drifts by more than is to be measured,
so the contenders train side by side on the same batches, and take turns every few steps.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import repeat
from statistics import harmonic_mean, quantiles
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from benchmarks.harness import print_table
from benchmarks.one_worker import as_worker
from shoal.trainers.huggingface import elastic

ACCUMULATION = 2
SPECS: dict[str, dict[str, Any] | None] = {
    "stock Trainer": None,
    "elastic, default sync": {},
    "elastic, exact": {"sync": {"local_steps": 1}},
}
SIZES = {
    # The batch, its longest sample's tokens, and a turn's steps.
    "cpu": (4, 32, 5),
    "cuda": (32, 256, 10),
}
_FORK = multiprocessing.get_context("fork")
_MAY_TRAIN = [_FORK.Semaphore(number == 0) for number in range(len(SPECS))]


class Turns(TrainerCallback):
    """Hands the machine to the next contender after every few steps, and times this one's turns."""

    def __init__(self, contender: int, steps: int) -> None:
        self._contender, self._steps = contender, steps
        self.seconds: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._wait()

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step % self._steps == 0:
            if args.device.type == "cuda":
                torch.cuda.synchronize()
            self.seconds.append(time.perf_counter() - self._began_s)
            self._pass_on()
            self._wait()  # After the last turn too, so that winding down slows nobody.

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._pass_on()

    def _pass_on(self) -> None:
        _MAY_TRAIN[(self._contender + 1) % len(SPECS)].release()

    def _wait(self) -> None:
        if not _MAY_TRAIN[self._contender].acquire(timeout=120):
            raise TimeoutError("Another contender has failed")
        self._began_s = time.perf_counter()


def pad(rows: list[Any]) -> dict[str, torch.Tensor]:
    labels = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], True, -100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels.ne(-100).long(), "labels": labels}


def samples_per_s(is_elastic: bool, contender: int, turns: int) -> list[float]:
    """In each turn after one that warms up. Random weights and tokens take as long, and need no download."""
    on_gpu = torch.cuda.is_available()
    batch, longest, steps = SIZES["cuda" if on_gpu else "cpu"]
    transformers.set_seed(0)
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    model = get_peft_model(GPT2LMHeadModel(GPT2Config(n_layer=6)), LoraConfig(r=8, fan_in_fan_out=True))
    lengths = torch.randint(longest // 4, longest + 1, [(1 + turns) * steps * ACCUMULATION * batch])
    data = [{"input_ids": torch.randint(50_000, [length])} for length in lengths.tolist()]
    times = Turns(contender, steps)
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
    return [steps * ACCUMULATION * batch / seconds for seconds in times.seconds[1:]]


def run(contender: int, turns: int) -> list[float]:
    spec = list(SPECS.values())[contender]
    if spec is None:
        return samples_per_s(False, contender, turns)
    # Nobody saves. A checkpoint is written in the background, which would be in another contender's turn.
    return as_worker(samples_per_s, True, contender, turns, checkpoints={"every_s": 10**6}, **spec)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=16, help="timed for each contender")
    turns = parser.parse_args().turns
    with ProcessPoolExecutor(len(SPECS), _FORK) as processes:
        rates = list(processes.map(run, range(len(SPECS)), repeat(turns)))
    rows = [["contender", "samples/s", "of the stock Trainer", "quartiles over turns"]]
    for name, own in zip(SPECS, rates, strict=True):
        low, _, high = quantiles(rate / stock for rate, stock in zip(own, rates[0], strict=True))
        mean = harmonic_mean(own)
        rows.append(
            [name, f"{mean:.2f}", f"{mean / harmonic_mean(rates[0]):.1%}", f"{low:.1%} to {high:.1%}"]
        )
    print_table(rows)


if __name__ == "__main__":
    main()
