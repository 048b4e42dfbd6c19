"""Applies FSDP2 to a model as `fsdp_config` asks. accelerate would do so only on GPUs."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import TrainingArguments

from shoal.trainers.huggingface.internals import no_split_classes
from shoal.trainers.sharding.internals import fsdp_modules


@dataclass(frozen=True)
class Wrapping:
    options: dict[str, Any]
    """What the `TrainingArguments` have made of `fsdp_config`."""
    half: torch.dtype | None

    @classmethod
    def asked_by(cls, args: TrainingArguments) -> "Wrapping | None":
        half = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None
        return cls(args.fsdp_plugin_args, half) if args.fsdp_plugin_args else None

    def apply(self, model: nn.Module, device: torch.device, workers: int) -> None:
        """The device holds one layer whole at a time. A lone worker has nobody to shard with."""
        layers = self._layers(model)
        for parameter in model.parameters() if self.half else ():
            if parameter.requires_grad:  # Steps would be lost in half precision's rounding.
                parameter.data = parameter.data.float()
        for layer in layers if self.options.get("activation_checkpointing") else ():
            # torch's wrapper module would change the parameters' names.
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        if workers == 1:
            return
        mesh = init_device_mesh(device.type, (workers,))
        precision = partial(MixedPrecisionPolicy, self.half, self.half and torch.float32)
        reshard = bool(self.options["reshard_after_forward"])
        for layer in _untied(layers, model):
            fully_shard(layer, mesh=mesh, reshard_after_forward=reshard, mp_policy=precision())
        # The model's inputs include labels and the count of tokens, which must not be rounded.
        fully_shard(model, mesh=mesh, mp_policy=precision(cast_forward_inputs=False))

    def _layers(self, model: nn.Module) -> list[nn.Module]:
        """Each comes before the modules that contain it."""
        inner = [one for one in model.modules() if type(one).forward is not nn.Module.forward][:0:-1]
        policy = self.options["auto_wrap_policy"]
        if policy == "NO_WRAP":
            return []
        if policy == "SIZE_BASED_WRAP":
            least = self.options.get("min_num_params", 0)
            return [one for one in inner if sum(map(torch.numel, one.parameters())) > least]
        if named := self.options.get("transformer_cls_names_to_wrap"):
            names = {name.strip() for name in named.split(",")}
            if missing := names.difference(*map(_class_names, inner)):
                raise ValueError(f"transformer_layer_cls_to_wrap has {min(missing)}, which the model lacks")
        else:
            names = no_split_classes(model)
        return [one for one in inner if names & _class_names(one)]


def restore_class_names(model: nn.Module) -> None:
    """FSDP gives a module a new class, and transformers goes by the name, as to decide if labels shift."""
    for kind in set(map(type, fsdp_modules(model))):
        for name in ("__name__", "__qualname__", "__module__"):
            setattr(kind, name, getattr(kind.__bases__[-1], name))


def _class_names(module: nn.Module) -> set[str]:
    return {kind.__name__ for kind in type(module).__mro__}


def _untied(layers: list[nn.Module], model: nn.Module) -> list[nn.Module]:
    """A parameter that is also used elsewhere, as a tied embedding is, is left to a module round both."""
    everywhere = _uses(model)
    return [layer for layer in layers if all(everywhere[one] == uses for one, uses in _uses(layer).items())]


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(one) for owner in module.modules() for one in owner.parameters(recurse=False))
