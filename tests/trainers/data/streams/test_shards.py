import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from shoal.trainers import Shards
from shoal.trainers.data.streams.paths import shard_name
from shoal.trainers.data.streams.reader import ShardReader, ShardSpan
from shoal.trainers.data.streams.shards import as_shards


def lines(path):
    return Path(path).read_text().split()


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def fingerprint(dataset, shuffle=True):
    return ShardReader(as_shards(dataset), shuffle=shuffle, processes=0).fingerprint()


def test_paths_are_in_one_order_however_they_are_given(tmp_path):
    names = ["part-1.txt", "part-2.txt", "part-10.txt"]
    write(tmp_path, *names, "_SUCCESS", ".part-1.crc")
    paths = [tmp_path / name for name in names]
    given = [paths[::-1], set(paths), tmp_path.glob("part*"), map(str, paths), tmp_path, f"{tmp_path}/*.txt"]
    assert [list(Shards(one, lines)) for one in given] == [names] * len(given)
    assert list(Shards(str(paths[0]), lines)) == names[:1]


def test_a_folder_includes_its_folders_and_a_pattern_only_if_it_says_so(tmp_path):
    write(tmp_path, "a.txt", "year=1/b.txt", "_temporary/c.md")
    assert (
        list(Shards(tmp_path, lines))
        == list(Shards(tmp_path / "**/*.txt", lines))
        == ["a.txt", "year=1/b.txt"]
    )
    assert list(Shards(tmp_path / "*", lines)) == ["a.txt"]


def test_shards_need_not_be_files():
    assert list(Shards([3, 0, 2], range)) == [0, 1, 2, 0, 1]
    assert list(Shards(["en", "de"], list)) == list("deen")
    assert list(Shards([("x1", "y1"), ("x0", "y0")], iter)) == ["x1", "y1", "x0", "y0"]


def test_bad_arguments_are_refused_at_once(tmp_path):
    write(tmp_path, "a")
    for paths, error, message in [
        (tmp_path.glob("*.tar"), ValueError, "no paths"),
        (f"{tmp_path}/*.tar", FileNotFoundError, r"no shards at .*\*\.tar"),
        (
            [f"{tmp_path}/a", f"{tmp_path}/b"],
            FileNotFoundError,
            "1 of the 2 shards do not exist, such as .*/b",
        ),
        ([tmp_path / "b"], FileNotFoundError, "do not exist"),
        (8, TypeError, "not int"),
    ]:
        with pytest.raises(error, match=message):
            Shards(paths, lines)
    with pytest.raises(TypeError, match="`read` must be a function"):
        Shards([1], iter([]))
    for setting in ({"buffer": 0}, {"interleave": 1.5}):
        with pytest.raises(ValueError, match="must be a whole number"):
            Shards([1], range, **setting)


@pytest.mark.parametrize("result", [None, {"x": [1]}, "text"])
def test_a_read_that_returns_no_samples_is_refused(result):
    with pytest.raises(RuntimeError, match=r"the shard 7 .* must yield samples"):
        list(Shards([7], lambda _: result))


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hidden@bucket/a.tar?endpoint=http://host",
        "s3://key:hidden/hidden?hidden@bucket/a.tar",
        "https://host/a.tar?token=hidden@hidden",
        ("https://host/a.tar?signature=hidden", 2),
    ],
)
def test_a_name_has_no_secret(url):
    assert "hidden" not in shard_name(url)


@pytest.mark.slow
def test_the_processes_of_a_data_loader_divide_the_shards():
    loader = DataLoader(Shards(range(3), lambda n: [2 * n, 2 * n + 1]), batch_size=None, num_workers=2)
    assert sorted(loader) == list(range(6))


class Counter(IterableDataset):
    def __iter__(self):
        self.count = 0
        return self

    def __next__(self):
        self.count += 1
        return self.count


def test_an_iterable_data_set_is_one_shard_and_two_passes_do_not_share_a_place():
    assert as_shards(TensorDataset(torch.zeros(1))) is None
    reader = ShardReader(as_shards(Counter()), shuffle=False, processes=0)
    spans = [ShardSpan(0, 0, 0, 2), ShardSpan(1, 0, 0, 2), ShardSpan(0, 0, 5000, 5002)]
    assert reader.take(0, spans) == [1, 2, 1, 2, 5001, 5002]


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples())


def test_a_data_set_that_differs_each_time_is_refused_unless_that_is_augmentation():
    once, own = iter(range(100)), torch.Generator()
    with pytest.raises(ValueError, match="the same samples each time"):
        fingerprint(Stream(lambda: once))
    fingerprint(Stream(lambda: torch.randperm(100)))
    augmented = Stream(lambda: ((torch.rand(3, generator=own), label) for label in range(9)))
    fingerprint(augmented).load_state_dict(fingerprint(augmented).state_dict())


def test_a_worker_with_other_shards_is_refused(tmp_path):
    def unread(path):
        raise AssertionError

    here, there, longer = (write(tmp_path / name, "a", "b") for name in ("here", "there", "longer"))
    (longer / "b").write_text("bb")
    job = fingerprint(Shards(here, unread)).state_dict()
    fingerprint(Shards(there, unread)).load_state_dict(job)
    for other, difference in [
        (fingerprint(Shards(there / "a", unread)), "number of shards is 1, and the job's is 2"),
        (fingerprint(Shards(write(tmp_path / "renamed", "a", "c"), unread)), "names"),
        (fingerprint(Shards(longer, unread)), "file sizes"),
        (fingerprint(Shards(there, unread, buffer=5)), "buffer is 5"),
        (fingerprint(Shards(there, unread, interleave=2)), "interleave is 2"),
        (fingerprint(Shards(there, unread), shuffle=False), "shuffle is False"),
    ]:
        with pytest.raises(RuntimeError, match=f"not the job's: .*{difference}"):
            other.load_state_dict(job)
    with pytest.raises(RuntimeError, match="begins with other samples"):
        fingerprint(Stream(lambda: range(9))).load_state_dict(
            fingerprint(Stream(lambda: range(1, 9))).state_dict()
        )


@pytest.mark.slow
def test_hugging_face_is_not_imported():
    code = "import sys, shoal.trainers.data.streams.shards as s; s.as_shards([]); "
    code += "sys.exit('datasets' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
