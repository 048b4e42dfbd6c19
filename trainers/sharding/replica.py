"""A replica is one copy of the model. Here it is one worker's, and in `sharded.py` a whole block's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor, nn

from shoal.trainers.sharding.gradients import gradients_of, norm_of

Value = TypeVar("Value")


class Replica:
    """What the workers of a replica must do together. All of them make the same calls, in the same order.

    The coordinator deals samples to replicas, and a replica splits each pass into `parts`.
    """

    workers = 1
    is_first = True
    """Whether this is the first of those workers."""
    parts = 1
    """How many different batches its workers take in a pass."""
    part = 0
    """Which of those is this worker's."""

    def gather(self, value: Value) -> list[Value]:
        """Each worker's value, by rank."""
        return [value]

    def all_say(self, yes: bool) -> bool:
        return yes

    def total_weight(self, own: float) -> float:
        """The sum over a pass's parts."""
        return own

    def total_loss(self, own: Tensor) -> Tensor:
        """The sum over a pass's parts, which stays on the device."""
        return own

    @contextmanager
    def summing_gradients(self, trained: Callable[[], list[Tensor]]) -> Iterator[None]:
        """Wraps a backward pass, after which the gradients hold those of all parts."""
        yield

    def gradient_norm(self, parameters: list[Tensor]) -> Tensor:
        return norm_of(gradients_of(parameters))

    def clip_gradients(self, parameters: list[Tensor], max_norm: float) -> Tensor:
        """Returns their norm before clipping."""
        norm = nn.utils.get_total_norm(gradients_of(parameters))
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm

    def reshard(self) -> None:
        """Drops the gathered weights that a forward pass has left, before they can go stale."""

    def align(self, parameters: list[Tensor]) -> None:
        """Makes the workers' copies of these parameters, and of the buffers, the same."""

    def before_teardown(self, call: Callable[[], None]) -> None:
        """Has it called if the script destroys its process groups, without which the replica cannot go on."""


WHOLE = Replica()
"""The replica of a worker that holds the whole model."""
