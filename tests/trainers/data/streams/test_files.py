import glob
import io
import traceback
from pathlib import Path

import pytest
import torch

from shoal.home import cache_folder
from shoal.storage.stores import Storage
from shoal.trainers import Loop, Shards
from shoal.trainers.data.streams import files as shard_files
from shoal.trainers.data.streams.reader import ShardReader, ShardSpan
from tests.support.processes import wait_until
from tests.support.s3 import KEY, s3  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def url(s3):  # noqa: F811
    """Twelve shards of 1,000 bytes, each with 200 numbers."""
    url = s3.url()
    for shard in range(12):
        text = "".join(f"{number:4}\n" for number in range(200 * shard, 200 * shard + 200))
        Storage(url).put(f"part {shard}.txt", io.BytesIO(text.encode()))
    return url


def under(url, key):
    return url.replace("?", f"/{key}?")


def read(path):
    with open(path) as lines:
        yield from map(int, lines)


def in_cache():
    return {Path(path).name for path in glob.glob(f"{cache_folder('datasets')}/{'?' * 32}/*.txt")}


def test_shards_are_named_by_a_prefix_a_pattern_or_a_list(url):
    def names(paths):
        return list(Shards(paths, lambda path: [Path(path).name]))

    for key in ("_SUCCESS", "x/part 1.txt"):
        Storage(url).put(key, io.BytesIO(b"0"))
    assert list(Shards(url, read)) == [*range(2400), 0]
    assert names(under(url, "*1.txt")) == ["part 1.txt", "part 11.txt"]
    assert names(under(url, "**/*1.txt")) == ["part 1.txt", "part 11.txt", "part 1.txt"]
    assert names(under(url, "x/")) == names(under(url, "part 1.txt")) == ["part 1.txt"]
    assert names([under(url, "part%203.txt"), under(url, "part%202.txt")]) == ["part 2.txt", "part 3.txt"]


@pytest.mark.parametrize("processes", [0, 2])
def test_a_corpus_streams_through_a_smaller_cache_and_is_fetched_ahead(url, monkeypatch, processes):
    monkeypatch.setenv("SHOAL_DATA_CACHE_GB", "5e-6")
    reader = ShardReader(Shards(url, read, buffer=4, interleave=2), shuffle=False, processes=processes)
    samples = []
    for first in range(0, 12, 2):
        still_open = [(0, first), (0, first + 1)]
        for start in range(0, 200, 20):
            spans = [ShardSpan(*shard, start, start + 20) for shard in still_open]
            reader.scout(0, spans, still_open)
            samples += reader.take(0, spans)
            if not first and not start:
                wait_until(lambda: in_cache() == {f"part {shard}.txt" for shard in range(4)})
    assert sorted(samples) == list(range(2400))
    assert len(in_cache()) <= 5


def test_an_open_shard_stays_in_the_cache_and_a_closed_one_makes_room(url, monkeypatch):
    monkeypatch.setenv("SHOAL_DATA_CACHE_GB", "1.5e-6")
    monkeypatch.setattr(shard_files, "_RETRY_AFTER_S", [0])
    reader = ShardReader(Shards(url, read, buffer=4, interleave=12), shuffle=False, processes=0)
    assert reader.take(0, [ShardSpan(0, 0, 0, 1)]) == [0]
    with pytest.raises(OSError, match=r"part%201.txt failed: .* raise SHOAL_DATA_CACHE_GB"):
        reader.take(0, [ShardSpan(0, 1, 0, 1)])
    assert reader.scout(0, [ShardSpan(0, 1, 0, 1)], [(0, 1)]) == [1]
    assert in_cache() == {"part 1.txt"}


def test_an_evaluation_reads_from_s3_in_its_loader_processes(url, recwarn):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    shards = Shards(url, read)
    loop = Loop(model, optimizer, [0], batch_size=50, epochs=1, loader_workers=2)
    assert loop.evaluate(shards, lambda batch: {"mean": batch.double().mean()}) == {
        "mean": pytest.approx(1199.5)
    }
    assert not [one for one in recwarn if "not loaded ahead" in str(one.message)]


def test_a_fetch_outlasts_a_short_outage(s3, url, monkeypatch):  # noqa: F811
    def pauses():
        s3.start()
        yield 0

    shards = Shards(under(url, "part 0.txt"), read)
    monkeypatch.setattr(shard_files, "_RETRY_AFTER_S", pauses())
    s3.stop()
    assert list(shards) == list(range(200))


def test_no_error_or_fingerprint_has_the_secret(url):
    texts = [repr(ShardReader(Shards(url, read), shuffle=True, processes=0).fingerprint().state_dict())]
    for paths, reading, message in [
        (under(url, "nothing"), read, "no shards at s3://shoal/.*/nothing$"),
        ([under(url, "gone.txt")], read, "s3://shoal/.*/gone.txt failed: there is no such file"),
        (url, lambda path: 1 / 0, "s3://shoal/.*/part%200.txt failed with ZeroDivisionError"),
        (url.replace("%2F", "/"), read, "percent-encoded"),
    ]:
        with pytest.raises(Exception, match=message) as caught:
            list(Shards(paths, reading))
        texts += traceback.format_exception(caught.value)
    assert not [text for text in texts if "secret" in text.replace("has_the_secret", "") or KEY in text]
