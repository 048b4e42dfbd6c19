"""The script as its worker sees it: how far it has come, and what it is to do next."""

from dataclasses import asdict, dataclass
from enum import Enum, auto
from typing import Any

from torch import Tensor

from shoal.protocol.messages import Train


@dataclass
class LoopCursor:
    epoch: int = -1
    position: int = 0
    """How many samples of the whole job come before the present step."""
    in_epoch: bool = False
    """Whether the code before the epoch's batches has run, and the code after them has not."""

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.position, self.in_epoch = state["epoch"], state["position"], state["in_epoch"]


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
