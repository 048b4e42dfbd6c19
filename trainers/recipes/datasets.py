"""The datasets that a recipe knows by name, and where their files come from."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from shoal.recipes import ImageClassification
from shoal.trainers.data import cache
from shoal.trainers.recipes import RecipeError
from shoal.trainers.recipes.formats import Parts, read_cifar, read_idx
from shoal.trainers.recipes.image_folder import read_image_folder
from shoal.trainers.recipes.images import ImageData, ImagesInMemory
from shoal.trainers.recipes.models import OWN_MODELS

_DIGITS = list("0123456789")
_CLOTHES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot".split(",")  # noqa: SIM905


@dataclass(frozen=True)
class _Published:
    torchvision_name: str
    read: Callable[[Path], Parts]
    shift: int
    flip: bool


_PUBLISHED = {
    "mnist": _Published("MNIST", partial(read_idx, name="MNIST", classes=_DIGITS), shift=2, flip=False),
    "fashion-mnist": _Published(
        "FashionMNIST", partial(read_idx, name="FashionMNIST", classes=_CLOTHES), shift=1, flip=True
    ),
    "cifar10": _Published("CIFAR10", partial(read_cifar, classes=10), shift=4, flip=True),
    "cifar100": _Published("CIFAR100", partial(read_cifar, classes=100), shift=4, flip=True),
}


def load_dataset(params: ImageClassification) -> ImageData:
    """The dataset that `params` names, from its path or else downloaded."""
    if params.dataset == "digits":
        return _describe(_read_digits(), shift=0, flip=False)
    path = _locate(params.path) if params.path else download(params.dataset)
    if not path.exists():
        raise RecipeError(
            f"{path.absolute()} does not exist on this node; `params.path` must be on every node"
        )
    if params.dataset == "folder":
        side = params.image_size or (64 if params.model in OWN_MODELS else 224)
        return read_image_folder(path, side, augment=params.augment)
    published = _PUBLISHED[params.dataset]
    return _describe(published.read(path), published.shift, published.flip)


def _locate(path: str) -> Path:
    if not path.lower().startswith("s3://"):
        return Path(path).expanduser()
    try:
        return cache.cached(path)
    except (OSError, ValueError) as error:
        raise RecipeError(f"cannot fetch `path` from S3: {error}") from error


def download(dataset: str) -> Path:
    """The dataset's folder in this node's cache."""

    def fill(folder: Path) -> None:
        import torchvision  # It takes seconds to import.

        getattr(torchvision.datasets, _PUBLISHED[dataset].torchvision_name)(folder, download=True)

    try:
        return cache.entry(dataset, fill)
    except (OSError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise RecipeError(
            f"cannot download {dataset} ({cause}); set `params.path` to a copy of it"
        ) from error


def _read_digits() -> Parts:
    """scikit-learn's 1,797 digits of 8×8 pixels. A fifth of each class is held out, always the same."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    images = torch.tensor(digits.images[:, None] * 255 / 16).round().byte()
    labels = torch.tensor(digits.target)
    train, test = train_test_split(range(len(labels)), test_size=0.2, stratify=digits.target, random_state=0)
    return ImagesInMemory(images[train], labels[train]), ImagesInMemory(images[test], labels[test]), _DIGITS


def _describe(parts: Parts, shift: int, flip: bool) -> ImageData:
    train, test, classes = parts
    sample = train.images[:: 1 + len(train) // 5000].double() / 255
    # Rounded, so that workers on different processors agree.
    mean = sample.mean(dim=(0, 2, 3)).round(decimals=4)
    std = sample.std(dim=(0, 2, 3)).round(decimals=4).clamp(min=1e-4)
    return ImageData(train, test, classes, train.images.shape[-1], mean.tolist(), std.tolist(), shift, flip)
