"""In one process, the strategy does what Lightning does. These fail if Lightning changes its loop."""

import re
from contextlib import chdir
from pathlib import Path

import lightning as L
import pytest
import torch

from shoal.trainers import lightning
from tests.support.lightning_script import Classifier, Data, Script, train, trainer_for

pytestmark = pytest.mark.slow

SCRIPTS = {
    "plain": Script(habits={"progress bar"}),
    "stops early": Script(trainer={"max_epochs": 30}, patience=1),
    "stops no earlier than min_epochs": Script(trainer={"max_epochs": 30, "min_epochs": 7}, patience=0),
    "accumulates": Script(
        habits={"counts", "average"}, trainer={"accumulate_grad_batches": 3, "gradient_clip_val": 0.3}
    ),
    "one cycle": Script(schedule="one cycle", trainer={"accumulate_grad_batches": 2}),
    "plateau": Script(schedule="plateau", trainer={"max_epochs": 5}, patience=9),
    "max_steps": Script(trainer={"max_epochs": -1, "max_steps": 30}),
    "limited": Script(trainer={"limit_train_batches": 0.5}, loader={"drop_last": True}),
    "validates within epochs": Script(
        trainer={"val_check_interval": 4, "accumulate_grad_batches": 3}, patience=9
    ),
    "stops within an epoch": Script(trainer={"val_check_interval": 0.25, "max_epochs": 30}, patience=1),
    "validates across epochs": Script(trainer={"val_check_interval": 5, "check_val_every_n_epoch": None}),
    "validates rarely": Script(trainer={"check_val_every_n_epoch": 2, "max_epochs": 4}),
    "saves by steps": Script(checkpoint={"monitor": None, "save_top_k": -1, "every_n_train_steps": 5}),
    "thaws": Script(habits={"thaws"}),
    "leaves a batch out": Script(habits={"no loss"}),
    "bf16": Script(trainer={"precision": "bf16-mixed", "logger": False}),
    "float16": Script(habits={"float16"}, trainer={"gradient_clip_val": 0.3}),
    "loader processes": Script(loader={"num_workers": 1}, trainer={"max_epochs": 2}),
    "stream": Script(habits={"stream"}),
    "stream by steps": Script(habits={"stream"}, trainer={"max_steps": 100, "max_epochs": 2}),
    "batch sampler": Script(habits={"batch sampler"}, trainer={"accumulate_grad_batches": 2}),
}


def run(folder, script, *, elastic):
    folder.mkdir()
    with chdir(folder):
        train(script, elastic=elastic)
    return torch.load(folder / "output/result.pt")


def files_in(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_result_and_the_files_are_lightnings(tmp_path, name):
    stock, elastic = tmp_path / "stock", tmp_path / "elastic"
    expected, found = run(stock, SCRIPTS[name], elastic=False), run(elastic, SCRIPTS[name], elastic=True)
    torch.testing.assert_close(found["result"], expected["result"], rtol=1e-6, atol=1e-8)
    assert found["best"] == expected["best"]
    assert files_in(elastic) == files_in(stock)
    if "stops" in name:
        assert expected["result"]["counts"][1] < 30


class Recorder(L.Callback):
    def __init__(self):
        self.calls = []
        for name in (name for name in dir(L.Callback) if re.match("on_(?!save|load)", name)):
            setattr(self, name, lambda trainer, *_, name=name, **__: self._record(name, trainer))

    def _record(self, name, trainer):
        place = trainer.current_epoch, trainer.global_step, trainer.is_last_batch
        rate = trainer.optimizers[0].param_groups[0]["lr"]
        self.calls.append((name, *place, rate, sorted(trainer.callback_metrics)))


def test_hooks_come_in_lightnings_order_with_its_counts_and_logs():
    def record(*, elastic):
        L.seed_everything(0)
        script = Script(batch_size=20, trainer={"max_epochs": 2, "accumulate_grad_batches": 2})
        trainer = trainer_for(script, recorder := Recorder(), elastic=elastic)
        trainer.fit(Classifier(), datamodule=Data(script))
        # These two come once a step, around the optimiser's own step.
        calls = [one for one in recorder.calls if one[0] not in ("on_before_zero_grad", "on_after_backward")]
        rows = Path(trainer.log_dir, "metrics.csv").read_text()
        counts = torch.load(trainer.checkpoint_callback.last_model_path)["loops"]
        return calls, re.sub(r"(\.\d{5})\d+", r"\1", rows), counts

    assert record(elastic=True) == record(elastic=False)


@pytest.mark.parametrize("saved", ["epoch=0-step=13", "epoch=1-step=20", "epoch=2-step=39"])
@pytest.mark.parametrize("limits", [{}, {"max_steps": 39, "max_epochs": -1}])
def test_ckpt_path_goes_on_as_if_the_run_had_never_stopped(tmp_path, saved, limits):
    by_steps = {"every_n_train_steps": 10} if "20" in saved else {}
    checkpoint = {"monitor": None, "save_top_k": -1, "dirpath": tmp_path / "saved"} | by_steps
    script = Script(checkpoint=checkpoint, trainer=limits, patience=9)
    expected = run(tmp_path / "stock", script, elastic=False)["result"]
    script.ckpt_path = tmp_path / f"saved/{saved}.ckpt"
    found = run(tmp_path / "elastic", script, elastic=True)["result"]
    torch.testing.assert_close(found["weights"], expected["weights"])
    assert (found["counts"][:2], found["rate"]) == (expected["counts"][:2], expected["rate"])


def test_a_finished_epoch_stays_finished_at_a_smaller_batch(tmp_path):
    script = Script(trainer={"max_epochs": 1}, checkpoint={"dirpath": tmp_path / "saved"})
    run(tmp_path / "stock", script, elastic=False)
    script.batch_size, script.trainer, script.ckpt_path = 4, {"max_epochs": 2}, tmp_path / "saved/last.ckpt"
    assert run(tmp_path / "elastic", script, elastic=True)["result"]["counts"][:2] == [13 + 25, 2]


def test_a_module_can_end_an_epoch(tmp_path):
    found = run(tmp_path / "elastic", Script(habits={"skips"}), elastic=True)["result"]
    assert found["counts"] == [13 + 4 + 13, 3, 13 + 4 + 13]
    assert found["rate"] == pytest.approx(0.01 * 0.95**3)


def test_lightnings_private_names_are_in_one_file():
    private = re.compile(r"(?<!\bself)(?<!ElasticStrategy)\._[a-z]")
    users = [
        path.name for path in Path(lightning.__file__).parent.glob("*.py") if private.search(path.read_text())
    ]
    assert users == ["internals.py"]
