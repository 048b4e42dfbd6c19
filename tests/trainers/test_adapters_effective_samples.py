"""The adapters with a budget in effective samples, against the stock trainers at the script's batch."""

from dataclasses import replace
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from shoal.trainers.lightning import ElasticStrategy
from tests.support import hugging_face as hf
from tests.support.forked_job import ForkedJob, preload, run_alone
from tests.support.gate import Gate
from tests.support.noisy_gradients import noisy_gradients

pytestmark = pytest.mark.slow
preload("lightning", "shoal.trainers.lightning")

SPEC = {"sync": {}, "adaptive_batch": {"max": 48, "effective_samples": True}}


def run_at_a_larger_batch(job):
    job.desired = replace(job.desired, batch_size=48)
    job.status()
    job.add(2)
    status = job.finish()
    assert status.outcome == "succeeded", status.error
    assert status.training.raw_samples > status.training.total_samples
    assert not job.of_kind("warning") + job.of_kind("differed")


class Drift(nn.Module):
    """How far its weights have moved says how much was learnt."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(200))

    def forward(self, input_ids, labels=None):
        return {"loss": (input_ids.float() @ self.weight).mean()}


class OnNoisyGradients(hf.Trainer):
    def __init__(self, **options):
        data = [{"input_ids": row, "labels": 0} for row in noisy_gradients(1003)]
        super().__init__(**options | {"train_dataset": data, "eval_dataset": data[:8], "data_collator": None})


@pytest.mark.parametrize(
    "script",
    [
        hf.Script(samples=403, stream=True, arguments={"max_steps": 100}),
        hf.Script(Drift, OnNoisyGradients, {"max_grad_norm": 0}),
    ],
    ids=["language model on a stream", "own loss"],
)
def test_a_trainer_counts_schedules_and_evaluates_by_effective_steps(tmp_path, script):
    script = script.with_arguments(eval_strategy="steps", eval_steps=25)
    with hf.TrainerJob(tmp_path, script, Gate(), **SPEC) as job:
        run_at_a_larger_batch(job)
    found, expected = job.results()[0], script.stock(tmp_path)
    assert [step for step, _ in found["events"]] == [step for step, _ in expected["events"]]
    assert hf.logged(found, "learning_rate") == hf.logged(expected, "learning_rate")
    assert found["evaluated"].keys() == expected["evaluated"].keys()
    last = [list(hf.logged(result, "eval_loss").values())[-1] for result in (found, expected)]
    assert last[0] == pytest.approx(last[1], rel=0.05)


class Drifting(L.LightningModule):
    def __init__(self, by_hand):
        super().__init__()
        self.drift, self.by_hand, self.epoch_ends = Drift(), by_hand, []

    def training_step(self, batch, _):
        return self.drift(batch)["loss"]

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        if self.by_hand:  # The warm-up of Lightning's own guide.
            optimizer.param_groups[0]["lr"] = 0.01 * min(1, (self.trainer.global_step + 1) / 300)

    def on_train_epoch_end(self):
        self.epoch_ends.append(self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01)
        if self.by_hand:
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, steps, cycle_momentum=False)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def fit(by_hand, elastic=True):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    strategy = ElasticStrategy() if elastic else "auto"
    trainer = L.Trainer(
        strategy=strategy, accelerator="cpu", max_epochs=4, accumulate_grad_batches=2, **quiet
    )
    trainer.fit(model := Drifting(by_hand), DataLoader(noisy_gradients(1003), batch_size=4, shuffle=True))
    (output := Path("output")).mkdir(exist_ok=True)
    torch.save((model.drift.weight.mean().item(), model.epoch_ends), output / "result.pt")


@pytest.mark.parametrize("by_hand", [False, True], ids=["scheduler", "rate set by hand"])
def test_lightning_moves_as_far_in_as_many_steps(tmp_path, by_hand):
    with ForkedJob(tmp_path, fit, by_hand, **SPEC) as job:
        run_at_a_larger_batch(job)
    moved, epoch_ends = run_alone(tmp_path / "stock", fit, by_hand, False)
    assert job.result() == (pytest.approx(moved, rel=0.05), epoch_ends)
