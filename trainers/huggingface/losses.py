"""Makes the workers' losses add up to the one that a stock `Trainer` computes over the whole global batch.

`training_step` divides a loss by the step's labelled tokens, by its batches, by both or by neither, and
runs the backward pass at once. So each kind of loss has its own arguments for it, and its own weight.
"""

import math
from abc import ABC, abstractmethod
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from transformers import Trainer

from shoal.trainers.huggingface.internals import model_of, prepared
from shoal.trainers.huggingface.samples import Samples
from shoal.trainers.seeds import preserving_random_state, seed_all
from shoal.trainers.sharding.replica import Replica

_MEANS_OVER_SAMPLES = (
    "ForAudioClassification",
    "ForImageClassification",
    "ForMultipleChoice",
    "ForSequenceClassification",
    "ForVideoClassification",
)
_VERY_MANY = 2**40


class Terms(NamedTuple):
    """For one call of `training_step`, whose result × `divisor` is then a sum over `weight` things."""

    num_items_in_batch: Any
    accumulation: float
    """The Trainer's `current_gradient_accumulation_steps`."""
    weight: float
    divisor: float


class Loss(ABC):
    needs_whole_batches = False
    warning: str | None = None

    def __init__(self, trainer: Trainer, samples: Samples) -> None:
        self._trainer, self._samples = trainer, samples
        self._batches = self._divisor = 1

    def begin_step(self, inputs: Any, positions: list[int], replica: Replica) -> int:
        """Takes the step's first pass, and returns the step's size. A replica's workers share a divisor."""
        samples, own = self._samples, None
        if positions:
            batches, size = samples.batches_in_step(positions[0]), samples.step_size(positions[0])
            own = batches, size, self._divisor_for(inputs, positions, batches, size)
        self._batches, size, self._divisor = next(filter(None, replica.gather(own)))
        return size

    def terms(self, inputs: Any, positions: list[int]) -> Terms:
        """Without positions, the pass only keeps this worker in step with the others of its replica."""
        if positions:
            return self._terms(inputs, positions)
        return Terms(_count(self._trainer, [inputs]), self._batches, 0, self._divisor)

    def _divisor_for(self, inputs: Any, positions: list[int], batches: int, step_size: int) -> int:
        return batches

    @abstractmethod
    def _terms(self, inputs: Any, positions: list[int]) -> Terms: ...


class MeanOverTokens(Loss):
    """Any divisor will do, since the session divides by the true count. One near it suits float16.

    It is a power of two, which stays exact if FSDP casts the model's inputs to half precision.
    """

    _tokens = _seen = 0.0

    def _divisor_for(self, inputs: Any, positions: list[int], batches: int, step_size: int) -> int:
        if not self._seen:
            self._terms(inputs, positions)
        return 1 << round(math.log2(max(1, self._tokens / self._seen * step_size)))

    def _terms(self, inputs: Any, positions: list[int]) -> Terms:
        count = _count(self._trainer, [inputs])
        tokens = float(count)
        self._tokens, self._seen = self._tokens + tokens, self._seen + len(positions)
        return Terms(torch.full_like(count, self._divisor), self._batches, tokens, self._divisor)


class MeanOverSamples(Loss):
    """A part of a per-device batch counts for its share of that batch."""

    def __init__(self, trainer: Trainer, samples: Samples, *, summed: bool) -> None:
        """`summed` says that the stock Trainer adds up the step's batches, and does not average them."""
        super().__init__(trainer, samples)
        self._summed = summed

    def _terms(self, inputs: Any, positions: list[int]) -> Terms:
        share = self._samples.share_of_batch(positions)
        return Terms(None, (1 if self._summed else self._batches) / share, share, self._batches)


class WholeBatches(Loss):
    """Nothing is known of the loss, so each batch gets the very arguments that the stock loop would give."""

    needs_whole_batches = True

    def __init__(self, trainer: Trainer, samples: Samples, *, uses_count: bool) -> None:
        super().__init__(trainer, samples)
        self._counts_step = uses_count and not (samples.is_stream or samples.vary)
        self._counted: tuple[int, Any] = (-1, None)
        if uses_count and samples.is_stream:
            self.warning = (
                "A worker cannot count the labelled tokens in a stream's whole step, so this Trainer's "
                "num_items_in_batch is each batch's own count times the accumulation. "
                "A loss that divides by it is exact only if all batches have as many."
            )

    def _terms(self, inputs: Any, positions: list[int]) -> Terms:
        if not self._counts_step:
            own = _count(self._trainer, [inputs])
            return Terms(None if own is None else own * self._batches, self._batches, 1, self._batches)
        if (start := self._samples.step_start(positions[0])) != self._counted[0]:
            batches = [inputs] if self._batches == 1 else self._samples.batches_from(start)
            self._counted = start, _count(self._trainer, batches)
        return Terms(self._counted[1], self._batches, 1, self._batches)


def loss_of(trainer: Trainer, samples: Samples) -> Loss:
    example = samples.example()
    count = _count(trainer, [example])
    # A script's own function is not tried out, as it may keep state.
    if (
        _overrides(trainer, "training_step")
        or _overrides(trainer, "compute_loss")
        or trainer.compute_loss_func
    ):
        return WholeBatches(trainer, samples, uses_count=count is not None)
    if count is not None:  # A model may accept the count and ignore it, or add terms that do.
        over_one, over_many = (_try(trainer, example, torch.full_like(count, n)) for n in (1, _VERY_MANY))
        if abs(over_many) < 1e-9 * abs(over_one):
            return MeanOverTokens(trainer, samples)
        if not (over_one and math.isclose(over_one, over_many, rel_tol=1e-4)):
            return WholeBatches(trainer, samples, uses_count=True)
    declared = getattr(trainer, "loss_is_scaled_for_ga", None)
    if _is_classifier(trainer) and not (declared or samples.vary):
        return MeanOverSamples(trainer, samples, summed=count is not None and declared is None)
    return WholeBatches(trainer, samples, uses_count=False)


def _count(trainer: Trainer, batches: list[Any]) -> Any:
    """The batches' labelled tokens, or None if the Trainer would not count them."""
    return trainer.get_batch_samples(iter(batches), len(batches), trainer.args.device)[1]


def _try(trainer: Trainer, example: Any, count: Any) -> float:
    """The loss as in training. BatchNorm's statistics and the random generators stay as they are."""
    model, device = model_of(trainer).train(), trainer.args.device
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    with preserving_random_state(device), trainer.compute_loss_context_manager():
        seed_all(0, device)
        inputs = prepared(trainer, deepcopy(example))
        loss: Any = trainer.compute_loss(model, inputs, num_items_in_batch=count)
    for buffer, before in buffers:
        buffer.data = before
    return float(loss.detach())


def _overrides(trainer: Trainer, method: str) -> bool:
    return getattr(getattr(trainer, method), "__func__", None) is not getattr(Trainer, method)


def _is_classifier(trainer: Trainer) -> bool:
    """Whether the model is one of transformers' own, perhaps under PEFT, with a label for each sample."""
    model: Any = trainer.model
    kind = type(model.get_base_model() if hasattr(model, "get_base_model") else model)
    return kind.__module__.startswith("transformers.") and kind.__name__.endswith(_MEANS_OVER_SAMPLES)
