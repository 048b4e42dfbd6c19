"""How far a worker's script has come."""

from dataclasses import asdict, dataclass
from typing import Any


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
