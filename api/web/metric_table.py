"""Puts models' metrics in the order of their interest, and chooses which way each is sorted."""

import re
from collections.abc import Sequence

from shoal.api.formats import metric_formats
from shoal.model_wire import Model
from shoal.spec import Mode

_HELD_OUT = {"val", "valid", "validation", "eval", "test", "dev"}
_LOWER_IS_BETTER = re.compile(
    r".*(loss|losses|error|errors)|err|perplexity|ppl|nll|bpc|bpb|r?mse|mae|mape|wer|cer|fid|ece|latency"
)


class MetricTable:
    """The metrics of the models in one table. Values of a metric that differ also look different."""

    def __init__(self, models: Sequence[Model], sorted_by: str = "") -> None:
        self._sorted_by = sorted_by
        self._formats = metric_formats([model.metrics for model in models])

    def value(self, model: Model, name: str) -> str:
        return self._formats[name](model.metrics[name])

    def names(self, model: Model) -> list[str]:
        """Its metrics: those of held-out data, and then short names. The one sorted by is shown apart."""
        others = model.metrics.keys() - {self._sorted_by}
        return sorted(others, key=lambda name: (_HELD_OUT.isdisjoint(_words(name)), len(name), name))


def likely_mode(metric: str) -> Mode:
    """Which end of a metric is the better one, to judge by its name. A model does not record that."""
    return "min" if any(map(_LOWER_IS_BETTER.fullmatch, _words(metric))) else "max"


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]
