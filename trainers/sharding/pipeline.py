"""Runs a schedule of `torch.distributed.pipelining` on batches of any size."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shoal.trainers.seeds import branch_torch
from shoal.trainers.sharding import internals
from shoal.trainers.sharding.gradients import set_aside
from shoal.trainers.sharding.replica import Replica
from shoal.trainers.sharding.tensors import whole
from shoal.trainers.sharding.topology import dist

Keywords = dict[str, Any]


def workers_along(schedule: Any) -> int:
    if not any(kind.__name__ == "_PipelineSchedule" for kind in type(schedule).__mro__):
        raise TypeError(f"pipeline takes a schedule, such as Schedule1F1B, not {schedule!r:.80}")
    if torch.__version__ < "2.14":  # Earlier stages cannot take a batch of another size.
        raise RuntimeError(f"A pipeline needs torch 2.14 or later, and this is {torch.__version__}")
    return int(internals.stages_of(schedule)[0].group_size)


class Pipeline:
    """A schedule needs equal microbatches, so a batch is filled with repeats that the loss never sees."""

    def __init__(self, schedule: Any, model: nn.Module, replica: Replica, device: torch.device) -> None:
        if (loss := internals.loss_of(schedule)) is None or not schedule.scale_grads:
            raise ValueError(
                "Give the pipeline's schedule a loss_fn that returns a microbatch's mean loss, "
                "and leave its scale_grads on"
            )
        self._schedule, self._loss, self._model, self._device = schedule, loss, model, device
        self._count = internals.microbatches_of(schedule)
        stages = internals.stages_of(schedule)
        for stage in stages:
            internals.free_shapes(stage)
        own = set(map(id, model.parameters()))
        if any(id(parameter) not in own for stage in stages for parameter in stage.submod.parameters()):
            raise ValueError("Give the Loop this worker's stage as its model, or a ModuleDict of its stages")
        self._replica, self._group = replica, stages[0].group
        self._has_first = any(stage.is_first for stage in stages)
        self._shapes: object = None
        others = self._gather((any(stage.is_last for stage in stages), list(model.state_dict())))
        self._last = [has_last for has_last, _ in others].index(True)
        self._rank_of_last: int = dist.get_process_group_ranks(self._group or dist.group.WORLD)[self._last]
        self._place = dist.get_rank(self._group)
        _refuse_shared_names([names for _, names in others])

    def weights(
        self, args: tuple[Any, ...], kwargs: Keywords, target: Any, weight: Callable[[Any], float] | None
    ) -> tuple[list[float], bool]:
        """Each microbatch's weight, and whether `weight` gave it. Only the last stage needs the targets."""
        own: tuple[list[float], bool] | None = None
        if self._place == self._last:
            microbatches = self._microbatches(args, kwargs, target)
            own = [weight(one) if weight else float(size) for one, size in microbatches], weight is not None
        samples = _samples_in(args, kwargs)
        its_samples, weights = self._replica.gather((samples, own))[self._rank_of_last]
        if samples != its_samples:
            raise ValueError(
                f"One of the pipeline's stages passed {samples} samples, and the last {its_samples}. "
                "On every stage, pass the whole batch's inputs"
            )
        assert weights is not None
        return weights

    def _microbatches(self, args: tuple[Any, ...], kwargs: Keywords, target: Any) -> list[tuple[Any, int]]:
        """The targets and the number of samples of each microbatch that is not all repeats."""
        samples = _samples_in(args, kwargs)
        size = -(-samples // self._count)
        starts = range(0, samples, size)
        return [(_rows(target, slice(start, start + size)), min(size, samples - start)) for start in starts]

    def train(self, args: tuple[Any, ...], kwargs: Keywords, target: Any, factors: list[float]) -> Tensor:
        """Adds the gradient of the microbatches' losses times their factors. Every stage returns that sum."""
        microbatches = self._microbatches(args, kwargs, target)

        def loss(output: Any, number: Tensor) -> Tensor:
            if (index := int(number)) >= len(factors) or not factors[index]:
                return _zero_from(output)
            own_target, samples = microbatches[index]
            return self._loss(_rows(output, slice(samples)), own_target) * factors[index]

        losses: list[Tensor] = []
        branch_torch(self._place, self._device)  # Or every stage would draw the same masks for its dropout.
        # Finding new shapes clears an FSDP stage's gradients.
        with set_aside(list(self._model.parameters())), internals.using_loss(self._schedule, loss):
            self._run(self._schedule.step, args, kwargs, losses=losses, return_outputs=False)
        total = torch.zeros(1, dtype=torch.float64, device=self._device)
        for one in losses:
            total += whole(one.detach())
        dist.broadcast(total, group=self._group, group_src=self._last)
        return total[0]

    @torch.no_grad()
    def forward(self, args: tuple[Any, ...], kwargs: Keywords) -> Any:
        """Every stage returns the last one's output."""
        with internals.using_loss(self._schedule, lambda output, _: _zero_from(output)):
            output = _rows(self._run(self._schedule.eval, args, kwargs), slice(_samples_in(args, kwargs)))
        outputs = output if isinstance(output, tuple) else () if output is None else (output,)
        kinds = self._gather([(one.shape, one.dtype) for one in outputs])[self._last]
        outputs = tuple(one.contiguous() for one in outputs) or tuple(
            torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in kinds
        )
        for one in outputs:
            dist.broadcast(one, group=self._group, group_src=self._last)
        return outputs if len(outputs) > 1 else outputs[0]

    def _run(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Keywords, **how: Any) -> Any:
        """The schedule's targets are the microbatches' numbers, by which the loss finds the real ones."""
        samples = _samples_in(args, kwargs)
        rows = torch.arange(samples + -samples % self._count) % samples
        tensors = [one for one in (*args, *kwargs.values()) if isinstance(one, Tensor)]
        shapes = len(rows), [(one.shape[1:], one.dtype) for one in tensors]
        # Finding shapes takes a forward pass, in which FSDP's collectives reach the block's other pipelines.
        if not self._replica.all_say(shapes == self._shapes):
            self._shapes = shapes
            internals.forget_shapes(self._schedule)
        if len(rows) > samples:
            args, kwargs = _rows((args, kwargs), rows)
        numbers = torch.arange(self._count, device="cpu")
        return call(*(args if self._has_first else ()), target=numbers, **how, **kwargs)

    def _gather(self, value: Any) -> list[Any]:
        values = [None] * workers_along(self._schedule)
        dist.all_gather_object(values, value, self._group)
        return values


def _samples_in(args: tuple[Any, ...], kwargs: Keywords) -> int:
    lengths = {one.shape[:1] for one in (*args, *kwargs.values()) if isinstance(one, Tensor)}
    if len(lengths) != 1 or not (length := lengths.pop()):
        raise ValueError("On every stage, pass the batch's inputs, as tensors with a row for each sample")
    return length[0]


def _rows(value: Any, rows: slice | Tensor) -> Any:
    match value:
        case Tensor():
            return value[rows]
        case dict():
            return {key: _rows(item, rows) for key, item in value.items()}
        case list() | tuple():
            return type(value)(_rows(item, rows) for item in value)
    return value


def _zero_from(output: Any) -> Tensor:
    """A loss for a microbatch that does not count. Its backward pass must still run through every stage."""
    outputs = output if isinstance(output, list | tuple) else [output]
    return torch.stack([one[:0].sum() for one in outputs if one.is_floating_point()]).sum()


def _refuse_shared_names(stages: list[list[str]]) -> None:
    seen: set[str] = set()
    for names in stages:
        if shared := seen.intersection(names):
            raise ValueError(
                f"Two of the pipeline's stages have a {min(shared)}, and a checkpoint knows tensors by their "
                "names. Keep each layer's name from the whole model, as by deleting the others from it"
            )
        seen.update(names)
