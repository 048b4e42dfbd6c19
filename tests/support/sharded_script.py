"""One small language model, trained unsharded or with each kind of parallelism, in float64."""

from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.nn import functional

from shoal.trainers import Loop, Mean
from tests.support.forked_job import keep, preload

preload(__name__)

needs_pipelines = pytest.mark.skipif(torch.__version__ < "2.14", reason="pipelines need torch 2.14")
KINDS = ["fsdp", "tensor", "fsdp+tensor", pytest.param("pipeline", marks=needs_pipelines)]
BATCH, WORDS, WIDTH, LENGTH, LAYERS, IGNORED = 11, 11, 7, 6, 4, -100


@dataclass(frozen=True)
class Script:
    kind: str = "fsdp"
    """Some of fsdp, hybrid, tensor, sequence, pipeline and interleaved, joined by +, or "whole"."""
    samples: int = 45
    epochs: int = 3
    by_tokens: bool = True
    loop: dict = field(default_factory=dict)

    def has(self, *parts):
        return not set(parts).isdisjoint(self.kind.split("+"))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    """A stage of it is made by deleting the other stages' layers."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleDict({str(index): Layer() for index in range(LAYERS)})
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for layer in self.layers.values():
            x = layer(x)
        return self.head(x) if self.head else x


def new_model():
    torch.manual_seed(0)
    return Model().double()


def corpus(samples, seed=1):
    """Sequences have different numbers of targets, and some have none."""
    random = torch.Generator().manual_seed(seed)
    words = torch.randint(WORDS, (samples, LENGTH), generator=random)
    counts = torch.randint(LENGTH + 1, (samples, 1), generator=random)
    targets = words.roll(1, 1).masked_fill(torch.arange(LENGTH) >= counts, IGNORED)
    return torch.utils.data.TensorDataset(words, targets)


def tokens(targets):
    return (targets != IGNORED).sum()


def token_mean(logits, targets):
    """With no targets, both it and its gradient are NaN."""
    losses = functional.cross_entropy(logits.transpose(1, 2), targets.clamp(min=0), reduction="none")
    return (losses * (targets != IGNORED)).sum() / tokens(targets)


def sample_mean(logits, targets):
    return functional.cross_entropy(logits.transpose(1, 2), targets.clamp(min=0))


def mesh_for(script, device):
    sizes = {}
    if script.has("pipeline", "interleaved"):
        sizes["pp"] = 2
    if script.has("hybrid"):
        sizes["copies"] = 2
    if script.has("fsdp", "hybrid"):
        sizes["dp"] = 2
    if script.has("tensor", "sequence"):
        sizes["tp"] = 2
    # The first axis takes whatever the others leave, so two kinds together fit a block of any size.
    first, *others = sizes
    world = dist.get_world_size()
    sizes |= dict.fromkeys(others, 2 if world % 2 == 0 else world)
    sizes[first] = world // sizes[others[0]] if others else world
    return init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def shard(script, model, mesh):
    if script.has("tensor", "sequence"):
        plan = {"up": tp.ColwiseParallel(), "down": tp.RowwiseParallel()}
        for layer in model.layers.values():
            if script.has("sequence"):
                plan = {
                    "norm": tp.SequenceParallel(),
                    "up": tp.ColwiseParallel(input_layouts=Shard(1)),
                    "down": tp.RowwiseParallel(output_layouts=Shard(1)),
                }
            tp.parallelize_module(layer, mesh["tp"], plan)
    if script.has("sequence"):
        ends = {
            "embed": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
            "head": tp.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
        }
        tp.parallelize_module(model, mesh["tp"], ends)
    if script.has("fsdp", "hybrid"):
        for module in (*model.layers.values(), model):
            fully_shard(module, mesh=mesh["copies", "dp"] if script.has("hybrid") else mesh["dp"])
    return model


def stage_of(index, stages):
    model = new_model()
    for name in list(model.layers):
        if int(name) * stages // LAYERS != index:
            del model.layers[name]
    model.embed = model.embed if index == 0 else None
    model.head = model.head if index == stages - 1 else None
    return model


def pipeline_for(script, mesh, device, loss):
    """The module that holds this worker's stages, and their schedule."""
    group, each = mesh["pp"].get_group(), 2 if script.has("interleaved") else 1
    count = each * group.size()
    parts = {index: stage_of(index, count).to(device) for index in range(group.rank(), count, group.size())}
    stages = [
        pipelining.PipelineStage(shard(script, part, mesh), index, count, device, group=group)
        for index, part in parts.items()
    ]
    if each == 1:
        return stages[0].submod, pipelining.Schedule1F1B(stages[0], 3, loss)
    model = nn.ModuleDict({f"stage{index}": part for index, part in parts.items()})
    return model, pipelining.ScheduleInterleaved1F1B(stages, 4, loss)


def whole_weights(model):
    own = {
        name.split(".", 1)[1] if name.startswith("stage") else name: (
            value.full_tensor() if isinstance(value, DTensor) else value
        ).cpu()
        for name, value in model.state_dict().items()
    }
    if not dist.is_initialized():
        return own
    dist.all_gather_object(everyones := [None] * dist.get_world_size(), own)
    for other in everyones:  # Workers that hold the same tensor must hold the same values.
        assert all(torch.equal(own[name], other[name]) for name in own.keys() & other.keys())
    return {name: value for other in everyones for name, value in other.items()}


def train(script, gate=None):
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    loss_of, schedule = token_mean if script.by_tokens else sample_mean, None
    if script.kind == "whole":
        model = new_model()
    else:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        mesh = mesh_for(script, device)
        if script.has("pipeline", "interleaved"):
            model, schedule = pipeline_for(script, mesh, device, loss_of)
        else:
            model = shard(script, new_model().to(device), mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, foreach=False)
    settings = {"batch_size": BATCH, "epochs": script.epochs, "max_grad_norm": 0.5, "bf16": False}
    settings |= {"lr_scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)} | script.loop
    loop = Loop(model, optimizer, corpus(script.samples), pipeline=schedule, **settings)
    predict, history = loop.run_pipeline if schedule else model, loop.register("history", {"losses": []})

    def score(batch):
        return {"val_loss": Mean(token_mean(predict(batch[0]), batch[1]), tokens(batch[1]))}

    for _ in loop.epochs():
        for words, targets in loop.batches():
            if gate:
                gate.wait(loop)
            if schedule:
                loop.step_pipeline(words, target=targets, weight=tokens if script.by_tokens else None)
            else:
                loop.step(
                    loss_of(model(words), targets), weight=tokens(targets) if script.by_tokens else None
                )
        scores = loop.evaluate(corpus(13, seed=2), score, batch_size=5)
        history["losses"].append(scores["val_loss"])
        loop.report(**scores)
    keep(loop, {"weights": whole_weights(model), "losses": history["losses"]})
