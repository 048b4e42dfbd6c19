"""Ways of writing a sharded script that torch accepts, and in which a result could silently go wrong."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import parallel as tp
from torchmetrics import SumMetric

from shoal.trainers import Gather, Loop, Sum
from tests.support.forked_job import keep, preload, run_alone, run_forked, run_under_torchrun
from tests.support.sharded_script import needs_pipelines, whole_weights

preload(__name__)
pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
DATA = torch.randn(13, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def assert_like_one_process(folder, script):
    result = run_under_torchrun(folder / "run", 2, script, True)
    torch.testing.assert_close(result, run_alone(folder / "alone", script, False), rtol=0, atol=1e-10)


def begin(sharded):
    torch.manual_seed(0)
    if sharded:
        dist.init_process_group("gloo")


class Experts(nn.Module):
    """The last is never used."""

    def __init__(self):
        super().__init__()
        self.each = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, inputs):
        return torch.stack([self.each[int(one[:3].argmax())](one) for one in inputs])


def with_experts(sharded):
    begin(sharded)
    model, total = Experts().double(), SumMetric()
    if sharded:
        fully_shard(model, ignored_params={model.each[0].bias})
    loop = Loop(
        model, torch.optim.AdamW(model.parameters(), 0.1), DATA, batch_size=4, micro_batch=1, epochs=1
    )
    for _ in loop.epochs():
        for number, inputs in enumerate(loop.batches()):
            if sharded:  # As a script that once accumulated its own gradients does.
                model.set_requires_gradient_sync(number % 3 == 2)
            loop.step(model(inputs).square().mean())
        loop.evaluate(DATA, lambda batch: total.update(len(batch)))
    keep(loop, [whole_weights(model), total.compute()])


def test_parts_may_use_different_parameters_and_metrics_count_each_sample_once(tmp_path):
    assert_like_one_process(tmp_path, with_experts)


def with_experts_in_stages(sharded):
    begin(sharded)
    model, schedule = nn.Sequential(Experts(), Experts()).double(), None
    if sharded:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
        rank, policy = mesh["pp"].get_local_rank(), MixedPrecisionPolicy(torch.float32, torch.float64)
        model = fully_shard(model[rank : rank + 1], mesh=mesh["dp"], mp_policy=policy)
        stage = pipelining.PipelineStage(model, rank, 2, CPU, group=mesh["pp"].get_group())
        schedule = pipelining.ScheduleGPipe(stage, 2, squared)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
    loop = Loop(model, optimizer, DATA, batch_size=4, epochs=1, pipeline=schedule)
    for _ in loop.epochs():
        for inputs in loop.batches():
            loop.step_pipeline(inputs, target=0) if sharded else loop.step(squared(model(inputs), 0))
    keep(loop, whole_weights(model))


@needs_pipelines
def test_a_stages_parts_may_use_different_parameters_in_mixed_precision(tmp_path):
    result = run_under_torchrun(tmp_path / "run", 4, with_experts_in_stages, True)
    expected = run_alone(tmp_path / "alone", with_experts_in_stages, False)
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-6)


def with_distributed_outputs(sharded):
    begin(sharded)
    model = nn.Linear(4, 6).double()
    if sharded:
        tp.parallelize_module(
            model, init_device_mesh("cpu", (2,)), tp.ColwiseParallel(use_local_output=False)
        )
    loop = Loop(model, torch.optim.SGD(model.parameters(), 0.1), DATA, batch_size=4, epochs=1)

    def score(batch):
        output = model(batch)
        return {"mean": output.mean(), "sum": Sum(output.sum(0)), "all": Gather(output)}

    for _ in loop.epochs():
        for inputs in loop.batches():
            output = model(inputs)
            loop.step(output.square().mean(), weight=output.abs().sum())
    keep(loop, [whole_weights(model), loop.evaluate(DATA, score)])


def test_losses_and_scores_may_be_dtensors(tmp_path):
    assert_like_one_process(tmp_path, with_distributed_outputs)


def with_wrapped_norm():
    begin(True)
    model = fully_shard(nn.Sequential(checkpoint_wrapper(nn.BatchNorm1d(4))).double())
    loop = Loop(model, torch.optim.SGD(model.parameters()), DATA[:8], batch_size=8, epochs=1)
    for _ in loop.epochs():
        for inputs in loop.batches():
            loop.step(model(inputs).square().mean())
    keep(loop, whole_weights(model))  # It checks that the workers agree.


def test_buffers_under_activation_checkpointing_are_kept_the_same(tmp_path):
    assert run_under_torchrun(tmp_path, 2, with_wrapped_norm)["0.running_mean"].all()


def squared(output, target):
    return (output - target).square().mean()


def as_in_torchs_tutorial(sharded):
    """Stages are given examples, and only the last one its targets."""
    begin(sharded)
    model, schedule = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).double(), None
    if sharded:
        rank, example = dist.get_rank(), DATA[:2].clone().requires_grad_()
        traced = pipelining.pipeline(model, (DATA[:2],), split_spec={"1": pipelining.SplitPoint.BEGINNING})
        model = model[rank : rank + 1]
        stage = pipelining.PipelineStage(model, rank, 2, CPU, example if rank else DATA[:2], example)
        schedule = pipelining.ScheduleGPipe(stage, 4, squared)
    options = {"optimizer": torch.optim.SGD(model.parameters(), 0.1), "batch_size": 8, "epochs": 1}
    if sharded:
        fixed = pipelining.ScheduleGPipe(traced.build_stage(rank, CPU), 4, squared)
        with pytest.raises(ValueError, match="from the tracer"):
            Loop(traced.get_stage_module(rank), dataset=DATA, pipeline=fixed, **options)
    loop = Loop(model, dataset=DATA, pipeline=schedule, **options)
    for _ in loop.epochs():
        for inputs in loop.batches():
            if not sharded:
                loop.step(squared(model(inputs), inputs))
            elif rank:
                loop.step_pipeline(inputs, target=inputs, weight=torch.numel)
            else:
                loop.step_pipeline(inputs)
    keep(loop, [whole_weights(model), (loop.run_pipeline if sharded else model)(DATA[:3])])


@needs_pipelines
def test_a_pipeline_as_torchs_tutorial_writes_it(tmp_path):
    assert_like_one_process(tmp_path, as_in_torchs_tutorial)


def with_dropout():
    begin(True)
    rank, masks = dist.get_rank(), []
    part = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4), nn.Dropout())[2 * rank :][
        :2
    ].double()
    part[1].register_forward_hook(lambda _module, _inputs, output: masks.append(output == 0))
    schedule = pipelining.ScheduleGPipe(pipelining.PipelineStage(part, rank, 2, CPU), 1, squared)
    loop = Loop(part, torch.optim.SGD(part.parameters()), DATA, batch_size=13, epochs=2, pipeline=schedule)
    for _ in loop.epochs():
        for inputs in loop.batches():
            loop.step_pipeline(inputs, target=inputs)
    dist.all_gather_object(everyones := [None, None], masks[-1])
    keep(loop, everyones)


@needs_pipelines
def test_stages_draw_their_own_dropout(tmp_path):
    assert not torch.equal(*run_under_torchrun(tmp_path, 2, with_dropout))


def leaving_early(fails):
    begin(True)
    model = fully_shard(nn.Linear(4, 4).double())
    loop = Loop(model, torch.optim.SGD(model.parameters()), DATA, batch_size=2, epochs=1)
    try:
        for _ in loop.epochs():
            for inputs in loop.batches():
                loop.step(model(inputs).square().mean())
                if loop.global_step == 2 and fails and dist.get_rank():
                    raise KeyError("the script's own")
                if loop.global_step == 3:
                    return
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("fails", [False, True])
def test_a_script_may_destroy_its_groups_when_it_leaves_the_loop(tmp_path, fails):
    workers = {"min": 2, "per_block": 2, "sharded": True}
    last = run_forked(tmp_path, leaving_early, fails, blocks=[2], workers=workers).last
    if fails:
        assert "the script's own" in last.error
    else:
        assert (last.outcome, last.training.samples) == ("succeeded", 6), last.error
