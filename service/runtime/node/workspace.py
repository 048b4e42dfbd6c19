"""Prepares a worker for one assignment: the job's code and inputs, its settings and its output folder."""

import fcntl
import hashlib
import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from shoal.protocol import worker_settings
from shoal.service.runtime.interface import Assignment
from shoal.service.runtime.node.environment import WorkerPlacement, command_environment
from shoal.service.runtime.node.inputs import fetch_inputs
from shoal.service.runtime.node.output_keeper import FolderWriter
from shoal.service.runtime.node.packages import Packages
from shoal.service.runtime.node.scripts import mend_line_ends
from shoal.service.runtime.node.unfinished_outputs import unsaved_warning
from shoal.storage.output_folder import OutputFolder
from shoal.storage.output_folder.storing import ScriptState
from shoal.storage.stores import Storage, upload_key
from shoal.upload.archive import extract

FETCH_PATIENCE_S = 30.0
STORE_PATIENCE_S = 600.0
"""Long, because the output may be all that there is to show for a job."""

_Result = TypeVar("_Result")


def worker_folder(placement: WorkerPlacement) -> Path:
    return placement.folder / f"worker-{placement.rank}"


class Workspace:
    def __init__(self, placement: WorkerPlacement, assignment: Assignment) -> None:
        self._placement = placement
        self.assignment = assignment
        name = hashlib.sha256(f"{assignment.secret} {assignment.id}".encode()).hexdigest()[:12]
        self._own = worker_folder(placement) / name
        self._shared = placement.folder / f"shared-{name}"
        # Under torchrun a node's workers share their folder, and scripts count on it. Other workers start
        # at different times with no barrier between them, so each needs its own.
        self.cwd = (self._shared if assignment.block_is_world else self._own) / "work"
        self.env: dict[str, str] = {}
        self.packages: Packages | None = None
        self.warnings: list[str] = []
        self._writer: FolderWriter | None = None

    @property
    def python(self) -> str:
        return str(self.packages.python) if self.packages else sys.executable

    def prepare(self) -> None:
        """Lays the folders out, and sets `output` and the command's `env`."""
        for earlier in set(self._placement.folder.glob("shared-*")) - {self._shared}:
            shutil.rmtree(earlier, ignore_errors=True)
        for folder in (self._own / "bin", self._shared / "block"):
            folder.mkdir(parents=True, exist_ok=True)
        spec, env = self.assignment.spec, command_environment(self._placement, self.assignment)
        with (self.cwd.parent / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self.cwd.exists():
                _with_retries(self._unpack, FETCH_PATIENCE_S)
            if spec.requirements:  # This may write files for pip, which the node's other workers share.
                self.packages = Packages(spec, self.cwd, env, self._own)
                env["PYTHON_EXEC"] = self.python  # What torchrun starts.
        self.output = self._output_folder(self.cwd)
        self._writer = FolderWriter(self.cwd.parent / "writers")
        # The interpreter's own folder may have no `python`, or another one.
        for name in ("python", "python3"):
            _write(self._own / "bin" / name, f'#!/bin/sh\nexec {shlex.quote(self.python)} "$@"\n', 0o700)
        _write(self._own / "settings.json", self._settings().model_dump_json(), 0o600)
        programs = dict.fromkeys(map(os.path.dirname, (self.python, sys.executable)))
        path = [str(self._own / "bin"), *programs, env.get("PATH", os.defpath)]
        self.env = env | {
            "PATH": os.pathsep.join(path),
            "PWD": str(self.cwd),
            "SHOAL_OUTPUT_DIR": str(self.output.path),
            worker_settings.VARIABLE: str(self._own / "settings.json"),
        }

    def module_path(self) -> list[str]:
        """Where the command finds modules before it looks among the node's own."""
        given = [str(self.cwd / entry) for entry in self.env.get("PYTHONPATH", "").split(os.pathsep) if entry]
        # The upload's own modules are found by their names.
        outside = [entry for entry in given if not Path(entry).resolve().is_relative_to(self.cwd.resolve())]
        return [*outside, str(self.packages.site_packages)] if self.packages else outside

    def store_output(
        self, script: ScriptState, still_wanted: Callable[[], bool], asked_to_save_at: float | None
    ) -> list[str]:
        """Of the workers that share a folder, the last to end stores it, since its files are then whole."""
        if not (self._writer and self._writer.leave()):
            return []
        output = self.output
        warnings = _with_retries(lambda: output.store(script, still_wanted), STORE_PATIENCE_S, still_wanted)
        spec = self.assignment.spec
        # A script often saves on rank 0 alone, and a check ends before the script would save.
        should_have_saved = script == "succeeded" and 0 in self._placement.local_ranks and not spec.check
        missing = output.missing_warning(spec.outputs) if should_have_saved else None
        asked_at = asked_to_save_at if 0 in self._placement.local_ranks else None
        unsaved = unsaved_warning(output.own_files, asked_at) if asked_at else None
        return [*warnings, *filter(None, [missing, unsaved, output.discard_warning(spec.outputs)])]

    def remove(self) -> None:
        """Removes this worker's folder. The shared one may be in use, and stays until the next assignment."""
        if self._writer:
            self._writer.leave()
        if self.packages:
            self.packages.release()
        shutil.rmtree(self._own, ignore_errors=True)

    def _unpack(self) -> None:
        unpacking = self.cwd.with_name("unpacking")
        shutil.rmtree(unpacking, ignore_errors=True)
        unpacking.mkdir()
        if digest := self.assignment.spec.code:
            with Storage(self.assignment.storage).read(upload_key(digest)) as source:
                extract(source, unpacking)
            mend_line_ends(self.assignment.spec.command or "", unpacking)
        spec = self.assignment.spec
        # What is there before the output folder is laid out counts as uploaded, and is not stored again.
        self.warnings = fetch_inputs(spec, self.assignment.storage, unpacking)
        may_lead = self._placement.rank == 0 or spec.workers.sharded
        self._output_folder(unpacking).lay_out(
            self.assignment.attempt, may_lead=may_lead, kept=spec.outputs, resumable=spec.saves_on_sigterm
        )
        unpacking.rename(self.cwd)

    def _output_folder(self, code: Path) -> OutputFolder:
        """`output` in the code's folder, or beside it if the upload has a file of that name."""
        path, job = code / "output", self.assignment
        if os.path.lexists(path) and not path.is_dir():
            path = code.with_name("output")
        return OutputFolder(path, code.parent, job.storage, job.job_id, job.spec.elastic, code)

    def _settings(self) -> worker_settings.WorkerSettings:
        assignment = self.assignment
        return worker_settings.WorkerSettings(
            job_id=assignment.job_id,
            coordinator=assignment.coordinator,
            secret=assignment.secret,
            block=assignment.id,
            rank=self._placement.rank,
            size=len(self._placement.nodes),
            params=assignment.spec.params,
            storage=assignment.storage,
            output_dir=self.output.path,
            block_dir=self._shared / "block",
            hang_after_s=assignment.spec.hang_after_s,
            start_from=assignment.start_from,
            first_job=assignment.first_job,
            tenant=assignment.spec.tenant,
            first_workers=assignment.first_workers or assignment.spec.workers.min,
            elastic=assignment.spec.elastic,
            sharded=assignment.spec.workers.sharded,
            federated=assignment.spec.federated,
            site=assignment.site,
            output_scratch=self.cwd.parent,
            work_dir=self.cwd,
        )


def _write(path: Path, text: str, mode: int) -> None:
    path.touch(mode)
    path.write_text(text, encoding="utf-8")


def _with_retries(
    action: Callable[[], _Result], patience_s: float, still_wanted: Callable[[], bool] = lambda: True
) -> _Result:
    """Retries an action while storage fails. A missing file is not retried."""
    deadline_s, delay_s = time.monotonic() + patience_s, 0.2
    while True:
        try:
            return action()
        except OSError as error:
            if isinstance(error, FileNotFoundError) or time.monotonic() > deadline_s or not still_wanted():
                raise
        time.sleep(delay_s)
        delay_s = min(2 * delay_s, 5)
