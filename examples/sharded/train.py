"""A transformer that FSDP2 shards over each block. With no server: `torchrun --nproc-per-node 2 train.py`."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy

from shoal.trainers import Loop, job_params

params = {"steps": 200, "width": 64, "layers": 2, "context": 32} | job_params()
width, context = params["width"], params["context"]

dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")  # Its world is one block.
torch.manual_seed(0)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
        # Each layer is sharded as it is made, so no process ever holds them all.
        self.layers = nn.ModuleList(
            fully_shard(nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True, norm_first=True))
            for _ in range(params["layers"])
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(context, device=x.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x.flatten(0, 1))


model = fully_shard(Transformer())
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

# The text is the source of one of Python's own modules, a byte to a token.
windows = torch.tensor(list(Path(argparse.__file__).read_bytes())).unfold(0, context + 1, context)
training, validation = windows[:-200], windows[-200:]


def loss_of(batch):
    return cross_entropy(model(batch[:, :-1]), batch[:, 1:].flatten())


loop = Loop(
    model, optimizer, training, batch_size=32, steps=params["steps"], steps_per_epoch=50, max_grad_norm=1.0
)
for _ in loop.epochs():
    for batch in loop.batches():
        loop.step(loss_of(batch))
    loop.report(**loop.evaluate(validation, lambda batch: {"val_loss": loss_of(batch)}))

dist.destroy_process_group()
