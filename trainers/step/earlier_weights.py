"""The weights from before each stage of a step, for samples that go through the script a second time."""

import torch
from torch import Tensor


class EarlierWeights:
    """A script may compute with a network, step it, and then use that output in the next optimiser's loss.

    So a repeated pass begins on the step's first weights, and gets each stage's change at that stage's call.
    """

    def __init__(self) -> None:
        self._stages: list[list[tuple[Tensor, Tensor]]] = []
        self._rewound: list[int] = []

    def clear(self) -> None:
        self._stages = []

    def keep(self, parameters: list[Tensor]) -> None:
        """Call it before each stage's optimiser step, with the parameters that are about to change."""
        self._stages.append([(parameter, parameter.detach().clone()) for parameter in parameters])

    def rewind(self) -> None:
        self._rewound = list(range(len(self._stages)))
        for stage in reversed(self._rewound):
            self._swap(stage)

    def redo(self, stages: int | None = 1) -> None:
        """Applies the changes of the next so many stages again, or with None of all."""
        for stage in self._rewound[:stages]:
            self._swap(stage)
        del self._rewound[:stages]

    def _swap(self, stage: int) -> None:
        # Through `data`, so that autograd still accepts the graphs that the script holds.
        for parameter, other in self._stages[stage]:
            present = torch.clone(parameter.data)
            parameter.data.copy_(other)
            other.copy_(present)
