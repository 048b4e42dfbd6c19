"""Lets a Hugging Face `Trainer` resize while it trains. transformers is imported only by `elastic`."""

from functools import cache
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from transformers import Trainer

__all__ = ["elastic"]

AnyTrainer = TypeVar("AnyTrainer", bound="Trainer")


def elastic(trainer_class: type[AnyTrainer]) -> type[AnyTrainer]:
    """A subclass that trains on however many workers its job has at the moment, or in this process alone.

        trainer = elastic(Trainer)(model=model, args=args, train_dataset=data)

    The global batch is the per-device batch × the accumulation × the job's `workers.min` at its first start.
    """
    from transformers import Trainer

    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        raise TypeError(
            "elastic() takes the class Trainer or a subclass, as in elastic(Trainer)(model=model, ...), "
            f"not {trainer_class!r:.80}"
        )
    return _subclass_of(trainer_class)  # type: ignore[arg-type]


@cache
def _subclass_of(trainer_class: type) -> type:
    from shoal.trainers.huggingface.trainer import ElasticTrainer

    if issubclass(trainer_class, ElasticTrainer):
        return trainer_class
    return type(trainer_class.__name__, (ElasticTrainer, trainer_class), {})
