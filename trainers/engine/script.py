"""What a worker yields when it needs the script to run."""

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
    """Whether it is the last of its step."""
    taken: bool = False
    loss: Tensor | None = None


class LoopEvent(Enum):
    """Why the script must run, when there is no micro-batch for it."""

    EPOCH_START = auto()
    EPOCH_END = auto()
    ROUND_BOUNDARY = auto()
    """The script's code after its last step must run before the worker goes on."""
