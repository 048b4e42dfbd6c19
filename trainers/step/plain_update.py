"""The optimiser step of a loop that does nothing else in it."""

from torch import Tensor
from torch.optim import Optimizer

from shoal.trainers.sharding.replica import Replica


def clip_and_step(
    replica: Replica, max_grad_norm: float | None, optimizers: list[Optimizer], parameters: list[Tensor]
) -> None:
    if max_grad_norm is not None:
        replica.clip_gradients(parameters, max_grad_norm)
    if all(parameter.grad is None for parameter in parameters):  # The script passed over the whole batch.
        return
    for optimizer in optimizers:
        optimizer.step()
    for optimizer in optimizers:
        optimizer.zero_grad()
