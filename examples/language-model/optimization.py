"""The job's default params, and the loss, optimiser and schedule that train the GPT."""

import math

import torch
from corpus import PADDING
from torch.nn.functional import cross_entropy

# These take about a minute on one core. On a GPU, raise the sizes and lower the rate.
DEFAULTS = {
    "steps": 2000,
    "validate_every": 250,
    "batch_size": 32,
    "lr": 6e-3,
    "max_grad_norm": 1.0,
    "context": 32,
    "width": 64,
    "layers": 2,
    "heads": 4,
    "seed": 0,
}


def loss_and_tokens(model, windows):
    inputs, targets = windows[:, :-1], windows[:, 1:].flatten()
    loss = cross_entropy(model(inputs).flatten(0, 1), targets, ignore_index=PADDING)
    return loss, (targets != PADDING).sum()


def adamw(model):
    return torch.optim.AdamW(
        [
            {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
            {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0},
        ],
        betas=(0.9, 0.99),
        fused=True,
    )


def learning_rate(params, step):
    """Rises for the first 5% of the steps, and then falls along a cosine to a tenth."""
    rising = (step + 1) / (0.05 * params["steps"])
    falling = 0.55 + 0.45 * math.cos(math.pi * step / params["steps"])
    return params["lr"] * min(rising, falling)
