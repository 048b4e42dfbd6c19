"""A newcomer follows the rounds while the state streams to it, and then has little left to fetch."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from shoal.service.coordinator.boundary import following
from shoal.trainers import Loop
from shoal.trainers.copying import fetching, pieces
from tests.support import sharded_script, toy
from tests.support.forked_job import ForkedJob, keep, run_alone
from tests.support.gate import Gate

pytestmark = pytest.mark.slow

BATCH, SIZE = 8, 80
LOCAL = {"local_steps": 2, "block_rounds": 1}


@pytest.fixture(autouse=True)
def four_slices(monkeypatch):
    monkeypatch.setattr(following, "SMALL_BYTES", 1)
    monkeypatch.setattr(following, "_NARROWEST", 1 / 4)
    monkeypatch.setattr(following.Following, "_pace", lambda *_: None)


def noting_fetches(script, *arguments):
    """Writes down what kind of copy each piece came in. Pieces are so small that a tensor has several."""
    fill = fetching.Fetcher.fill

    def noted(self, copy, sources, bundles, landing):
        filled = fill(self, copy, sources, bundles, landing)
        with Path("fetched").open("a") as file:
            kind = "catch-up" if landing.outline.checksums else "slice"
            file.writelines(f"{kind} {path}\n" for path, _ in filled)
        return filled

    with patch.object(fetching.Fetcher, "fill", noted), patch.object(pieces, "PIECE_ELEMENTS", 7):
        script(*arguments)


def fetched(job, block, kind, rank=0):
    lines = (job.folder / block / str(rank) / "fetched").read_text().splitlines()
    return {line.removeprefix(f"{kind} ") for line in lines if line.startswith(kind)}


@dataclass(frozen=True)
class Script:
    gate: Gate = field(default_factory=Gate)
    thaw_at: int = 0
    """The step in whose loop body the first layer begins to be trained."""
    epochs: int = 3

    def __call__(self):
        model = toy.network()
        model[0].requires_grad_(not self.thaw_at)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=100)
        options = {"batch_size": BATCH, "epochs": self.epochs, "lr_scheduler": schedule, "max_grad_norm": 0.3}
        loop = Loop(model, optimizer, toy.dataset(SIZE), **options)
        own = loop.register("own", {"average": model[3].weight.detach().clone(), "hooks": 0})

        @loop.after_step
        def follow_weights():
            own["average"].lerp_(model[3].weight.detach(), 0.1)
            own["hooks"] += 1

        for _ in loop.epochs():
            model[3].bias.data.mul_(0.5)  # A newcomer runs this again, which must leave no trace.
            for batch in loop.batches():
                self.gate.wait(loop)
                model[0].requires_grad_(loop.global_step >= self.thaw_at)
                loop.step(toy.loss(model, batch))
        keep(loop, {"model": model.state_dict(), "own": own})


def start_two(job):
    """The job waits for both, but can then go on with one."""
    job.desired = replace(job.desired, min_workers=2)
    job.status()
    blocks = job.join(1, 1)
    job.desired = replace(job.desired, min_workers=1)
    return blocks


def arrive(job, gate, size):
    """Has a block be ready while the members are held in a step."""
    job.until(lambda _: gate.reached)
    return job.until_block(job.add(size), "ready").block


def train_to(job, gate, position):
    gate.move_to(position)
    return job.until(lambda _: gate.reached)


def assert_like_one_process(job, script, folder):
    script.gate.move_to()
    assert (status := job.finish()).outcome == "succeeded", status.error
    torch.testing.assert_close(job.result(), run_alone(folder / "alone", script), rtol=0, atol=1e-10)
    assert not job.of_kind("differed")


def test_an_exact_job_trains_on_through_a_join_and_only_what_a_hook_keeps_is_left_to_catch_up(tmp_path):
    script = Script(gate := Gate(2 * BATCH))
    with ForkedJob(tmp_path, noting_fetches, script, sync={}) as job:
        start_two(job)
        newcomer = arrive(job, gate, 2)
        assert train_to(job, gate, 5 * BATCH).blocks[-1].state == "ready"
        assert_like_one_process(job, script, tmp_path)

    assert job.of_kind("joined")[-1].samples == 7 * BATCH
    assert sum("exp_avg_sq" in path for path in fetched(job, newcomer, "slice")) == 4
    # The bias is what the code before the epoch's batches has changed.
    assert fetched(job, newcomer, "catch-up") == {"['registered']['own']['average']", "['model']['3.bias']"}


@pytest.mark.parametrize("victim", ["leader", "source", "newcomer"])
def test_losing_a_block_in_the_middle_of_a_join_that_spans_an_epochs_end(tmp_path, victim):
    script = Script(gate := Gate(7 * BATCH))
    with ForkedJob(tmp_path, noting_fetches, script, sync={}) as job:
        blocks = dict(zip(["leader", "source"], start_two(job), strict=True))
        blocks["newcomer"] = arrive(job, gate, 1)
        train_to(job, gate, SIZE)
        job.processes[blocks[victim]][0].kill()
        job.until_block(blocks[victim], "ended")
        assert_like_one_process(job, script, tmp_path)

    assert [len(job.of_kind(kind)) for kind in ("joined", "lost")] == [1 + (victim != "newcomer"), 1]


def test_a_follower_is_kept_out_of_an_exchange_for_which_the_script_has_thawed_a_layer(tmp_path):
    script = Script(gate := Gate(2 * BATCH), thaw_at=4)
    with ForkedJob(tmp_path, noting_fetches, script, sync={}) as job:
        job.join(1)
        arrive(job, gate, 1)
        assert_like_one_process(job, script, tmp_path)

    assert [event.samples for event in job.of_kind("joined")] == [5 * BATCH]


def test_a_follower_cannot_start_the_job_afresh_once_the_members_are_lost(tmp_path):
    script = Script(gate := Gate(2 * BATCH))
    with ForkedJob(tmp_path, noting_fetches, script, sync={}) as job:
        (leader,) = job.join(1)
        newcomer = arrive(job, gate, 1)
        train_to(job, gate, 5 * BATCH)
        job.processes[leader][0].kill()
        assert job.until_block(newcomer, "ended").ending == "lost"
        job.add()
        assert_like_one_process(job, script, tmp_path)


@pytest.mark.parametrize("sync", [{"outer": "diloco"}, {"overlap": True}])
def test_under_local_sgd_a_follower_keeps_up_with_the_anchor_and_keeps_its_moments(tmp_path, sync):
    script = Script(gate := Gate(SIZE), epochs=5)
    with ForkedJob(
        tmp_path, noting_fetches, script, sync=LOCAL | sync | {"local_steps": 1, "block_rounds": 2}
    ) as job:
        start_two(job)
        newcomer = arrive(job, gate, 2)
        gate.move_to()
        assert job.finish().outcome == "succeeded"

    assert len(job.of_kind("joined")) == 2
    assert sum("exp_avg_sq" in path for path in fetched(job, newcomer, "slice")) == 4
    assert fetched(job, newcomer, "catch-up") <= {"['registered']['own']['average']", "['model']['3.bias']"}


def in_bf16(gate):
    model = toy.network().bfloat16()
    loop = Loop(
        model, toy.OPTIMIZERS["sgd"](model.parameters()), toy.dataset(SIZE), batch_size=BATCH, epochs=2
    )
    for _ in loop.epochs():
        for batch in loop.batches():
            gate.wait(loop)
            loop.step(toy.loss(model, [part.bfloat16() for part in batch]))


def test_a_member_that_gives_no_slices_keeps_the_same_16_bit_weights_as_one_that_does(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "MOST_SOURCES", 1)
    with ForkedJob(tmp_path, in_bf16, gate := Gate(2 * BATCH), sync=LOCAL) as job:
        start_two(job)
        arrive(job, gate, 1)
        gate.move_to()
        assert job.finish().outcome == "succeeded"
    assert (len(job.of_kind("joined")), job.of_kind("differed")) == (2, [])


def observes_its_range(gate):
    """Like a quantiser's observer, it begins with bounds that any value replaces."""
    model, seen = toy.network(), []
    model.register_buffer("lowest", torch.tensor([torch.inf, torch.finfo().max], dtype=torch.float64))
    loop = Loop(
        model, toy.OPTIMIZERS["sgd"](model.parameters()), toy.dataset(SIZE), batch_size=BATCH, epochs=3
    )
    if not gate.reached:
        model.lowest.fill_(-7)
    for _ in loop.epochs():
        for batch in loop.batches():
            gate.wait(loop)
            loop.step(toy.loss(model, batch))
            seen.append(torch.cat([one.detach().flatten() for one in model.state_dict().values()]))
    keep(loop, seen)


def test_under_local_sgd_followers_change_nothing_of_what_the_members_train(tmp_path):
    """Their buffers are still the script's first, and BMUF's momentum depends on the number of blocks."""
    seen = []
    for followed in (False, True):
        gate, folder = Gate(2 * BATCH), tmp_path / str(followed)
        with ForkedJob(folder, observes_its_range, gate, sync=LOCAL | {"outer": "bmuf"}) as job:
            job.join(1)
            if followed:
                arrive(job, gate, 1)
            gate.move_to()
            assert (status := job.finish()).outcome == "succeeded", status.error
        seen.append(job.result())

    steps = job.of_kind("joined")[0].samples // BATCH
    assert steps == 12
    torch.testing.assert_close(seen[1][:steps], seen[0][:steps], rtol=0, atol=1e-12)


def test_each_worker_of_a_sharded_block_follows_its_own_rank(tmp_path):
    script, gate = sharded_script.Script("fsdp"), Gate(11)
    workers = {"min": 2, "max": 4, "per_block": 2, "sharded": True}
    with ForkedJob(
        tmp_path, noting_fetches, sharded_script.train, script, gate, sync={}, workers=workers
    ) as job:
        job.join(2)
        newcomer = arrive(job, gate, 2)
        gate.move_to()
        assert (status := job.finish()).outcome == "succeeded", status.error

    expected = run_alone(tmp_path / "alone", sharded_script.train, sharded_script.Script("whole"))
    torch.testing.assert_close(job.result(), expected, rtol=0, atol=1e-8)
    assert len(job.of_kind("joined")) == 1
    for rank in (0, 1):
        assert fetched(job, newcomer, "slice", rank)
        assert not fetched(job, newcomer, "catch-up", rank)
        assert "without warming up" not in (tmp_path / newcomer / str(rank) / "log").read_text()
