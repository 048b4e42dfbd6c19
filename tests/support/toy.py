"""A small problem in float64, so that two ways of training it can be compared to many digits."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from shoal.trainers import Loop
from shoal.trainers.data.shuffle import Shuffle

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.01),
}


def dataset(size):
    inputs = torch.randn(size, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    return TensorDataset(inputs, inputs[:, :2].sin() + inputs[:, 2:4] ** 2)


def seeded(build, seed=0):
    """Workers that are threads share torch's own generator, which each one's loop keeps seeding."""
    model, generator = build(), torch.Generator().manual_seed(seed)
    for module in model.modules():
        for parameter in () if hasattr(module, "running_mean") else module.parameters(recurse=False):
            bound = parameter.shape[-1] ** -0.5
            nn.init.uniform_(parameter, -bound, bound, generator)
    return model


def network(batch_norm=False):
    middle = nn.BatchNorm1d(8) if batch_norm else nn.Identity()
    return seeded(lambda: nn.Sequential(nn.Linear(5, 8), middle, nn.Tanh(), nn.Linear(8, 2)).double())


def loss(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def global_batches(size, batch_size, epochs):
    """The indices of each global batch, as the loop deals them when nothing is lost."""
    for epoch in range(epochs):
        yield from torch.tensor(Shuffle(size, 0, epoch)[range(size)]).split(batch_size)


def script(size, batch_size, epochs, optimizer="sgd", model=network, **options):
    """A worker's script that returns its final state dict."""

    def train(*_):
        net = model()
        loop = Loop(
            net,
            OPTIMIZERS[optimizer](net.parameters()),
            dataset(size),
            batch_size=batch_size,
            epochs=epochs,
            **options,
        )
        for _ in loop.epochs():
            for batch in loop.batches():
                loop.step(loss(net, batch))
        return net.state_dict()

    return train


def plain_pytorch(size, batch_size, epochs, optimizer="sgd", model=network):
    net, data = model(), dataset(size)
    inner = OPTIMIZERS[optimizer](net.parameters())
    for indices in global_batches(size, batch_size, epochs):
        inner.zero_grad()
        loss(net, data[indices]).backward()
        inner.step()
    return net.state_dict()


def assert_same(states, expected):
    assert states
    for state in states:
        torch.testing.assert_close(state, states[0], rtol=0, atol=0)
    torch.testing.assert_close(states[0], expected, rtol=1e-9, atol=1e-11)
