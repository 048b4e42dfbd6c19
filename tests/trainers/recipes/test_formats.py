import gzip
import pickle
import shutil

import numpy as np
import pytest

from shoal.trainers.recipes import RecipeError
from shoal.trainers.recipes.formats import read_cifar, read_idx
from tests.support.image_files import idx_bytes, write_cifar, write_idx

CLASSES = list("0123456789")


@pytest.mark.parametrize(
    ("below", "form"),
    [
        (".", {}),
        (".", {"suffix": "", "packed": False}),
        (".", {"suffix": "", "packed": False, "mark": "."}),
        (".", {"packed": False}),
        ("MNIST/raw", {}),
        ("raw", {}),
    ],
)
def test_idx_files_are_read_as_people_have_them_and_left_alone(tmp_path, below, form):
    written = write_idx(tmp_path / below, **form)
    before = sorted(tmp_path.rglob("*"))

    *parts, _ = read_idx(tmp_path, "MNIST", CLASSES)

    for part, (images, labels) in zip(parts, written, strict=True):
        assert np.array_equal(part.images[:, 0], images)
        assert np.array_equal(part.labels, labels)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "has no file t10k-labels-idx1-ubyte"),
        (b"", "t10k-labels-idx1-ubyte.gz is damaged"),
        (b"<html>Not found</html>", "not an IDX file"),
        (gzip.compress(idx_bytes(np.zeros(7, np.uint8)), mtime=0)[:-9], "is damaged"),
        (idx_bytes(np.zeros(7, np.uint8))[:-1], "is damaged"),
        (idx_bytes(np.zeros(6, np.uint8)), "7 t10k images, but 6 labels"),
        (idx_bytes(np.full(7, 25, np.uint8)), "label 25, but MNIST has 10 classes"),
    ],
)
def test_a_bad_idx_file_is_named(tmp_path, content, complaint):
    write_idx(tmp_path)
    file = tmp_path / "t10k-labels-idx1-ubyte.gz"
    file.unlink() if content is None else file.write_bytes(content)

    with pytest.raises(RecipeError, match=complaint):
        read_idx(tmp_path, "MNIST", CLASSES)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [10, 100])
def test_every_form_of_cifar_is_read_as_torchvision_reads_it(tmp_path, monkeypatch, classes):
    from torchvision.datasets import cifar

    python, binary = write_cifar(tmp_path, classes)
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)  # It knows the real files' checksums.
    oracles = [getattr(cifar, f"CIFAR{classes}")(python.parent, train=train) for train in (True, False)]
    archive = tmp_path / "packed" / f"cifar-{classes}-python.tar.gz"
    shutil.make_archive(str(archive).removesuffix(".tar.gz"), "gztar", python.parent)

    for path in [python, python.parent, binary, binary.parent, archive, archive.parent]:
        *parts, names = read_cifar(path, classes)
        assert names == oracles[0].classes
        for part, oracle in zip(parts, oracles, strict=True):
            assert np.array_equal(part.images.permute(0, 2, 3, 1), oracle.data)
            assert part.labels.tolist() == oracle.targets


def test_the_wrong_or_a_damaged_cifar_is_refused(tmp_path):
    python, _ = write_cifar(tmp_path, 10)
    with pytest.raises(RecipeError, match=r"neither cifar-100-python\.tar\.gz nor"):
        read_cifar(python, 100)

    (python / "test_batch").write_bytes((python / "test_batch").read_bytes()[:100])
    with pytest.raises(RecipeError, match="cifar-10-batches-py is damaged"):
        read_cifar(python.parent, 10)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_cifar_s_class_names_are_a_line_each(tmp_path, encoding):
    _, binary = write_cifar(tmp_path, 10)
    names = [f"pickup truck {number}" for number in range(10)]
    (binary / "batches.meta.txt").write_bytes(" \r\n".join([*names, ""]).encode(encoding))

    assert read_cifar(binary, 10)[2] == names


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"data": np.zeros((3, 32, 32, 3), np.uint8)}, "not rows of 3,072 bytes"),
        ({"data": np.zeros((3, 3072), np.float32)}, "float32"),
        ({"labels": [1, 2]}, "3 images and 2 labels"),
        ({"labels": [1, 2, 10]}, "from 1 to 10"),
    ],
)
def test_cifar_that_was_saved_again_in_another_form_is_refused(tmp_path, change, complaint):
    python, _ = write_cifar(tmp_path, 10)
    batch = python / "data_batch_2"
    batch.write_bytes(pickle.dumps(pickle.loads(batch.read_bytes()) | change))

    with pytest.raises(RecipeError, match=complaint):
        read_cifar(python, 10)
