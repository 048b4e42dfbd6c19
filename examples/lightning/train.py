"""A Lightning script, made elastic by the two marked lines. With no server, `python train.py` runs it too."""

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset, random_split

from shoal.trainers.lightning import ElasticStrategy  # 1


class Classifier(L.LightningModule):
    def __init__(self, lr=3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch):
        pixels, digits = batch
        loss = cross_entropy(self.layers(pixels), digits)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        pixels, digits = batch
        logits = self.layers(pixels)
        self.log("val_loss", cross_entropy(logits, digits))
        self.log("val_accuracy", (logits.argmax(dim=1) == digits).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, step_size=10, gamma=0.5)]


L.seed_everything(0)
pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
training, held_out = random_split(TensorDataset(pixels.float() / 16, digits), [0.8, 0.2])
validation = DataLoader(held_out, batch_size=256)

trainer = L.Trainer(
    strategy=ElasticStrategy(),  # 2
    max_epochs=40,
    callbacks=[EarlyStopping("val_loss", min_delta=0.005), ModelCheckpoint(monitor="val_loss")],
    enable_progress_bar=False,
    log_every_n_steps=10,
)
trainer.fit(Classifier(), DataLoader(training, batch_size=64, shuffle=True), validation)
trainer.validate(dataloaders=validation, ckpt_path="best")
