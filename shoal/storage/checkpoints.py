"""The stored form of checkpoints.

A worker writes a checkpoint's files, and the job's coordinator then adds the manifest. A folder without a
manifest is not a checkpoint, so neither a crash halfway nor a worker presumed dead can produce one.
"""

import hashlib
import io
import json
from collections.abc import Container
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from shoal.protocol.progress import Progress, Verdicts
from shoal.storage.stores import Storage

FORMAT = 1
WEIGHTS = "model.safetensors"
STATE = "state.pt"
_MANIFEST = "manifest.json"


class DamagedCheckpoint(Exception):
    """A checkpoint's files are not the ones that its manifest describes."""


class MissingFile(DamagedCheckpoint):
    """One of a checkpoint's files cannot be found. That may be the node's fault, and not the checkpoint's."""


class NewerFormat(Exception):
    """A checkpoint was written by a later release."""


class Fenced(OSError):
    """A later attempt has taken over the job's checkpoints."""


class Manifest(BaseModel):
    """What a checkpoint holds, and where in training it was taken."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: int = FORMAT
    name: str
    created_at: float
    progress: Progress
    metrics: dict[str, float]
    size_bytes: int
    sha256: dict[str, str]
    verdicts: Verdicts = Verdicts()
    resume_from: str | None = None
    """Set if it was taken as a script left its loop: the checkpoint before it, or "" if there was none.

    Should that exit be an error, or be cut short, the script has to come to the same decision again.
    """


def resumable(files: Container[str]) -> bool:
    """Whether training can go on from these files. A best checkpoint from mid-epoch has only weights."""
    return STATE in files


def checkpoint_name(attempt: int, number: int) -> str:
    """A name that sorts by age: by attempt first, and then by number within the attempt."""
    return f"{attempt:05d}-{number:06d}"


class CheckpointStore:
    """The checkpoints of one job."""

    def __init__(self, storage: Storage, job_id: str) -> None:
        self._storage = storage
        self._prefix = f"jobs/{job_id}/checkpoints"
        self._claims = f"jobs/{job_id}/attempts"

    def key(self, name: str, file: str) -> str:
        return f"{self._prefix}/{name}/{file}"

    def names(self, *, unsealed: bool = False) -> list[str]:
        """The checkpoints, newest first. `unsealed` adds the folders that have no manifest."""
        keys = [key.partition("/") for key in self._storage.sizes(self._prefix)]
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

    def get(self, manifest: Manifest, file: str) -> bytes:
        """Reads one of a checkpoint's files, and checks it."""
        try:
            with self._storage.read(self.key(manifest.name, file)) as source:
                content = source.read()
        except FileNotFoundError as error:
            raise MissingFile(f"{file} is missing") from error
        if hashlib.sha256(content).hexdigest() != manifest.sha256[file]:
            raise DamagedCheckpoint(f"{file} does not match its checksum")
        return content

    def claim(self, attempt: int) -> None:
        """Bars earlier attempts, which may still be running somewhere, from adding checkpoints."""
        self._storage.put(f"{self._claims}/{attempt}", io.BytesIO())

    def seal(self, manifest: Manifest, attempt: int) -> None:
        """Adds the manifest, which makes the stored files a checkpoint."""
        # If a later attempt starts just after this check, the checkpoint is still sound, and sorts first.
        if any(int(claim) > attempt for claim in self._storage.sizes(self._claims) if claim.isdigit()):
            raise Fenced(f"attempt {attempt} has been superseded")
        if missing := manifest.sha256.keys() - self._storage.sizes(f"{self._prefix}/{manifest.name}").keys():
            raise FileNotFoundError(
                f"{min(missing)} did not arrive: does the worker's node share this storage?"
            )
        self._storage.put(self.key(manifest.name, _MANIFEST), io.BytesIO(manifest.model_dump_json().encode()))

    def delete(self, name: str) -> None:
        self._storage.delete(f"{self._prefix}/{name}")
