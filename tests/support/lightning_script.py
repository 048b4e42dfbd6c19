"""A Lightning script as researchers write them, with switches for their habits."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

import lightning as L
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from shoal.trainers.lightning import ElasticStrategy
from tests.support.forked_job import forking, preload
from tests.support.gate import end_stint

preload(__name__)
SAMPLES = 100


@dataclass
class Script:
    batch_size: int = 8
    schedule: str = "epoch"
    habits: set = field(default_factory=set)
    trainer: dict = field(default_factory=dict)
    checkpoint: dict = field(default_factory=dict)
    loader: dict = field(default_factory=dict)
    patience: int = 2
    ckpt_path: str | None = None


class StepGate:
    """Holds the workers at a `global_step`, in their batches or in the hook named."""

    def __init__(self, step=1e9, hook="training_step"):
        self._step, self._reached, self._hook = forking.RawValue("d", step), forking.RawValue("d", -1), hook

    def __deepcopy__(self, _):
        return self

    def wait(self, trainer, hook):
        if hook == self._hook and trainer.global_step >= self._step.value:
            end_stint()
        while hook == self._hook and trainer.global_step >= (step := self._step.value):
            self._reached.value = step
            time.sleep(0.001)

    def move_to(self, step=1e9):
        self._step.value = step

    @property
    def step(self):
        return self._step.value

    @property
    def reached(self):
        return self._reached.value == self._step.value


def samples(count, seed):
    """A third of the labels are noise, so that the validation loss soon stops falling."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 6, generator=generator)
    labels = inputs[:, :3].argmax(1)
    labels[::3] = torch.randint(3, labels[::3].shape, generator=generator)
    return TensorDataset(inputs, labels)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(samples(SAMPLES, 0))


class Data(L.LightningDataModule):
    def __init__(self, script):
        super().__init__()
        self.script = script

    def setup(self, stage):
        self.training, self.held_out = samples(SAMPLES, 0), samples(30, 1)

    def train_dataloader(self):
        script = self.script
        if "stream" in script.habits:
            return DataLoader(Stream(), batch_size=script.batch_size)
        if "batch sampler" in script.habits:
            return DataLoader(self.training, batch_sampler=[range(n * n, (n + 1) ** 2) for n in range(1, 10)])
        return DataLoader(self.training, batch_size=script.batch_size, shuffle=True, **script.loader)

    def val_dataloader(self):
        return DataLoader(self.held_out, batch_size=16)

    test_dataloader = val_dataloader


class Classifier(L.LightningModule):
    def __init__(self, schedule="epoch", habits=(), gates=()):
        super().__init__()
        self.save_hyperparameters("schedule")
        self.body, self.head = nn.Linear(6, 32), nn.Linear(32, 3)
        self.accuracy = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
        self.habits, self.gates = habits, gates
        self.batches_seen = self.steps_seen = self.epochs_seen = 0
        self.body.requires_grad_("thaws" not in habits)

    def forward(self, inputs):
        return self.head(self.body(inputs).relu())

    def wait(self, hook):
        for gate in self.gates:
            gate.wait(self.trainer, hook)

    def on_train_epoch_start(self):
        if "thaws" in self.habits and self.current_epoch == 1:
            self.body.requires_grad_(True)
            self.trainer.optimizers[0].add_param_group({"params": self.body.parameters(), "lr": 0.01})

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if "skips" in self.habits and (self.current_epoch, batch_idx) == (1, 4) else None

    def training_step(self, batch, batch_idx):
        self.wait("training_step")
        inputs, labels = batch
        if "no loss" in self.habits and batch_idx == 3:
            return None
        reduction = "sum" if "sums" in self.habits else "mean"
        loss = nn.functional.cross_entropy(outputs := self(inputs), labels, reduction=reduction)
        self.accuracy.update(outputs, labels)
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        self.log("train_f1", self.accuracy, on_step=False, on_epoch=True)
        if "counts" in self.habits:  # Each of these must be the job's, or the weights differ.
            counts = self.global_step + self.current_epoch + batch_idx + self.steps_seen + self.epochs_seen
            loss = loss * (1 + counts / 500)
        return loss

    def on_after_backward(self):
        if "counts" in self.habits and self.head.bias.grad is not None:
            self.head.bias.grad[0] = 0

    def on_before_optimizer_step(self, _):
        self.steps_seen += 1

    def on_train_batch_end(self, *_):
        self.batches_seen += 1

    def on_train_epoch_end(self):
        self.wait("on_train_epoch_end")
        self.epochs_seen += 1  # No checkpoint holds this one.

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = self.batches_seen, self.steps_seen

    def on_load_checkpoint(self, checkpoint):
        self.batches_seen, self.steps_seen = checkpoint["seen"]

    def validation_step(self, batch, _):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def test_step(self, batch):
        self.log("test_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=0.01)
        match self.hparams.schedule:
            case "epoch":
                schedule = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.95)}
            case "one cycle":
                steps = self.trainer.estimated_stepping_batches
                schedule = {"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.05, steps), "interval": "step"}
            case "plateau":
                plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.05)
                schedule = {"scheduler": plateau, "monitor": "val_loss"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}


class Shrinks(L.Callback):
    """It keeps a count, and has no `state_dict`."""

    def __init__(self):
        self.epochs = 0

    def on_train_epoch_end(self, _, module):
        self.epochs += 1
        module.head.bias.data.mul_(1 - 0.01 * self.epochs)


def trainer_for(script, *callbacks, elastic):
    callbacks = [
        *callbacks,
        EarlyStopping("val_loss", patience=script.patience),
        ModelCheckpoint(**{"monitor": "val_loss", "save_top_k": 2, "save_last": True} | script.checkpoint),
    ]
    if "counts" in script.habits:
        callbacks.append(Shrinks())
    if "average" in script.habits:
        callbacks.append(WeightAveraging(avg_fn=swa_utils.get_ema_avg_fn(0.8)))
    options = {"max_epochs": 3, "precision": "64-true", "accelerator": "cpu", "devices": 1}
    options |= {"log_every_n_steps": 2, "enable_model_summary": False, "logger": CSVLogger(".")}
    options |= {"enable_progress_bar": "progress bar" in script.habits}
    if "float16" in script.habits:  # Left to itself, Lightning takes bfloat16 on a CPU.
        options |= {"precision": None, "plugins": MixedPrecision("16-mixed", "cpu")}
    strategy = ElasticStrategy(whole_batches="sums" in script.habits) if elastic else "auto"
    return L.Trainer(strategy=strategy, callbacks=callbacks, **options | script.trainer)


def train(script, gates=(), elastic=True):
    """Leaves its result in ./output, whatever the rank, as a script for one device would."""
    L.seed_everything(0)
    model, trainer = Classifier(script.schedule, script.habits, gates), trainer_for(script, elastic=elastic)
    trainer.fit(model, datamodule=(data := Data(script)), ckpt_path=script.ckpt_path)
    best = trainer.checkpoint_callback.best_model_path
    result = {
        "weights": {name: one.clone() for name, one in model.state_dict().items()},
        "counts": [trainer.global_step, trainer.current_epoch, model.batches_seen],
        "rate": trainer.optimizers[0].param_groups[0]["lr"],
        "best weights": Classifier.load_from_checkpoint(best, map_location="cpu").state_dict(),
        "test": trainer.test(datamodule=data, ckpt_path="best", verbose=False),
    }
    Path("output").mkdir(exist_ok=True)
    torch.save({"result": result, "best": os.path.relpath(best), "process": os.getpid()}, "output/result.pt")
