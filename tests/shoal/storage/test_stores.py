import gc
import io
import os
import random
import subprocess
import sys
from contextlib import suppress

import pytest

from shoal.storage.stores import Storage
from tests.support.metadata import MetadataService
from tests.support.s3 import BUCKET, KEY, SECRET, s3  # noqa: F401


@pytest.fixture(params=["directory", pytest.param("s3", marks=pytest.mark.slow)])
def storage(request, tmp_path):
    return Storage(request.getfixturevalue("s3").url() if request.param == "s3" else str(tmp_path / "a b%20"))


def get(storage, key):
    with storage.read(key) as file:
        return file.read()


def test_files_come_back_as_they_were_put(storage):
    files = {"empty": b"", "a/é #?+%20.tar.gz": b"not gzip", "large": random.Random(0).randbytes(21 << 20)}
    for name, content in files.items():
        storage.put(f"jobs/1/{name}", io.BytesIO(content))
    assert storage.sizes("jobs/1") == {name: len(content) for name, content in files.items()}
    assert all(get(storage, f"jobs/1/{name}") == content for name, content in files.items())


def test_a_prefix_is_a_whole_folder_name(storage):
    for key in ("jobs/1/a/x", "jobs/12/y"):
        storage.put(key, io.BytesIO(b"."))
    for _ in range(2):
        storage.delete("jobs/1")
    assert (storage.sizes("jobs/1"), storage.sizes("jobs")) == ({}, {"12/y": 1})


@pytest.mark.parametrize("key", ["absent", "a/../x", "a\\..\\x", "/x", "a//x", "", "x\0"])
def test_a_key_that_names_no_file_is_not_found(storage, key):
    storage.put("x", io.BytesIO(b"."))
    with pytest.raises(FileNotFoundError):
        get(storage, key)


class Interrupted(io.BytesIO):
    """Calls the next of `events` before each read but the first."""

    def __init__(self, size, *events):
        super().__init__(bytes(size))
        self._events = list(events)

    def read(self, size):
        if self.tell() and self._events:
            self._events.pop(0)()
        return super().read(size)


@pytest.mark.parametrize("size", [100, 15 << 20])
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_put_that_fails_halfway_changes_nothing(storage, size, error):
    def fail():
        raise error("the disk failed")

    storage.put("jobs/old", io.BytesIO(b"kept"))
    for key in ("jobs/old", "jobs/new"):
        with pytest.raises(error, match="the disk failed"):
            storage.put(key, Interrupted(size, fail))
    gc.collect()
    assert (storage.sizes("jobs"), get(storage, "jobs/old")) == ({"old": 4}, b"kept")
    storage.put("jobs/old", io.BytesIO(b"replaced"))
    assert get(storage, "jobs/old") == b"replaced"


@pytest.mark.slow
def test_a_process_that_exits_in_the_middle_of_a_put_changes_nothing(storage):
    script = """
import sys, types
from shoal.storage.stores import Storage
chunks = [bytes(11 << 20)]
Storage(sys.argv[1]).put("old", types.SimpleNamespace(read=lambda _: chunks.pop() if chunks else sys.exit(3)))
"""
    storage.put("old", io.BytesIO(b"kept"))
    assert subprocess.run([sys.executable, "-c", script, storage.url]).returncode == 3
    assert get(storage, "old") == b"kept"


@pytest.mark.slow
def test_an_outage_in_the_middle_of_a_put_never_leaves_a_part_of_the_file(s3):  # noqa: F811
    storage = Storage(s3.url())
    storage.put("old", io.BytesIO(b"kept"))
    with pytest.raises(OSError, match="AWS Error"):
        storage.put("old", Interrupted(35 << 20, s3.stop))
    s3.start()
    gc.collect()
    assert get(storage, "old") == b"kept"

    # When S3 is back before the end, a part that was sent meanwhile may or may not have been retried in time.
    expected = b"kept"
    with suppress(OSError):
        storage.put("old", Interrupted(35 << 20, s3.stop, s3.start))
        expected = bytes(35 << 20)
    s3.start()
    gc.collect()
    assert get(storage, "old") == expected


def test_a_directory_can_be_named_in_any_usual_way(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    spellings = [
        Storage(url) for url in ("my runs", "./my runs/", "~/my runs", (tmp_path / "my runs").as_uri())
    ]
    monkeypatch.chdir("/")
    Storage(str(tmp_path / "my runs")).put("a/x", io.BytesIO(b"."))
    assert [storage.sizes("a") for storage in spellings] == [{"x": 1}] * 4


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("ftp://127.0.0.1/x", "not ftp://"),
        ("s3://", "s3://BUCKET"),
        ("s3://key:hush/hush@bucket", "percent-encoded"),
        ("s3://bucket?endpiont=http://127.0.0.1:1", "not endpiont"),
    ],
)
def test_a_bad_url_is_refused_without_showing_its_secret(url, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        Storage(url)
    assert "hush" not in str(refusal.value)


@pytest.mark.slow
def test_the_usual_environment_is_enough_and_no_metadata_service_is_asked(s3):  # noqa: F811
    script = (
        "import io, sys; from shoal.storage.stores import Storage; "
        "Storage(sys.argv[1]).put('a/x', io.BytesIO(b'.'))"
    )
    with MetadataService() as metadata:
        env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
            "AWS_ENDPOINT_URL": s3.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": metadata.url,
        }
        subprocess.run([sys.executable, "-c", script, f"s3://{BUCKET}/env/"], env=env, check=True)
        assert metadata.requests == []
    host = s3.endpoint.removeprefix("http://")
    url = f"s3://{KEY}:test%2Fsecret@{BUCKET}/env?endpoint_override={host}&scheme=http"
    assert Storage(url).sizes("a") == {"x": 1}


@pytest.mark.slow
def test_wrong_keys_and_an_outage_are_errors_and_never_a_missing_file(s3):  # noqa: F811
    def assert_fails(storage):
        for action in (
            lambda: get(storage, "a/x"),
            lambda: storage.sizes("a"),
            lambda: storage.put("a/y", io.BytesIO(b".")),
            lambda: storage.delete("a"),
        ):
            with pytest.raises(OSError, match="AWS Error") as failure:
                action()
            assert not isinstance(failure.value, FileNotFoundError)

    storage = Storage(s3.url())
    storage.put("a/x", io.BytesIO(b"kept"))
    assert_fails(Storage(storage.url.replace("secret", "wrong")))
    s3.stop()
    assert_fails(storage)
    s3.start()
    assert get(storage, "a/x") == b"kept"
