"""These fail when transformers changes what `trainers/huggingface/internals.py` relies on."""

import ast
import inspect
import re
from pathlib import Path

import pytest
from transformers import PreTrainedModel, Trainer, TrainerCallback, distributed

from shoal.trainers.huggingface import internals
from tests.support.hugging_face import Script

pytestmark = pytest.mark.slow

REPLACED_OR_USED = {
    "_clip_grad_norm",
    "_get_grad_norm",
    "_get_learning_rate",
    "_globalstep_last_logged",
    "_maybe_log_save_evaluate",
    "_tr_loss",
    "_track_num_input_tokens",
    "callback_handler",
    "control",
    "current_flos",
    "current_gradient_accumulation_steps",
    "floating_point_ops",
    "get_batch_samples",
    "lr_scheduler",
    "optimizer",
    "state",
    "training_step",
    "accelerator",
    "args",
}
FOR_RESUMING_OR_SHARDING = {
    "_defer_fsdp_gradient_reduction",
    "_load_rng_state",
    "get_resumed_dataloader",
    "is_distributed_loading_by_transformers",
    "model",
}


def test_the_stock_epoch_does_nothing_that_the_elastic_one_leaves_out():
    used = set(re.findall(r"self\.(\w+)", inspect.getsource(Trainer._run_epoch)))
    assert used - FOR_RESUMING_OR_SHARDING == REPLACED_OR_USED


def test_every_private_name_is_still_in_transformers():
    tree = ast.parse(inspect.getsource(internals))
    names = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    names |= {name for name in vars(internals.OpenTrainer) if not name.endswith("__")}
    names |= {*internals.LOOP_METHODS, *internals._LOSS_SUMS}
    source = "".join(map(inspect.getsource, (Trainer, PreTrainedModel, distributed.fsdp)))
    assert [name for name in names if name.startswith("_") and not re.search(rf"[.\"]{name}\b", source)] == []


def test_no_other_module_uses_a_private_name():
    for path in set(Path(internals.__file__).parent.glob("*.py")) - {Path(internals.__file__)}:
        attributes = [
            node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)
        ]
        private = [node for node in attributes if re.match("_[a-z]", node.attr)]
        assert {ast.unparse(node.value) for node in private} <= {"self"}, path.name


def test_callbacks_get_the_stock_events_in_the_stock_order(tmp_path):
    seen = []

    def note(event):
        def method(_, args, state, control, **given):
            seen.append((event, state.global_step, state.epoch, given["optimizer"] is None))

        return method

    events = [name for name in vars(TrainerCallback) if name.startswith("on_")]
    watcher = type("Watcher", (TrainerCallback,), {event: note(event) for event in events})
    arguments = {"eval_strategy": "epoch", "save_strategy": "steps", "save_steps": 3, "num_train_epochs": 2}
    script = Script(arguments=arguments, callbacks=(watcher,))
    script.stock(tmp_path)
    expected, seen[:] = list(seen), []
    script.here(tmp_path / "elastic")
    assert seen == expected
    assert set(events) - {event for event, *_ in seen} == {"on_predict", "on_push_begin"}
