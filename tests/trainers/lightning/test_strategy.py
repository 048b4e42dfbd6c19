"""What the strategy refuses, and how it meets the rest of a script."""

import itertools
import json
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.cli import SaveConfigCallback
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from shoal import reporting
from shoal.spec import FIXED_SIZE_ADVICE
from shoal.trainers.engine.session import Session
from shoal.trainers.lightning import ElasticStrategy
from shoal.trainers.lightning.curves import Curves
from shoal.trainers.lightning.internals import LoopParts
from shoal.trainers.lightning.shared_state import SharedState
from tests.support.forked_job import run_forked
from tests.support.lightning_script import Classifier, samples

pytestmark = pytest.mark.slow


def loader():
    return DataLoader(samples(16, 0), batch_size=8)


def fit(model=None, data=None, ckpt_path=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(strategy=ElasticStrategy(), accelerator="cpu", **{"max_epochs": 1} | quiet | options)
    trainer.fit(model or Classifier(), loader() if data is None else data, ckpt_path=ckpt_path)
    return trainer


class Manual(Classifier):
    automatic_optimization = False


class TakesIterator(Classifier):
    def training_step(self, dataloader_iter):
        pass


class WithLbfgs(Classifier):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


class LooksTwice(Classifier):
    def optimizer_step(self, epoch, index, optimizer, closure):
        closure()
        optimizer.step(closure)


class Flips(DataLoader):
    def __iter__(self):
        return ((-inputs, labels) for inputs, labels in super().__iter__())


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.cycle(samples(16, 0))


REFUSED = {
    "automatic_optimization": lambda: fit(Manual()),
    "dataloader_iter": lambda: fit(TakesIterator()),
    "LBFGS": lambda: fit(WithLbfgs()),
    "more than once": lambda: fit(LooksTwice()),
    "several DataLoaders": lambda: fit(data={"a": loader(), "b": loader()}),
    "one DataLoader": lambda: fit(data=iter(loader())),
    "Flips has an __iter__": lambda: fit(data=Flips(samples(16, 0), 8)),
    "reload_dataloaders_every_n_epochs": lambda: fit(reload_dataloaders_every_n_epochs=1),
    "val_check_interval": lambda: fit(val_check_interval=timedelta(minutes=1)),
    "sync_batchnorm": lambda: fit(sync_batchnorm=True),
    "GradientAccumulationScheduler": lambda: fit(callbacks=callbacks.GradientAccumulationScheduler({0: 2})),
    "StochasticWeightAveraging": lambda: fit(callbacks=callbacks.StochasticWeightAveraging(0.1)),
    "ckpt_path": lambda: fit(
        data=DataLoader(Endless(), 8), ckpt_path=fit().checkpoint_callback.best_model_path, max_epochs=2
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_resize_is_refused_with_the_way_to_a_fixed_size(cause):
    with pytest.raises(TypeError, match=cause) as refusal:
        REFUSED[cause]()
    assert f"leave ElasticStrategy out, and {FIXED_SIZE_ADVICE}" in str(refusal.value)


def test_an_old_lightning_is_refused(monkeypatch):
    monkeypatch.setattr(L.pytorch, "__version__", "2.5.1.post0")
    with pytest.raises(TypeError, match=r"needs Lightning 2\.6 or later"):
        ElasticStrategy()


def fit_twice():
    fit(), fit()


def test_a_second_fit_is_refused_only_in_a_job(tmp_path):
    fit_twice()
    job = run_forked(tmp_path, fit_twice, blocks=(1,), retries=0)
    assert "calls fit a second time" in job.last.error


@pytest.mark.parametrize(
    ("loss_of", "summed"),
    [
        (lambda outputs: outputs.square().sum(), True),
        (
            lambda outputs: nn.functional.mse_loss(outputs, outputs * 0, reduction="sum") + outputs.mean(),
            True,
        ),
        (lambda outputs: outputs.square().sum() / len(outputs), False),
        (lambda outputs: outputs.square().sum(dim=1).mean(), False),
    ],
)
def test_a_loss_that_is_a_sum_over_the_batch_is_refused(loss_of, summed):
    model = Classifier()
    model.training_step = lambda batch: loss_of(model(batch[0]))
    if summed:
        with pytest.raises(ValueError, match="whole_batches=True"):
            fit(model)
    else:
        assert fit(model).global_step == 2


def test_a_hook_that_changes_what_loader_processes_have_copied_gets_a_warning(monkeypatch):
    monkeypatch.setattr(Session, "warn", lambda _, text: warnings.append(text))
    warnings, model = [], Classifier()
    model.on_train_epoch_start = lambda: setattr(model.trainer.train_dataloader.dataset, "crop", 2)
    fit(model, DataLoader(samples(16, 0), 8, shuffle=True))
    assert not warnings
    fit(model, DataLoader(samples(16, 0), 8, shuffle=True, num_workers=1))
    assert warnings == [
        "A hook has changed the training loader's dataset.crop. "
        "Loader processes start only once, and do not see that. Set num_workers=0."
    ]


def validate_after_fit():
    trainer, model = L.Trainer(strategy=ElasticStrategy(), accelerator="cpu", max_epochs=1), Classifier()
    trainer.fit(model, loader(), loader())
    for seed in (1, 2):
        trainer.validate(model, DataLoader(samples(16, seed), 8))


def test_an_evaluation_after_fit_is_not_mixed_into_its_curves(tmp_path):
    job = run_forked(tmp_path, validate_after_fit, blocks=(1,))
    points = [point for name in ("val_loss", "val_loss_2", "val_loss_3") for point in job.curve(name)]
    assert len(points) == len(set(points)) == 3


def test_an_evaluation_before_fit_is_at_step_0(monkeypatch):
    monkeypatch.setenv(reporting.VARIABLE, "reports")
    monkeypatch.setattr(reporting, "_sessions", {})
    monkeypatch.setattr(ElasticStrategy, "_curves", Curves())
    L.Trainer(strategy=ElasticStrategy(), accelerator="cpu").validate(Classifier(), loader())
    report = json.loads(Path("reports").read_text())
    assert (report["step"], list(report["values"])) == (0, ["val_loss"])


def fit_with_config():
    # LightningCLI needs jsonargparse only for its parser.
    parser = SimpleNamespace(save=lambda config, path, **_: Path(path).write_text(config))
    Path("config.yaml").write_text("from before the pause")
    fit(callbacks=SaveConfigCallback(parser, "lr: 0.1"))


def test_a_job_may_find_the_config_that_lightning_cli_wrote_at_an_earlier_start(tmp_path):
    job = run_forked(tmp_path, fit_with_config, blocks=(1,), retries=0)
    assert job.last.outcome == "succeeded", job.last.error


def test_limit_train_batches_cuts_an_endless_stream_into_epochs():
    trainer = fit(
        data=DataLoader(Endless(), 4), limit_train_batches=6, accumulate_grad_batches=2, max_epochs=3
    )
    assert (trainer.global_step, trainer.current_epoch) == (9, 3)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.01 * 0.95**3)


def test_taking_the_leaders_state_does_not_count_max_time_twice(monkeypatch):
    trainer = fit(callbacks=(timer := callbacks.Timer(timedelta(hours=1))))
    monkeypatch.setattr(time, "monotonic", lambda: timer.start_time() + 100)
    timer.on_train_end(trainer, None)
    now = time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: now)
    state = SharedState(trainer, LoopParts(trainer), session=None)
    state.load_state_dict(state.state_dict())
    assert timer.time_elapsed() == pytest.approx(100)


OLD_PACKAGE = """
import sys, pytorch_lightning as pl, torch
from shoal.trainers.engine.session import Session
from shoal.trainers.lightning import ElasticStrategy

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
    def training_step(self, batch):
        return (self.weight * batch).mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.25)

trainer = pl.Trainer(strategy=ElasticStrategy(), max_epochs=1, accelerator="cpu", logger=False)
trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.ones(4), 2))
assert model.weight == 0.5 and "lightning" not in sys.modules
"""


def test_a_script_may_import_pytorch_lightning():
    subprocess.run([sys.executable, "-c", OLD_PACKAGE], check=True)


def test_the_other_packages_trainer_says_which_to_import_first():
    import pytorch_lightning

    with pytest.raises(ValueError, match="import that package first"):
        pytorch_lightning.Trainer(strategy=ElasticStrategy())
