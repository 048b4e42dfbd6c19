"""Outside Shoal, an elastic Trainer does what the stock one does."""

import shutil
import subprocess
import sys
from contextlib import chdir

import datasets
import pytest
import torch
from transformers import Seq2SeqTrainer, Trainer, TrainerCallback

from shoal.trainers.huggingface import elastic
from tests.support import hugging_face as hf
from tests.support.hugging_face import Script, assert_same

pytestmark = pytest.mark.slow

EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}
SAVED = {"save_strategy": "steps", "save_steps": 2}


class ShortEpochs(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step % 3 == 0


SCRIPTS = {
    "language model": Script(arguments={"include_num_input_tokens_seen": "non_padding"}),
    "LoRA and AdamW": Script(hf.lora, arguments={"optim": "adamw_torch", "learning_rate": 0.01}),
    "experts": Script(hf.experts),
    "classifier": Script(hf.classifier),
    "Seq2SeqTrainer": Script(hf.t5, Seq2SeqTrainer),
    "own compute_loss": Script(hf.classifier, hf.WeightedClasses),
    "own compute_loss that counts": Script(trainer=hf.PullsWeightsIn),
    "own training_step": Script(trainer=hf.TwoBackwardPasses),
    "label smoothing": Script(arguments={"label_smoothing_factor": 0.1}),
    "max_steps": Script(arguments={"max_steps": 7, "eval_on_start": True, **EVALUATED}),
    "part of an epoch": Script(arguments={"num_train_epochs": 1.5, "max_grad_norm": 0}),
    "drop_last": Script(arguments={"dataloader_drop_last": True, "dataloader_num_workers": 1}),
    "by length": Script(arguments={"train_sampling_strategy": "group_by_length", "num_train_epochs": 1}),
    "batch sampler": Script(arguments={"train_sampling_strategy": "batch_rebalance"}),
    "stream": Script(stream=True, samples=46, arguments={"max_steps": 10}),
    "short epochs": Script(callbacks=(ShortEpochs,)),
    "plateau": Script(
        arguments={
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
            "metric_for_best_model": "loss",
            "eval_strategy": "epoch",
        }
    ),
    "early stopping": Script(
        patience=2,
        arguments={
            "learning_rate": 1,
            "load_best_model_at_end": True,
            "save_total_limit": 1,
            **EVALUATED,
            **SAVED,
        },
    ),
}


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_weights_logs_and_files_are_the_stock_trainers(tmp_path, name):
    found, expected = SCRIPTS[name].here(tmp_path / "elastic"), SCRIPTS[name].stock(tmp_path)
    assert_same(found, expected)
    assert found["events"] == expected["events"]
    for count in ("total_flos", "num_input_tokens_seen"):
        assert getattr(found["state"], count) == getattr(expected["state"], count)
    assert files_in(tmp_path / "elastic") == files_in(tmp_path / "stock")


@pytest.mark.parametrize(("step", "arguments"), [(4, {}), (6, {}), (12, {}), (6, {"max_steps": 7})])
def test_it_resumes_from_a_stock_trainers_checkpoint(tmp_path, step, arguments):
    script = Script(arguments={"optim": "adamw_torch", "learning_rate": 0.01, **SAVED, **arguments})
    expected = script.stock(tmp_path)
    script.resume = shutil.copytree(tmp_path / f"stock/out/checkpoint-{step}", tmp_path / "start")
    found = script.here(tmp_path / "elastic")
    torch.testing.assert_close(found["weights"], expected["weights"], rtol=0, atol=1e-4)
    assert found["events"] == expected["events"][step:]


def test_a_data_set_of_hugging_faces_loses_its_unused_columns_and_generation_is_scored(tmp_path):
    def run(wrap):
        trainer = Script(hf.t5, Seq2SeqTrainer, arguments).build(wrap)
        rows = [{"text": "", **{name: one.tolist() for name, one in row.items()}} for row in hf.sentences(20)]
        trainer.train_dataset = datasets.Dataset.from_list(rows).with_format("torch")
        trainer.compute_metrics = lambda output: {"sum": int(output.predictions.sum())}
        trainer.train()
        return hf.weights_of(trainer.model), hf.logged({"state": trainer.state}, "eval_sum")

    arguments = {"eval_strategy": "epoch", "predict_with_generate": True, "generation_max_length": 4}
    with chdir(tmp_path):
        found, expected = run(elastic), run(lambda trainer: trainer)
    assert list(found[1]) == [2, 4, 6]
    torch.testing.assert_close(found, expected)


def test_the_count_of_a_steps_tokens_is_of_the_ones_that_a_random_collator_left(tmp_path):
    def mask(samples):
        batch = hf.pad(samples)
        return batch | {"labels": batch["labels"].where(torch.rand(batch["labels"].shape) < 0.5, -100)}

    def loss(outputs, labels, num_items_in_batch):
        own = trainer.get_batch_samples(iter([{"labels": labels}]), 1, labels.device)[1]
        seen.append((int(own), int(num_items_in_batch)))
        return outputs.logits.mean()

    seen = []
    with chdir(tmp_path):
        trainer = Script(samples=24, arguments={"num_train_epochs": 2}).build()
        trainer.data_collator, trainer.compute_loss_func = mask, loss
        trainer.train()
    steps = torch.tensor(seen).view(4, 3, 2)
    assert steps[..., 0].sum(1, keepdim=True).eq(steps[..., 1]).all()


def test_a_stream_is_not_silently_begun_again_on_resuming(tmp_path):
    script = Script(stream=True, arguments={"max_steps": 4, **SAVED})
    script.stock(tmp_path)
    script.resume = str(tmp_path / "stock/out/checkpoint-2")
    with pytest.raises(ValueError, match="cannot find its place in a stream"):
        script.here(tmp_path / "elastic")


class OwnEpochs(Trainer):
    def _run_epoch(self, **_):
        pass


class OwnTrain(Trainer):
    def train(self, *_):
        pass


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (Script(arguments={"fsdp": True, "fsdp_config": {"version": 1}}), "FSDP1 cannot be resized"),
        (Script(arguments={"fsdp": "full_shard offload"}), "cpu_offload cannot be resized"),
        (Script(arguments={"auto_find_batch_size": True}), "auto_find_batch_size"),
        (Script(arguments={"optim": "lomo"}), "optim='lomo'"),
        (Script(trainer=OwnEpochs), "overrides _run_epoch"),
        (Script(trainer=OwnTrain), "a training loop of its own"),
        (Script(hf.experts, arguments={"train_sampling_strategy": "batch_rebalance"}), "each batch whole"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_resize_is_refused_with_the_way_to_run_it(tmp_path, script, reason):
    with pytest.raises(ValueError, match=f"{reason}.* without elastic.*`elastic: false`"):
        script.here(tmp_path)


def test_deepspeed_is_refused_before_it_is_set_up(tmp_path):
    with chdir(tmp_path):
        args = Script().build().args
        args.deepspeed = "zero3.json"  # The arguments themselves would import DeepSpeed.
        with pytest.raises(ValueError, match="DeepSpeed cannot be resized"):
            elastic(Trainer)(model=hf.gpt(), args=args)


def test_the_class_keeps_its_name_and_can_be_subclassed(tmp_path):
    class Mine(elastic(Trainer)):
        compute_loss = hf.WeightedClasses.compute_loss

    assert elastic(Seq2SeqTrainer).__name__ == "Seq2SeqTrainer"
    assert elastic(Mine) is Mine
    expected = Script(hf.classifier, hf.WeightedClasses).stock(tmp_path)
    assert_same(Script(hf.classifier, Mine).here(tmp_path / "elastic"), expected)


def test_a_trainer_in_the_place_of_its_class_gets_advice(tmp_path):
    with chdir(tmp_path), pytest.raises(TypeError, match=r"as in elastic\(Trainer\)\(model"):
        elastic(Script().build())


def test_importing_the_adapter_does_not_import_transformers():
    code = "import sys, shoal.trainers.huggingface; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
