"""A sharded block's checkpoint goes on at any block size, downloads whole, and fails on all workers alike."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard

from shoal.client import Client
from shoal.errors import NotFound, ShoalError
from shoal.model_wire import NewModel
from shoal.storage import shards
from shoal.storage.checkpoints import STATE, WEIGHTS, CheckpointStore
from shoal.storage.stores import Storage
from shoal.trainers import Loop
from shoal.trainers.sharding.tensors import local
from tests.support import sharded_script as lm
from tests.support.forked_job import ForkedJob, keep, run_alone
from tests.support.gate import Gate
from tests.support.polling import JOB_ID
from tests.support.s3 import s3  # noqa: F401
from tests.support.scenes import epochs_of

pytestmark = pytest.mark.slow
STEP = 11
BEST = {"best": {"metric": "score", "mode": "max"}}


def attempt(folder, number, size, script, settings, until=None, **spec):
    """Runs one block to the job's end, or else pauses after the step from `until`. Size 0 is not sharded."""
    gate = Gate(until) if until is not None else None
    workers = {"min": size, "per_block": size, "sharded": True} if size else {}
    with ForkedJob(
        folder, script, settings, gate, attempt=number, **{"sync": {}, "workers": workers} | spec
    ) as job:
        block = job.add(size or 1)
        if gate:
            job.until(lambda _: gate.reached)
            job.retire(block)
            gate.move_to()
            job.until_block(block, "ended")
        else:
            job.last = job.finish()
    return job


def download(job, manifest=None):
    store = CheckpointStore(Storage(job.settings.storage), JOB_ID)
    size, chunks = shards.whole_weights(store, manifest or job.checkpoints[-1])
    content = b"".join(chunks)
    assert size == len(content)
    return safetensors.torch.load(content)


def folder_of(job, index=-1):
    return job.folder / f"storage/jobs/{JOB_ID}/checkpoints/{job.checkpoints[index].name}"


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("kind", lm.KINDS)
def test_a_checkpoint_from_blocks_of_2_goes_on_in_blocks_of_3_and_of_1(tmp_path, kind, monkeypatch):
    script = lm.Script(kind, epochs=2)
    first = attempt(tmp_path, 1, 4 if kind == "fsdp+tensor" else 2, lm.train, script, until=STEP)
    attempt(tmp_path, 2, 3, lm.train, script, until=45)
    job = attempt(tmp_path, 3, 1, lm.train, script if kind == "fsdp" else replace(script, kind="whole"))
    assert [event.samples for event in job.of_kind("restored")] == [45 + STEP]
    expected = run_alone(tmp_path / "alone", lm.train, replace(script, kind="whole"))
    assert_close(job.result(), expected)
    assert_close(download(job), expected["weights"])

    monkeypatch.setattr(shards, "_BAND_BYTES", 200)  # A band then ends within a piece.
    (model := lm.new_model()).load_state_dict(download(first))
    by_torch = {name: torch.zeros_like(value) for name, value in model.state_dict().items()}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(by_torch, storage_reader=dcp.HuggingFaceStorageReader(str(folder_of(first))))
    torch.testing.assert_close(model.state_dict(), by_torch, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_shards_on_a_gpu_go_on_in_a_block_of_1(tmp_path):
    script = lm.Script("fsdp", epochs=1)
    attempt(tmp_path, 1, 2, lm.train, script, until=STEP)
    job = attempt(tmp_path, 2, 1, lm.train, script)
    assert_close(
        download(job), run_alone(tmp_path / "alone", lm.train, replace(script, kind="whole"))["weights"]
    )


@dataclass(frozen=True)
class Habits:
    kind: str = "fsdp"
    epochs: int = 2
    average_from: int = 0
    """The step at which the script first updates its average."""
    lr: float = 0.02
    reporters: tuple = ()
    """The ranks that report a score after each step."""
    extras: bool = True
    """Whether the model has tied weights, an empty shard, a mask and a large frozen base."""
    fault: str = ""


def fine_tune(habits, gate=None):
    """It has a frozen layer, two groups, an average, and a registered copy that a fresh worker lacks."""
    script, schedule, device = lm.Script(habits.kind), None, torch.device("cpu")
    if habits.kind != "whole":
        dist.init_process_group("gloo")
    rank = dist.get_rank() if dist.is_initialized() else 0
    if script.has("pipeline"):
        model, schedule = lm.pipeline_for(script, lm.mesh_for(script, device), device, lm.sample_mean)
    else:
        model = lm.new_model()
        if habits.extras:
            model.head.weight = model.embed.weight
            model.layers["3"].gain = nn.Parameter(torch.ones(1, dtype=torch.float64))
            model.layers["3"].register_forward_hook(lambda layer, _, output: output * layer.gain)
            model.register_buffer("mask", torch.full((3,), -torch.inf))
            # Large enough to be stored apart by a job that is not sharded.
            model.base = nn.Parameter(torch.randn(400, 400, dtype=torch.float64), requires_grad=False)
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= not name.startswith("layers.1.up")
    if script.has("fsdp", "tensor"):
        lm.shard(script, model, lm.mesh_for(script, device))
    named = dict(model.named_parameters())
    groups = [
        [p for p in named.values() if p.requires_grad and (p.dim() > 1) == decays] for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(
        [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], habits.lr, foreach=False
    )
    loop = Loop(
        model, optimizer, lm.corpus(33), batch_size=STEP, epochs=habits.epochs, bf16=False, pipeline=schedule
    )
    average = loop.register("ema", {name: p.detach().clone() for name, p in named.items()}, as_model=True)
    later = loop.register("later", {})

    @loop.after_step
    def update():
        for name, parameter in named.items() if loop.global_step > habits.average_from else ():
            average[name].lerp_(parameter.detach(), 0.25)
        if loop.global_step == 1:
            later["weights"] = {name: p.detach().clone() for name, p in named.items()}
        if rank in habits.reporters:
            loop.report(score=-abs(loop.global_step - 2))

    if rank == 1 and habits.fault == "one write fails":
        real = Storage.put

        def put(storage, key, source):
            if "/checkpoints/" not in key:
                return real(storage, key, source)
            Storage.put = real
            raise OSError("no room")

        Storage.put = put
    for _ in loop.epochs():
        for words, targets in loop.batches():
            if gate:
                gate.wait(loop)
            if schedule:
                loop.step_pipeline(words, target=targets)
            else:
                loop.step(lm.sample_mean(model(words), targets))
        if rank == 1 and habits.fault == "not finite":
            local(average["head.bias"]).fill_(torch.nan)
    moved = {name: p.detach() - later["weights"][name] for name, p in named.items()}
    keep(loop, {"trained": lm.whole_weights(model), "average": whole(average), "moved": whole(moved)})


def whole(tensors):
    return lm.whole_weights(SimpleNamespace(state_dict=lambda: tensors))


def downloadable(result):
    tied = {"head.weight": result["average"]["embed.weight"]} if "base" in result["average"] else {}
    return result["trained"] | result["average"] | tied


def test_an_average_and_registered_shards_go_from_an_unsharded_job_to_sharded_ones_and_back(tmp_path):
    habits, plain = Habits(average_from=3), Habits("whole", average_from=3)
    assert attempt(tmp_path, 1, 0, fine_tune, plain, until=STEP).checkpoints[-1].frozen
    unaveraged = attempt(tmp_path, 2, 3, fine_tune, habits, until=2 * STEP)
    attempt(tmp_path, 3, 2, fine_tune, habits, until=3 * STEP)
    job = attempt(tmp_path, 4, 0, fine_tune, plain)
    assert_close(job.result(), run_alone(tmp_path / "alone", fine_tune, plain))
    after_3_steps = run_alone(tmp_path / "short", fine_tune, replace(plain, epochs=1))["trained"]
    assert_close(download(unaveraged), after_3_steps)
    # The weights, the average and the later copy hold the base once each.
    assert 3 < unaveraged.checkpoints[-1].size_bytes / after_3_steps["base"].nbytes < 3.2


def test_on_s3_an_average_moves_with_the_layers_of_a_pipeline(tmp_path, s3):  # noqa: F811
    habits, storage = Habits("pipeline", extras=False), s3.url()
    attempt(tmp_path, 1, 0, fine_tune, replace(habits, kind="whole"), until=0, storage=storage)
    attempt(tmp_path, 2, 2, fine_tune, habits, until=STEP, storage=storage)
    attempt(tmp_path, 3, 2, fine_tune, habits, until=3 * STEP, storage=storage)
    job = attempt(tmp_path, 4, 3, fine_tune, habits, storage=storage)
    expected = run_alone(tmp_path / "alone", fine_tune, replace(habits, kind="whole"))
    assert_close(job.result(), expected)
    assert_close(download(job), downloadable(expected))


def test_start_from_goes_from_plain_to_sharded_and_back(tmp_path):
    source = attempt(tmp_path / "source", 1, 0, fine_tune, Habits("whole"))
    expected = downloadable(source.result())
    for size, kind in ((2, "fsdp"), (0, "whole")):
        storage = shutil.copytree(source.folder / "storage", tmp_path / kind / "storage")
        (storage / "jobs" / JOB_ID).rename(storage / f"jobs/for-{kind}")
        start = {"job": f"for-{kind}", "checkpoint": source.checkpoints[-1].name}
        source = attempt(storage.parent, 1, size, fine_tune, Habits(kind, epochs=1, lr=0), start_from=start)
        assert_close(source.result()["trained"], expected)
        assert_close(downloadable(source.result()), expected)


def test_the_best_weights_from_the_middle_of_an_epoch_are_every_workers_shards(tmp_path):
    habits = Habits(reporters=(0, 1), epochs=1)
    job = attempt(tmp_path / "sharded", 1, 2, fine_tune, habits, checkpoints=BEST)
    (best,) = [manifest for manifest in job.checkpoints if manifest.metrics.get("score") == 0]
    assert best.files == [WEIGHTS]
    after_2_steps = attempt(tmp_path / "plain", 1, 0, fine_tune, Habits("whole", epochs=1), until=STEP)
    store = CheckpointStore(Storage(after_2_steps.settings.storage), JOB_ID)
    assert_close(
        download(job, best), safetensors.torch.load(store.get(after_2_steps.checkpoints[-1], WEIGHTS))
    )


def test_a_best_value_that_only_the_leader_reports_is_left_out_with_a_warning(leader_reported):
    job = leader_reported
    assert job.last.outcome == "succeeded"
    assert all(STATE in manifest.files for manifest in job.checkpoints)
    assert any("did not all report the same" in event.message for event in job.of_kind("warning"))


@pytest.fixture(scope="module")
def leader_reported(tmp_path_factory):
    habits = Habits("tensor", epochs=1, extras=False, reporters=(0,))
    return attempt(tmp_path_factory.mktemp("job"), 1, 2, fine_tune, habits, checkpoints=BEST)


def test_one_workers_failed_write_missing_file_or_damage_is_that_of_all(tmp_path):
    habits = Habits("pipeline", extras=False)
    first = attempt(tmp_path, 1, 2, fine_tune, replace(habits, fault="one write fails"), until=0)
    assert "no room (on worker 1)" in first.of_kind("storage")[0].message

    file = folder_of(first) / "state-00001.safetensors"
    file.rename(tmp_path / "aside")
    with ForkedJob(tmp_path, fine_tune, habits, attempt=2, workers=first.spec.workers) as blind:
        blind.add(2)
        assert f"{file.name} is missing (on worker 1)" in blind.until_event("lost").message
    assert not blind.damaged
    (tmp_path / "aside").rename(file)

    later = attempt(tmp_path, 3, 2, fine_tune, habits, until=STEP)
    flip_last_byte(folder_of(later) / file.name)
    job = attempt(tmp_path, 4, 2, fine_tune, habits)
    assert [one.name for one in job.damaged] == [later.checkpoints[-1].name]
    assert [event.samples for event in job.of_kind("restored")] == [STEP]
    assert_close(job.result(), run_alone(tmp_path / "alone", fine_tune, replace(habits, kind="whole")))


def test_one_workers_weights_that_are_not_finite_fail_the_job(tmp_path):
    job = attempt(tmp_path, 1, 2, fine_tune, Habits("pipeline", epochs=1, extras=False, fault="not finite"))
    assert (job.last.outcome, job.checkpoints) == ("failed", [])
    assert "head.bias" in job.last.error


def test_the_outer_optimisers_momentum_is_kept_at_the_same_size_and_its_loss_is_an_event(tmp_path):
    sync, habits = {"local_steps": 3, "outer": "diloco"}, Habits("pipeline", extras=False)
    straight = attempt(tmp_path / "straight", 1, 2, fine_tune, habits, sync=sync)
    attempt(tmp_path, 1, 2, fine_tune, habits, until=2 * STEP, sync=sync)
    shutil.copytree(tmp_path / "storage", tmp_path / "resized/storage")
    same = attempt(tmp_path, 2, 2, fine_tune, habits, sync=sync)
    resized = attempt(tmp_path / "resized", 2, 1, fine_tune, replace(habits, kind="whole"), sync=sync)
    assert_close(same.result(), straight.result())
    said = [any("momentum" in event.message for event in job.events) for job in (same, resized)]
    assert (said, resized.last.outcome) == ([False, True], "succeeded")


def keeps_state_by_hand(_, gate):
    """Its optimiser has a DTensor of a shape of its own, and a plain tensor for each shard."""
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = fully_shard(nn.Linear(4, 4, bias=False).double())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loop = Loop(model, optimizer, torch.randn(33, 4).double(), batch_size=STEP, epochs=1, bf16=False)
    first = loop.register("first", {})

    @loop.after_step
    def remember():
        if loop.global_step == 1:
            weight = model.weight.detach()
            first["weight"], first["shard"] = weight.clone(), local(weight).clone()
            optimizer.state[model.weight] = {"rows": weight.sum(1), "flat": local(weight).flatten().clone()}

    for _ in epochs_of(model, loop, gate):
        state = optimizer.state[model.weight]
        assert torch.equal(first["shard"], local(first["weight"]))
        assert torch.equal(state["flat"], local(first["weight"]).flatten())
        assert torch.equal(state["rows"].full_tensor(), first["weight"].full_tensor().sum(1))


def test_plain_tensors_that_follow_a_shard_go_back_to_their_worker_or_fail_the_job(tmp_path):
    attempt(tmp_path, 1, 2, keeps_state_by_hand, None, until=0)
    assert "Each worker had its own" in attempt(tmp_path, 2, 1, keeps_state_by_hand, None).last.error
    assert attempt(tmp_path, 3, 2, keeps_state_by_hand, None).last.outcome == "succeeded"


def test_a_check_saves_and_restores(tmp_path):
    job = attempt(tmp_path, 1, 2, fine_tune, Habits(), check=True)
    assert (job.last.outcome, job.last.error) == ("succeeded", None)
    assert job.checkpoints[0].sharded


def test_clients_get_a_whole_model_or_an_error(service, leader_reported, tmp_path):
    # `make gpu` imports this file where the server's packages are not installed.
    from tests.support.cluster import settle
    from tests.support.people import add_user
    from tests.support.served import served, start_job

    job = leader_reported
    (job_id, coordinator), manifest = start_job(service), job.checkpoints[-1]
    stored = Path(service.storage.place, f"jobs/{job_id}/checkpoints/{manifest.name}")
    shutil.copytree(folder_of(job), stored)
    coordinator.spool.add(manifest)
    settle(service)
    with served(service) as url:
        client = Client(url, add_user(service, "olga", default="member").secret)
        client.register_model(NewModel(name="tuned", job=job_id))
        paths = client.download(job_id, tmp_path / "all", checkpoint="latest")
        assert [path.name for path in paths if not path.name.startswith("state")] == [WEIGHTS]
        for path in (paths[0], client.download_model("tuned", tmp_path / "model")):
            assert_close(safetensors.torch.load_file(path), downloadable(job.result()))

        flip_last_byte(shard := stored / "weights-00001.safetensors")
        with pytest.raises(ShoalError):
            client.download_model("tuned", tmp_path / "damaged")
        assert not list((tmp_path / "damaged").iterdir())
        shard.unlink()
        with pytest.raises(NotFound, match=f"{shard.name} is missing"):
            client.download_model("tuned", tmp_path / "missing")
