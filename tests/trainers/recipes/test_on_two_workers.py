import os

import pytest
import torch

from shoal.recipes import ImageClassification
from tests.support.forked_job import run_forked
from tests.support.image_files import write_idx

pytestmark = pytest.mark.slow


def train_noting_flips(folder):
    from shoal.trainers.recipes import image_classification, images

    flip = images.random_flip

    def noting(batch):
        flipped = flip(batch)
        with (folder / f"{os.getpid()}.flips").open("a") as file:
            print(*(flipped != batch).flatten(1).any(dim=1).int().tolist(), sep="", end="", file=file)
        return flipped

    images.random_flip = noting
    data = {"dataset": "fashion-mnist", "path": str(folder / "data")}
    image_classification.train(ImageClassification(**data, epochs=4, batch_size=10, onnx=False))


def test_workers_augment_differently_and_a_second_run_gives_the_same_weights(tmp_path):
    weights = []
    for folder in (tmp_path / "first", tmp_path / "second"):
        write_idx(folder / "data")
        job = run_forked(folder, train_noting_flips, folder, sync={"local_steps": 2, "block_rounds": 2})
        one, other = (path.read_text() for path in folder.glob("*.flips"))
        assert one[:5] != other[:5]
        assert one[:5] != one[5:10]
        weights.append(torch.load(folder / "storage/jobs/job/output/model.pt"))
        assert job.last.outcome == "succeeded"
    torch.testing.assert_close(*weights, rtol=0, atol=0)
