"""Jobs of real processes, which are joined, killed and paused, end as Lightning does alone."""

import csv
import io
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from shoal.storage.stores import Storage, output_prefix
from tests.support.forked_job import ForkedJob, run_alone, run_forked
from tests.support.lightning_script import SAMPLES, Script, StepGate, train
from tests.support.polling import JOB_ID

pytestmark = pytest.mark.slow

EXACT = {"sync": {}, "workers": {"min": 1, "max": 4}}
LOGS = "lightning_logs/version_0"


def stock(folder, script):
    return run_alone(folder / "stock", train, script, (), False)


def stock_curve(folder, name):
    rows = csv.DictReader((folder / "stock" / LOGS / "metrics.csv").open())
    return [float(row[name]) for row in rows if row[name]]


def curve(name, *jobs):
    return [value for job in jobs for _, value in job.curve(name)]


def train_to(job, gate, step):
    gate.move_to(step)
    job.until(lambda _: gate.reached)


def join(job, gate, size=1):
    """The block is ready while the job waits at the gate, and so joins after that step."""
    block = job.add(size)
    job.until(lambda status: any(one.block == block and one.state != "starting" for one in status.blocks))
    return block


def kill(job, block):
    for process in job.processes[block]:
        process.kill()


def pause(job, gate):
    job.retire(*job.processes)
    gate.move_to(gate.step + 1)
    job.until(lambda status: {one.state for one in status.blocks} == {"ended"})


def assert_succeeded_like(job, expected):
    status = job.finish()
    assert status.outcome == "succeeded", status.error
    found = job.result()
    torch.testing.assert_close(found["result"], expected["result"], rtol=1e-6, atol=1e-8)
    assert found["best"] == expected["best"]
    return found


def stored_names(job):
    return set(Storage(job.settings.storage).sizes(output_prefix(JOB_ID)))


@pytest.mark.parametrize(
    "script",
    [
        Script(trainer={"max_epochs": 30}),
        Script(
            batch_size=4,
            schedule="plateau",
            habits={"counts", "average", "thaws"},
            trainer={"max_epochs": 5, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5},
        ),
    ],
    ids=["epoch schedule and early stopping", "accumulation and hooks"],
)
def test_a_join_a_kill_of_the_leader_and_a_pause_leave_lightnings_result(tmp_path, script):
    expected, gate = stock(tmp_path, script), StepGate()
    assert 3 < expected["result"]["counts"][1] < 30
    gate.move_to(3)
    with ForkedJob(tmp_path, train, script, [gate], **EXACT) as first:
        leader = first.add()
        train_to(first, gate, 3)
        pair = join(first, gate, 2)
        train_to(first, gate, 17)
        late = join(first, gate)
        train_to(first, gate, 20)
        kill(first, leader)
        train_to(first, gate, 30)
        assert all(process.is_alive() for block in (pair, late) for process in first.processes[block])
        assert [len(first.of_kind(kind)) for kind in ("joined", "lost", "restored")] == [2, 1, 0]
        pause(first, gate)
    gate.move_to()
    with ForkedJob(tmp_path, train, script, [gate], attempt=2, **EXACT) as second:
        second.add(2)
        found = assert_succeeded_like(second, expected)
    assert len(second.of_kind("restored")) == 1
    assert not [
        event for job in (first, second) for event in job.events if event.kind in ("warning", "differed")
    ]

    assert curve("val_loss", first, second) == pytest.approx(stock_curve(tmp_path, "val_loss"))
    # The first epoch has a join, and no loss of a worker.
    for name in ("train_loss_epoch", "train_f1"):
        assert first.curve(name)[0] == (SAMPLES, pytest.approx(stock_curve(tmp_path, name)[0]))
    assert curve("test_loss", second) == pytest.approx([found["result"]["test"][0]["test_loss"]])
    checkpoints = {path.name for path in (tmp_path / "stock" / LOGS / "checkpoints").iterdir()}
    assert {name.rpartition("/")[2] for name in stored_names(second) if name.endswith(".ckpt")} == checkpoints
    rows = csv.DictReader(io.StringIO(second.output(f"{LOGS}/metrics.csv").decode()))
    assert [float(row["val_loss"]) for row in rows if row["val_loss"]] == pytest.approx(
        stock_curve(tmp_path, "val_loss")
    )
    assert not list((tmp_path / late).rglob("lightning_logs/*/*"))

    (tmp_path / "best.ckpt").write_bytes(second.output(found["best"]))
    without_shoal = "import sys, torch; sys.modules['shoal'] = None; torch.load('best.ckpt')['state_dict']"
    subprocess.run([sys.executable, "-c", without_shoal], cwd=tmp_path, check=True)


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "training_step"], ids=["unwritten", "written"])
def test_the_next_leader_has_the_best_checkpoint_of_one_that_is_killed(tmp_path, hook):
    """The first epoch is the best. The leader dies just before it saves that, or well after."""
    script = Script(checkpoint={"mode": "max", "save_top_k": 1}, trainer={"max_epochs": 2})
    expected, start, gate = (
        stock(tmp_path, script),
        StepGate(2),
        StepGate(13 if "epoch" in hook else 16, hook),
    )
    assert "epoch=0" in expected["best"]
    with ForkedJob(tmp_path, train, script, [start, gate], **EXACT) as job:
        leader = job.add()
        train_to(job, start, 2)
        survivor = join(job, start)
        start.move_to()
        job.until(lambda _: gate.reached)
        kill(job, leader)
        gate.move_to()
        assert assert_succeeded_like(job, expected)["process"] == job.processes[survivor][0].pid


def test_the_global_batch_is_the_loaders_for_each_of_the_first_workers(tmp_path):
    trainer = {"accumulate_grad_batches": 2, "val_check_interval": 6}
    script = Script(batch_size=4, schedule="one cycle", habits={"counts"}, trainer=trainer, patience=9)
    expected = stock(tmp_path, replace(script, batch_size=8))
    job = run_forked(tmp_path, train, script)
    assert (job.last.training.batch_size, job.last.training.samples) == (16, 3 * SAMPLES)
    torch.testing.assert_close(job.result()["result"], expected["result"], rtol=1e-6, atol=1e-8)


def test_whole_batches_give_lightnings_result_for_a_loss_that_is_no_mean(tmp_path):
    script = Script(habits={"sums"}, trainer={"accumulate_grad_batches": 3, "max_epochs": 2})
    expected, gate = stock(tmp_path, script), StepGate(1)
    with ForkedJob(tmp_path, train, script, [gate], **EXACT) as job:
        job.add()
        train_to(job, gate, 1)
        join(job, gate)
        gate.move_to()
        assert_succeeded_like(job, expected)
    assert job.of_kind("joined")


def test_a_job_starts_from_ckpt_path(tmp_path):
    checkpoint = {"monitor": None, "save_top_k": -1, "dirpath": "saved", "every_n_train_steps": 10}
    script = Script(checkpoint=checkpoint, patience=9)
    expected = stock(tmp_path, script)["result"]
    script = replace(script, batch_size=4, ckpt_path=tmp_path / "stock/saved/epoch=1-step=20.ckpt")
    found = run_forked(tmp_path, train, script).result()["result"]
    torch.testing.assert_close(found["weights"], expected["weights"])
    assert found["counts"][:2] == expected["counts"][:2]


@pytest.mark.parametrize("sync", [None, {"local_steps": 3, "overlap": True}], ids=["default", "overlapped"])
def test_local_sgd_keeps_lightnings_counts_and_schedule_through_a_kill(tmp_path, sync):
    script = Script(schedule="one cycle", habits={"average"}, trainer={"val_check_interval": 5}, patience=9)
    expected, gate = stock(tmp_path, script)["result"], StepGate(2)
    with ForkedJob(
        tmp_path, train, script, [gate], workers={"min": 1, "max": 4}, **{"sync": sync} if sync else {}
    ) as job:
        leader = job.add()
        train_to(job, gate, 2)
        join(job, gate), join(job, gate)
        train_to(job, gate, 20)
        kill(job, leader)
        gate.move_to()
        status = job.finish()
    assert status.outcome == "succeeded", status.error
    found = job.result()["result"]
    assert (len(job.of_kind("lost")), found["counts"], found["rate"]) == (
        1,
        expected["counts"],
        expected["rate"],
    )
    assert curve("val_loss", job) == pytest.approx(stock_curve(tmp_path, "val_loss"), abs=0.1)
    assert not [event for event in job.events if event.kind in ("warning", "differed")]


def test_a_check_passes(tmp_path):
    job = run_forked(tmp_path, train, Script(habits={"counts"}), check=True, workers={"min": 2, "max": 2})
    assert job.last.outcome == "succeeded", job.last.error


def test_a_stop_in_the_first_epoch_is_validated_for_the_callbacks(tmp_path):
    gate = StepGate(4)
    with ForkedJob(tmp_path, train, Script(), [gate], **EXACT) as job:
        job.add()
        train_to(job, gate, 4)
        job.desired = replace(job.desired, stop="the test wants it")
        job.status()
        gate.move_to()
        status = job.finish()
    assert status.outcome == "succeeded", status.error
    assert job.result()["best"].endswith("epoch=0-step=5.ckpt")


def test_the_job_is_warned_if_a_monitored_training_metric_misses_samples(tmp_path):
    script, gate = Script(checkpoint={"monitor": "train_loss"}, trainer={"max_epochs": 1}), StepGate(2)
    with ForkedJob(tmp_path, train, script, [gate], **EXACT) as job:
        leader = job.add()
        train_to(job, gate, 2)
        join(job, gate)
        train_to(job, gate, 6)
        kill(job, leader)
        gate.move_to()
        assert job.finish().outcome == "succeeded"
    assert "monitors 'train_loss'" in job.of_kind("warning")[0].message
