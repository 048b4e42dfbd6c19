"""`python continued.py KIND` trains with a Loop, sharded or not, the Trainer or Lightning, and saves weights.

Its `params` are the budget, `fails_in`, an epoch in which it raises, and what each kind reads besides.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import mse_loss

import shoal
from shoal.trainers import Loop, job_params

params = job_params()
if params.get("seeded", True):
    torch.manual_seed(0)
data = [{"x": x, "labels": x[:2] * x[2:]} for x in torch.randn(40, 4)]
budget = {name: params[name] for name in ("epochs", "steps") if name in params}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        width = params.get("width", 8)
        self.frozen = nn.Linear(4, params.get("base", 4)).requires_grad_(False)
        self.layers = nn.Sequential(nn.LazyLinear(width), nn.Dropout(0.2), nn.Linear(width, 2))
        self.layers(self.frozen(torch.zeros(1, 4)))

    def forward(self, x, labels):
        return {"loss": mse_loss(self.layers(self.frozen(x)), labels)}


def fail_if_due(epoch):
    if epoch == params.get("fails_in"):
        raise NameError("a typo")


def loop():
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.8)
    loop = Loop(model, optimizer, data, batch_size=8, lr_scheduler=schedule, **budget)
    seen = loop.register("seen", {"epochs": 0})
    for epoch in loop.epochs():
        for batch in loop.batches():
            fail_if_due(epoch)
            loop.step(model(**batch)["loss"])
        seen["epochs"] += 1
        loop.report(count=seen["epochs"], flat=1)
        Path("out").mkdir(exist_ok=True)
        Path(f"out/epoch-{epoch}").touch()


def sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    loop()
    return {name: shard.full_tensor() for name, shard in model.state_dict().items()}


def trainer():
    import transformers

    from shoal.trainers.huggingface import elastic

    class Counting(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            fail_if_due(state.global_step // 5)

        def on_epoch_end(self, args, state, control, **_):
            shoal.report(count=state.global_step / 5)

        def on_step_end(self, args, state, control, optimizer, **_):
            shoal.report(rate=optimizer.param_groups[0]["lr"])

    options = {"num_train_epochs": budget["epochs"], "learning_rate": 0.05, "save_strategy": "no"}
    args = transformers.TrainingArguments("out", use_cpu=True, disable_tqdm=True, **options)
    elastic(transformers.Trainer)(model, args, train_dataset=data, callbacks=[Counting()]).train()


def lightning():
    import lightning

    from shoal.trainers.lightning import ElasticStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            fail_if_due(self.current_epoch)
            return self.model(**batch)["loss"]

        def on_train_epoch_end(self):
            shoal.report(count=self.current_epoch + 1)
            self.trainer.should_stop |= self.current_epoch == params.get("stops_after")

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(model.layers.parameters(), lr=0.05)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]

    limits = {f"max_{name}": value for name, value in budget.items()}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [lightning.Callback()] if params.get("one_more_callback") else []
    trainer = lightning.Trainer(strategy=ElasticStrategy(), callbacks=callbacks, **quiet, **limits)
    trainer.fit(Module(), torch.utils.data.DataLoader(data, 8, shuffle=True))


model = Net()
torch.save(globals()[sys.argv[1]]() or model.state_dict(), "output/weights.pt")
