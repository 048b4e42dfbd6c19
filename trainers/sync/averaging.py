"""The arithmetic of hierarchical local SGD, on flat vectors. Gradients are weighted as their losses are."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shoal.trainers.sharding.gradients import norm_of
from shoal.trainers.step.optimizers import Optimizers
from shoal.trainers.step.stepper import GradientStatus
from shoal.trainers.step.tally import Tally
from shoal.trainers.sync.adam import AdamCorrection, Mean
from shoal.trainers.sync.block_group import BlockGroup
from shoal.trainers.sync.buckets import GradientSum
from shoal.trainers.sync.counts import Ballot, Counts
from shoal.trainers.sync.layout import VectorLayout, VectorParts, gather, scatter, views
from shoal.trainers.sync.outer_optimizer import OuterOptimizer

IDLE_WEIGHT = 2.0**-60
"""The weight of a worker with no samples. It is negligible, yet gives a block of idle workers a mean."""
_DRIFT_KEPT = 0.5
"""With overlap, the share of a block's distance from the mean that a commit leaves.

The distance is a round old. Where the loss is steep the block has made it up by itself, and taking all of it
off again would only swing the block to the other side, round after round.
"""


class Averager:
    """Holds the anchor, and turns a worker's work into its block's contribution to a round.

    Weights travel as deltas from the anchor. Only a commit moves the anchor.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Optimizers,
        block: BlockGroup,
        outer: OuterOptimizer,
        adam: AdamCorrection,
    ) -> None:
        self._model = model
        self._optimizers = optimizers
        self._block = block
        self.outer = outer
        self.adam = adam
        self.layout = self._lay_out(optimizers.trained())
        self.following = False
        """Whether this worker is a follower, whose tensors may hold anything and must stay out of sums."""
        self._anchor: Tensor | None = None
        self._anchor_is_stale = False
        self._start: Tensor | None = None
        self._buffer_anchor: Tensor | None = None
        self._vector: Tensor | None = None

    @property
    def _origin(self) -> Tensor:
        """The weights that the delta is counted from: the anchor, unless this round overlapped the last."""
        origin = self._anchor if self._start is None else self._start
        assert origin is not None
        return origin

    def _lay_out(self, trained: list[Tensor]) -> VectorLayout:
        optimizers, probe = len(self._optimizers.each), self.adam.probe_size(trained)
        return VectorLayout(self._model, trained, self._block.device, optimizers, probe)

    def update_layout(self) -> bool:
        """Prepares for a round. Returns whether the script has frozen or thawed parameters since the last."""
        trained = self._optimizers.trained()
        changed = list(map(id, trained)) != list(map(id, self.layout.parameters))
        if changed:
            self.layout = self._lay_out(trained)
            self._anchor = self._vector = None
        if self._buffer_anchor is None:
            self._buffer_anchor = _finite(self.layout.flatten(self.layout.floats))
        return changed

    def hold_anchor(self) -> None:
        if self._anchor is None:
            self._anchor = self.layout.flatten(self.layout.weights)
        elif self._anchor_is_stale:
            gather(self._anchor, self.layout.weights)
        self._anchor_is_stale = False

    def anchor_at(self, span: slice) -> Tensor:
        """The anchor's values for a span of the vector."""
        assert self._anchor is not None
        return self._anchor[span.start - self.layout.head.stop : span.stop - self.layout.head.stop]

    def refresh(self) -> None:
        """Has the next round take the model as it then stands, into the memory that the anchor has."""
        self._anchor_is_stale, self._start = True, None

    def forget(self, *, buffers: bool) -> None:
        """Like `refresh`, but gives the anchor's memory up."""
        self._anchor = self._start = None
        if buffers:
            self._buffer_anchor = None

    @property
    def vector(self) -> Tensor:
        """Where every sum is made. It is allocated when first needed, as it costs a copy of the weights."""
        if self._vector is None:
            self._vector = self.layout.empty()
        return self._vector

    def use_vector(self, vector: Tensor | None) -> None:
        """Leaves the present vector to whoever else holds it. None stands for a new one."""
        self._vector = vector

    # Inside the block.

    def sum_gradients(self, summing: GradientSum, tally: Tally, ballot: Ballot, *, finite: bool) -> Tensor:
        """Completes the block's sum. Returns this worker's part of its counts, on the host."""
        finite &= summing.gather_rest()
        parts = self.layout.split(self.vector)
        counts = Counts.of(tally, finite, self.layout.parameters, ballot).pack(
            len(self._optimizers.each), parts.counts
        )
        parts.counts.copy_(counts, non_blocking=True)
        parts.probe.zero_()
        self._gather_buffers(parts, tally.samples)
        summing.finish()
        return counts

    @torch.no_grad()
    def sum_weights(self, samples: float) -> None:
        """Fills the vector with the block's sum, and gives this worker the block's mean."""
        parts, weight, weights = self.layout.split(self.vector), samples or IDLE_WEIGHT, self.layout.weights
        origins, deltas = views(self._origin, weights), views(parts.parameters, weights)
        parts.counts.zero_()
        self.adam.gather_probe(parts.probe, self.layout.parameters, weight)
        self._gather_buffers(parts, weight)
        if self.following:
            parts.parameters.zero_()
            parts.floats.zero_()
        else:
            for own, origin, delta in zip(weights, origins, deltas, strict=True):
                torch.sub(own, origin, out=delta)
            parts.parameters.mul_(weight)
        if self._block.replicas > 1:
            self._block.wait(self._block.start_sum(self.vector))
            total = parts.samples[0]
            self.adam.note_block_average(self._means(parts.parameters, total))
            for own, origin, delta in zip(weights, origins, deltas, strict=True):
                torch.addcdiv(origin, delta, total, out=own)
            self._set_buffers(parts, total)

    def read_counts(self) -> Tensor:
        """The counts of the vector's own sum, with one wait for the device."""
        parts = self.layout.split(self.vector)
        Counts.note_norm(parts.counts, norm_of([parts.parameters]))
        return parts.counts.cpu()

    def take_gradients(
        self, packed: Tensor, *, commit: bool = False, divisor_of: Callable[[Tally], float] = Tally.divisor
    ) -> tuple[GradientStatus, Tally]:
        """Sets this worker's gradients to the mean. Returns their status, and what lies behind them."""
        tally, finite, users, _ = Counts.unpack(packed, len(self._optimizers.each))
        samples = tally.samples
        if not finite:
            return GradientStatus.NOT_FINITE, tally
        if samples and self.layout.has_buffers:
            parts = self.layout.split(self.vector)
            self._set_buffers(parts, samples)
            if commit:
                self._buffer_anchor = _finite(self._mean_buffers(parts, samples))
        if not (divisor := divisor_of(tally)):
            return GradientStatus.NONE, tally
        self.layout.scatter_gradients(self.vector, users, 1 / divisor)
        return GradientStatus.FINITE, tally

    def _means(self, deltas: Tensor, total: Tensor) -> Iterator[Mean]:
        weights = self.layout.weights
        origins, sums = views(self._origin, weights), views(deltas, weights)
        for parameter, origin, summed in zip(self.layout.parameters, origins, sums, strict=True):
            yield Mean(parameter, origin, summed, total)

    def _gather_buffers(self, parts: VectorParts, samples: float) -> None:
        assert self._buffer_anchor is not None
        parts.samples.fill_(samples)
        if not self.layout.has_buffers:
            return
        if samples:
            gather(parts.floats, self.layout.floats).sub_(self._buffer_anchor).mul_(samples)
        else:
            parts.floats.zero_()
        if self._block.rank == 0 or self._block.sharded:
            self.layout.gather_integers(parts.integers)
        else:
            parts.integers.zero_()

    def _set_buffers(self, parts: VectorParts, total: Tensor | float) -> None:
        scatter(self._mean_buffers(parts, total), self.layout.floats)
        self.layout.scatter_integers(parts.integers)

    def _mean_buffers(self, parts: VectorParts, total: Tensor | float) -> Tensor:
        assert self._buffer_anchor is not None
        return self._buffer_anchor + parts.floats / total

    # Between blocks. At a commit, the vector holds the sum over all of them.

    def note_sent(self) -> None:
        """With overlap: later progress is counted from the weights that the block has just contributed."""
        weights = self.layout.weights
        self._start = self.layout.flatten(weights) if self._start is None else gather(self._start, weights)

    @torch.no_grad()
    def commit_weights(self, blocks: int, *, empty: bool) -> None:
        """Moves the anchor, and sets this worker's weights to it.

        Buffers get the plain mean, because an outer step could make a variance negative.
        """
        assert self._anchor is not None
        parts = self.layout.split(self.vector)
        total = parts.samples[0].clone()
        if blocks > 1:
            self.adam.note_global_average(self._means(parts.parameters, total))
        self.adam.take_probes(parts.probe, total, self._block)
        if self.outer.plain or empty:  # One pass over the weights, and not two.
            self._anchor.addcdiv_(parts.parameters, total)
        else:
            self.outer.step(self._anchor, parts.parameters.div_(total), blocks)
        scatter(self._anchor, self.layout.weights)
        self._set_buffers(parts, total)
        self._start, self._buffer_anchor = None, _finite(self._mean_buffers(parts, total))

    @torch.no_grad()
    def commit_overlapped(self, blocks: int) -> None:
        """Moves the anchor when training has gone on since `note_sent`.

        That later progress is kept, on top of a new starting point near the anchor. Buffers are not
        corrected, because that too could make a variance negative.
        """
        assert self._anchor is not None
        assert self._start is not None
        weights, parts = self.layout.weights, self.layout.split(self.vector)
        total = parts.samples[0].clone()
        self.adam.take_probes(parts.probe, total, self._block)
        mean = parts.parameters.div_(total)
        # All of this is done in place, because a temporary would be another copy of the weights.
        distance = self._start.sub_(self._anchor).sub_(mean)
        self.outer.step(self._anchor, mean, blocks)
        correction = self.outer.beyond(mean, blocks).add_(distance, alpha=_DRIFT_KEPT - 1)
        if weights:
            torch._foreach_add_(weights, views(correction, weights))
        distance.mul_(_DRIFT_KEPT).add_(self._anchor)
        self._buffer_anchor = _finite(self._mean_buffers(parts, total))

    # With staleness.

    def anchors(self) -> list[Tensor]:
        """All that commits change, and that is the same on every worker."""
        assert self._anchor is not None
        assert self._buffer_anchor is not None
        outer = [] if self.outer.plain else [self.outer.velocity_for(self._anchor)]
        return [self._anchor, self._buffer_anchor, *outer]

    def count_from_anchor(self) -> None:
        """Makes the next delta hold what `note_sent` had left out, since that was never committed."""
        self._start = None

    def go_back(self, *, weights: bool) -> None:
        """Undoes this worker's changes to the floating buffers, and perhaps those to the weights."""
        anchor, buffer_anchor, *_ = self.anchors()
        for buffer, earlier in zip(self.layout.floats, views(buffer_anchor, self.layout.floats), strict=True):
            buffer.copy_(earlier.where(buffer.isfinite(), buffer))
        if weights:
            scatter(anchor, self.layout.weights)

    def state_dict(self) -> dict[str, Any]:
        # Buffers can drift from their anchor between rounds, as when one worker evaluates in training mode.
        return {"buffer_anchor": self._buffer_anchor, "outer": self.outer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        anchor = state["buffer_anchor"]
        self._buffer_anchor = None if anchor is None else anchor.to(self._block.device)
        self.refresh()
        self.outer.load_state_dict(state["outer"])


def _finite(anchor: Tensor) -> Tensor:
    """Masks hold infinities, and a delta from one of those would be NaN."""
    return anchor.nan_to_num_(0, 0, 0)
