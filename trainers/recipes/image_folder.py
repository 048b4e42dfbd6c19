"""A folder of pictures, with a subfolder for each class."""

import math
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from shoal.trainers.recipes import RecipeError
from shoal.trainers.recipes.folder_layout import Pictures, read_layout
from shoal.trainers.recipes.images import Batch, ImageData, ImageSet
from shoal.trainers.recipes.pictures import read_picture

_IMAGENET_MEAN, _IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_CENTRE = 0.875
"""The share of the shorter side that evaluation sees: ImageNet's 224 of 256."""
_BLANK_SAMPLE = 100


class ImageFiles(ImageSet):
    """Pictures that are decoded, cropped and scaled when they are asked for."""

    def __init__(self, pictures: Pictures, classes: list[str], side: int, *, random_crop: bool) -> None:
        self.paths = [path for name in classes for path in pictures.get(name, [])]
        self.labels = torch.tensor([n for n, name in enumerate(classes) for _ in pictures.get(name, [])])
        self._side = side
        self._random_crop = random_crop

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        seeds = torch.randint(2**31, (len(indices),)).tolist()  # Drawn here, as threads run in any order.
        with ThreadPoolExecutor() as threads:  # Pillow decodes without holding the interpreter's lock.
            images = np.stack(list(threads.map(self._read, indices, seeds)))
        return torch.from_numpy(images).permute(0, 3, 1, 2), self.labels[list(indices)]

    def _read(self, index: int, seed: int) -> np.ndarray:
        picture = read_picture(self.paths[index])
        box = _random_box(*picture.size, seed) if self._random_crop else _centre_box(*picture.size)
        return np.asarray(picture.resize((self._side, self._side), Image.Resampling.BILINEAR, box))


def _centre_box(width: int, height: int) -> tuple[float, float, float, float]:
    side = _CENTRE * min(width, height)
    return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2


def _random_box(width: int, height: int, seed: int) -> tuple[float, float, float, float]:
    """A quarter to all of the picture, at an aspect ratio between 3:4 and 4:3 where that fits."""
    uniform = random.Random(seed).uniform
    area, ratio = width * height * uniform(0.25, 1), (4 / 3) ** uniform(-1, 1)
    across, down = min(width, math.sqrt(area * ratio)), min(height, math.sqrt(area / ratio))
    left, top = uniform(0, width - across), uniform(0, height - down)
    return left, top, min(width, left + across), min(height, top + down)


def read_image_folder(path: Path, side: int, *, augment: bool) -> ImageData:
    """Reads the training and test pictures under a path, and prints how it has understood the folder."""
    layout = read_layout(path)
    classes = sorted(layout.train)
    train = ImageFiles(layout.train, classes, side, random_crop=augment)
    test = ImageFiles(layout.test, classes, side, random_crop=False)
    _refuse_blank(train.paths)
    print("\n".join(layout.notes))
    return ImageData(train, test, classes, side, _IMAGENET_MEAN, _IMAGENET_STD, flip=True)


def _refuse_blank(paths: list[Path]) -> None:
    """Values that use only a sliver of their format's range leave nothing to learn from."""
    extremes = set()
    for path in paths[:: 1 + len(paths) // _BLANK_SAMPLE] + paths[-1:]:
        pixels = np.asarray(read_picture(path)).reshape(-1, 3)
        extremes |= {pixels.min(axis=0).tobytes(), pixels.max(axis=0).tobytes()}
        if len(extremes) > 1:
            return
    raise RecipeError(
        f"the pictures all look blank, {paths[0]} for one. If they have 16 bits, their values must use "
        "the range up to 65,535"
    )
