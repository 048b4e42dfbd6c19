"""The script as its worker sees it: how far it has come, and what it is to do next."""

from dataclasses import asdict, dataclass, field
from enum import Enum, auto
from typing import Any

from torch import Tensor

from shoal.protocol.messages import Train


@dataclass
class LoopCursor:
    epoch: int = -1
    position: int = 0
    """How many samples of the whole job come before the present step."""
    global_step: int = 0
    in_epoch: bool = False
    """Whether the code before the epoch's batches has run, and the code after them has not."""

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.position, self.in_epoch = state["epoch"], state["position"], state["in_epoch"]
        self.global_step = state["global_step"]


@dataclass
class Step:
    """One global batch. It has a stage for each call of `step` that the script makes on a micro-batch."""

    over: bool = False
    inputs: dict[tuple[int, ...], Any] = field(default_factory=dict)
    """Copies of the micro-batches that a later stage will need again, by their positions."""


@dataclass
class MicroBatch:
    """A replica's samples for one forward pass, by their positions in the epoch's order."""

    positions: list[int]
    order: Train
    step: Step
    stage: int
    """Which of the script's calls of `step` counts in this pass."""
    last: bool
    """Whether it is the last of its stage."""
    own: list[int] = field(default_factory=list)
    """This worker's part of them. With none, it goes through some of another's, which do not count."""
    agreed: bool = False
    """Whether the replica's workers have told each other if they take it."""
    continues: bool = False
    """Whether the script is in the middle of these very samples, having given the last stage's loss."""
    may_return: bool = False
    """Whether a later stage may take the script through these samples again."""
    taken: bool = False
    loss: Tensor | None = None
    weight: float | None = None


class LoopEvent(Enum):
    """Why the script must run, when there is no micro-batch for it."""

    EPOCH_START = auto()
    EPOCH_END = auto()
    ROUND_BOUNDARY = auto()
    """The script's code after its last step must run before the worker goes on."""
