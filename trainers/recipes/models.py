"""The classifiers. The names in their state dicts are a promise: users rebuild them from the docs."""

import difflib
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, relu

from shoal.recipes import ImageClassification
from shoal.trainers.recipes import RecipeError
from shoal.trainers.recipes.images import ImageData

OWN_MODELS = ("cnn", "mlp", "resnet20")


def input_shape(params: ImageClassification, data: ImageData) -> tuple[int, int]:
    """The channels and the side of the model's input. torchvision's models all want colour."""
    return len(data.mean) if params.model in OWN_MODELS else 3, params.image_size or data.side


def build_model(name: str, channels: int, side: int, classes: int, depth: int = 1) -> nn.Module:
    """A model with fresh weights."""
    model: nn.Module
    if name == "cnn":
        model = _cnn(channels, side, classes, depth)
    elif name == "mlp":
        model = _mlp(channels * side**2, classes, depth)
    elif name == "resnet20":
        model = _resnet20(channels, classes)
    else:
        model = _from_torchvision(name, side, classes)
    # Convolutions and pooling are faster in this layout, on processors as on GPUs.
    return model.to(memory_format=torch.channels_last)


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))


def _mlp(inputs: int, classes: int, depth: int) -> nn.Sequential:
    hidden = [(nn.Linear(width, 128), nn.ReLU()) for width in [inputs] + [128] * (depth - 1)]
    return nn.Sequential(nn.Flatten(), *chain(*hidden), nn.Linear(128, classes))


def _stage(inputs: int, outputs: int, depth: int) -> list[nn.Module]:
    further = [(nn.ReLU(), _convolution(outputs, outputs)) for _ in range(depth - 1)]
    return [_convolution(inputs, outputs), *chain(*further)]


def _cnn(channels: int, side: int, classes: int, depth: int) -> nn.Sequential:
    return nn.Sequential(
        *_stage(channels, 16, depth),
        nn.MaxPool2d(2),
        nn.ReLU(),
        *_stage(16, 32, depth),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * (side // 4) ** 2, 128),
        nn.ReLU(),
        nn.Linear(128, classes),
    )


class _Residual(nn.Module):
    """Two convolutions beside a shortcut without weights, which subsamples and pads where the width grows."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride = outputs // inputs
        self.added = outputs - inputs
        self.first = _convolution(inputs, outputs, self.stride)
        self.second = _convolution(outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        shortcut = pad(x[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, 0, self.added))
        return relu(self.second(relu(self.first(x))) + shortcut)


def _resnet20(channels: int, classes: int) -> nn.Sequential:
    """The CIFAR network of He et al., Deep Residual Learning for Image Recognition."""
    widths = [16] * 4 + [32] * 3 + [64] * 3
    return nn.Sequential(
        _convolution(channels, 16),
        nn.ReLU(),
        *map(_Residual, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, classes),
    )


def _from_torchvision(name: str, side: int, classes: int) -> nn.Module:
    import torchvision  # It takes seconds to import.

    names = torchvision.models.list_models(torchvision.models)
    if name not in names:
        close = difflib.get_close_matches(name.lower(), [*OWN_MODELS, *names])
        hint = f"; did you mean {' or '.join(close)}?" if close else ""
        raise RecipeError(
            f"the model {name!r} is not cnn, mlp, resnet20 or a classifier of torchvision{hint}"
        )
    # These two would return extra outputs while they train.
    options = {"aux_logits": False, "init_weights": True} if name in ("googlenet", "inception_v3") else {}
    model: nn.Module = torchvision.models.get_model(name, num_classes=classes, **options)
    try:
        with torch.no_grad():
            model.eval()(torch.zeros(1, 3, side, side))
    except (AssertionError, RuntimeError) as error:
        raise RecipeError(
            f"{name} cannot take images of {side}×{side} pixels; "
            f"set `params.image_size`, usually to 224 ({error})"
        ) from error
    return model.train()
