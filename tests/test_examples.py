import subprocess
import sys
from pathlib import Path

import pytest

from shoal.specfile import read_spec_file

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    "folder",
    [
        "fashion-mnist",
        "gan",
        "keras",
        "language-model",
        "lightning",
        "own-script",
        "tracking",
        "sharded",
        "shards",
        "trainer",
    ],
)
def test_an_examples_spec_is_valid(folder):
    assert read_spec_file(EXAMPLES / folder / "job.yaml").name == folder


@pytest.mark.slow
def test_the_example_script_learns_with_no_server(tmp_path, monkeypatch):
    import torch
    from sklearn.datasets import load_digits

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    subprocess.run([sys.executable, EXAMPLES / "own-script" / "train.py"], cwd=tmp_path, check=True)

    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    model.load_state_dict(torch.load(tmp_path / "output" / "model.pt", weights_only=True))
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    assert (model(pixels.float() / 16).argmax(dim=1) == digits).float().mean() > 0.95
