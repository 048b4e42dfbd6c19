"""Stop rules and best checkpoints judge each value once, and go back with the weights."""

import math

import pytest
import safetensors.torch
import torch

from shoal.storage.checkpoints import WEIGHTS, CheckpointStore
from shoal.storage.stores import Storage
from tests.support.forked_job import ForkedJob, keep, run_forked
from tests.support.gate import Gate
from tests.support.polling import JOB_ID
from tests.support.scenes import epochs_of, linear_loop, pause_at, resume

pytestmark = pytest.mark.slow

SCORE = {"metric": "score", "mode": "max"}


def scored(gate, scores):
    model, loop = linear_loop(epochs=len(scores))
    for epoch in epochs_of(model, loop, gate):
        if scores[epoch] is not None:
            loop.report(score=scores[epoch])


def test_patience_goes_back_with_the_weights(tmp_path):
    gate, spec = Gate(4 * 32), {"stop": SCORE | {"patience": 2}, "sync": {}}
    with ForkedJob(tmp_path, scored, gate, [1, 2, 3, 4, 5, 6], **spec) as job:
        block = job.add()
        job.until(lambda _: gate.reached)
        job.processes[block][0].kill()
        job.until_event("lost")
        gate.move_to()
        job.add()
        assert "spent its budget" in job.finish().conclusion
    assert job.of_kind("restored")[0].samples == 0


def test_patience_outlasts_a_pause(tmp_path):
    scores = [5, 4, 3, 2, 1, 0]
    job = resume(pause_at(tmp_path, scored, 72, scores, stop=SCORE | {"patience": 2}), scored, scores)
    assert job.last.training.samples == 3 * 32


@pytest.mark.parametrize(
    ("scores", "rule", "epochs"),
    [
        ([1, None, None, 2, None, None, 3, None], {"patience": 2}, 8),
        ([1, math.inf, math.nan, 5, 6], {"patience": 2}, 3),
        ([math.inf, 1, 3, 4], {"target": 3}, 3),
    ],
)
def test_values_that_are_absent_or_not_finite_win_nothing(tmp_path, scores, rule, epochs):
    job = run_forked(tmp_path, scored, None, scores, blocks=[1], stop=SCORE | rule)
    assert job.last.training.samples == 32 * epochs


def validates_within_an_epoch():
    model, loop = linear_loop(torch.randn(4000, 4), steps=100)
    weights = {}
    for _ in loop.epochs():
        for step, batch in enumerate(loop.batches(), start=1):
            loop.step(model(batch).square().mean())
            if step % 5 == 0:
                weights[step] = model.weight.detach().clone()
                loop.report(score=-abs(step - 10))
    keep(loop, weights)


@pytest.mark.parametrize("sync", [{}, {"local_steps": 2, "block_rounds": 2, "overlap": True}])
def test_in_less_than_an_epoch_the_rule_stops_and_the_best_weights_are_those_that_earned_it(tmp_path, sync):
    spec = {"stop": SCORE | {"patience": 2}, "checkpoints": {"best": SCORE}, "sync": sync}
    job = run_forked(tmp_path, validates_within_an_epoch, **spec)
    assert "score has not improved for 2 values" in job.last.conclusion
    assert 20 * 8 <= job.last.training.samples <= 32 * 8
    best = max(job.checkpoints, key=lambda manifest: manifest.metrics.get("score", -math.inf))
    assert (best.metrics["score"], best.progress.samples) == (0, 10 * 8)
    stored = CheckpointStore(Storage(job.settings.storage), JOB_ID).get(best, WEIGHTS)
    assert torch.equal(safetensors.torch.load(stored)["weight"], job.result()[10])


@pytest.mark.parametrize(
    ("spec", "warning"),
    [
        ({"stop": SCORE | {"patience": 3}}, "the job has only 3"),
        ({"stop": {"metric": "scroe", "target": 0}}, "but not scroe"),
        ({"checkpoints": {"best": {"metric": "scroe"}}}, "There is no best checkpoint"),
    ],
)
def test_a_rule_that_cannot_work_says_so(tmp_path, spec, warning):
    job = run_forked(tmp_path, scored, None, [1, 2, 3], blocks=[1], **spec)
    assert [warning in event.message for event in job.of_kind("warning")] == [True]


def stops_within_an_epoch():
    model, loop = linear_loop()
    for epoch in loop.epochs():
        for batch in loop.batches():
            loop.step(model(batch).mean())
            if epoch == 1:
                loop.stop()
        loop.report(score=epoch)


def test_the_value_after_an_epoch_that_was_cut_short_can_be_the_best(tmp_path):
    job = run_forked(tmp_path, stops_within_an_epoch, checkpoints={"best": SCORE})
    assert [(one.progress.samples, one.metrics["score"]) for one in job.checkpoints] == [(32, 0), (40, 1)]
    assert job.last.conclusion.startswith("Stopped early: the script ended it")
