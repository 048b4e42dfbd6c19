"""Finds the state that a job resumes from."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import safetensors.torch

from shoal.protocol import messages as m
from shoal.protocol.ledger import ledger_for
from shoal.protocol.progress import Budget
from shoal.storage.checkpoints import (
    STATE,
    WEIGHTS,
    CheckpointStore,
    DamagedCheckpoint,
    Manifest,
    MissingFile,
    resumable,
)
from shoal.trainers.state.encoding import Tree, from_bytes, with_frozen

_NOT_SHARED = "Does it share the job's storage?"


class CheckpointsUnreachable(Exception):
    """This node cannot see checkpoints that exist. Starting afresh would lose the job's work."""


def newest_intact(
    store: CheckpointStore, order: m.Restore, budget: Budget, mend: Callable[[str], None]
) -> tuple[m.Restored, Tree | None]:
    """Raises `OSError` while storage is unreachable.

    `mend` takes a checkpoint's name, and stores again those of its frozen tensors that this worker has.
    """
    names, restored = store.names(), m.Restored()
    if order.newest and not any(name >= order.newest for name in names):
        raise CheckpointsUnreachable(f"its node cannot see checkpoint {order.newest}. {_NOT_SHARED}")
    # A full disk must not bar the restore. Even unclaimed, an earlier attempt's checkpoints sort first.
    try:
        store.claim(order.attempt)
    except OSError as error:
        restored.problems.append(f"Earlier attempts could not be barred from saving: {error}")
    missing = None
    for name in store.names():  # Listed again, now that no earlier attempt can add one.
        try:
            manifest = store.manifest(name)
            if not resumable(manifest.sha256) or manifest.resume_from in ("", *names):
                continue
            tree = _read_or_mend(store, manifest, mend)
        except MissingFile as error:
            missing = f"its node cannot read checkpoint {name}: {error}. {_NOT_SHARED}"
            restored.problems.append(f"Checkpoint {name} was passed over: {error}")
            continue
        except DamagedCheckpoint as error:
            restored.problems.append(f"Checkpoint {name} is damaged and was passed over: {error}")
            restored.damaged.append(name)
            continue
        if manifest.progress.dataset_size != budget.dataset_size:
            raise RuntimeError(
                f"The data set has {budget.dataset_size} samples, "
                f"but had {manifest.progress.dataset_size} when checkpoint {name} was saved"
            )
        if "place" in tree:  # Shoal 0.1.0 did not count steps.
            tree["place"].setdefault("global_step", ledger_for(budget, manifest.progress).committed_step)
        found = replace(restored, checkpoint=name, progress=manifest.progress, verdicts=manifest.verdicts)
        return found, tree
    if missing:
        raise CheckpointsUnreachable(missing)
    return restored, None


def _read_or_mend(store: CheckpointStore, manifest: Manifest, mend: Callable[[str], None]) -> Tree:
    """A job's checkpoints share their frozen tensors, so one bad file would otherwise cost them all."""
    try:
        return _read(store, manifest)
    except DamagedCheckpoint:
        if not manifest.frozen:
            raise
    mend(manifest.name)
    return _read(store, manifest)


def _read(store: CheckpointStore, manifest: Manifest) -> Tree:
    weights, tree = store.get(manifest, WEIGHTS), from_bytes(store.get(manifest, STATE))
    if manifest.frozen:
        tree = with_frozen(tree, partial(store.frozen_tensor, manifest))
    # Where the weights' file holds an average, the state has the weights that were being trained.
    tree["model"] = safetensors.torch.load(weights) | tree["model"]
    return tree
