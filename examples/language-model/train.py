"""Trains a small GPT on Python's own source. With no server, `python train.py` trains in one process."""

from functools import partial

import torch
from corpus import VOCABULARY, decode, encode, read_windows, write_shards
from model import GPT
from optimization import DEFAULTS, adamw, learning_rate, loss_and_tokens

from shoal.trainers import Loop, Mean, Shards, job_params

params = DEFAULTS | job_params()

training_paths, validation_paths = write_shards("shards")
read = partial(read_windows, context=params["context"])
validation = Shards(validation_paths, read)

torch.manual_seed(params["seed"])
model = GPT(VOCABULARY, params["context"], params["width"], params["layers"], params["heads"])
optimizer = adamw(model)


def score(windows):
    loss, tokens = loss_and_tokens(model, windows)
    return {"val_loss": Mean(loss, weight=tokens)}


loop = Loop(
    model,
    optimizer,
    Shards(training_paths, read),
    batch_size=params["batch_size"],
    steps=params["steps"],
    steps_per_epoch=params["validate_every"],
    lr_scheduler=partial(learning_rate, params),
    max_grad_norm=params["max_grad_norm"],
    seed=params["seed"],
)
for _ in loop.epochs():
    for windows in loop.batches():
        loss, tokens = loss_and_tokens(model, windows)
        loop.step(loss, weight=tokens)  # Every token counts alike, whichever worker has it.
    scores = loop.evaluate(validation, score)
    loop.report(**scores)
    if loop.is_leader:
        print(f"step {loop.global_step}: validation loss {scores['val_loss']:.4f}")

if loop.is_leader:
    sample = decode(model.generate(encode("def "), length=400))
    (loop.output_dir / "sample.txt").write_text(sample)
    print(sample)
