"""Trains a small network to tell three spirals apart. All that it adds for Shoal is `shoal.report`."""

import argparse
import json
import math
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import shoal

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--optimizer", choices=["sgd", "adam"], default="adam")
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--momentum", type=float, default=0.9, help="for sgd")
parser.add_argument("--depth", type=int, default=2)
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--epochs", type=int, default=40)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--note", default="", help="saved with the model")
parser.add_argument("--out", type=Path, default=Path("runs"))
args = parser.parse_args()


def spirals(count):
    labels, radius = torch.randint(3, (count,)), torch.rand(count)
    angle = 2 * math.pi * (labels / 3 + 1.5 * radius) + 0.3 * torch.randn(count)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels


torch.manual_seed(0)
(train_x, train_y), (val_x, val_y) = spirals(20_000), spirals(2000)

torch.manual_seed(args.seed)
layers = [nn.Linear(2, args.width), nn.ReLU()]
for _ in range(args.depth - 1):
    layers += [nn.Linear(args.width, args.width), nn.ReLU()]
model = nn.Sequential(*layers, nn.Linear(args.width, 3))
if args.optimizer == "sgd":
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=args.momentum)
else:
    optimizer = torch.optim.Adam(model.parameters(), args.lr)

args.out.mkdir(parents=True, exist_ok=True)
(args.out / "args.json").write_text(json.dumps(vars(args), default=str, indent=2))

best = math.inf
for epoch in range(1, args.epochs + 1):
    for batch in torch.randperm(len(train_x)).split(64):
        optimizer.zero_grad()
        F.cross_entropy(model(train_x[batch]), train_y[batch]).backward()
        optimizer.step()
    with torch.no_grad():
        val_loss = F.cross_entropy(model(val_x), val_y).item()
    if val_loss < best:
        best = val_loss
        torch.save(model.state_dict(), args.out / "best.pt")
    print(f"epoch {epoch}: val_loss {val_loss:.4f}")
    shoal.report(step=epoch, val_loss=val_loss)
