"""An average of the weights, such as EMA or SWA, that stands in for the model in what is downloaded."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from shoal.trainers.sharding.tensors import local
from shoal.trainers.state.digests import digests
from shoal.trainers.step.model_state import ModelWeights, memory_of, plain_name

_WRAPPED = "module."
"""`AveragedModel`, timm's `ModelEmaV2` and `ModelEmaV3`, and `DistributedDataParallel` put this in names."""


class WeightAverage:
    """Raises `ValueError` if the names or shapes of the registered `target` do not fit the model's."""

    def __init__(self, name: str, target: Any, model: ModelWeights) -> None:
        self.name = name
        self._target = target
        self._model = model
        self._initial = self._digest(self._contents())

    def tensors(self) -> dict[str, Tensor]:
        """The average's tensors under the model's names. A tied weight is given under each of its names."""
        return self._tensors_in(self._contents())

    def _tensors_in(self, contents: Any) -> dict[str, Tensor]:
        model = self._model.state_dict()
        found = self._unwrapped(self._named(contents), model)
        for name, value in found.items():
            if name not in model:
                raise self._misfit(f"it has {name!r}, and the model has nothing of that name")
            if isinstance(model[name], Tensor) and not isinstance(value, Tensor):
                raise self._misfit(f"its {name!r} is a {type(value).__name__}, not a tensor")
            if isinstance(model[name], Tensor) and value.shape != model[name].shape:
                shapes = f"{list(value.shape)}, and the model's has {list(model[name].shape)}"
                raise self._misfit(f"its {name!r} has the shape {shapes}")
        memory = {name: _identity(value) for name, value in model.items() if isinstance(value, Tensor)}
        tied = {memory[name]: found[name] for name in memory if name in found}
        if not tied:
            raise self._misfit("it has none of the model's tensors")
        return {name: found.get(name, tied[memory[name]]).detach() for name in memory if memory[name] in tied}

    def is_updated(self) -> bool:
        """Until the script first updates it, an average holds the weights from before training."""
        contents = self._contents()
        return bool(self._named(contents).get("n_averaged", 1)) and self._digest(contents) != self._initial

    @torch.no_grad()
    def start_from_model(self) -> None:
        """Makes it what it would be, had the script loaded the model's weights before it made the average."""
        model = self._model.state_dict()
        for name, tensor in self.tensors().items():
            tensor.copy_(model[name])
        self._initial = self._digest(self._contents())

    def state_dict(self) -> dict[str, str]:
        return {"initial": self._initial}

    def load_state_dict(self, state: dict[str, str]) -> None:
        self._initial = state["initial"]

    def state_if_first_value_is(self, contents: Any) -> dict[str, str]:
        """For `load_state_dict`. `contents` is what the target will be given, or None if that is updated."""
        return {"initial": "" if contents is None else self._digest(contents)}

    def _digest(self, contents: Any) -> str:
        """It leaves out buffers, which a forward pass can change."""
        tensors = {name: local(tensor) for name, tensor in self._tensors_in(contents).items()}
        parameters = {name: tensors[name] for name in sorted(self._model.parameter_names() & tensors.keys())}
        return digests({"average": parameters or tensors}, torch.device("cpu"))["average"]

    def _contents(self) -> Any:
        return self._target if isinstance(self._target, dict) else self._target.state_dict()

    def _named(self, contents: Any) -> dict[str, Any]:
        if not isinstance(contents, dict):
            raise self._misfit("its state is not a dict of tensors by name")
        return {plain_name(str(name)): value for name, value in contents.items()}

    def _unwrapped(self, found: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
        while not found.keys() <= model.keys():
            inner = {name.removeprefix(_WRAPPED): found[name] for name in found if name.startswith(_WRAPPED)}
            # A wrapping module may have state of its own, such as a count of updates. A dict may not.
            if not inner or (len(inner) < len(found) and not isinstance(self._target, nn.Module)):
                break
            found = inner
        return found

    def _misfit(self, reason: str) -> ValueError:
        return ValueError(f"{self.name!r} cannot be downloaded as the model: {reason}")


def _identity(tensor: Tensor) -> Hashable:
    """It is equal for tied weights. Empty shards have no memory to tell them apart."""
    shard = local(tensor)
    return (memory_of(shard), tensor.shape) if shard.numel() else id(tensor)
