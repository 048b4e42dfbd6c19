"""Under `fp16`, the session scales the losses: a `GradScaler` would see only one worker's gradients."""

from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from shoal.trainers.engine.session import Session


class SessionScaler:
    """Stands in for accelerate's `GradScaler`."""

    def __init__(self, session: Session, stock: GradScaler) -> None:
        self._session, self._stock = session, stock

    def scale(self, loss: Tensor) -> Tensor:
        return loss.float() * self.get_scale()

    def get_scale(self) -> float:
        return self._session.loss_factor

    def unscale_(self, optimizer: Optimizer) -> None:
        """The session has done so before it asks for a step."""

    def state_dict(self) -> dict[str, Any]:
        """For the Trainer's checkpoints, from which a stock Trainer can resume."""
        return self._stock.state_dict() | {"scale": self.get_scale()}
