import hashlib
import io
import math
from unittest import mock

import pytest

from shoal.errors import NotFound, Unavailable
from shoal.protocol.progress import Progress
from shoal.service.artifacts import files, retention, uploads
from shoal.service.coordinator.control import Damaged
from shoal.storage.checkpoints import STATE, WEIGHTS, CheckpointStore, Manifest, checkpoint_name
from shoal.storage.stores import output_prefix, upload_key
from tests.support.cluster import ADMIN, settle, submit


class Saver:
    """Writes checkpoints as a job does. The nth holds the weights `n`, at 10 n samples."""

    def __init__(self, service, **checkpoints):
        self.service = service
        self.job = settle(service, submit(service, checkpoints=checkpoints)).id
        self.store = CheckpointStore(service.storage, self.job)
        self.coordinator = service.runtime.coordinator(self.job)

    def save(self, number, *, seal=True, tell=True, files=(WEIGHTS, STATE), **metrics):
        name = checkpoint_name(1, number)
        for file in files:
            self.service.storage.put(self.store.key(name, file), io.BytesIO(b"%d" % number))
        progress = Progress(0, 10 * number, 1000, [])
        manifest = Manifest(
            name=name,
            created_at=number,
            progress=progress,
            metrics=metrics,
            size_bytes=1,
            sha256=dict.fromkeys(files, ""),
        )
        if seal:
            self.store.seal(manifest, 1)
        if seal and tell:
            self.coordinator.spool.add(manifest)
        settle(self.service)
        return name

    def kept(self):
        """The numbers of the folders in storage, and of the checkpoints listed, after a clean-up."""
        settle(self.service)
        retention.clean_up(self.service)
        listed = [checkpoint.name for checkpoint in files.checkpoints(self.service, ADMIN, self.job).items]
        return [[int(name[-6:]) for name in names] for names in (self.store.names(unsealed=True), listed)]

    def read(self, name):
        return b"".join(files.checkpoint_file(self.service, ADMIN, self.job, name, WEIGHTS).chunks)


def test_the_latest_the_best_and_the_pinned_are_kept(service):
    saver = Saver(service, keep=2, best={"metric": "accuracy", "mode": "max"})
    pinned = saver.save(1, accuracy=math.nan)
    files.pin(service, ADMIN, saver.job, pinned, True)
    for number, accuracy in enumerate([0.2, 0.9, 0.4, 0.5, 0.6], start=2):
        saver.save(number, accuracy=accuracy)
    assert saver.kept() == [[6, 5, 3, 1]] * 2
    assert [saver.read(name) for name in ("latest", "best", pinned)] == [b"6", b"3", b"1"]

    files.pin(service, ADMIN, saver.job, pinned, False)
    assert saver.kept() == [[6, 5, 3]] * 2
    with pytest.raises(NotFound):
        saver.read(pinned)


def test_an_unsealed_folder_goes_only_when_nothing_can_still_be_writing_it(service):
    saver = Saver(service)
    saver.save(1, seal=False)
    saver.save(2)
    saver.save(3, seal=False)
    assert saver.kept() == [[3, 2], [2]]
    saver.coordinator.finish()
    assert saver.kept() == [[2], [2]]


def test_a_checkpoint_that_its_coordinator_never_told_of_is_found(service):
    saver = Saver(service, keep=1)
    saver.save(1)
    saver.save(2, tell=False)
    service.runtime.coordinators.clear()
    assert saver.kept() == [[2], [2]]


def test_only_a_failed_checksum_discards_a_checkpoint_that_a_restore_passed_over(service):
    saver = Saver(service, keep=3)
    saver.save(1)
    saver.save(2)
    saver.coordinator.spool.add(Damaged(saver.save(3)))
    saver.coordinator.tell("restored", 0)
    saver.save(4)
    assert saver.kept() == [[4, 2, 1]] * 2


def test_best_weights_alone_neither_push_out_a_whole_checkpoint_nor_count_as_the_latest(service):
    saver = Saver(service, keep=1, best={"metric": "error"})
    saver.save(1)
    saver.save(2, files=[WEIGHTS], error=0.5)
    saver.save(3, files=[WEIGHTS], error=0.4)
    assert saver.kept() == [[3, 1]] * 2
    assert [saver.read(name) for name in ("latest", "best")] == [b"1", b"3"]


def test_clean_up_outlasts_a_storage_outage(service, monkeypatch):
    monkeypatch.setattr(retention, "RETRY_S", 0)
    saver = Saver(service, keep=1)
    saver.save(1)
    saver.save(2)
    with mock.patch.object(service.storage, "delete", side_effect=OSError("away")):
        assert saver.kept() == [[2, 1], [2]]
    assert saver.kept() == [[2], [2]]


def test_an_upload_is_stored_under_its_digest_and_may_be_repeated(service):
    first, second = (uploads.store(service, ADMIN, io.BytesIO(b"archive")) for _ in range(2))
    assert first == second
    assert (first.digest, first.size_bytes) == (hashlib.sha256(b"archive").hexdigest(), 7)
    with service.storage.read(upload_key(first.digest)) as stored:
        assert stored.read() == b"archive"
    with mock.patch.object(service.storage, "put", side_effect=OSError("away")), pytest.raises(Unavailable):
        uploads.store(service, ADMIN, io.BytesIO(b"another"))


def test_outputs_are_listed_and_read_and_no_path_leads_out_of_them(service):
    job, other = submit(service), submit(service)
    for owner, path in [(job, "b/é.txt"), (job, "a.txt"), (other, "private")]:
        service.storage.put(f"{output_prefix(owner)}/{path}", io.BytesIO(path.encode()))
    first = files.outputs(service, ADMIN, job, limit=1)
    rest = files.outputs(service, ADMIN, job, cursor=first.next)
    assert [output.path for output in first.items + rest.items] == ["a.txt", "b/é.txt"]
    assert b"".join(files.output_file(service, ADMIN, job, "b/é.txt").chunks) == "b/é.txt".encode()
    for path in (f"../../{other}/output/private", "b", ""):
        with pytest.raises(NotFound):
            files.output_file(service, ADMIN, job, path)
