import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from shoal.recipes import ImageClassification
from shoal.trainers.recipes import RecipeError
from shoal.trainers.recipes.datasets import load_dataset
from tests.support.image_files import write_idx

MNIST = ImageClassification(dataset="mnist")


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serves `tmp_path / "mirror"` as MNIST's only mirror, and lists the requests."""
    from torchvision import datasets

    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "mirror")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(datasets.MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        monkeypatch.setattr(datasets.MNIST, "resources", [(n, None) for n, _ in datasets.MNIST.resources])
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield requests
        server.shutdown()


@pytest.mark.slow
def test_workers_that_start_together_download_once(tmp_path, mirror):
    (images, _), _ = write_idx(tmp_path / "mirror")

    with ThreadPoolExecutor(4) as workers:
        loaded = list(workers.map(load_dataset, [MNIST] * 4))

    assert all(np.array_equal(data.train.images[:, 0], images) for data in loaded)
    assert len(mirror) <= 2 * 4  # Four files, and torchvision first asks whether each has moved.


@pytest.mark.slow
def test_a_failed_download_says_what_to_do_and_spoils_nothing(tmp_path, mirror):
    write_idx(tmp_path / "mirror")
    (tmp_path / "mirror" / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(RecipeError, match=r"cannot download mnist \(.*404.*\); set `params.path`"):
        load_dataset(MNIST)

    write_idx(tmp_path / "mirror")
    assert len(load_dataset(MNIST).test) == 7


@pytest.mark.slow
def test_the_held_out_digits_are_not_trained_on_whatever_the_seed():
    data, other = (load_dataset(ImageClassification(seed=seed)) for seed in (0, 1))

    train, test = ({image.numpy().tobytes() for image in part.images} for part in (data.train, data.test))
    assert (len(train), len(test), len(train & test)) == (1437, 360, 0)
    assert data.test.images.equal(other.test.images)


def test_a_path_may_start_at_home_and_sets_the_normalisation(tmp_path, monkeypatch):
    (images, _), _ = write_idx(tmp_path / "data")
    monkeypatch.setenv("HOME", str(tmp_path))

    data = load_dataset(ImageClassification(dataset="fashion-mnist", path="~/data"))

    assert data.mean + data.std == pytest.approx([images.mean() / 255, images.std() / 255], abs=1e-4)
    assert data.classes[9] == "Ankle boot"
