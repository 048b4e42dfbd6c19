"""NCCL between blocks. Without a GPU, Gloo stands in behind NCCL's interface and takes note of each call."""

import os
import signal
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from shoal.protocol.messages import Membership, TransportFailed
from shoal.service.coordinator.boundary import following
from shoal.service.coordinator.rounds.transport_choice import TransportChoice
from shoal.spec import JobSpec
from shoal.trainers import Loop, frameworks
from shoal.trainers.sync import layout, nccl, transport_thread
from shoal.trainers.sync.block_group import gloo_group
from tests.support import toy
from tests.support.forked_job import ForkedJob, keep, run_forked
from tests.support.gate import Gate
from tests.support.threaded_job import ThreadedJob, run_in_threads

pytestmark = pytest.mark.slow

NCCL = {"transport": "nccl"}
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def stand_in(patch):
    """Returns the class that takes the place of torch's, which lists its instances in `made`."""

    class Group:
        made = []  # noqa: RUF012

        @staticmethod
        def Options():
            return SimpleNamespace(config=SimpleNamespace(blocking=None))

        def __init__(self, store, rank, size, options):
            self.blocking, self.variables = options.config.blocking, dict(os.environ)
            self.calls, self.threads = [], set()
            self._arguments, self._group = (store, rank, size, "127.0.0.1", options._timeout), None
            self.made.append(self)

        def _note(self, call):
            self.calls.append(call)
            self.threads.add(threading.current_thread().name)

        def __getattr__(self, collective):
            self._note(collective)
            self._group = self._group or gloo_group(*self._arguments)
            return lambda *arguments: self.work(getattr(self._group, collective)(*arguments))

        def work(self, real):
            def wait():
                self._note("wait" if real.is_completed() else "wait too soon")
                real.wait()

            return SimpleNamespace(is_completed=real.is_completed, wait=wait)

        def abort(self):
            self._note("abort")

    patch.setattr(nccl, "dist", SimpleNamespace(ProcessGroupNCCL=Group))
    patch.setattr(nccl, "check_usable", lambda _: None)
    return Group


def warnings(job):
    return [event.message for event in job.of_kind("warning")]


def test_the_spec_names_the_transport_only_if_it_is_nccl():
    def sync(**fields):
        return JobSpec(command="x", sync={"local_steps": 2, "block_rounds": 4, "warmup": 0.05} | fields).sync

    assert "transport" not in sync().model_dump()
    assert sync(**NCCL).for_adam().model_dump() == sync().for_adam().model_dump() | NCCL


def test_each_lane_has_a_communicator_that_is_polled_and_runs_after_the_blocks_own(tmp_path, monkeypatch):
    group, real_sum = stand_in(monkeypatch), transport_thread.TransportThread.sum_bucket
    unfinished = []

    def sum_bucket(thread, laid, vector, span, pending, kept):
        unfinished.append(pending)
        real_sum(thread, laid, vector, span, pending, kept)

    monkeypatch.setattr(layout, "_FIRST_BUCKET_BYTES", 64)
    monkeypatch.setattr(transport_thread.TransportThread, "sum_bucket", sum_bucket)
    job = run_in_threads(tmp_path, toy.script(24, 8, 1), [2, 1], sync=NCCL)
    toy.assert_same(job.values, toy.plain_pytorch(24, 8, 1))
    assert (len(group.made), warnings(job)) == (4, [])
    assert unfinished == [None] * 3 * 3 * 2  # For each worker, step and bucket.
    for one in group.made:
        assert (one.blocking, one.variables["TORCH_NCCL_BLOCKING_WAIT"]) == (0, "1")
        assert one.calls == ["allreduce", "wait"] * 7 + ["abort"]
    assert "TORCH_NCCL_BLOCKING_WAIT" not in os.environ


def test_on_cpus_all_blocks_fall_back_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(frameworks, "device", lambda: torch.device("cpu"))
    job = run_in_threads(tmp_path, toy.script(24, 8, 1), [2, 1], sync=NCCL)
    toy.assert_same(job.values, toy.plain_pytorch(24, 8, 1))
    assert warnings(job) == ["The blocks use Gloo from now on, and not NCCL: a worker has no GPU"]


def test_a_job_whose_nccl_keeps_failing_falls_back_and_loses_no_block(tmp_path, monkeypatch):
    group = stand_in(monkeypatch)

    def fail(*_):
        raise RuntimeError("NCCL error: unhandled system error")

    group.allreduce = fail
    job = run_in_threads(tmp_path, toy.script(24, 8, 1), [1, 1], sync=NCCL)
    toy.assert_same(job.values, toy.plain_pytorch(24, 8, 1))
    (warning,) = warnings(job)
    assert warning.endswith("it has failed 3 times, the last with: NCCL error: unhandled system error")
    assert len(group.made) >= 3
    assert all(one.calls == ["abort"] for one in group.made)
    assert not job.of_kind("lost")


def test_overlapped_rounds_use_gloo_after_an_exact_warm_up_on_nccl(tmp_path, monkeypatch):
    group, sync = stand_in(monkeypatch), NCCL | {"local_steps": 2, "overlap": True, "warmup": 0.25}
    job = run_in_threads(tmp_path, toy.script(64, 8, 1), [1, 1], sync=sync)
    toy.assert_same(job.values, job.values[0])
    assert warnings(job) == ["The blocks use Gloo from now on, and not NCCL: their rounds overlap"]
    assert [one.calls for one in group.made] == [["allreduce", "wait"] * 3 + ["abort"]] * 2
    assert all(len(one.threads) == 1 for one in group.made)


def test_a_block_whose_abort_hangs_is_lost(tmp_path, monkeypatch):
    group, released = stand_in(monkeypatch), threading.Event()
    group.abort = lambda _: released.wait()
    monkeypatch.setattr(transport_thread, "_ABORT_S", 0)
    sync = NCCL | {"local_steps": 2, "overlap": True, "warmup": 0.25}
    with ThreadedJob(tmp_path, toy.script(64, 8, 1), sync=sync, workers={"min": 2}) as job:
        job.add(), job.add()
        status = job.until(lambda status: any(block.reason for block in status.blocks))
        released.set()
    assert any("NCCL could not be aborted" in (block.reason or "") for block in status.blocks)


def test_failures_that_have_other_causes_do_not_add_up():
    choice = TransportChoice("nccl")

    def fail(blocks, round, *, all_trained=True):
        membership = Membership(1, dict.fromkeys(blocks, 1))
        return choice.note_failure(TransportFailed(1, "reset"), membership, round, all_trained=all_trained)

    blocks_die = [fail("abcd", 1), fail("abcd", 1), fail("abc", 2), fail("ab", 3)]
    one_is_slow = [fail("ab", 4, all_trained=False) for _ in range(5)]
    now_and_then = [fail("ab", round) for round in (200, 400, 600, 601)]
    assert not any(blocks_die + one_is_slow + now_and_then)
    assert fail("ab", 602)
    assert choice.name == "gloo"


def train(device, gate=None, dtype=torch.float64):
    frameworks.device = lambda: torch.device(device)  # This is a process of its own.
    if device == "cpu":
        stand_in(pytest.MonkeyPatch())
    model = toy.network().to(dtype)
    optimizer = toy.OPTIMIZERS["sgd"](model.parameters())
    loop = Loop(model, optimizer, toy.dataset(96), batch_size=12, epochs=1, bf16=False)
    for _ in loop.epochs():
        for batch in loop.batches():
            if gate:
                gate.wait(loop)
            loop.step(toy.loss(model, [part.to(dtype) for part in batch]))
    keep(loop, model.cpu().state_dict())


def counts_buckets_sent_in_backward_passes(gate):
    patch, sent, counts = pytest.MonkeyPatch(), [], []
    real_sum = transport_thread.TransportThread.sum_bucket

    def sum_bucket(*arguments):
        sent.append(torch._C._current_graph_task_id() >= 0)
        real_sum(*arguments)

    stand_in(patch)
    patch.setattr(frameworks, "device", lambda: torch.device("cpu"))
    patch.setattr(layout, "_FIRST_BUCKET_BYTES", 64)
    patch.setattr(transport_thread.TransportThread, "sum_bucket", sum_bucket)
    model = toy.network()
    loop = Loop(model, toy.OPTIMIZERS["sgd"](model.parameters()), toy.dataset(96), batch_size=12, epochs=1)
    for _ in loop.epochs():
        for batch in loop.batches():
            gate.wait(loop)
            sent.clear()
            loop.step(toy.loss(model, batch))
            counts.append(sum(sent))
    keep(loop, counts)


def test_no_kernel_waits_for_a_follower_while_the_pass_could_wait_for_that_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "SMALL_BYTES", 1)
    monkeypatch.setattr(following, "_NARROWEST", 1 / 4)
    with ForkedJob(tmp_path, counts_buckets_sent_in_backward_passes, gate := Gate(12), sync=NCCL) as job:
        job.join(1)
        job.until(lambda _: gate.reached)
        job.until_block(job.add(), "ready")
        gate.move_to()
        assert job.finish().outcome == "succeeded"
    assert job.result() == [0] * 6 + [1] * 2


DEVICES = ["cpu", pytest.param("cuda:0", marks=needs_gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_survivors_abort_and_form_new_communicators(tmp_path, device, fault):
    gate = Gate(36)
    with ForkedJob(tmp_path, train, device, sync=NCCL, workers={"min": 4}) as job:
        job.join(2, 1)
        (victim,) = job.processes[name := job.add(1, device, gate)]
        victim.kill = lambda: None  # Or its supervisor would end it, and with it the others' wait.
        try:
            job.until(lambda _: gate.reached)
            os.kill(victim.pid, fault)
            job.desired = replace(job.desired, dead={name: "the test says so"})
            job.until_samples(48)
        finally:
            if victim.exitcode is None:
                os.kill(victim.pid, signal.SIGKILL)
        job.add(1)
        assert job.finish().outcome == "succeeded"
    toy.assert_same([job.result()], toy.plain_pytorch(96, 12, 1))
    assert warnings(job) == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compression", ["none", "qsgd4"])
def test_16_bits_and_packed_bytes_go_by_nccl_as_they_do_by_gloo(tmp_path, device, compression):
    local = {"local_steps": 2, "compression": compression}
    jobs = [
        run_forked(tmp_path / name, train, device, None, torch.bfloat16, blocks=(1, 1, 1), sync=sync)
        for name, sync in [("nccl", NCCL | local), ("gloo", local)]
    ]
    assert warnings(jobs[0]) == []
    torch.testing.assert_close(jobs[0].result(), jobs[1].result(), rtol=0, atol=0)
