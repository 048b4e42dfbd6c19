"""A small DCGAN that draws clothes. It trains on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017)."""

import gzip
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import softplus
from torchvision.utils import save_image

from shoal.trainers import Loop, job_params

params = {
    "path": "/usr/share/datasets/fashion-mnist",
    "epochs": 5,
    "batch_size": 64,
    "lr": 5e-4,
    "width": 16,
} | job_params()
noise_size, width = 64, params["width"]

# The file has a header of 16 bytes, and then a byte for each pixel.
content = gzip.decompress(Path(params["path"], "train-images-idx3-ubyte.gz").read_bytes())
images = torch.frombuffer(bytearray(content[16:]), dtype=torch.uint8).view(-1, 1, 28, 28)

torch.manual_seed(0)
generator = nn.Sequential(
    nn.Linear(noise_size, 2 * width * 7 * 7, bias=False),
    nn.Unflatten(1, (2 * width, 7, 7)),
    nn.BatchNorm2d(2 * width),
    nn.ReLU(),
    nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1, bias=False),
    nn.BatchNorm2d(width),
    nn.ReLU(),
    nn.ConvTranspose2d(width, 1, 4, stride=2, padding=1),
    nn.Tanh(),
)
discriminator = nn.Sequential(
    nn.Conv2d(1, width, 4, stride=2, padding=1),
    nn.LeakyReLU(0.2),
    nn.Conv2d(width, 2 * width, 4, stride=2, padding=1, bias=False),
    nn.BatchNorm2d(2 * width),
    nn.LeakyReLU(0.2),
    nn.Flatten(),
    nn.Linear(2 * width * 7 * 7, 1),
)
g_optimizer = torch.optim.Adam(generator.parameters(), lr=params["lr"], betas=(0.5, 0.999))
d_optimizer = torch.optim.Adam(discriminator.parameters(), lr=params["lr"], betas=(0.5, 0.999))
fixed_noise = torch.randn(64, noise_size)

networks = nn.ModuleDict({"generator": generator, "discriminator": discriminator})
loop = Loop(
    networks, [g_optimizer, d_optimizer], images, batch_size=params["batch_size"], epochs=params["epochs"]
)
for epoch in loop.epochs():
    for batch in loop.batches():
        real = batch / 127.5 - 1
        fake = generator(torch.randn(len(real), noise_size, device=loop.device))

        d_loss = softplus(-discriminator(real)).mean() + softplus(discriminator(fake.detach())).mean()
        loop.step(d_loss, optimizer=d_optimizer)

        g_loss = softplus(-discriminator(fake)).mean()
        loop.step(g_loss, optimizer=g_optimizer)

    if loop.is_leader:
        # In training mode, this pass would move BatchNorm's statistics on the leader alone.
        generator.eval()
        with torch.no_grad():
            pictures = generator(fixed_noise.to(loop.device))
        generator.train()
        save_image((pictures + 1) / 2, loop.output_dir / f"epoch-{epoch + 1}.png")

if loop.is_leader:
    torch.save(generator.state_dict(), loop.output_dir / "generator.pt")
