import io
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal.recipes import ImageClassification
from shoal.storage.stores import Storage
from shoal.trainers import cached
from shoal.trainers.data import cache
from shoal.trainers.recipes import RecipeError
from shoal.trainers.recipes.datasets import load_dataset
from tests.support.image_files import write_idx
from tests.support.s3 import s3  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_workers_that_start_together_fetch_once_and_again_after_a_change(s3, monkeypatch):  # noqa: F811
    url, reads, read = s3.url(), [], Storage.read
    for key in ("a", "deep/é b"):
        Storage(url).put(key, io.BytesIO(key.encode()))
    monkeypatch.setattr(Storage, "read", lambda self, key: reads.append(key) or read(self, key))

    with ThreadPoolExecutor(4) as workers:
        (folder,) = set(workers.map(cached, [url] * 4))
    assert (folder / "deep" / "é b").read_text() == "deep/é b"
    assert sorted(reads) == ["a", "deep/é b"]

    Storage(url).put("a", io.BytesIO(b"changed"))
    assert (cached(url) / "a").read_text() == "changed"
    assert (folder / "a").read_text() == "a"


def test_a_recipe_reads_its_path_from_s3(s3, tmp_path):  # noqa: F811
    params = ImageClassification(dataset="mnist", path=s3.url())
    with pytest.raises(RecipeError, match="no files under"):
        load_dataset(params)
    write_idx(tmp_path / "data")
    for path in (tmp_path / "data").iterdir():
        Storage(params.path).put(path.name, io.BytesIO(path.read_bytes()))
    assert len(load_dataset(params).test) == 7


def fill(folder):
    (folder / "data").write_bytes(bytes(300))


def use_and_exit():
    for name in ("recent", "old", "recent"):
        cache.entry(name, fill, 300)
        time.sleep(0.02)  # Longer than the file system's clock takes to tick.


def test_the_longest_unused_folder_makes_room_and_one_in_use_stays(monkeypatch):
    monkeypatch.setenv("SHOAL_DATA_CACHE_GB", "1e-6")
    in_use = cache.entry("in-use", fill, 300)
    earlier = multiprocessing.get_context("fork").Process(target=use_and_exit)
    earlier.start()
    earlier.join()
    assert earlier.exitcode == 0

    def folders():
        return {path.name for path in in_use.parent.iterdir() if path.is_dir()}

    with pytest.raises(OSError, match="raise SHOAL_DATA_CACHE_GB"):
        cache.entry("too-large", fill, 1001)
    cache.entry("new", fill, 300)
    assert folders() == {"in-use", "recent", "new"}
