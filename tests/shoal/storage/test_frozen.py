import hashlib
import io
from unittest import mock

import pytest

from shoal.storage import frozen
from shoal.storage.frozen import FrozenStore
from shoal.storage.stores import Storage
from tests.support.s3 import s3  # noqa: F401

A, B = (hashlib.sha256(content).hexdigest() for content in (b"a", b"b"))
CONTENTS = {A: b"a", B: b"b"}


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def storage(request, tmp_path):
    return Storage(request.getfixturevalue("s3").url() if request.param == "s3" else str(tmp_path))


def write(store, job, name, *checksums):
    store.refer(job, name, checksums)
    for checksum in checksums:
        if not store.is_intact(checksum):
            store.put(checksum, io.BytesIO(CONTENTS[checksum]))


def test_a_tensor_goes_with_the_last_of_its_own_tenants_references(storage):
    ours, theirs = FrozenStore(storage, "vision"), FrozenStore(storage, "speech")
    write(ours, "one", "1", A, B)
    write(ours, "two", "1", A)
    write(theirs, "three", "1", A, B)
    ours.release("one", ["1"])
    assert ours.listing().keys() == {A}
    ours.release("two", ["1"])
    assert storage.sizes("tenants/vision") == {}
    assert theirs.listing().keys() == {A, B}


@pytest.mark.parametrize("operation", ["listing", "read", "put", "delete_file"])
def test_a_writer_that_comes_at_any_moment_of_a_deletion_keeps_its_tensor_or_is_told(
    tmp_path, monkeypatch, operation
):
    monkeypatch.setattr(frozen, "_DELETION_PATIENCE_S", 0)

    def release_with_writer_before_call(number):
        """Returns whether the deletion made that many calls."""
        storage = Storage(str(tmp_path / str(number)))
        writer, real, outcomes = FrozenStore(Storage(storage.url), "t"), getattr(storage, operation), []
        write(writer, "old", "1", A)

        def interrupted(*arguments):
            if spy.call_count == number:
                try:
                    write(writer, "new", "1", A)
                    outcomes.append("written")
                except TimeoutError:
                    outcomes.append("told")
            return real(*arguments)

        with mock.patch.object(storage, operation, side_effect=interrupted) as spy:
            FrozenStore(storage, "t").release("old", ["1"])
        if outcomes == ["told"]:
            write(writer, "new", "2", A)
        assert writer.is_intact(A) == bool(outcomes)
        return bool(outcomes)

    number = 1
    while release_with_writer_before_call(number):
        number += 1
    assert number > 1


def test_a_deletion_that_failed_halfway_is_finished_and_then_holds_up_no_writer(storage, monkeypatch):
    monkeypatch.setattr(frozen, "_DELETION_PATIENCE_S", 0)
    store = FrozenStore(storage, "t")
    write(store, "old", "1", A, B)
    with (
        mock.patch.object(storage, "delete_file", side_effect=OSError("away")),
        pytest.raises(OSError, match="away"),
    ):
        store.release("old", ["1"])
    with pytest.raises(TimeoutError):
        write(store, "new", "1", A)
    store.release("old", ["1"])
    write(store, "new", "2", A)
    assert store.listing().keys() == {A}
