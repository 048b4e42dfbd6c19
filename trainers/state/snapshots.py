"""What saving needs in any format: copies of tensors in host memory, and a check that they are finite."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from shoal.protocol.messages import Saved
from shoal.trainers.sharding.tensors import local
from shoal.trainers.state.encoding import Tree
from shoal.trainers.step.model_state import ModelWeights

Write = Callable[[Saved], Saved]
"""Stores a snapshot, and returns the message with all that the manifest says about its files."""


class HostCopies:
    """With `reuse`, memory is kept from save to save: fresh pages cost several times the copy itself."""

    def __init__(self, *, reuse: bool) -> None:
        self._reuse = reuse
        self._copies: dict[str, Tensor] = {}

    def copy(self, path: str, tensor: Tensor) -> Tensor:
        """With `reuse`, a copy from a GPU is complete only once the device has been waited for."""
        if not self._reuse or tensor.layout != torch.strided:
            fresh = tensor.to("cpu", copy=True)
            return fresh.contiguous() if fresh.layout == torch.strided else fresh
        copy = self._copies.get(path)
        if copy is None or (copy.shape, copy.dtype) != (tensor.shape, tensor.dtype):
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
            self._copies[path] = copy
        return copy.copy_(tensor, non_blocking=True)

    def drop(self, path: str) -> None:
        self._copies.pop(path, None)


class DivergenceCheck:
    def __init__(self, weights: ModelWeights) -> None:
        self._parameters = weights.parameter_names()
        self._masks = set(self._not_finite(weights.state_dict()))
        """The names of the tensors that the script itself has filled with infinities."""

    def first_diverged(self, weights: Tree) -> str | None:
        return next((name for name in self._not_finite(weights) if name not in self._masks), None)

    def _not_finite(self, weights: Tree) -> Iterator[str]:
        for name, tensor in weights.items():
            if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.element_size() > 1:
                values = local(tensor).to_dense()
                # Any other buffer may be a mask that the script fills with infinities on the way.
                learnt = name in self._parameters or name.endswith(("running_mean", "running_var"))
                if not values.isfinite().all() if learnt else values.isnan().any():
                    yield name
