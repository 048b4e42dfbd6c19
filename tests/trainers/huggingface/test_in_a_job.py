"""An elastic Trainer on several worker processes, against the stock Trainer on one."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from shoal.storage.stores import output_prefix
from tests.support import hugging_face as hf
from tests.support.gate import Gate
from tests.support.hugging_face import (
    ScoresFirst,
    Script,
    TrainerJob,
    assert_same,
    logged,
    stored,
    warnings_of,
)
from tests.support.polling import JOB_ID

pytestmark = pytest.mark.slow

EXACT = {"sync": {"local_steps": 1}}
KEPT = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}


@pytest.mark.parametrize(
    ("script", "warning"),
    [
        (Script(), None),
        (Script(hf.classifier), None),
        (Script(hf.experts), "work for only 3 workers"),
        (Script(hf.classifier, hf.WeightedClasses), "work for only 3 workers"),
        (Script(trainer=hf.TwoBackwardPasses), "work for only 3 workers"),
        (Script(stream=True, samples=46, arguments={"max_steps": 10}), None),
    ],
    ids=["language model", "classifier", "experts", "own compute_loss", "own training_step", "stream"],
)
def test_each_kind_of_loss_is_the_stock_one_through_joins_and_a_kill(tmp_path, script, warning):
    with TrainerJob(tmp_path, script, Gate(0), **EXACT) as job:
        leader = job.add()
        job.run_to(1)
        job.grow(2)
        job.run_to(3)
        job.grow(2)
        job.run_to(6)
        job.kill(leader)
        job.succeed()
    expected, results = script.stock(tmp_path), job.results()
    assert len(results) == 4
    for result in results:
        assert_same(result, expected)
    assert [warning in message for message in warnings_of(job)] == ([True] if warning else [])


def test_the_global_batch_is_multiplied_by_the_first_workers(tmp_path):
    script = Script(samples=50, arguments={"gradient_accumulation_steps": 2})
    with TrainerJob(tmp_path, script, Gate(), workers={"min": 2}, **EXACT) as job:
        job.add(2)
        status = job.succeed()
    assert (status.training.batch_size, status.training.samples) == (16, 150)
    assert_same(job.results()[0], script.with_arguments(gradient_accumulation_steps=4).stock(tmp_path))


def test_early_stopping_and_the_best_model_outlast_a_kill_and_a_pause(tmp_path):
    arguments = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_total_limit": 2}
    arguments |= {"num_train_epochs": 6, "eval_on_start": True, "report_to": "tensorboard"}
    script, gate = Script(trainer=ScoresFirst, patience=5, arguments=arguments | KEPT), Gate(0)
    with TrainerJob(tmp_path, script, gate, **EXACT) as first:
        leader = first.add()
        first.run_to(1)
        follower = first.grow()
        first.run_to(6)
        assert list((tmp_path / follower / "0/out").iterdir()) == []
        first.kill(leader)
        first.run_to(9)
        first.pause()
    with TrainerJob(tmp_path, script, gate, attempt=2, **EXACT) as job:
        job.add(2)
        job.succeed()

    expected = script.stock(tmp_path)
    assert (expected["state"].global_step, expected["state"].best_global_step) == (14, 4)
    assert len(job.results()) == 2
    for result in job.results():
        assert_same(result, expected)
    folders = {name.split("/")[1] for name in stored(job) if name.count("/") > 1}
    assert folders == {"checkpoint-4", "checkpoint-14", "runs"}
    saved = safetensors.torch.load(job.output("out/model.safetensors"))
    torch.testing.assert_close(saved, {name: expected["evaluated"][4][name] for name in saved})
    assert json.loads(job.output("out/checkpoint-14/trainer_state.json"))["best_global_step"] == 4
    assert job.output("out/steps.txt").split()[-8:] == [str(step).encode() for step in range(7, 15)]

    curve = first.curve("eval_loss") + job.curve("eval_loss")
    assert [samples for samples, _ in curve] == [0, 24, 42, 66, 84, 108, 126, 150]
    assert [value for _, value in curve] == pytest.approx(list(logged(expected, "eval_loss").values()))
    assert {point.name for point in job.metrics} == {
        "loss",
        "eval_loss",
        "grad_norm",
        "learning_rate",
        "train_loss",
    }
    assert warnings_of(first) + warnings_of(job) == []


def test_the_best_checkpoint_is_written_again_if_its_folder_is_lost(tmp_path):
    arguments = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_total_limit": 1}
    script = Script(trainer=ScoresFirst, arguments=arguments | KEPT)
    with TrainerJob(tmp_path, script, Gate(0), **EXACT) as job:
        leader = job.add()
        job.run_to(1)
        job.grow()
        job.run_to(5)
        shutil.rmtree(tmp_path / "storage" / output_prefix(JOB_ID) / "out/checkpoint-4")
        shutil.rmtree(tmp_path / leader / "0/out/checkpoint-4")
        job.kill(leader)
        job.succeed()
    best, saved = script.stock(tmp_path)["evaluated"][4], job.output("out/checkpoint-4/model.safetensors")
    saved = safetensors.torch.load(saved)
    torch.testing.assert_close(saved, {name: best[name] for name in saved})


def test_a_job_goes_on_from_the_trainers_own_checkpoint(tmp_path):
    script = Script(arguments=KEPT)
    expected = script.stock(tmp_path)
    script.resume = str(tmp_path / "stock/out/checkpoint-6")
    with TrainerJob(tmp_path, script, Gate(0), **EXACT) as job:
        job.add()
        job.run_to(7)
        job.grow()
        assert job.succeed().training.samples == 126
    for result in job.results():
        torch.testing.assert_close(result["weights"], expected["weights"])
        assert result["events"][-1] == (12, 3)
    assert job.results()[0]["events"] == expected["events"][6:]


def resume_and_score(script, gate):
    """As transformers' own examples do, with an adapter whose first weights differ on each worker."""
    trainer = script.build(gate=gate)
    trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))
    trainer.save_metrics("eval", trainer.evaluate())
    trainer.evaluate(trainer.train_dataset)
    trainer.save_model("final")
    torch.save({"weights": hf.weights_of(trainer.model), "state": trainer.state}, "result.pt")


def unseeded_lora():
    model = hf.lora()
    torch.default_generator.seed()
    torch.nn.init.normal_(model.transformer.h[0].attn.c_attn.lora_A["default"].weight)
    return model


def test_a_script_may_resume_by_itself_and_evaluate_and_save_after_training(tmp_path):
    arguments = {"load_best_model_at_end": True, "metric_for_best_model": "score", "optim": "adamw_torch"}
    script, gate = Script(unseeded_lora, ScoresFirst, arguments | KEPT), Gate(0)
    with TrainerJob(tmp_path, script, gate, resume_and_score, **EXACT) as first:
        first.add()
        first.run_to(4)
        first.pause()
    with TrainerJob(tmp_path, script, gate, resume_and_score, attempt=2, **EXACT) as job:
        job.add()
        job.run_to(7)
        job.grow()
        assert job.succeed().training.samples == 126
    one, other = job.results()
    torch.testing.assert_close(one["weights"], other["weights"], rtol=0, atol=0)
    losses = [entry["eval_loss"] for entry in one["state"].log_history if "eval_loss" in entry]
    assert (len(losses), losses[-2]) == (8, losses[1])
    ends = [job.curve(name)[-1] for name in ("eval_loss", "eval_loss_2", "eval_loss_3")]
    assert ends == [(126, pytest.approx(loss)) for loss in losses[-3:]]
    assert stored(job) >= {"final/adapter_model.safetensors", "out/eval_results.json"}
    assert warnings_of(first) + warnings_of(job) == []


class EvaluatesAtStep7(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_evaluate |= state.global_step == 7


@pytest.mark.parametrize(
    "spec", [{}, {"sync": {"local_steps": 4, "overlap": True}}], ids=["default sync", "overlapped"]
)
def test_under_local_steps_only_averaged_weights_are_evaluated(tmp_path, spec):
    arguments = {"eval_strategy": "steps", "eval_steps": 5, "optim": "adamw_torch", "learning_rate": 0.003}
    script = Script(samples=144, arguments=arguments, callbacks=(EvaluatesAtStep7,))
    with TrainerJob(tmp_path, script, Gate(0), **spec) as job:
        leader = job.add()
        job.run_to(0)
        job.grow()
        job.grow()
        job.run_to(17)
        job.kill(leader)
        assert job.succeed().training.samples == 3 * 144
    (one, other), expected = job.results(), script.stock(tmp_path)
    torch.testing.assert_close(one["evaluated"], other["evaluated"], rtol=0, atol=0)
    torch.testing.assert_close(one["weights"], other["weights"], rtol=0, atol=0)
    assert one["events"] == expected["events"][-len(one["events"]) :]
    assert set(one["evaluated"]) >= {10, 15, 25, 30, 35, 36}
    assert logged(one, "learning_rate") == logged(expected, "learning_rate")
    assert logged(one, "eval_loss")[36] == pytest.approx(logged(expected, "eval_loss")[36], abs=0.02)
    assert not one["weights"]["lm_head.weight"].allclose(expected["weights"]["lm_head.weight"], atol=1e-5)
    assert warnings_of(job) == []


def test_a_leader_that_was_late_logs_no_loss_of_zero_for_the_steps_that_it_missed(tmp_path):
    script, stall = Script(samples=384, arguments={"num_train_epochs": 1}), Gate(0)
    spec = {"workers": {"min": 2}, "sync": {"local_steps": 2, "staleness": 50}}
    with TrainerJob(tmp_path, script, Gate(10), **spec) as job:
        job.until_block(job.add(1, script, stall), "training")
        job.add()
        job.run_to(10)
        stall.move_to()
        job.succeed()
    assert job.of_kind("late")
    assert min(logged(job.results()[0], "loss").values()) > 2


def test_a_stop_rule_ends_training_on_what_the_trainer_logs(tmp_path):
    script = Script(arguments={"eval_strategy": "epoch", "num_train_epochs": 50})
    stop = {"metric": "eval_loss", "mode": "min", "target": 10}
    with TrainerJob(tmp_path, script, Gate(), stop=stop, workers={"min": 1}, **EXACT) as job:
        job.add()
        job.succeed()
    assert job.results()[0]["state"].global_step == 4
    assert "out/model.safetensors" in stored(job)


def test_a_count_of_tokens_that_is_only_an_estimate_is_warned_of(tmp_path):
    script = Script(trainer=hf.PullsWeightsIn, stream=True, arguments={"max_steps": 2})
    with TrainerJob(tmp_path, script, Gate(), **EXACT) as job:
        job.add()
        job.succeed()
    assert ["num_items_in_batch" in message for message in warnings_of(job)] == [True]


def train_twice(script, gate):
    trainer = script.build()
    trainer.train()
    trainer.train()


def test_a_second_training_is_refused(tmp_path):
    with TrainerJob(tmp_path, Script(arguments={"max_steps": 1}), Gate(), train_twice) as job:
        job.add()
        assert "An elastic job trains once" in job.finish().error
