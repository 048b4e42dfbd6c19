"""What scripts do in and around a sharded loop, where a block's workers could come to differ."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel as tp

from shoal.protocol.worker_settings import read_worker_settings
from shoal.trainers import Gather, Loop, Shards
from tests.support.forked_job import keep, run_alone, run_forked, run_under_torchrun
from tests.support.sharded_script import needs_pipelines, whole_weights

pytestmark = pytest.mark.slow


def blocks_of_two(blocks):
    return {"blocks": [2] * blocks, "workers": {"min": 2 * blocks, "per_block": 2, "sharded": True}}


def network(sharded):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).double()
    if sharded:
        dist.init_process_group("gloo")
        fully_shard(model[0])
        fully_shard(model)
    return model


def read(path):
    yield from torch.randn(9, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(int(path)))


def research_script(sharded, habit):
    model = network(sharded)
    temperature = nn.Parameter(torch.ones((), dtype=torch.float64))  # FSDP does not know it.
    optimizer = torch.optim.Adam([*model.parameters(), temperature], lr=0.05, foreach=False)
    data = torch.stack([sample for path in range(3) for sample in read(path)])
    if habit == "a sample that is not finite":
        data[4] = torch.nan
    source = Shards(["0", "1", "2"], read) if habit == "a stream" else data
    loop = Loop(model, optimizer, source, batch_size=8, epochs=3, loader_workers=int(habit == "loaders"))
    average = loop.register("average", {name: one.detach().clone() for name, one in model.named_parameters()})
    forward = torch.compile(model, backend="aot_eager") if habit == "compiled" else model

    @loop.after_step
    def update_average():
        for name, parameter in model.named_parameters():
            average[name].lerp_(parameter.detach(), 0.1)

    for _ in loop.epochs():
        for inputs in loop.batches():
            if habit == "a break" and loop.global_step == 2 and not hasattr(loop, "broke"):
                loop.broke = True
                break
            loop.step((forward(inputs) * temperature - inputs[:, :1]).square().mean())
            if habit == "the leader stops" and loop.is_leader and loop.global_step == 5:
                loop.stop()
        outputs = loop.evaluate(data[5:], lambda batch: {"all": Gather(model(batch))}, batch_size=5)["all"]
    holder = nn.ParameterList(average.values())
    keep(loop, [whole_weights(model), whole_weights(holder), temperature.detach(), outputs, loop.global_step])


@pytest.mark.parametrize(
    "habit", ["a stream", "loaders", "a break", "the leader stops", "a sample that is not finite", "compiled"]
)
def test_a_habit_gives_the_unsharded_result(tmp_path, habit):
    job = run_forked(tmp_path, research_script, True, habit, **blocks_of_two(2))
    assert job.last.outcome == "succeeded", job.last.error
    if habit == "the leader stops":  # How soon others hear of it is a race, as for any job.
        assert 5 <= job.result()[-1] <= 6
        return
    expected = run_alone(tmp_path / "alone", research_script, False, habit)
    torch.testing.assert_close(job.result(), expected, rtol=0, atol=1e-10)


def test_the_leader_alone_may_stop_under_torchrun(tmp_path):
    assert run_under_torchrun(tmp_path, 2, research_script, True, "the leader stops")[-1] == 5


def with_batch_norm():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = fully_shard(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)))
    data = torch.arange(45.0).view(15, 3)  # The last batch is too small to split.
    loop = Loop(model, torch.optim.SGD(model.parameters()), data, batch_size=6, epochs=1)
    for _ in loop.epochs():
        for inputs in loop.batches():
            loop.step(model(inputs).square().mean())
    keep(loop, whole_weights(model))


def test_a_blocks_workers_keep_the_same_buffers(tmp_path):
    assert run_under_torchrun(tmp_path, 2, with_batch_norm)["1.num_batches_tracked"] == 3


def mistakes():
    dist.init_process_group("gloo")
    rank, errors = dist.get_rank(), []

    def refused(model, data=(1.0, 2.0), **options):
        with pytest.raises((TypeError, ValueError, RuntimeError)) as error:
            Loop(model, torch.optim.SGD(model.parameters()), data, batch_size=2, epochs=1, **options)
        errors.append(str(error.value))

    def schedule(part, **options):
        return pipelining.ScheduleGPipe(
            pipelining.PipelineStage(part, rank, 2, torch.device("cpu")), 2, **options
        )

    layer = nn.Linear(2, 2)
    refused(layer)
    alone = init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp"))["tp"]
    refused(tp.parallelize_module(copy.deepcopy(layer), alone, tp.ColwiseParallel()))
    with torch.device("meta"):
        empty = nn.Linear(2, 2)
    refused(fully_shard(empty))
    refused(layer, pipeline=layer)
    refused(layer, pipeline=schedule(layer))
    refused(layer, pipeline=schedule(layer, loss_fn=nn.MSELoss()))
    refused(layer, pipeline=schedule(nn.Linear(2, 2), loss_fn=nn.MSELoss()))
    if rank == 0:
        torch.save(errors, read_worker_settings().output_dir / "result.pt")


@needs_pipelines
def test_what_would_train_wrongly_is_refused_with_the_cause(tmp_path):
    job = run_forked(tmp_path, mistakes, **blocks_of_two(1))
    assert job.last.outcome == "succeeded", job.last.error
    causes = [
        "its model is not sharded",
        "2 workers, and the model is spread over 1",
        "shards are on meta",
        "takes a schedule",
        "a loss_fn",
        "Two of the pipeline's stages have a bias",
        "this worker's stage as its model",
    ]
    for cause, error in zip(causes, job.result(), strict=True):
        assert cause in error


def unannounced():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = fully_shard(nn.Linear(1, 1))
    Loop(model, torch.optim.SGD(model.parameters()), [1.0], batch_size=1, epochs=1)


def test_a_sharded_model_in_a_job_that_is_not_sharded_is_told_the_spec(tmp_path):
    assert "per_block: 2, sharded: true" in run_forked(tmp_path, unannounced, blocks=[1]).last.error
