"""Turns what a `Trainer` logs into points of the job's curves."""

import re
from itertools import islice, takewhile
from numbers import Real
from typing import Any

from transformers import TrainerState

from shoal.reporting import is_metric_name

_MEASURED_BY_SHOAL = re.compile(r"loss|epoch|total_flos|.*_(runtime|per_second|model_preparation_time)")
"""The job has these already, for all of its workers."""


def curve_points(logs: dict[str, Any], state: TrainerState) -> dict[str, float]:
    """`logs` is the last entry of the state's history.

    The job would average a name's values at one step. But a second evaluation there is of other data, or of
    the best weights, so its values go to curves of their own: `eval_loss_2`, and so on. What a loss
    function logs for each batch is still averaged.
    """
    before = islice(reversed(state.log_history), 1, None)
    this_step = list(takewhile(lambda entry: entry.get("step") == state.global_step, before))
    points = {}
    for name, value in logs.items():
        if not isinstance(value, Real) or _MEASURED_BY_SHOAL.fullmatch(name):
            continue
        earlier = {entry[name] for entry in this_step if isinstance(entry.get(name), Real)}
        if earlier and name.startswith("eval_"):
            if value in earlier:
                continue
            name = f"{name}_{len(earlier) + 1}"
        if is_metric_name(name):
            points[name] = float(value)
    return points
