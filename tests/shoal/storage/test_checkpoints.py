import io

import pytest

from shoal.protocol.progress import Progress
from shoal.storage.checkpoints import (
    CheckpointStore,
    DamagedCheckpoint,
    Fenced,
    Manifest,
    NewerFormat,
    checkpoint_name,
)
from shoal.storage.stores import Storage

FORMAT_1 = b"""{"format": 1, "name": "00001-000001", "created_at": 1.5,
"metrics": {"loss": NaN}, "size_bytes": 3, "sha256": {"a": "0"},
"progress": {"epoch": 1, "samples": 14, "dataset_size": 10, "pending": [[2, 4], [6, 10]]}}"""


@pytest.fixture
def storage(tmp_path):
    return Storage(str(tmp_path))


def manifest(attempt, number):
    progress = Progress(0, 0, 1, [(0, 1)])
    return Manifest(
        name=checkpoint_name(attempt, number),
        created_at=0,
        progress=progress,
        metrics={},
        size_bytes=0,
        sha256={},
    )


def stored(storage, content):
    store = CheckpointStore(storage, "job")
    storage.put(store.key("00001-000001", "manifest.json"), io.BytesIO(content))
    return store.manifest("00001-000001")


def test_format_1_opens(storage):
    assert stored(storage, FORMAT_1).progress == Progress(1, 14, 10, [(2, 4), (6, 10)])


def test_a_later_format_is_refused_and_not_taken_for_damage(storage):
    with pytest.raises(NewerFormat, match="upgrade"):
        stored(storage, b'{"format": 3}')


@pytest.mark.parametrize("content", [b"", FORMAT_1[:50], b"[]", b'{"format": 1}'])
def test_a_broken_manifest_is_damage(storage, content):
    with pytest.raises(DamagedCheckpoint):
        stored(storage, content)


def test_a_superseded_attempt_cannot_add_checkpoints(storage):
    store = CheckpointStore(storage, "job")
    store.seal(manifest(9, 20), attempt=9)
    store.claim(10)
    with pytest.raises(Fenced):
        store.seal(manifest(9, 21), attempt=9)
    store.seal(manifest(10, 1), attempt=10)
    assert store.names() == ["00010-000001", "00009-000020"]
