"""Runs a script's `score` function over a data set, alone or together with the job's other workers."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.utils.data import default_collate

from shoal.protocol import messages as m
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.data.evaluation_loader import EvaluationLoader
from shoal.trainers.data.evaluation_parts import BatchesByIndex, Parts, parts_of
from shoal.trainers.data.loader import to_device
from shoal.trainers.engine.evaluation.metric_states import MetricStates, Unmergeable, ending_sync
from shoal.trainers.engine.evaluation.reachable import variables_of
from shoal.trainers.engine.evaluation.scores import Scorer, Totals
from shoal.trainers.engine.evaluation.sharing import share
from shoal.trainers.seeds import Purpose, Seeds, preserving_random_state
from shoal.trainers.sharding.replica import WHOLE, Replica
from shoal.trainers.state.encoding import Tree, from_bytes, to_bytes

_PARTIAL_LIST = (
    "In an evaluation, score added to the list {!r}, which so holds only one worker's share of the samples. "
    "To get those of all workers, return Gather(values) from score."
)


class Evaluator:
    """With `processes` it forks, so make it before the worker has a thread or a connection."""

    def __init__(
        self,
        model: nn.Module,
        collate: Callable[[list[Any]], Any] | None,
        seeds: Seeds,
        device: torch.device,
        processes: int,
        replica: Replica = WHOLE,
    ) -> None:
        self._model, self._seeds, self._device, self._replica = model, seeds, device, replica
        self._loader = EvaluationLoader(collate or default_collate, seeds, processes)

    def evaluate(
        self, key: str, dataset: Any, score: Scorer, batch_size: int, coordinator: CoordinatorClient | None
    ) -> dict[str, Any]:
        """With a coordinator, the work is shared among the workers that give the same `key`."""
        parts = parts_of(dataset, batch_size)
        with (
            preserving_random_state(self._device),
            torch.no_grad(),
            _evaluation_mode(self._model),
            ending_sync(score) if self._replica.workers > 1 else nullcontext(),
        ):
            # An iterator is never shared: the workers that had not read it would fall behind in it.
            if (coordinator or self._splits(parts)) and parts.repeatable:
                request = m.Evaluate(f"{key}, {parts.description}", len(parts))
                if shared := self._share(coordinator, request, parts, score):
                    return shared.results()
            return self._score(parts, range(len(parts)), score).results()

    def _share(
        self, coordinator: CoordinatorClient | None, request: m.Evaluate, parts: Parts, score: Scorer
    ) -> Totals | None:
        """Returns None if this worker has to evaluate the whole data set itself."""
        metrics, lengths = MetricStates(score), _lengths_of_lists(score)
        score_span = partial(self._replicas_results, parts, score, metrics)
        spans = share(coordinator, self._replica, request, score_span) if coordinator else []
        if not spans and self._splits(parts):
            spans = [score_span(range(len(parts)))]
        results = [result for span in spans for result in span["results"]]
        try:
            for result in results:
                if "unmergeable" in result:
                    raise Unmergeable(result["unmergeable"])
            metrics.merge([result["metrics"] for result in results])
        except Unmergeable as metric:
            message = f"Each worker evaluates the whole data set, because a {metric} cannot be merged."
            warnings.warn(message, stacklevel=1)
            return None
        if not results:
            return None
        for name, length in _lengths_of_lists(score).items():
            if coordinator and length > lengths.get(name, length):
                coordinator.send(m.Warned(_PARTIAL_LIST.format(name)))
        totals = Totals()
        for result in results:
            totals.merge(result["totals"])
        return totals

    def _splits(self, parts: Parts) -> bool:
        """A replica's workers must take equally many passes, and nobody knows how many a shard needs."""
        return self._replica.parts > 1 and isinstance(parts, BatchesByIndex) and len(parts) > 1

    def _replicas_results(self, parts: Parts, score: Scorer, metrics: MetricStates, indices: range) -> Tree:
        if not self._splits(parts):
            return {"results": [self._result_to_share(parts, score, metrics, indices)]}
        replica, each = self._replica, -(-len(indices) // self._replica.parts)
        own = indices[replica.part * each :][:each]
        result = self._result_to_share(parts, score, metrics, own)
        if len(own) < each and "unmergeable" not in result:  # These passes only keep the others company.
            self._result_to_share(parts, score, metrics, indices[: each - len(own)])
        by_part = dict(replica.gather((replica.part, to_bytes(result))))
        return {"results": [from_bytes(by_part[part]) for part in sorted(by_part)]}

    def _result_to_share(self, parts: Parts, score: Scorer, metrics: MetricStates, indices: range) -> Tree:
        try:
            with metrics.recording() as added:
                totals = self._score(parts, indices, score)
        except Unmergeable as metric:
            return {"unmergeable": str(metric)}
        return {"totals": totals.state(), "metrics": added}

    def _score(self, parts: Parts, indices: range, score: Scorer) -> Totals:
        totals = Totals()
        with closing(self._loader.batches(parts, indices)) as batches:
            for batch in batches:
                # Loading has drawn from the stream at the position itself, perhaps in another process.
                self._seeds.use(Purpose.EVALUATION, -1 - batch.position)
                inputs = batch.inputs if self._device.type == "cpu" else to_device(batch.inputs, self._device)
                totals.add_batch(score(inputs), batch.samples)
        return totals


def _lengths_of_lists(score: Scorer) -> dict[object, int]:
    variables = variables_of(score) if isinstance(score, FunctionType) else ()
    return {name: len(value) for name, value in variables if type(value) is list}


@contextmanager
def _evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards each module gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
