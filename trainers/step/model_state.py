"""The model's parts of a worker's state: its weights, and the attributes that a script may change."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

_COMPILED = "_orig_mod."


def plain_name(name: str) -> str:
    """The name as it would be without `torch.compile`, which wraps a module in another."""
    return name.replace(_COMPILED, "")


def memory_of(tensor: Tensor) -> Hashable:
    """It is equal for tensors that show the same memory alike, such as tied weights in a state dict."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class ModelWeights:
    """The model's state dict under plain names. It also loads one that was saved with the wrapper's."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        return {plain_name(name): value for name, value in self._model.state_dict().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = {plain_name(name): name for name in self._model.state_dict()}
        self._model.load_state_dict({own.get(plain_name(name), name): value for name, value in state.items()})

    def parameter_names(self) -> set[str]:
        return {plain_name(name) for name, _ in self._model.named_parameters()}

    def buffers(self) -> dict[str, Tensor]:
        return {plain_name(name): one for name, one in self._model.named_buffers()}

    def load_tensors(self, tensors: dict[str, Tensor]) -> None:
        """Keeps the modules' extra state. Raises `RuntimeError` if names or shapes are not the model's."""
        extra = {name: value for name, value in self.state_dict().items() if not isinstance(value, Tensor)}
        self.load_state_dict(extra | tensors)


class ModelAttributes:
    """What a state dict leaves out: what is frozen, each module's mode, and numbers such as dropout's `p`.

    Whole numbers are not carried, because modules use them to describe caches that are not carried either.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        return {
            "trained": {name: one.requires_grad for name, one in self._parameters().items()},
            "modules": {
                name: {"training": module.training}
                | {key: value for key, value in vars(module).items() if isinstance(value, float)}
                for name, module in self._modules().items()
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parameters, modules = self._parameters(), self._modules()
        for own, theirs in zip(parameters, state["trained"], strict=False):
            if own != theirs:  # Workers add up their gradients by position.
                raise RuntimeError(
                    f"This worker's model has {own} where the job's has {theirs}. "
                    "Every worker must build the model in the same order"
                )
        for name in parameters.keys() & state["trained"].keys():
            parameters[name].requires_grad_(state["trained"][name])
        for name in modules.keys() & state["modules"].keys():
            for key, value in state["modules"][name].items():
                setattr(modules[name], key, value)

    def numbers(self) -> dict[str, dict[str, float]]:
        """Each module's mode and numbers. Whole ones count here, since a script may write `p=0`."""
        return {
            name: {"training": module.training}
            | {key: value for key, value in vars(module).items() if _is_number(value)}
            for name, module in self._modules().items()
        }

    def _parameters(self) -> dict[str, nn.Parameter]:
        return {plain_name(name): parameter for name, parameter in self._model.named_parameters()}

    def _modules(self) -> dict[str, nn.Module]:
        # A compiled module has its wrapper's plain name, and comes after it.
        return {plain_name(f"{name}.").strip("."): module for name, module in self._model.named_modules()}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
