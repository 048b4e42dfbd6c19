"""Copies one job's stored checkpoints and outputs to another job of the same tenant."""

from collections.abc import Iterator

from shoal.storage.checkpoints import CheckpointStore, Manifest, MissingFile
from shoal.storage.frozen import FrozenStore
from shoal.storage.output_folder.stored_files import StoredFiles
from shoal.storage.stores import Storage, job_prefix


class JobCopy:
    """The methods that copy yield after each file, so that their caller can take turns with other work."""

    def __init__(self, storage: Storage, tenant: str, source_id: str, target_id: str) -> None:
        self._storage, self._source_id, self._target_id = storage, source_id, target_id
        self._frozen = FrozenStore(storage, tenant)
        self._source, self._target = CheckpointStore(storage, source_id), CheckpointStore(storage, target_id)

    def checkpoint(self, original: Manifest, copy: Manifest) -> Iterator[None]:
        """Frozen tensors are the tenant's, so the copy only refers to them."""
        if original.frozen:
            needed = self._frozen.referred_to(self._source_id, original.name)
            self._frozen.refer(self._target_id, copy.name, needed)
        try:
            for file in [*map(original.stored_as, original.sha256), *(original.shards or ())]:
                with self._storage.read(self._source.key(original.name, file)) as content:
                    self._storage.put(self._target.key(copy.name, file), content)
                yield
            self._target.seal(copy, attempt=0)
        except FileNotFoundError as error:
            raise MissingFile("one of its files is missing") from error

    def outputs(self) -> Iterator[None]:
        """The oldest goes first, because a script may find its latest save by the files' times."""
        source, target = (StoredFiles(self._storage.url, one) for one in (self._source_id, self._target_id))
        for path in source.kept_paths():
            target.record_kept_path(path)
        for name, _ in sorted(source.listing().items(), key=lambda item: item[1].modified_ns):
            with source.read(name) as content:
                target.put(name, content)
            yield

    def discard_checkpoint(self, name: str) -> None:
        self._target.delete(name)
        self._frozen.release(self._target_id, self._frozen.checkpoints(self._target_id) & {name})

    def discard(self) -> None:
        """Deletes all that the target has in storage."""
        self._storage.delete(job_prefix(self._target_id))
        self._frozen.release(self._target_id, self._frozen.checkpoints(self._target_id))
