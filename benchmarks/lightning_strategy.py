"""The throughput of `ElasticStrategy` as a job's only worker, against stock Lightning in the same run."""

import logging
import os
import tempfile
import time
import warnings
from argparse import ArgumentParser
from statistics import median

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness import note, print_table
from benchmarks.one_worker import as_worker, in_process
from shoal.protocol.worker_settings import read_worker_settings
from shoal.trainers.lightning import ElasticStrategy

VOCABULARY = 1000
SIZES = {
    # The model's width and layers, the batch's sequences and their length, and an epoch's steps.
    "cpu": (128, 2, 32, 64, 25),
    "cuda": (768, 6, 64, 512, 50),
}
EPOCHS = 4


class Transformer(L.LightningModule):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, dropout=0, batch_first=True)
        self.layers = nn.Sequential(
            nn.Embedding(VOCABULARY, width),
            nn.TransformerEncoder(layer, layers),
            nn.Linear(width, VOCABULARY),
        )
        self.epoch_starts: list[float] = []

    def on_train_epoch_start(self) -> None:
        self.epoch_starts.append(time.perf_counter())  # Validation has just waited for the GPU.

    def training_step(self, batch: list[Tensor]) -> Tensor:
        self.log("train_loss", loss := self._loss(batch[0]))
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", self._loss(batch[0]))

    def configure_optimizers(
        self,
    ) -> tuple[list[torch.optim.Optimizer], list[torch.optim.lr_scheduler.LRScheduler]]:
        optimizer = torch.optim.AdamW(self.parameters(), 1e-4)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    def _loss(self, tokens: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.layers(tokens).flatten(0, 1), tokens.flatten())


def device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU, 1 thread"


def step_seconds(elastic: bool) -> list[float]:
    """For each epoch but the last, and the first, which warms up. Validating and saving count."""
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    L.seed_everything(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    width, layers, batch_size, length, steps = SIZES[device]
    training, validation = (
        DataLoader(
            TensorDataset(torch.randint(VOCABULARY, (batches * batch_size, length))), batch_size, shuffle
        )
        for batches, shuffle in [(steps, True), (2, False)]
    )
    with tempfile.TemporaryDirectory() as scratch:
        settings = read_worker_settings()
        os.chdir(settings.output_dir.parent if settings else scratch)
        trainer = L.Trainer(
            strategy=ElasticStrategy() if elastic else "auto",
            accelerator=device,
            devices=1,
            precision="bf16-mixed" if device == "cuda" else "32-true",
            max_steps=(EPOCHS - 1) * steps + 1,
            gradient_clip_val=1,
            callbacks=[EarlyStopping("val_loss", patience=EPOCHS), ModelCheckpoint(monitor="val_loss")],
            logger=CSVLogger("."),
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model := Transformer(width, layers), training, validation)
    return [
        (end - start) / steps
        for start, end in zip(model.epoch_starts[1:], model.epoch_starts[2:], strict=False)
    ]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=4)
    contenders = {
        "stock Lightning": lambda: in_process(step_seconds, False),
        "ElasticStrategy, default sync": lambda: as_worker(step_seconds, True),
        "ElasticStrategy, exact": lambda: as_worker(step_seconds, True, sync={}),
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for repeat in range(parser.parse_args().repeats):  # In turns, so that a slow spell hits all alike.
        note(f"repeat {repeat + 1}")
        for name, run in contenders.items():
            seconds[name] += run()
    stock = median(seconds["stock Lightning"])
    rows = [[in_process(device_name), "median step", "range over epochs", "throughput against stock"]]
    for name, times in seconds.items():
        spread = f"{min(times) * 1e3:.1f} to {max(times) * 1e3:.1f} ms"
        rows.append([name, f"{median(times) * 1e3:.1f} ms", spread, f"{stock / median(times):.1%}"])
    print_table(rows)


if __name__ == "__main__":
    main()
