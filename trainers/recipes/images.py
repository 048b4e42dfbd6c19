"""Labelled images, handled a batch at a time: image by image, Python would cost more than a small model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad
from torch.utils.data import Dataset

Batch = tuple[Tensor, Tensor]
"""Square images as bytes, shaped (count, channels, side, side), and their labels."""


class ImageSet(Dataset[Batch]):
    """A dataset that is read in batches."""

    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Batch:
        images, labels = self.__getitems__([index])
        return images[0], labels[0]


class ImagesInMemory(ImageSet):
    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images = images
        self.labels = labels.long()

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        chosen = torch.as_tensor(indices)
        return self.images[chosen], self.labels[chosen]


@dataclass(frozen=True)
class ImageData:
    """A dataset's two parts, and the augmentation that is usual for it."""

    train: ImageSet
    test: ImageSet
    classes: list[str]
    side: int
    mean: list[float]
    """The statistics of each channel, for pixels scaled to lie between 0 and 1."""
    std: list[float]
    shift: int = 0
    """How many pixels an image may move each way."""
    flip: bool = False


class Preparation:
    """Turns a batch of bytes into a model's input, on the device where the batch is."""

    def __init__(self, data: ImageData, channels: int, side: int) -> None:
        self._data = data
        self.channels = channels
        self.side = side
        self.mean = data.mean * (channels // len(data.mean))
        self.std = data.std * (channels // len(data.std))

    def __call__(self, images: Tensor, *, augment: bool = False) -> Tensor:
        if augment and self._data.shift:
            images = random_shift(images, self._data.shift)
        if augment and self._data.flip:
            images = random_flip(images)
        inputs = images.float() / 255
        if inputs.shape[-1] != self.side:
            inputs = interpolate(inputs, size=self.side, mode="bilinear", antialias=True)
        # Broadcasting also repeats a grey image for a model that wants colour.
        mean, std = inputs.new_tensor([self.mean, self.std])[:, :, None, None].unbind()
        return ((inputs - mean) / std).contiguous(memory_format=torch.channels_last)


def random_shift(images: Tensor, most: int) -> Tensor:
    """Moves each image by its own offset, and fills with black: a random crop of the padded image."""
    count, _, side, _ = images.shape
    crops = pad(images, [most] * 4).unfold(2, side, 1).unfold(3, side, 1)  # A view of every crop.
    top, left = torch.randint(2 * most + 1, (2, count), device=images.device)
    return crops[torch.arange(count, device=images.device), :, top, left]


def random_flip(images: Tensor) -> Tensor:
    """Mirrors about half of the images."""
    chosen = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    return torch.where(chosen, images.flip(3), images)
