"""An elastic Trainer with FSDP, against the stock Trainer with the whole model in one process."""

import json
from contextlib import chdir
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, Seq2SeqTrainer

from shoal.protocol.messages import RoundPlan
from shoal.protocol.progress import Budget
from shoal.trainers.sharding.replica import Replica
from shoal.trainers.step.micro_batches import MicroBatcher
from tests.support import hugging_face as hf
from tests.support import hugging_face_fsdp as fsdp
from tests.support.forked_job import run_under_torchrun
from tests.support.gate import Gate
from tests.support.hugging_face import TrainerJob, assert_same, logged, stored, warnings_of
from tests.support.hugging_face_fsdp import Script

pytestmark = pytest.mark.slow

BLOCKS = {"workers": {"min": 2, "max": 4, "per_block": 2, "sharded": True}}
EXACT = BLOCKS | {"sync": {"local_steps": 1}}
SHORT = {"num_train_epochs": 1, "eval_strategy": "epoch", "logging_steps": 1}


def assert_like(found, expected, tolerance=1e-8):
    torch.testing.assert_close(found["weights"], expected["weights"], rtol=0, atol=tolerance)
    assert_same(found, expected, max(tolerance, 1e-6))  # The Trainer sums its losses in float32.
    assert logged(found, "eval_accuracy") == logged(expected, "eval_accuracy")


def saved_in(folder):
    return {name: one for path in folder.glob("*.safetensors") for name, one in load_file(path).items()}


BY_SIZE = {"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 300}
UNDER_TORCHRUN = {
    "tied, checkpointed": (3, Script(fsdp={"activation_checkpointing": True}), 1e-8),
    "add_adapter, by size": (2, Script(fsdp.added_adapter, fsdp=BY_SIZE), 1e-8),
    "LoRA": (2, Script(fsdp.lora, fsdp={"reshard_after_forward": False}), 1e-8),
    "own fully_shard": (2, Script(fsdp.sharded_by_the_script, fsdp=None), 1e-8),
    "classifier": (2, Script(fsdp.classifier, fsdp={"transformer_layer_cls_to_wrap": "BertLayer"}), 1e-8),
    "own training_step": (3, Script(trainer=hf.TwoBackwardPasses), 1e-8),
    "stream": (
        2,
        Script(fsdp.gpt, fsdp.ScoresAStream, {"max_steps": 3}, stream=True),
        1e-8,
    ),
    # These compute their losses in float32.
    "label smoothing": (2, Script(hf.gpt, arguments={"label_smoothing_factor": 0.1}), 1e-5),
    "experts": (2, Script(hf.experts), 1e-5),
    "generation": (
        2,
        Script(hf.t5, Seq2SeqTrainer, {"predict_with_generate": True, "generation_max_length": 4}),
        1e-5,
    ),
    "sharded while loading": (2, Script(fsdp.pretrained_lora, fsdp=None), 1e-5),
}


@pytest.mark.parametrize("name", UNDER_TORCHRUN)
def test_under_torchrun_the_weights_logs_and_saved_model_are_the_stock_trainers(tmp_path, name):
    workers, script, tolerance = UNDER_TORCHRUN[name]
    script = script.with_arguments(**SHORT)
    config = transformers.LlamaConfig(**hf.LAYERS, **hf.SMALL)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    found = run_under_torchrun(tmp_path / "run", workers, fsdp.work_under_torchrun, script)
    (tmp_path / "one").mkdir()
    expected = script.unsharded(tmp_path / "one", workers)
    assert_like(found, expected, tolerance)
    out, stock = tmp_path / "run/0/out", tmp_path / "one/stock/out"
    torch.testing.assert_close(saved_in(out), saved_in(stock), rtol=0, atol=tolerance)
    for path in stock.glob("*.json"):
        assert json.loads((out / path.name).read_text()) == json.loads(path.read_text())
    assert list((tmp_path / "run/1/out").rglob("*")) == []


def test_fsdp_config_decides_the_layers_their_precision_and_their_passes(tmp_path):
    config = {"activation_checkpointing": True, "transformer_layer_cls_to_wrap": ["GPT2Block", "Embedding"]}
    script = Script(fsdp.half_gpt, fsdp=config, arguments={"bf16": True, "max_steps": 1})
    found = run_under_torchrun(tmp_path, 2, fsdp.watch_layers, script)
    # The words' embedding stays with the head that it is tied to.
    assert found["managed"] == ["", "transformer.wpe", "transformer.h.0", "transformer.h.1"]
    assert found["stored"] == {(DTensor, torch.float32)}
    # It has 2 of the evaluation's 3 batches. The loss is tried twice, and the step's 2 passes are repeated.
    assert found["passes"] == {(False, torch.bfloat16): 2, (True, torch.bfloat16): 2 + 2 * 2}


def test_two_blocks_of_two_are_the_stock_trainer_through_a_join_a_kill_and_a_pause(tmp_path):
    arguments = {"optim": "adamw_torch_fused", "learning_rate": 0.01, "weight_decay": 0.1}
    arguments |= {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    arguments |= {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_total_limit": 2}
    script = Script(trainer=hf.ScoresFirst, arguments=arguments, callbacks=(fsdp.SavesOnTheLeaderAlone,))
    gate = Gate(0)
    with TrainerJob(tmp_path, script, gate, fsdp.work, **EXACT) as first:
        leader = first.add(2)
        first.run_to(1)
        first.grow(2)
        first.run_to(6)
        first.kill(leader)
        first.run_to(7)
        first.pause()
    script.resume = True
    with TrainerJob(tmp_path, script, gate, fsdp.work, attempt=2, **EXACT) as job:
        job.add(2)
        job.run_to(9)
        job.grow(2)
        job.succeed()
    script.resume = None
    expected, results = script.unsharded(tmp_path), job.results()
    assert (len(results), expected["state"].best_global_step) == (4, 4)
    for result in results:
        assert_like(result, expected)
    assert warnings_of(first) + warnings_of(job) == []

    for name in stored(job):
        (path := tmp_path / "kept" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(job.output(name))
    out = tmp_path / "kept/out"
    assert {path.name for path in out.glob("checkpoint-*")} == {"checkpoint-4", "checkpoint-12"}
    for folder, step in {out: 4, out / "checkpoint-4": 4, out / "checkpoint-12": 12}.items():
        assert len(list(folder.glob("*.safetensors"))) > 1
        loaded = AutoModelForCausalLM.from_pretrained(folder).state_dict()
        torch.testing.assert_close(loaded, expected["evaluated"][step], rtol=0, atol=1e-8)


def test_local_steps_learn_and_leave_the_blocks_alike(tmp_path):
    arguments = {"eval_strategy": "steps", "eval_steps": 6, "optim": "adamw_torch", "learning_rate": 0.01}
    script = Script(samples=96, arguments=arguments | {"eval_on_start": True})
    with TrainerJob(tmp_path, script, Gate(0), fsdp.work, **BLOCKS, sync={"local_steps": 3}) as job:
        job.add(2)
        job.run_to(0)
        job.grow(2)
        assert job.succeed().training.samples == 3 * 96
    expected, (one, *others) = script.unsharded(tmp_path), job.results()
    for other in others:
        torch.testing.assert_close(other["weights"], one["weights"], rtol=0, atol=0)
    assert not one["weights"]["lm_head.weight"].allclose(expected["weights"]["lm_head.weight"], atol=1e-5)
    found, stock = logged(one, "loss"), logged(expected, "loss")
    assert found[2] - found[18] > 0.5 * (stock[2] - stock[18]) > 0
    assert logged(one, "eval_loss") == pytest.approx(logged(expected, "eval_loss"), abs=0.03)
    assert (len(others), warnings_of(job)) == (3, [])


@pytest.mark.parametrize(
    ("script", "spec", "reason"),
    [
        (Script(), {}, "resized in whole blocks"),
        (Script(fsdp=None), BLOCKS, "its model is not sharded. Give the TrainingArguments fsdp=True"),
        (Script(fsdp={"transformer_layer_cls_to_wrap": "Layer"}), BLOCKS, "has Layer, which the model lacks"),
        (Script(arguments={"optim": "adafactor"}), BLOCKS, "Adafactor cannot step sharded"),
        (Script(resume="uploaded/checkpoint-2"), BLOCKS, "resume_from_checkpoint cannot load a sharded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_job_that_cannot_be_right_fails_with_the_reason(tmp_path, script, spec, reason):
    with TrainerJob(tmp_path, script, Gate(), **spec) as job:
        job.add(2 if spec else 1)
        assert reason in job.finish().error


def test_a_checkpoint_of_the_trainers_that_is_passed_over_is_warned_of(tmp_path):
    script = Script(resume="out/checkpoint-2", arguments={"max_steps": 1})
    with TrainerJob(tmp_path, script, Gate(), **BLOCKS) as job:
        job.add(2)
        job.succeed()
    assert ["training starts at step 0" in message for message in warnings_of(job)] == [True]


def test_an_optimiser_of_the_unsharded_parameters_is_refused(tmp_path):
    with chdir(tmp_path):
        trainer = Script().build()
        trainer.create_optimizer()
        with pytest.raises(ValueError, match="already has an optimiser"):
            trainer.train()


def test_a_pass_that_is_halved_keeps_its_batches_whole():
    replica, order = Replica(), SimpleNamespace(plan=RoundPlan(12))
    replica.parts = 3
    batcher = MicroBatcher(Budget(24, 12, 1, "epochs", grain=4), 4, lambda position: position // 4, replica)
    passes = batcher.cut(list(range(12)), order, halves=True)
    assert len(passes) > 1
    assert all(len(one) % 4 == 0 for one in passes)


def test_in_one_process_the_script_trains_unsharded(tmp_path):
    script = Script(fsdp={"activation_checkpointing": True}, arguments=SHORT)
    assert_like(script.here(tmp_path / "elastic"), script.unsharded(tmp_path, workers=1))
