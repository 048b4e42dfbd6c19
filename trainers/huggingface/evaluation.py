"""Spreads an evaluation's batches over a sharded block's workers, with the results of one process."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.utils import send_to_device  # type: ignore[import-untyped]
from transformers import Seq2SeqTrainer, Trainer

from shoal.trainers.sharding.replica import Replica
from shoal.trainers.sharding.topology import dist


@contextmanager
def sharing_batches(trainer: Trainer, loader: Any, replica: Replica) -> Iterator[Any]:
    """Gives the loader that the stock `evaluation_loop` is to go through."""
    if replica.parts == 1 or _may_count_batches(trainer) or not hasattr(loader, "end_of_dataloader"):
        yield loader
        return
    shared, preprocess = _SharedBatches(trainer, loader, replica), trainer.preprocess_logits_for_metrics
    vars(trainer).update(prediction_step=shared.prediction_step, preprocess_logits_for_metrics=None)
    try:
        yield shared
    finally:
        del trainer.prediction_step
        trainer.preprocess_logits_for_metrics = preprocess
        trainer.callback_handler.eval_dataloader = loader


def _may_count_batches(trainer: Trainer) -> bool:
    """A script's own methods may keep metrics of their own, so they must see every batch."""
    stock = (Trainer.prediction_step, Seq2SeqTrainer.prediction_step, Trainer.compute_loss)
    methods = (trainer.prediction_step, trainer.compute_loss)
    loops = sum("evaluation_loop" in vars(kind) for kind in type(trainer).__mro__)
    has_own_loop = loops > 2  # The stock Trainer has one, and so has the elastic one.
    return has_own_loop or any(getattr(one, "__func__", None) not in stock for one in methods)


class _SharedBatches:
    """It reads a batch ahead for each worker. The first `prediction_step` on them computes them all."""

    def __init__(self, trainer: Trainer, loader: Any, replica: Replica) -> None:
        self._loader, self._replica, self._device = loader, replica, trainer.args.device
        self._predict = trainer.prediction_step
        self._preprocess: Any = trainer.preprocess_logits_for_metrics
        self._batches: list[Any] = []
        self._results: deque[Any] = deque()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        loader = self._loader
        for batch in loader:
            self._batches.append(batch)
            if (ends := loader.end_of_dataloader) or len(self._batches) == self._replica.parts:
                loader.end_of_dataloader = False  # By this, accelerate cuts a last batch's results short.
                yield from self._batches[:-1]
                loader.end_of_dataloader = ends
                yield batch
                self._batches = []

    def prediction_step(self, model: Any, _inputs: Any, *arguments: Any, **options: Any) -> Any:
        if not self._results:
            own = self._batches[dist.get_rank() % len(self._batches)]
            loss, logits, labels = self._predict(model, own, *arguments, **options)
            if self._preprocess and logits is not None:
                logits = self._preprocess(logits, labels)
            results = self._replica.gather(send_to_device((loss, logits, labels), "cpu"))
            self._results.extend(results[: len(self._batches)])
        return send_to_device(self._results.popleft(), self._device)
