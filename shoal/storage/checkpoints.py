"""The stored form of checkpoints.

A worker writes a checkpoint's files, and the job's coordinator then adds the manifest. A folder without a
manifest is not a checkpoint, so neither a crash halfway nor a worker presumed dead can produce one.

Frozen tensors are cut out of the weights' file and stored once for the tenant. Reading puts them back.
A sharded block's weights lie in pieces, which `shards.py` joins.
"""

import hashlib
import io
import json
import sys
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel, ConfigDict, Field

from shoal.protocol.progress import Progress, Verdicts
from shoal.storage.frozen import FrozenStore
from shoal.storage.stores import Storage, job_prefix

FORMAT = 2
"""The newest format: frozen tensors stored apart, an average as weights, shards, sites, effective samples."""
PLAIN_FORMAT = 1
"""A checkpoint that needs nothing newer keeps this format, which every release reads."""
WEIGHTS = "model.safetensors"
WEIGHTS_PART = "model.part"
"""It is stored in place of `WEIGHTS`, and is that file without the frozen tensors that follow its header."""
STATE = "state.pt"
WEIGHTS_INDEX, STATE_INDEX = "weights.json", "state.json"
"""In a sharded checkpoint, they say where the pieces of the weights, and of all other tensors, lie."""
_MANIFEST = "manifest.json"
_FROZEN = "frozen/"
_SEEKING_BUFFER_BYTES = 256 << 10
_CHUNK_BYTES = 1 << 20


class DamagedCheckpoint(Exception):
    """A checkpoint's files are not the ones that its manifest describes."""


class MissingFile(DamagedCheckpoint):
    """One of a checkpoint's files cannot be found. That may be the node's fault, and not the checkpoint's."""


class NewerFormat(Exception):
    """A checkpoint was written by a later release."""


class Fenced(OSError):
    """A later attempt has taken over the job's checkpoints."""


class FrozenPart(BaseModel):
    """Where a checkpoint's frozen tensors are."""

    tenant: str
    in_weights: list[tuple[str, int]]
    """The checksum and the size of each tensor that is cut out of the weights' file, in order."""


class Inherited(BaseModel):
    """Marks the copy of a checkpoint with which a job continues an earlier one, and describes that job."""

    job: str
    batch_size: int
    epoch_size: int
    total_samples: int
    finished: bool
    """Whether it succeeded, so that there is nothing to do but to train more."""


class Manifest(BaseModel):
    """What a checkpoint holds, and where in training it was taken."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: int = PLAIN_FORMAT
    name: str
    created_at: float
    progress: Progress
    metrics: dict[str, float]
    size_bytes: int
    """What it stores for itself, without the frozen tensors."""
    sha256: dict[str, str]
    """The checksum of each file, as it is downloaded. Shards have theirs in the indexes."""
    shards: dict[str, int] | None = Field(None, exclude_if=lambda shards: shards is None)
    """Set if a sharded block saved it: the size of each of its workers' files."""
    frozen: FrozenPart | None = None
    verdicts: Verdicts = Verdicts()
    resume_from: str | None = None
    """Set if it was taken as a script left its loop: the checkpoint before it, or "" if there was none.

    Should that exit be an error, or be cut short, the script has to come to the same decision again.
    """
    inherited: Inherited | None = Field(None, exclude_if=lambda inherited: inherited is None)

    @property
    def sharded(self) -> bool:
        return self.shards is not None

    @property
    def files(self) -> list[str]:
        """What a download of the checkpoint has. The weights are one file, however they are stored."""
        of_weights = Path(WEIGHTS_INDEX).stem
        stored = [*self.sha256, *(self.shards or ())]
        return sorted({WEIGHTS if file.startswith(of_weights) else file for file in stored})

    def stored_as(self, file: str) -> str:
        return WEIGHTS_PART if file == WEIGHTS and self.frozen and self.frozen.in_weights else file


def resumable(files: Container[str]) -> bool:
    """Whether training can go on from these files. A best checkpoint from mid-epoch has only weights."""
    return STATE in files


def shard_file(index: str, rank: int) -> str:
    """The file in which a worker stores its pieces of an index's tensors."""
    return f"{Path(index).stem}-{rank:05d}.safetensors"


def frozen_file(checksum: str) -> str:
    """The name by which `CheckpointStore.open` finds a frozen tensor."""
    return _FROZEN + checksum


def checkpoint_name(attempt: int, number: int) -> str:
    """A name that sorts by age: by attempt first, and then by number within the attempt."""
    return f"{attempt:05d}-{number:06d}"


class CheckpointStore:
    """The checkpoints of one job."""

    def __init__(self, storage: Storage, job_id: str) -> None:
        self._storage = storage
        self._job_id = job_id
        self.prefix = f"{job_prefix(job_id)}/checkpoints"
        self._claims = f"{job_prefix(job_id)}/attempts"

    def key(self, name: str, file: str) -> str:
        return f"{self.prefix}/{name}/{file}"

    def names(self, *, unsealed: bool = False) -> list[str]:
        """The checkpoints, newest first. `unsealed` adds the folders that have no manifest."""
        keys = [key.partition("/") for key in self._storage.sizes(self.prefix)]
        return sorted(
            {name for name, _, file in keys if file and (unsealed or file == _MANIFEST)}, reverse=True
        )

    def manifest(self, name: str) -> Manifest:
        try:
            with self._storage.read(self.key(name, _MANIFEST)) as file:
                fields = json.loads(file.read())
            if fields["format"] > FORMAT:
                raise NewerFormat(
                    f"checkpoint {name} has format {fields['format']}; upgrade Shoal to read it"
                )
            return Manifest.model_validate(fields)
        except FileNotFoundError as error:
            raise MissingFile("its manifest is missing") from error
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint("its manifest cannot be read") from error

    def put(self, name: str, path: Path) -> str:
        """Stores one of a checkpoint's files, and returns its checksum."""
        with path.open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
            file.seek(0)
            self._storage.put(self.key(name, path.name), file)
        return checksum

    def sizes(self, name: str) -> dict[str, int]:
        """Of the files that are stored in a checkpoint's folder."""
        return self._storage.sizes(f"{self.prefix}/{name}")

    def open(self, manifest: Manifest, file: str) -> AbstractContextManager[BinaryIO]:
        """A stored file, unchecked, for reading here and there."""
        if file.startswith(_FROZEN):
            return self._frozen(manifest).read(file.removeprefix(_FROZEN), _SEEKING_BUFFER_BYTES)
        return self._storage.read(self.key(manifest.name, file), _SEEKING_BUFFER_BYTES)

    def get(self, manifest: Manifest, file: str) -> bytes:
        """Reads one of a checkpoint's files, and checks it."""
        content = io.BytesIO()
        content.writelines(self.chunks(manifest, file))
        return content.getvalue()

    def chunks(self, manifest: Manifest, file: str) -> Iterator[bytes]:
        """Reads a file in pieces. The last is held back until the checksum is known to match."""
        checksum, held = hashlib.sha256(), b""
        for chunk in self._unchecked_chunks(manifest, file):
            if held:
                yield held
            checksum.update(held := chunk)
        if checksum.hexdigest() != manifest.sha256[file]:
            raise DamagedCheckpoint(f"{file} does not match its checksum")
        yield held

    def whole_size(self, manifest: Manifest) -> int:
        """The size of the weights' file with its frozen tensors, all of which must be in storage."""
        size = self.sizes(manifest.name).get(manifest.stored_as(WEIGHTS))
        if size is None:
            raise MissingFile(f"{WEIGHTS} is missing")
        if manifest.frozen:
            stored = self._frozen(manifest).listing()
            for checksum, tensor_size in manifest.frozen.in_weights:
                if checksum not in stored:
                    raise _missing_tensor(checksum)
                if stored[checksum].size != tensor_size:
                    raise _damaged_tensor(checksum)
                size += tensor_size
        return size

    def frozen_tensor(self, manifest: Manifest, checksum: str) -> bytes:
        """Reads a frozen tensor that the checkpoint's state refers to, and checks it."""
        content = b"".join(self._frozen_chunks(manifest, checksum))
        if hashlib.sha256(content).hexdigest() != checksum:
            raise _damaged_tensor(checksum)
        return content

    def claim(self, attempt: int) -> None:
        """Bars earlier attempts, which may still be running somewhere, from adding checkpoints."""
        self._storage.put(f"{self._claims}/{attempt}", io.BytesIO())

    def seal(self, manifest: Manifest, attempt: int) -> None:
        """Adds the manifest, which makes the stored files a checkpoint."""
        # If a later attempt starts just after this check, the checkpoint is still sound, and sorts first.
        if any(int(claim) > attempt for claim in self._storage.sizes(self._claims) if claim.isdigit()):
            raise Fenced(f"attempt {attempt} has been superseded")
        if missing := self._missing_files(manifest):
            raise FileNotFoundError(
                f"{min(missing)} did not arrive: does the worker's node share this storage?"
            )
        self._storage.put(self.key(manifest.name, _MANIFEST), io.BytesIO(manifest.model_dump_json().encode()))

    def delete(self, name: str) -> None:
        self._storage.delete(f"{self.prefix}/{name}")

    def _missing_files(self, manifest: Manifest) -> set[str]:
        stored = self.sizes(manifest.name)
        missing = {file for file in manifest.sha256 if manifest.stored_as(file) not in stored}
        missing |= {file for file, size in (manifest.shards or {}).items() if stored.get(file) != size}
        if manifest.frozen:
            frozen = self._frozen(manifest)
            needed = frozen.referred_to(self._job_id, manifest.name)
            if not needed or needed - frozen.listing().keys():
                missing.add("the frozen weights")
        return missing

    def _unchecked_chunks(self, manifest: Manifest, file: str) -> Iterator[bytes]:
        try:
            with self._storage.read(self.key(manifest.name, manifest.stored_as(file))) as source:
                if manifest.frozen and manifest.stored_as(file) == WEIGHTS_PART:
                    yield (header_size := source.read(8))
                    yield from _chunks_of(source, int.from_bytes(header_size, "little"))
                    for checksum, _ in manifest.frozen.in_weights:
                        yield from self._frozen_chunks(manifest, checksum)
                yield from _chunks_of(source)
        except FileNotFoundError as error:
            raise MissingFile(f"{file} is missing") from error

    def _frozen_chunks(self, manifest: Manifest, checksum: str) -> Iterator[bytes]:
        try:
            with self._frozen(manifest).read(checksum) as source:
                yield from _chunks_of(source)
        except FileNotFoundError as error:
            raise _missing_tensor(checksum) from error

    def _frozen(self, manifest: Manifest) -> FrozenStore:
        assert manifest.frozen is not None
        return FrozenStore(self._storage, manifest.frozen.tenant)


def _chunks_of(source: BinaryIO, most_bytes: int = sys.maxsize) -> Iterator[bytes]:
    while chunk := source.read(min(most_bytes, _CHUNK_BYTES)):
        most_bytes -= len(chunk)
        yield chunk


def _missing_tensor(checksum: str) -> MissingFile:
    return MissingFile(f"the frozen tensor {checksum} is missing")


def _damaged_tensor(checksum: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(f"the frozen tensor {checksum} does not match its checksum")
