"""Data for a linear loss, under which a sample is its own gradient, whatever the weights."""

import torch


def noisy_gradients(count):
    """Their mean is 1 in each of 200 dimensions, and their noise scale is 25."""
    noise = torch.randn(count, 200, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return 1 + 5 * (noise - noise.mean(0))
