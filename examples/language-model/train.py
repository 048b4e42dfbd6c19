"""Trains a small GPT on Python's own source. With no server, `python train.py` trains in one process."""

import math
from functools import partial

import torch
from corpus import PADDING, VOCABULARY, decode, encode, read_windows, write_shards
from model import GPT
from torch.nn.functional import cross_entropy

from shoal.trainers import Loop, Mean, Shards, job_params

# These take about a minute on one core. On a GPU, raise the sizes and lower the rate.
params = {
    "steps": 2000,
    "validate_every": 250,
    "batch_size": 32,
    "lr": 6e-3,
    "context": 32,
    "width": 64,
    "layers": 2,
    "heads": 4,
    "seed": 0,
} | job_params()

training_paths, validation_paths = write_shards("shards")
read = partial(read_windows, context=params["context"])
validation = Shards(validation_paths, read)

torch.manual_seed(params["seed"])
model = GPT(VOCABULARY, params["context"], params["width"], params["layers"], params["heads"])
optimizer = torch.optim.AdamW(
    [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0},
    ],
    betas=(0.9, 0.99),
    fused=True,
)


def learning_rate(step):
    """Rises for the first 5% of the steps, and then falls along a cosine to a tenth."""
    rising = (step + 1) / (0.05 * params["steps"])
    falling = 0.55 + 0.45 * math.cos(math.pi * step / params["steps"])
    return params["lr"] * min(rising, falling)


def loss_and_tokens(windows):
    inputs, targets = windows[:, :-1], windows[:, 1:].flatten()
    loss = cross_entropy(model(inputs).flatten(0, 1), targets, ignore_index=PADDING)
    return loss, (targets != PADDING).sum()


def score(windows):
    loss, tokens = loss_and_tokens(windows)
    return {"val_loss": Mean(loss, weight=tokens)}


loop = Loop(
    model,
    optimizer,
    Shards(training_paths, read),
    batch_size=params["batch_size"],
    steps=params["steps"],
    steps_per_epoch=params["validate_every"],
    lr_scheduler=learning_rate,
    max_grad_norm=1.0,
    seed=params["seed"],
)
for _ in loop.epochs():
    for windows in loop.batches():
        loss, tokens = loss_and_tokens(windows)
        loop.step(loss, weight=tokens)  # Every token counts alike, whichever worker has it.
    scores = loop.evaluate(validation, score)
    loop.report(**scores)
    if loop.is_leader:
        print(f"step {loop.global_step}: validation loss {scores['val_loss']:.4f}")

if loop.is_leader:
    sample = decode(model.generate(encode("def "), length=400))
    (loop.output_dir / "sample.txt").write_text(sample)
    print(sample)
