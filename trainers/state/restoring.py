"""Finds the state that a job resumes from, or the weights that it starts from."""

import time
from dataclasses import replace
from functools import partial

import safetensors.torch

from shoal.protocol import messages as m
from shoal.protocol.ledger import ledger_for
from shoal.protocol.progress import Budget
from shoal.protocol.worker_settings import CANNOT_CONTINUE, WorkerSettings
from shoal.storage.checkpoints import (
    STATE,
    WEIGHTS,
    CheckpointStore,
    DamagedCheckpoint,
    Manifest,
    MissingFile,
    resumable,
)
from shoal.storage.frozen import FrozenStore
from shoal.storage.stores import Storage
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.state.continuing.findings import Findings
from shoal.trainers.state.continuing.fitting import Fitting
from shoal.trainers.state.encoding import Tree, from_bytes, with_frozen
from shoal.trainers.state.frozen import FrozenCopies, ensure_stored
from shoal.trainers.state.peers import Block, CheckpointsUnreachable, ModelDiffers, Peers
from shoal.trainers.state.sharded.resharding import Resharder
from shoal.trainers.state.worker_state import WorkerState

_NOT_SHARED = "Does it share the job's storage?"
_RETRY_S = 2.0


class CheckpointReader:
    """A block's first worker reads for it. In a sharded block all do, and come to the same verdicts."""

    def __init__(
        self, state: WorkerState, settings: WorkerSettings, coordinator: CoordinatorClient, block: Block
    ) -> None:
        self._state = state
        self._settings = settings
        self._coordinator = coordinator
        self._sharded = block.sharded
        self._peers = Peers(block, "restoring")
        self._resharder = Resharder(state, self._peers, settings.block_dir)

    def restore(
        self, order: m.Restore, budget: Budget, *, has_resumed: bool = False
    ) -> tuple[m.Restored, Tree | None]:
        """Waits for an outage of storage to end, because starting afresh would lose the job's work.

        `has_resumed` says that the script has loaded a file of its own.
        """
        while True:
            try:
                restored, tree = (
                    self._newest_intact(order, budget, has_resumed)
                    if order.from_storage
                    else (m.Restored(), None)
                )
                if self._settings.start_from and tree is None and not restored.refusal:
                    self._start_from(*self._settings.start_from)
                return restored, tree
            except OSError as error:
                self._coordinator.send(m.StorageTrouble(f"Waiting to read checkpoints: {error}"))
                time.sleep(_RETRY_S)

    def _start_from(self, job_id: str, name: str) -> None:
        store = self._store(job_id)
        try:
            manifest = self._peers.own(partial(store.manifest, name))
            if self._sharded or manifest.sharded:
                tensors = self._resharder.read_weights(store, manifest)
            else:
                tensors = safetensors.torch.load(store.get(manifest, WEIGHTS))
            self._state.weights.load_tensors(tensors)
        except (DamagedCheckpoint, RuntimeError) as error:
            cause = " ".join(str(error).split())
            raise RuntimeError(f"The weights of start_from cannot be used: {cause}") from None
        if self._state.average:
            self._state.average.start_from_model()

    def _newest_intact(
        self, order: m.Restore, budget: Budget, has_resumed: bool
    ) -> tuple[m.Restored, Tree | None]:
        peers, store, restored = self._peers, self._store(self._settings.job_id), m.Restored()
        names = peers.each(partial(_visible_names, store, order.newest))[0]
        # A full disk must not bar the restore. Even unclaimed, an earlier attempt's checkpoints sort first.
        try:
            peers.first(partial(store.claim, order.attempt))
        except OSError as error:
            restored.problems.append(f"Earlier attempts could not be barred from saving: {error}")
        missing = None
        # They are listed again, now that no earlier attempt can add one.
        for name in sorted({name for own in peers.each(store.names) for name in own}, reverse=True):
            try:
                manifest = peers.own(partial(store.manifest, name))
                if not resumable(manifest.sha256) or manifest.resume_from in ("", *names):
                    continue
                tree, losses = self._read(store, manifest)
            except MissingFile as error:
                missing = f"its node cannot read checkpoint {name}: {error}. {_NOT_SHARED}"
                restored.problems.append(f"Checkpoint {name} was passed over: {error}")
                continue
            except DamagedCheckpoint as error:
                restored.problems.append(f"Checkpoint {name} is damaged and was passed over: {error}")
                restored.damaged.append(name)
                continue
            except ModelDiffers as error:
                if not manifest.inherited:
                    raise
                return _refused([str(error)]), None
            progress = manifest.progress
            if manifest.inherited:
                fitting = Fitting(self._state, budget, manifest, manifest.inherited, tree, has_resumed)
                findings = Findings.merged(peers.each(fitting.run))
                if findings.misfits:
                    return _refused(findings.misfits), None
                for warning in findings.warnings:
                    self._coordinator.send(m.Warned(f"{warning}."))
                progress, restored = fitting.progress, replace(restored, changes=findings.summary())
            # The ledger checks each site's size.
            elif progress.dataset_size != budget.dataset_size and not self._settings.federated:
                raise RuntimeError(
                    f"The data set has {budget.dataset_size} samples, "
                    f"but had {manifest.progress.dataset_size} when checkpoint {name} was saved"
                )
            if "place" in tree:  # Shoal 0.1.0 did not count steps.
                tree["place"].setdefault("global_step", ledger_for(budget, progress).committed_step)
            restored.problems.extend(losses)
            return replace(restored, checkpoint=name, progress=progress, verdicts=manifest.verdicts), tree
        if missing:
            raise CheckpointsUnreachable(missing)
        if self._settings.first_job and order.newest:  # Starting afresh would not continue anything.
            return _refused([one.rstrip(".") for one in restored.problems]), None
        return restored, None

    def _read(self, store: CheckpointStore, manifest: Manifest) -> tuple[Tree, list[str]]:
        if self._sharded or manifest.sharded:
            return self._resharder.read_state(store, manifest)
        try:
            return _read_whole(store, manifest), []
        except DamagedCheckpoint:
            if not manifest.frozen:
                raise
        self._mend(manifest.name)
        return _read_whole(store, manifest), []

    def _mend(self, name: str) -> None:
        """Stores again those of a checkpoint's frozen tensors that this worker has.

        A job's checkpoints share their frozen tensors, so one bad file would otherwise cost them all.
        """
        store = FrozenStore(Storage(self._settings.storage), self._settings.tenant)
        needed = store.referred_to(self._settings.job_id, name)
        copies = set(FrozenCopies().refresh(self._state.frozen()).values())
        ensure_stored(store, [copy for copy in copies if copy.checksum in needed])

    def _store(self, job_id: str) -> CheckpointStore:
        return self._peers.own(lambda: CheckpointStore(Storage(self._settings.storage), job_id))


def _refused(causes: list[str]) -> m.Restored:
    return m.Restored(refusal=". ".join([CANNOT_CONTINUE, *causes]) + ".")


def _visible_names(store: CheckpointStore, newest: str | None) -> list[str]:
    names = store.names()
    if newest and not any(name >= newest for name in names):
        raise CheckpointsUnreachable(f"its node cannot see checkpoint {newest}. {_NOT_SHARED}")
    return names


def _read_whole(store: CheckpointStore, manifest: Manifest) -> Tree:
    weights, tree = store.get(manifest, WEIGHTS), from_bytes(store.get(manifest, STATE))
    if manifest.frozen:
        tree = with_frozen(tree, partial(store.frozen_tensor, manifest))
    # Where the weights' file holds an average, the state has the weights that were being trained.
    tree["model"] = safetensors.torch.load(weights) | tree["model"]
    return tree
