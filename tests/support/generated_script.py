"""Small training scripts, composed by a seed from the habits of real ones."""

import copy
import random
import signal
import sys
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from shoal.trainers import LAMB, Gather, Loop, Mean, Sum, frameworks
from tests.support.generated_data import ORDERS, Data, ordered

OPTIMIZERS = {
    "sgd": lambda groups: optim.SGD(groups, lr=0.05),
    "nesterov": lambda groups: optim.SGD(groups, lr=0.02, momentum=0.9, nesterov=True),
    "adagrad": lambda groups: optim.Adagrad(groups, lr=0.05, eps=1e-4),
    "adamw": lambda groups: optim.AdamW(groups, lr=0.01, eps=1e-4, amsgrad=True),
    "fused": lambda groups: optim.AdamW(groups, lr=0.01, eps=1e-4, fused=True),
    "rmsprop": lambda groups: optim.RMSprop(groups, lr=0.005, eps=1e-4, momentum=0.5, centered=True),
    "lamb": lambda groups: LAMB(groups, lr=0.01, eps=1e-4),
}
TAKE_SPARSE = ["sgd", "nesterov", "adagrad"]
PER_STEP = {
    "constant": lambda one: schedulers.LambdaLR(one, lambda _: 1),
    "one cycle": lambda one: schedulers.OneCycleLR(one, 0.03, total_steps=60, cycle_momentum=False),
    "numpy": lambda one: schedulers.LambdaLR(one, lambda step: np.cos(step / 50)),
    "sequential": lambda one: schedulers.SequentialLR(
        one, [schedulers.LinearLR(one, 0.1, total_iters=4), schedulers.CosineAnnealingLR(one, 30)], [4]
    ),
}
BY_HAND = ["per epoch", "plateau", "halved by hand", "from a count", "from global_step", "stepped by hand"]
SCHEDULES = [*PER_STEP, *BY_HAND, None, "function", "timm"]
BY_SIZE = {"dropout", "batch norm", "augmentation"}
"""With these, the result rightly depends on how batches are split."""
HABITS = {
    "dropout": 0.12,
    "batch norm": 0.12,
    "augmentation": 0.1,
    "loader process": 0.08,
    "tied": 0.3,
    "sparse": 0.2,
    "channels last": 0.3,
    "thaw": 0.2,
    "thaw within an epoch": 0.1,
    "added group": 0.15,
    "loose parameter": 0.2,
    "unused at times": 0.2,
    "annealed": 0.2,
    "zero_grad": 0.4,
    "clip": 0.3,
    "overflow": 0.15,
    "average": 0.3,
    "average each step": 0.2,
    "history": 0.4,
    "leader's best": 0.3,
    "log file": 0.4,
    "own handler": 0.3,
    "registers its scheduler": 0.5,
    "break batches": 0.15,
    "weighted loss": 0.35,
    "critic": 0.3,
    "critic now and then": 0.1,
    "two optimisers": 0.1,
    "fp16": 0.15,
    "average in a hook": 0.35,
    "average as the model": 0.15,
    "frozen base": 0.15,
    "drop_last": 0.25,
    "torchmetrics": 0.12,
    "critic last": 0.15,
}


@dataclass(frozen=True)
class Script:
    size: int
    batch_size: int
    micro_batch: int | None
    budget: dict
    optimizer: str
    schedule: str | None
    habits: frozenset
    ending: str | None
    order: str

    @classmethod
    def draw(cls, rng, number):
        habits = {habit for habit, chance in HABITS.items() if rng.random() < chance}
        habits |= {"average"} if "average each step" in habits else set()
        habits |= {"average in a hook"} if "average as the model" in habits else set()
        habits |= {"critic"} if habits & {"critic now and then", "critic last"} else set()
        batch_size = rng.randint(8, 12)
        size = batch_size * rng.randint(2, 4) + rng.choice([0, 2, 3, 5] + [1] * ("batch norm" not in habits))
        schedule, micro_batch = SCHEDULES[number % len(SCHEDULES)], rng.choice([None, None, 3, 5])
        if habits & {"break batches", "thaw within an epoch"}:  # The script's only count of the job's steps.
            schedule = rng.choice(list(PER_STEP))
            habits -= {"added group"}
        elif schedule in PER_STEP or schedule == "timm":
            habits -= {"added group"}  # These schedulers cannot take a new group.
        if schedule in ("from a count", "stepped by hand") or "average each step" in habits:
            micro_batch = None  # These take each batch for a step.
        in_steps = rng.random() < 0.25 and size % batch_size == 0
        budget = {"steps": rng.randint(7, 12)} if in_steps else {"epochs": rng.randint(3, 4)}
        if rng.random() < 0.25:
            budget = {"steps": rng.randint(9, 14), "steps_per_epoch": rng.randint(3, 4)}
        optimizer = rng.choice(TAKE_SPARSE if "sparse" in habits else list(OPTIMIZERS))
        if optimizer == "adagrad":
            habits -= {"added group"}  # It makes all of its state at the start.
        ending = rng.choice([None, None, None, "break", "stop"])
        order = rng.choice(ORDERS)
        if order == "shards":
            habits -= {"augmentation"}  # A shard's samples must be the same each time.
        return cls(
            size, batch_size, micro_batch, budget, optimizer, schedule, frozenset(habits), ending, order
        )

    @property
    def samples(self):
        return self.budget.get("steps", 0) * self.batch_size or self.budget["epochs"] * self.size


class Network(nn.Module):
    def __init__(self, habits):
        super().__init__()
        self.pixels = nn.Conv2d(2, 3, 2)
        self.words = nn.Embedding(9, 12, sparse="sparse" in habits)
        self.norm = nn.BatchNorm1d(12) if "batch norm" in habits else nn.Identity()
        self.dropout = nn.Dropout(0.3 * ("dropout" in habits))
        self.first, self.second, self.expert = nn.Linear(12, 12), nn.Linear(12, 12), nn.Linear(12, 12)
        self.head = nn.Linear(12, 2)
        self.base = nn.Embedding(12_000 if "frozen base" in habits else 9, 12).requires_grad_(False)
        self.critic = nn.Linear(2, 1).requires_grad_(bool(habits & {"critic", "two optimisers"}))
        self.temperature = 1.0
        self._routes = "unused at times" in habits
        if "tied" in habits:
            self.second.weight = self.first.weight

    def forward(self, images, words):
        hidden = self.dropout(
            self.norm(self.pixels(images).flatten(1) + self.words(words) + self.base(words))
        )
        hidden = self.second(self.first(hidden).tanh())
        if self._routes and (routed := words == 0).any():
            hidden = hidden + routed[:, None] * self.expert(hidden)
        return self.head(hidden.tanh()) / self.temperature


def schedule_for(name, optimizer):
    if name == "timm":
        from timm.scheduler import CosineLRScheduler  # It takes seconds.

        return CosineLRScheduler(optimizer, 12, lr_min=0.001, warmup_t=3, t_in_epochs=False)
    if name == "function":
        return lambda step: 0.03 / (1 + step % 5)
    return PER_STEP[name](optimizer) if name in PER_STEP else None


def train(script, gate, results):
    """Each worker that gets to the end writes what it has to `results`, and the leader to its output too."""
    has = script.habits.__contains__
    torch.manual_seed(0)
    data, held_out = Data(script.size, has("augmentation")), Data(7, augmented=False)
    device = frameworks.device()
    model = Network(script.habits).double().to(device)
    if has("channels last"):
        model.to(memory_format=torch.channels_last)
    scale = nn.Parameter(torch.ones((), dtype=torch.float64))
    late = list(model.pixels.parameters())
    apart = [*model.critic.parameters(), model.base.weight, *(late if has("added group") else [])]
    groups = [{"params": [p for p in model.parameters() if id(p) not in map(id, apart)]}]
    if has("loose parameter"):
        groups.append({"params": [scale]})
    if has("thaw") or has("thaw within an epoch") or has("added group"):
        model.pixels.requires_grad_(False)
    optimizer = OPTIMIZERS[script.optimizer](groups)
    first_group = optimizer.param_groups[0]
    schedule = schedule_for(script.schedule, optimizer)
    counting = script.schedule in PER_STEP and schedule
    second = optim.Adam(model.critic.parameters(), 0.02, eps=1e-4)
    if has("own handler"):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    loop = Loop(
        model,
        [optimizer, second] if has("critic") or has("two optimisers") else optimizer,
        **ordered(data, script.order, script.batch_size, has("drop_last")),
        fp16=has("fp16"),  # Autocast leaves float64 alone, so this adds only the loss scale.
        lr_scheduler=schedule,
        micro_batch=script.micro_batch,
        loader_workers=int(has("loader process")),
        max_grad_norm=0.5 if has("clip") else None,
        **script.budget,
    )
    if script.schedule in ("per epoch", "stepped by hand"):
        decay = schedulers.MultiStepLR(optimizer, [1, 2, 5], 0.5)
        if has("registers its scheduler"):
            loop.register("decay", decay)
    if script.schedule == "plateau":
        plateau = loop.register("plateau", schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.2))
    count = loop.register("count", {"steps": 0}) if script.schedule == "from a count" else {"steps": 0}
    best = {"error": np.float64("inf"), "weights": model.state_dict()}
    history = {"errors": [], "recent": deque(maxlen=2), "by epoch": defaultdict(lambda: defaultdict(list))}
    errors, average = history["errors"], {name: p.detach().clone() for name, p in model.named_parameters()}
    averaged = list(average.values())
    for name, target in (("leader's best", best), ("history", history), ("average", average)):
        if has(name):
            loop.register(name, target)

    if has("average in a hook"):
        smooth = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7))
        loop.register("smooth", smooth, as_model=has("average as the model"))
        loop.after_step(lambda: smooth.update_parameters(model))
    if has("torchmetrics"):
        from torchmetrics.classification import BinaryF1Score  # It takes seconds.

        metric = BinaryF1Score().to(device)

    def outputs_of(batch):
        return model(*batch[:2]) * (scale if has("loose parameter") else 1)

    def weights_of(batch):
        """As with tokens, many samples have none."""
        return (batch[3] % 4 // 2 * batch[3] if has("weighted loss") else torch.ones_like(batch[3])).double()

    def mean_of(losses, batch):
        weights = weights_of(batch)
        return (losses.mean(dim=1) * weights).sum() / weights.sum(), weights.sum()

    def step(losses, batch, **options):
        loss, weight = mean_of(losses, batch)
        loop.step(loss, weight=weight if has("weighted loss") else None, **options)

    def train_on(batch, epoch):
        outputs, targets = outputs_of(batch), batch[2]
        losses = (outputs - targets).square()
        if has("overflow") and epoch == 1 and 3 in batch[3]:
            losses = losses * float("inf")
        if not has("critic"):
            step(losses + has("two optimisers") * model.critic(outputs).square(), batch)
            return
        if has("critic last"):
            step(losses + model.critic(outputs).square(), batch, optimizer=optimizer)
        if not has("critic now and then") or loop.global_step % 3 == 1:
            step(
                (model.critic(outputs.detach()) - model.critic(targets) - 1).square(), batch, optimizer=second
            )
        if not has("critic last"):
            step(losses + model.critic(outputs).square(), batch, optimizer=optimizer)

    def score(batch):
        outputs = outputs_of(batch)
        if has("torchmetrics"):
            metric.update(outputs > 0, batch[2] > 0)
        error = Mean(*mean_of((outputs - batch[2]).square(), batch))
        return {"error": error, "sum": Sum(outputs.sum(dim=0)), "outputs": Gather(outputs)}

    for epoch in loop.epochs():
        if epoch == 1:
            if has("thaw") or has("added group"):
                model.pixels.requires_grad_(True)
            if has("added group"):
                optimizer.add_param_group({"params": late, "lr": 0.003})
        if epoch and script.schedule == "halved by hand":
            first_group["lr"] /= 2
        for batch in loop.batches():
            gate.wait(loop)
            if has("zero_grad"):
                optimizer.zero_grad()
            if script.schedule == "from a count":
                first_group["lr"] = 0.002 * (count["steps"] + 1)
            if script.schedule == "from global_step":
                first_group["lr"] = 0.002 * (loop.global_step % 4 + 1)
            before = counting and schedule.last_epoch
            train_on(batch, epoch)
            count["steps"] += 1
            if script.schedule == "stepped by hand":
                decay.step()
            if has("average each step"):
                torch._foreach_lerp_(averaged, [parameter.detach() for parameter in model.parameters()], 0.1)
            reached = schedule.last_epoch if counting and schedule.last_epoch != before else None
            if has("thaw within an epoch") and reached == 1:
                model.pixels.requires_grad_(True)
            if has("break batches") and reached in (1, 6):
                break
        scores = loop.evaluate(held_out, score, batch_size=2)
        if has("torchmetrics"):
            scores["f1"] = metric.compute()
            metric.reset()
        history["scores"], error = scores, scores["error"]
        loop.report(error=error)
        gate.wait(loop)
        if script.schedule == "per epoch":
            decay.step()
        if script.schedule == "plateau":
            plateau.step(error)
        if has("annealed"):
            model.temperature *= 1.1
        with torch.no_grad():
            torch._foreach_lerp_(averaged, list(model.parameters()), 0.5)
        errors.append(np.float64(error))
        history["recent"].append((epoch, np.full(2, error)))
        history["by epoch"][epoch]["errors"].append(error)
        history["seen"] = history.get("seen", Counter()) + Counter([epoch % 2])
        if loop.is_leader and error < best["error"]:
            best.update(error=error, weights=copy.deepcopy(model.state_dict()))
        if loop.is_leader and has("log file"):
            with (loop.output_dir / "epochs.txt").open("a") as log:
                print(epoch, file=log)
        if epoch == 1 and script.ending == "break":
            break
        if epoch == 1 and script.ending == "stop":
            loop.stop()

    result = {"weights": model.state_dict(), "scale": scale.detach(), "steps": loop.global_step}
    if has("average in a hook"):
        result["smooth"] = [smooth.n_averaged, smooth.module.state_dict()]
        assert smooth.n_averaged == loop.global_step
    if has("fp16"):
        result["loss scale"] = loop._session._trainer.stepper.loss_scale.factor
    if has("average"):
        result["average"] = averaged
    if has("history"):
        by_epoch = {epoch: dict(own) for epoch, own in history["by epoch"].items()}
        result["history"] = [
            errors,
            list(history["recent"]),
            by_epoch,
            dict(history["seen"]),
            history["scores"],
        ]
    results.mkdir(exist_ok=True)
    torch.save(result, draft := results / f"{random.SystemRandom().random()}.draft")
    draft.rename(draft.with_suffix(".pt"))
    if loop.is_leader:
        if has("leader's best"):
            result["best"] = best
        torch.save(result, loop.output_dir / "result.pt")
