"""What a worker hands control back to the script with."""

from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from shoal.protocol.messages import Train


@dataclass
class MicroBatch:
    """Samples for one forward pass, by their positions in the epoch's order."""

    positions: list[int]
    order: Train
    last: bool
    """Of its step."""
    taken: bool = False
    loss: Tensor | None = None


class LoopEvent(Enum):
    """Why it does so without a batch."""

    EPOCH_START = auto()
    EPOCH_END = auto()
    ROUND_BOUNDARY = auto()
    """What the script does after a step must be done before the worker goes on."""
