"""Loads an optimiser's state so that it trains on as the original does."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    groups = list(optimizer.param_groups)
    optimizer.load_state_dict(state)
    # torch makes new groups, and the script may be setting rates through the old ones.
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        if group is not loaded:
            group.update(loaded)
    optimizer.param_groups[:] = groups  # In place, since a wrapper such as Lookahead shares the list.
    # A fused step walks a parameter and its state through memory together, as if they were laid out alike.
    for parameter, own in getattr(optimizer, "state", {}).items():
        for name, value in own.items() if isinstance(parameter, Tensor) else ():
            dense = isinstance(value, Tensor) and value.layout == torch.strided
            if dense and value.shape == parameter.shape and value.stride() != parameter.stride():
                own[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def move_optimizer(optimizer: Optimizer, device: torch.device) -> None:
    """Moves what `model.to` leaves behind: parameters outside the model, and state such as Adagrad's."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.device != device:
                parameter.data = parameter.data.to(device)
    if getattr(optimizer, "state", None):  # A script's own wrapper round several optimisers may have none.
        load_optimizer(optimizer, optimizer.state_dict())
