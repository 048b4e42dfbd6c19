"""After an epoch, gives every worker the same values for what `self.log` was given during training.

Each has seen only its own samples, and callbacks that monitor such a value must all decide alike.
"""

from typing import Any

import torch
from torch import Tensor

from shoal.trainers.engine.evaluation.metric_states import mergeable_state, replace_state
from shoal.trainers.engine.session import Session
from shoal.trainers.lightning.internals import Logged, LoopParts
from shoal.trainers.lightning.package import pl

_PARTIAL = (
    "A callback or a scheduler monitors {name!r}, which is logged during training. In an epoch in which a "
    "worker left or the job was paused, it covers only the samples that the remaining workers trained on. "
    "A validation metric does not depend on that."
)


def merge_training_logs(
    trainer: pl.Trainer, parts: LoopParts, session: Session, *, samples: int, latest: int, due: int
) -> None:
    """This worker has trained on `samples` of the epoch's `due`, and on `latest` in its last step."""
    logs = parts.training_logs()
    own = {"samples": samples, "latest": latest, "logs": {key: _share(one) for key, one in logs.items()}}
    workers = session.gather("training logs", own)
    if sum(worker["samples"] for worker in workers) < due:
        watchers = [*trainer.callbacks, *trainer.lr_scheduler_configs]  # type: ignore[attr-defined]
        monitored = {getattr(one, "monitor", None) for one in watchers}
        for name in sorted({name for one in logs.values() if one.on_epoch for name in one.names & monitored}):
            session.warn(_PARTIAL.format(name=name))
    if len(workers) == 1:
        return
    for key in dict.fromkeys(key for worker in workers for key in worker["logs"]):
        shares = [
            worker["logs"][key] | {"weight": worker["latest"]} for worker in workers if key in worker["logs"]
        ]
        if (value := _merge(shares, logs.get(key))) is not None:
            parts.note_metrics(dict.fromkeys(shares[0]["names"], value))


def _share(logged: Logged) -> dict[str, Any]:
    share: dict[str, Any] = {"names": sorted(logged.names), "reduction": logged.reduction}
    if not logged.on_epoch:
        return share | {"latest": logged.latest}
    return share | (
        {"total": logged.total} if logged.metric is None else {"state": mergeable_state(logged.metric)}
    )


def _merge(shares: list[dict[str, Any]], own: Logged | None) -> Tensor | None:
    """Returns the value too, for a worker that has joined too late to log it."""
    if "state" in shares[0]:
        if own and all(states := [share["state"] for share in shares]):
            replace_state(own.metric, states)
        return None
    if "latest" in shares[0]:
        given = [share for share in shares if share["weight"] and share["latest"] is not None]
        if not given:
            return None
        weight = sum(share["weight"] for share in given)
        value = torch.stack([share["latest"] * (share["weight"] / weight) for share in given]).sum(0)
        if own:
            own.latest = value
        return value
    values, weights = zip(*(share["total"] for share in shares), strict=True)
    combine = {"max": torch.amax, "min": torch.amin}.get(shares[0]["reduction"], torch.sum)
    value = combine(torch.stack(values), 0)
    total_weight = None if weights[0] is None else torch.stack(weights).sum(0)
    if own:
        own.total = value, total_weight
    return value if total_weight is None else value / total_weight
