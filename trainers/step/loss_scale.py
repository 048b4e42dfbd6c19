"""Loss scaling, which keeps small gradients from vanishing in float16."""

from dataclasses import asdict, dataclass
from typing import Any

_GROWTH_INTERVAL = 2000


@dataclass
class LossScale:
    """Follows `torch.amp.GradScaler`'s defaults, but never falls below 1, where scaling is not at fault."""

    factor: float = 2.0**16
    finite_steps: int = 0

    def note_finite(self) -> None:
        self.finite_steps += 1
        if self.finite_steps == _GROWTH_INTERVAL:
            self.factor, self.finite_steps = self.factor * 2, 0

    def back_off(self) -> bool:
        """Returns whether the factor could be lowered, and so may be what made the gradient overflow."""
        lowered = self.factor > 1
        self.factor, self.finite_steps = max(1.0, self.factor / 2), 0
        return lowered

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.factor, self.finite_steps = state["factor"], state["finite_steps"]
