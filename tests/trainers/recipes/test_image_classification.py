import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from shoal.recipes import ImageClassification
from shoal.specfile import read_spec_file
from shoal.trainers import Loop
from shoal.trainers.recipes.__main__ import main
from shoal.trainers.recipes.datasets import load_dataset
from tests.support.image_files import write_cifar, write_idx, write_pictures

GUIDE = (Path(__file__).parents[3] / "docs/guides/recipes.md").read_text()
REFERENCE = (Path(__file__).parents[3] / "docs/reference/recipes.md").read_text()
PAPERS = sorted((Path(__file__).parents[3] / "examples" / "papers").glob("*.yaml"))


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs the recipe in this process, and returns the accuracies that it reported and its output folder."""
    monkeypatch.chdir(tmp_path)
    reports = []
    monkeypatch.setattr(Loop, "report", lambda loop, accuracy: reports.append((accuracy, loop.output_dir)))

    def run(**params):
        main(["image-classification", json.dumps({"onnx": False} | params)])
        return [accuracy for accuracy, _ in reports], reports[0][1]

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("params", "at_least"),
    [
        ({"epochs": 6}, 0.9),
        ({"epochs": 3, "depth": 2}, 0.8),
        ({"epochs": 6, "model": "mlp", "depth": 3}, 0.8),
        ({"epochs": 3, "model": "resnet20", "optimizer": "adamw", "batch_size": 64}, 0.8),
        ({"epochs": 1, "model": "shufflenet_v2_x0_5", "image_size": 12, "batch_size": 359}, 0),
    ],
    ids=["cnn", "deeper cnn", "mlp", "resnet20", "torchvision with one image in the last batch"],
)
def test_the_code_in_the_docs_gets_the_reported_accuracy_without_shoal(train, params, at_least):
    accuracies, folder = train(**params)

    [code] = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
    assert "shoal" not in code
    exec(code, documented := {})
    test = load_dataset(ImageClassification()).test
    guesses = torch.tensor([int(name) for name in documented["classify"](folder, test.images / 255)])
    assert len(accuracies) == params["epochs"]
    assert accuracies[-1] == pytest.approx((guesses == test.labels).float().mean().item())
    assert accuracies[-1] >= at_least


@pytest.mark.slow
def test_the_onnx_file_gets_the_reported_accuracy_at_any_batch_size(train):
    import onnxruntime

    accuracies, folder = train(epochs=3, model="resnet20", onnx=True)

    about, test = json.loads((folder / "model.json").read_text()), load_dataset(ImageClassification()).test
    inputs = (test.images / 255 - about["mean"][0]) / about["std"][0]
    (logits,) = onnxruntime.InferenceSession(folder / "model.onnx").run(
        ["logits"], {"inputs": inputs.numpy()}
    )
    assert (logits.argmax(axis=1) == test.labels.numpy()).mean() == pytest.approx(accuracies[-1])


@pytest.mark.slow
def test_a_folder_of_pictures_is_learnt(train, tmp_path):
    write_pictures(tmp_path / "pictures", red=10, blue=10, green=10)

    accuracies, folder = train(
        dataset="folder", path="pictures", image_size=8, epochs=8, batch_size=8, lr=0.01
    )

    assert accuracies[-1] == 1
    assert json.loads((folder / "model.json").read_text())["classes"] == ["blue", "green", "red"]


@pytest.mark.slow
def test_the_seed_alone_decides_the_weights_augmentation_included(train, tmp_path):
    write_idx(tmp_path / "data")

    def weights(**params):
        _, folder = train(dataset="fashion-mnist", path="data", epochs=2, batch_size=10, **params)
        return torch.cat([tensor.flatten() for tensor in torch.load(folder / "model.pt").values()])

    first = weights(seed=1)
    assert not first.equal(weights(seed=2))
    assert not first.equal(weights(seed=1, augment=False))
    assert first.equal(weights(seed=1))


@pytest.mark.parametrize(
    ("params", "complaint"),
    [
        ('{"epoch": 3}', "params.epoch: Extra inputs"),
        ('{"dataset": "folder"}', "needs a path"),
        ('{"path": "/data"}', "name its dataset"),
        ("{epochs: 3}", "Invalid JSON"),
    ],
)
def test_wrong_parameters_are_named(params, complaint):
    with pytest.raises(SystemExit, match=complaint):
        main(["image-classification", params])


@pytest.mark.slow
def test_a_wrong_path_ends_the_command_with_one_line_and_torchvision_is_not_loaded(tmp_path):
    params = json.dumps({"dataset": "mnist", "path": str(tmp_path / "nowhere")})
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "shoal.trainers.recipes",
        "image-classification",
        params,
    ]

    result = subprocess.run(command, capture_output=True, text=True)

    [line] = [line for line in result.stderr.splitlines() if not line.startswith("import time:")]
    assert line.startswith(f"image-classification: {tmp_path / 'nowhere'} does not exist")
    assert result.returncode == 1
    assert "| torchvision" not in re.sub(" +", " ", result.stderr)


def test_the_docs_list_every_parameter():
    assert [name for name in ImageClassification.model_fields if f"\n| `{name}` |" not in REFERENCE] == []


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Evaluation batches are not loaded ahead")
@pytest.mark.parametrize("spec", PAPERS, ids=lambda path: path.stem)
def test_a_paper_s_set_up_runs_on_small_data_of_its_format(train, tmp_path, spec):
    params = read_spec_file(spec).params | {"epochs": 1, "path": str(tmp_path / "data"), "image_size": 32}
    if params["dataset"] == "cifar10":
        params["path"] = str(write_cifar(tmp_path, 10)[0])
    else:
        write_pictures(tmp_path / "data" / "train", red=3, blue=3)
        write_pictures(tmp_path / "data" / "val", red=1, blue=1)
        params["loader_workers"] = 1

    accuracies, folder = train(**params)

    assert len(accuracies) == 1
    assert all(weight.isfinite().all() for weight in torch.load(folder / "model.pt").values())
