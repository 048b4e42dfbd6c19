"""Scores the model that examples/own-script has saved, on the digits that it held out."""

import torch
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
held_out = torch.rand(len(digits)) < 0.2

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
model.load_state_dict(torch.load("inputs/trained/model.pt"))
guesses = model(pixels[held_out].float() / 16).argmax(dim=1)
print((guesses == digits[held_out]).float().mean().item())
