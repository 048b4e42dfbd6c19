"""Keeps the moments of each worker's Adam near those that the global batch would give it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from shoal.protocol.messages import RoundPlan
from shoal.sync_spec import Sync
from shoal.trainers.sharding.tensors import local
from shoal.trainers.step.stepper import Stepper
from shoal.trainers.sync.block_group import BlockGroup
from shoal.trainers.sync.layout import Rows, in_pieces

_PROBED = 2048
"""About how many of a gradient's values the workers compare."""
_LEAST_RATE = 1e-12
"""Steps whose rates sum to less have moved the weights by nothing but rounding."""


def adams_in(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """A subclass may keep its moments differently, and is left alone."""
    return [optimizer for optimizer in optimizers if type(optimizer) in (Adam, AdamW)]


class Mean(NamedTuple):
    """A parameter's mean, which is `origin + deltas / total`."""

    parameter: Tensor
    origin: Tensor
    deltas: Tensor
    total: Tensor


class _Owner(NamedTuple):
    """What Adam has of a parameter that has stepped since an average."""

    moment: Tensor
    squares: Tensor
    debiasing: float | Tensor
    rate: float
    left: float
    """How much of the moment's error is left when the mean arrives. Taking off more would overshoot."""


@dataclass
class Stretch:
    """The local steps since an average."""

    rates: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    """For each parameter group, by its place in `_groups`, the sum of the steps' learning rates."""
    stepped: set[int] = field(default_factory=set)
    """The ids of the parameters for which this worker had a gradient. Hashing a tensor is slow."""


class AdamCorrection:
    """Local steps mislead Adam in two ways, and this makes up for both.

    The second moment is the mean square of the gradient. A worker's gradient is noisier than the global
    batch's, so on K workers the moment is up to K times too large, and the steps up to √K times too short.
    Each round therefore measures `share`, and the second moment takes in only that much of each square.

    The first moment holds the worker's own noise, which carries it away from the others again right after
    an average. Over steps whose rates sum to r, Adam moves a weight by -r m / √v. So a weight that has ended
    at a distance d from the mean had a first moment that was off by -d √v / r, and the average removes that.

    Neither moment is sent anywhere.
    """

    def __init__(self, stepper: Stepper, sync: Sync) -> None:
        self.share = 1.0
        """The mean gradient's square over the mean of the workers' squares: 1/K for noise, 1 for none."""
        self._stepper = stepper
        self._adams = adams_in(stepper.optimizers.each) if sync.correct_adam else []
        self._between_blocks = True
        """Whether a commit tells the distance from the mean. With overlap, fragments or compression, no."""
        self._replicas = 1
        self._in_block, self._in_round = Stretch(), Stretch()
        self._stride = 1
        self._probes: dict[Tensor, Tensor] = {}

    def begin_round(self, plan: RoundPlan, replicas: int, parameters: list[Tensor]) -> None:
        self._between_blocks = not (plan.overlap or plan.fragments) and plan.compression == "none"
        self._replicas, self.share = replicas, max(self.share, 1 / replicas)
        self._in_block, self._in_round = Stretch(), Stretch()
        self._stride, self._probes = _stride_for(parameters), {}

    def _groups(self) -> Iterator[tuple[Optimizer, dict[str, Any]]]:
        """Without momentum, the trick in `_before_step` has nowhere to put the rest of the gradient."""
        for optimizer in self._adams if self._replicas > 1 else ():
            yield from ((optimizer, group) for group in optimizer.param_groups if group["betas"][0])

    # The second moment.

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Wraps a local step. Gradients shrink first, so that clipping too sees the global norm."""
        for place, (optimizer, group) in enumerate(self._groups()):
            rate = float(group["lr"]) * self._stepper.gain(optimizer)
            self._in_block.rates[place] += rate
            self._in_round.rates[place] += rate
            if gradients := [gradient for _, gradient, _ in _about_to_step(optimizer, group)]:
                torch._foreach_mul_(gradients, self.share**0.5)
        with ExitStack() as hooks:
            for optimizer in self._adams:
                hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))
            yield

    def _before_step(self, stepping: Optimizer, *_: object) -> None:
        """Gives the first moment what shrinking took from the gradient, so only the second is affected."""
        for optimizer, group in self._groups():
            if optimizer is not stepping or not (stepped := _about_to_step(optimizer, group)):
                continue
            beta = float(group["betas"][0])
            rest = (self.share**-0.5 - 1) * (1 - beta) / beta  # The step is about to decay it by beta.
            torch._foreach_add_(
                [local(state["exp_avg"]) for _, _, state in stepped],
                [gradient for _, gradient, _ in stepped],
                alpha=-rest if group["maximize"] else rest,
            )
            for parameter, gradient, state in stepped:
                if id(parameter) not in self._in_round.stepped:
                    self._probes[parameter] = self._probe(gradient, state)
                    self._in_round.stepped.add(id(parameter))
                self._in_block.stepped.add(id(parameter))

    def _probe(self, gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Some values of a round's first gradient, scaled to within ±1 so that all count alike."""
        values = gradient.flatten()[:: self._stride].float()
        squares = local(state["exp_avg_sq"]).flatten()[:: self._stride] + values.square()
        return (values / squares.sqrt()).nan_to_num_(0, 0, 0)

    def probe_size(self, parameters: list[Tensor]) -> int:
        return 1 + sum(_probe_sizes(parameters)) if self._adams else 0

    def gather_probe(self, part: Tensor, parameters: list[Tensor], weight: float) -> None:
        """Fills the part with the probe's squared norm and then its values, both times the weight."""
        if self._adams:
            values = part.zero_()[1:]
            slots = values.split_with_sizes(_probe_sizes(parameters))
            for parameter, slot in zip(parameters, slots, strict=True):
                if parameter in self._probes:
                    slot.copy_(self._probes[parameter])
            part[0] = values @ values
            part.mul_(weight)

    def take_probes(self, part: Tensor, total: Tensor, block: BlockGroup) -> None:
        """Measures `share`, from the sum of all workers' parts and of their weights."""
        if self._adams:
            sums = torch.stack([part[0], part[1:] @ part[1:] / total])
            squares, square_of_sum = block.sum_over_shards(sums).tolist()
            if squares:
                self.share = min(1.0, max(square_of_sum / squares, 1 / self._replicas))

    # The first moment.

    def note_block_average(self, means: Iterator[Mean]) -> None:
        """Takes each parameter with the mean that is about to replace it."""
        self._pull(means, self._in_block)
        self._in_block = Stretch()

    def note_global_average(self, means: Iterator[Mean]) -> None:
        if self._between_blocks:
            self._pull(means, self._in_round)

    @property
    def rates_so_far(self) -> dict[int, float]:
        """For each parameter group, the sum of its learning rates in this round."""
        return dict(self._in_round.rates)

    @torch.no_grad()
    def note_mixing(self, parts: list[Rows], moves: list[Tensor], rates: dict[int, float], lag: int) -> None:
        """Takes a fragment's moves towards the mean, which it overwrites, and the rates behind them."""
        owners = self._owners(Stretch(defaultdict(float, rates), self._in_round.stepped), lag)
        for part, whole in zip(parts, moves, strict=True) if owners else ():
            if owner := owners.get(id(part.parameter)):
                for move, square, moment in in_pieces(whole, part.of(owner.squares), part.of(owner.moment)):
                    self._follow(owner, move, square, moment)

    @torch.no_grad()
    def _pull(self, means: Iterator[Mean], stretch: Stretch) -> None:
        owners = self._owners(stretch)
        for parameter, origins, deltas, total in means if owners else ():
            if owner := owners.get(id(parameter)):
                alike = local(parameter), origins, deltas, local(owner.squares), local(owner.moment)
                for own, origin, delta, square, moment in in_pieces(*alike):
                    move = torch.addcdiv(origin, delta, total).sub_(own).nan_to_num_()
                    self._follow(owner, move, square, moment)

    def _owners(self, stretch: Stretch, lag: int = 0) -> dict[int, _Owner]:
        return {
            id(parameter): _Owner(
                state["exp_avg"],
                state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"],
                _debiasing(
                    (group | self._stepper.scaled_settings(optimizer, group))["betas"][1],
                    local(state["step"]),
                ),
                stretch.rates[place],
                float(group["betas"][0]) ** lag,
            )
            for place, (optimizer, group) in enumerate(self._groups())
            for parameter in group["params"]
            if id(parameter) in stretch.stepped
            and stretch.rates[place] > _LEAST_RATE
            and (state := optimizer.state.get(parameter))
        }

    def _follow(self, owner: _Owner, move: Tensor, square: Tensor, moment: Tensor) -> None:
        # No moment is off by more than this many √v. More is rounding, divided by a rate of nearly 0.
        most, debiasing = owner.rate * self.share**-0.5, owner.debiasing
        if isinstance(debiasing, Tensor):
            square, debiasing = square / debiasing, 1
        moment.addcmul_(
            move.clamp_(-most, most), square.sqrt(), value=-owner.left / owner.rate / debiasing**0.5
        )


def _debiasing(beta: float | Tensor, step: Tensor) -> float | Tensor:
    """It stays a tensor where reading the step would wait for a device."""
    return 1 - float(beta) ** (float(step) if step.is_cpu else step)


def _about_to_step(
    optimizer: Optimizer, group: dict[str, Any]
) -> list[tuple[Tensor, Tensor, dict[str, Tensor]]]:
    """Each parameter, its gradient and its state. A first step, with no state, is left as it is."""
    return [
        (parameter, local(gradient), state)
        for parameter in group["params"]
        if (gradient := parameter.grad) is not None and (state := optimizer.state.get(parameter))
    ]


def _stride_for(parameters: list[Tensor]) -> int:
    """It is odd, so that it does not keep to a few of a matrix's columns."""
    return sum(local(parameter).numel() for parameter in parameters) // _PROBED | 1


def _probe_sizes(parameters: list[Tensor]) -> list[int]:
    stride = _stride_for(parameters)
    return [-(-local(parameter).numel() // stride) for parameter in parameters]
