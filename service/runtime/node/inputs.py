"""Downloads the outputs of the jobs that a spec's `inputs` names into a working folder."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from shoal.chain_spec import INPUTS, NO_OUTPUTS_ADVICE
from shoal.service.coordinator.supervision import INPUT_UNUSABLE
from shoal.spec import JobSpec
from shoal.storage.output_folder.stored_files import StoredFiles
from shoal.storage.stores import FileVersion

_DOWNLOADS_AT_ONCE = 8
"""On S3 each file is a request, and a data set may be thousands of small ones."""


class UnusableInput(Exception):
    """No other worker and no later attempt would do better. Storage that is away raises `OSError` instead."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{INPUT_UNUSABLE}: {cause}")


def fetch_inputs(spec: JobSpec, storage_url: str, work: Path) -> list[str]:
    """Fills `inputs` in a working folder that holds the upload. Returns warnings for the job's events."""
    root, warnings = work / INPUTS, []
    if spec.inputs and (root.is_symlink() or root.is_file()):
        raise UnusableInput(f"the uploaded folder has a file or a link named {INPUTS}. Rename it.")
    for name, source in spec.inputs.items():
        if _remove_uploaded(root / name):
            warnings.append(
                f"The uploaded {INPUTS}/{name} was replaced by the outputs of job {source.job}. "
                "To leave it out of the upload, list it in .shoalignore."
            )
        stored = StoredFiles(storage_url, source.job)
        if not (listing := stored.listing()):
            raise UnusableInput(f"job {source.job} has no outputs for {INPUTS}/{name}. {NO_OUTPUTS_ADVICE}")
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            try:
                list(pool.map(partial(_download, stored, root / name), listing, listing.values()))
            except (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError) as error:
                # A file has been deleted, or a bucket holds a file and a folder of one name.
                raise UnusableInput(f"the outputs of job {source.job} cannot be copied: {error}") from None
    return warnings


def _remove_uploaded(path: Path) -> bool:
    """Makes room for an input, lest a local sample mix with it. Returns whether anything was there."""
    if path.is_symlink() or path.is_file():
        path.unlink()
    elif path.is_dir() and any(path.iterdir()):
        shutil.rmtree(path)
    else:
        return False
    return True


def _download(stored: StoredFiles, folder: Path, name: str, version: FileVersion) -> None:
    with stored.read(name) as source:  # First, since it refuses a name that leads out of the folder.
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as target:
            shutil.copyfileobj(source, target)
    if version.modified_ns:  # A script may look for the newest of several checkpoints.
        os.utime(path, ns=(version.modified_ns, version.modified_ns))
