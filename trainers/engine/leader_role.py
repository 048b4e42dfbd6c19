"""Tracks whether this worker is the leader, and gives a leader the job's output files."""

import time
from contextlib import suppress

from shoal.protocol import messages as m
from shoal.protocol.worker_settings import WorkerSettings
from shoal.storage.output_folder import OutputFolder
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.sync.block_group import BlockGroup

_RETRY_S = 2.0


class LeaderRole:
    def __init__(
        self, coordinator: CoordinatorClient, block: BlockGroup, settings: WorkerSettings | None
    ) -> None:
        self._coordinator = coordinator
        self._block = block
        self._folder = OutputFolder.of_worker(settings) if settings else None
        self.block_leads = coordinator.welcome.leads
        self.leads = self.block_leads and block.rank == 0
        self._may_lead = block.rank == 0 if settings else self.leads
        self._files_due = self._has_files = False
        self._sharded = bool(settings and settings.sharded)
        self.has_unstored_files = False
        """Whether the job's state names files that a worker which took over would not yet find."""
        if self._folder:
            self._folder.follow()
            if self._keeps_files(
                coordinator.welcome.leads
            ):  # The script may look for its files before its loop.
                with suppress(OSError):  # They are fetched again, more patiently, when it does lead.
                    self._folder.fetch()

    def note_first_block(self, first_block: str | None) -> None:
        """The first worker of the oldest block leads."""
        self.block_leads = first_block == self._block.name
        self.leads = self.block_leads and self._may_lead
        self._files_due = self._keeps_files(self.block_leads) and not self._has_files

    def _keeps_files(self, block_leads: bool) -> bool:
        """Each worker of a sharded block may write its own part of a result, as `dcp.save` does."""
        return self.leads or (block_leads and self._sharded)

    def await_files(self) -> None:
        """On a new leader, waits for the last leader's files. Call it before the script may need them."""
        while self._folder and self._files_due:
            self._coordinator.may_take_files.wait()
            try:
                self._folder.lead(self._block.name if self._sharded else None)
                self._files_due, self._has_files = False, True
            except OSError as error:
                self._coordinator.send(m.StorageTrouble(f"Waiting to read the job's output files: {error}"))
                time.sleep(_RETRY_S)

    def store_files(self) -> None:
        """A checkpoint's registered state may refer to files, such as the best weights so far."""
        if self._folder and self._has_files:
            with suppress(OSError):  # The supervisor stores them later, and the checkpoint must not wait.
                for warning in self._folder.store_now():
                    self._coordinator.send(m.Warned(warning))
                self.has_unstored_files = False
