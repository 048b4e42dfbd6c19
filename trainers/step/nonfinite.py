"""Keeps a step whose gradient is not finite from harming the model, and tells the coordinator of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shoal.protocol.messages import Skipped
from shoal.trainers.step.instances import instances_of


class NonFiniteGuard:
    """Counts skipped steps, and undoes what their forward passes did to BatchNorm's statistics."""

    def __init__(self, model: nn.Module, send: Callable[[Skipped], None]) -> None:
        norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
        # Through `data`, so that autograd still accepts a graph that is waiting for another optimiser's turn.
        self._statistics = [buffer.data for module in norms for buffer in module.buffers(recurse=False)]
        self._before = [buffer.clone() for buffer in self._statistics]
        self._send = send
        self._position = 0
        self._in_a_row = 0
        self._counted: tuple[int, bool] = (-1, False)
        """The position of the last step, and whether it was skipped."""
        self._unread: list[tuple[Tensor, int, int]] = []

    def begin_step(self, position: int) -> None:
        self._position = position
        if self._statistics:
            torch._foreach_copy_(self._before, self._statistics)

    def note_finite(self) -> None:
        self._count(True, self._position, 0)

    def note_skipped(self, samples: int, *, excused: bool) -> None:
        """An excused step overflowed a loss scale that has now been lowered, which is no divergence."""
        if self._statistics:
            torch._foreach_copy_(self._statistics, self._before)
        self._count(False, self._position, samples, excused=excused)

    def mask(self, finite: Tensor, gradients: list[Tensor], samples: int) -> None:
        """Does not wait for the device to say which it is. If not finite, the step has a zero gradient."""
        not_finite = ~finite
        for gradient in gradients:
            gradient.masked_fill_(not_finite, 0)
        for statistic, before in zip(self._statistics, self._before, strict=True):
            torch.where(finite, statistic, before, out=statistic)
        self._unread.append((finite, self._position, samples))

    @property
    def unread(self) -> list[Tensor]:
        """Whether each step that went through `mask` was finite."""
        return [finite for finite, _, _ in self._unread]

    def note_read(self, values: list[float]) -> None:
        for value, (_, position, samples) in zip(values, self._unread, strict=True):
            self._count(bool(value), position, samples)
        self._unread.clear()

    def _count(self, finite: bool, position: int, samples: int, *, excused: bool = False) -> None:
        """A step of several stages counts once, and as skipped if any of them was."""
        last, skipped = self._counted
        if position != last:
            self._in_a_row, skipped = self._in_a_row if skipped else 0, False
        self._counted = (position, skipped or not finite)
        if not (finite or skipped):
            self._in_a_row += not excused
            self._send(Skipped(position, samples, self._in_a_row))


def refuse_scaled(loss: Tensor) -> None:
    """Refuses a GradScaler's loss. Nothing would undo its factor, so each step would be far too long."""
    factors = set()
    node: Any = loss.grad_fn
    for _ in range(3):  # The script may go on to divide the scaled loss.
        if node is None:
            break
        if node.name() == "MulBackward0" and (other := node._saved_other) is not None and other.numel() == 1:
            factors.add(other.data_ptr())
        node = node.next_functions[0][0] if node.next_functions else None
    for one in instances_of(torch.amp.GradScaler) if factors else ():
        scale = one._scale if one.is_enabled() else None
        if scale is not None and scale.data_ptr() in factors:
            raise ValueError(
                "loop.step() takes the loss itself, not scaler.scale(loss). "
                "Leave the GradScaler out, and pass bf16=True or fp16=True for mixed precision"
            )
