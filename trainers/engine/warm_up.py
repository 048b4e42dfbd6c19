"""Takes a newcomer's model through one forward and backward pass, before the job has to wait for it.

A first pass loads kernels, tunes cuDNN, compiles, and connects a sharded model's groups. The script's own
loop body would have effects, so the model is called directly, with the inputs of a member's first call.
"""

import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from shoal.trainers.copying.pieces import is_plain
from shoal.trainers.sharding.internals import fsdp_modules
from shoal.trainers.sharding.tensors import local
from shoal.trainers.state.encoding import decode, encode, from_bytes, noting_devices, to_bytes
from shoal.trainers.step.instances import instances_of
from shoal.trainers.step.stepper import Stepper

_LARGEST_EXAMPLE_BYTES = 64 << 20
_FRAMEWORKS = ("torch", "transformers", "accelerate", "peft", "shoal")
_CONTAINERS = (list, deque, set, dict, defaultdict, OrderedDict)
_TORCHS_TABLES = {name for name in vars(nn.Module()) if name.startswith("_") and "buffers" not in name}


class WarmUp:
    def __init__(
        self, model: nn.Module, stepper: Stepper, device: torch.device, *, keeps_example: bool = True
    ) -> None:
        """An example holds samples, and goes to other nodes."""
        self._model, self._stepper, self._device = model, stepper, device
        self.example: Tensor | None = None
        """The arguments of a call of the model, and its autocast."""
        self._has_watched = not keeps_example

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wraps each of the script's passes. Only the first is watched, and then the model has no hook."""
        watched, self._has_watched = None if self._has_watched else self._entry(), True
        if watched is None or self.example is not None:
            yield
            return

        def keep(_module: nn.Module, args: Any, kwargs: Any) -> None:
            if torch.is_grad_enabled():
                hook.remove()
                self.example = self._described(args, kwargs)

        with watched.register_forward_pre_hook(keep, with_kwargs=True, prepend=True) as hook:
            yield

    def run(self, example: Tensor) -> None:
        """All of a sharded block's workers call it. If the model fails here, it merely stays cold."""
        self.example, call, replica = (
            example,
            decode(from_bytes(example), self._device),
            self._stepper.replica,
        )
        names = replica.gather([name for name, _ in self._model.named_parameters()])
        # Only a pipeline's workers have different parameters, and only its schedule can call its stages.
        if (entry := self._entry()) is None or names.count(names[0]) < len(names):
            return
        if not replica.all_say(not _has_scripts_hooks(self._model)):
            return
        with _leaving_as_it_is(self._model):
            try:
                with torch.autocast(self._device.type, call["dtype"], call["autocast"], cache_enabled=False):
                    outputs = _needing_gradients(entry(*call["args"], **call["kwargs"]))
                with replica.summing_gradients(self._stepper.trained):
                    torch.autograd.backward(outputs, [torch.zeros_like(one) for one in outputs])
            except Exception as error:
                print(f"[shoal] This worker joins without warming up: {error!r}", file=sys.stderr)
                for root in fsdp_modules(self._model)[:1]:
                    root.reset_iter_state()
            replica.reshard()
        for parameter in (*self._model.parameters(), *self._stepper.trained()):
            parameter.grad = None

    def _described(self, args: Any, kwargs: Any) -> Tensor | None:
        sizes: list[int] = []

        def on_host(path: str, tensor: Tensor) -> Tensor:
            sizes.append(tensor.nbytes if is_plain(tensor) else sys.maxsize)
            if sum(sizes) > _LARGEST_EXAMPLE_BYTES:
                raise TypeError(f"{path} is too large, or is not a plain tensor")
            return tensor.to("cpu", copy=True)

        kind = self._device.type
        call = {"args": args, "kwargs": kwargs}
        call |= {"autocast": torch.is_autocast_enabled(kind), "dtype": torch.get_autocast_dtype(kind)}
        try:
            return to_bytes(encode(call, "", noting_devices(on_host)))
        except TypeError:
            return None

    def _entry(self) -> nn.Module | None:
        """The module that the script calls, if its first call is slow and can be watched.

        A hook that comes and goes inside compiled code would make that compile again.
        """
        model, replica = self._model, self._stepper.replica
        if model._compiled_call_impl is not None:
            return None
        if any(hasattr(one, "_orig_mod") or one._compiled_call_impl for one in model.modules()):
            return model
        if (dynamo := sys.modules.get("torch._dynamo.eval_frame")) and instances_of(dynamo.OptimizeContext):
            return next((one for one in instances_of(dynamo.OptimizedModule) if one._orig_mod is model), None)
        return model if self._device.type == "cuda" or replica.workers > 1 else None


def _needing_gradients(output: Any) -> list[Tensor]:
    if isinstance(output, dict | list | tuple):
        items = output.values() if isinstance(output, dict) else output
        return [tensor for item in items for tensor in _needing_gradients(item)]
    return [output] if isinstance(output, Tensor) and output.requires_grad else []


def _has_scripts_hooks(model: nn.Module) -> bool:
    """Such a hook may collect features or losses for the loop's body, where nothing could put them back."""
    tables = [table for one in model.modules() for table in (one._forward_hooks, one._forward_pre_hooks)]
    hooks = [getattr(hook, "func", hook) for table in tables for hook in table.values()]
    return any(str(getattr(hook, "__module__", "")).partition(".")[0] not in _FRAMEWORKS for hook in hooks)


@contextmanager
def _leaving_as_it_is(model: nn.Module) -> Iterator[None]:
    """Puts back the buffers and attributes that a pass changes, such as caches and lists of losses."""
    contents: dict[int, tuple[Any, Any]] = {}
    values: dict[int, tuple[Tensor, Tensor]] = {}

    def note(one: Any) -> None:
        if type(one) in _CONTAINERS and id(one) not in contents:
            contents[id(one)] = one, copy(one)
            for item in one.values() if isinstance(one, dict) else one:
                note(item)
        elif isinstance(one, Tensor) and not isinstance(one, nn.Parameter) and is_plain(shard := local(one)):
            values[id(one)] = shard, shard.detach().clone()

    for module in model.modules():
        # FSDP swaps parameters and hooks, and keeps track of them itself.
        contents |= {id(one): (one, None) for name, one in vars(module).items() if name in _TORCHS_TABLES}
        note(vars(module))
    yield
    for own, before in contents.values():
        if before is not None:
            own.clear()
            (own.extend if isinstance(own, list | deque) else own.update)(before)
    for tensor, value in values.values():
        if tensor.shape != value.shape:
            tensor.data = value
        elif not torch.equal(tensor, value):  # One that is expanded cannot be written to.
            tensor.data.copy_(value)
