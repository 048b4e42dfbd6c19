"""Sums a step's gradients over the block in buckets, which leave while the backward pass goes on."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor

from shoal.trainers.sharding.gradients import norm_of
from shoal.trainers.sync.block_group import BlockGroup, Pending
from shoal.trainers.sync.layout import Bucket, VectorLayout

Relay = Callable[[slice, Pending], None]
"""Called with each bucket's span of the vector, and the block's sum that will fill it."""


class GradientSum:
    """Every worker sends every bucket in the same order, although they may do so at different moments."""

    def __init__(
        self,
        layout: VectorLayout,
        block: BlockGroup,
        vector: Tensor,
        unit: float,
        relay: Relay | None,
        *,
        checks: bool,
    ) -> None:
        self._checks, self._finite = checks, True
        self._vector = vector
        self.repeated = False
        """Whether a gradient came in twice in one backward pass, as under reentrant checkpointing."""
        self._layout = layout
        self._block = block
        self._unit = unit
        self._relay = relay
        self._unsent = deque(layout.buckets)
        self._ready: set[int] = set()
        self._pending: list[Pending] = []

    @contextmanager
    def watching(self, *, send: bool) -> Iterator[None]:
        """Wraps the step's last backward pass. The last bucket always waits, as it also has the buffers."""
        with ExitStack() as hooks:
            for index in range(self._layout.buckets[-1].indices.stop, len(self._layout.parameters)):
                if (parameter := self._layout.parameters[index]).requires_grad:
                    hook = partial(self._note_ready, index, send)
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]
            yield

    def gather_rest(self) -> bool:
        """Sends all but the last bucket. Returns False if a check has found a gradient not finite."""
        while len(self._unsent) > 1:
            self._send_next()
        self._gather(self._unsent[0])
        return self._finite

    def finish(self) -> None:
        """Sends the last bucket and waits. The vector must already hold all but the gradients."""
        self._send(self._unsent.popleft())
        for pending in self._pending:
            self._block.wait(pending)

    def _note_ready(self, index: int, send: bool, _: Tensor) -> None:
        self.repeated |= index in self._ready
        if send and index >= self._unsent[0].indices.stop:
            raise RuntimeError(
                "A parameter got a second gradient in one backward pass, after its first had been sent. "
                "Pass use_reentrant=False to torch.utils.checkpoint"
            )
        self._ready.add(index)
        while send and len(self._unsent) > 1 and self._ready.issuperset(self._unsent[0].indices):
            self._send_next()

    def _send_next(self) -> None:
        self._gather(bucket := self._unsent.popleft())
        self._send(bucket)

    def _gather(self, bucket: Bucket) -> None:
        self._layout.gather_gradients(self._vector, bucket, self._unit)
        if self._checks:
            values = self._vector[self._layout.past_head(bucket.span)]
            # The weights in the vector can make a gradient too large to square that by itself is not.
            self._finite &= math.isfinite(values @ values) or math.isfinite(norm_of([values / self._unit]))

    def _send(self, bucket: Bucket) -> None:
        self._pending.append(self._block.start_sum_over_replicas(self._vector[bucket.span]))
        if self._relay:
            self._relay(bucket.span, self._pending[-1])
