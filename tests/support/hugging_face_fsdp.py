"""A script for a `Trainer` with FSDP, in float64. With no `fsdp` and no `elastic` it is the reference."""

import os
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback

from shoal.trainers.huggingface import elastic, model_files
from tests.support import hugging_face as hf
from tests.support.forked_job import preload
from tests.support.gate import Gate

preload(__name__)


def float64_loss(logits, labels, num_items_in_batch=None, **_):
    """transformers' own is the same, but in float32."""
    total = cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")
    return total / (labels[:, 1:].ne(-100).sum() if num_items_in_batch is None else num_items_in_batch)


def gpt():
    """Its embedding is tied to its head."""
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(n_embd=8, n_layer=2, n_head=2, n_positions=16, **dropouts, **hf.SMALL)
    model = transformers.GPT2LMHeadModel(config).double()
    model.loss_function = float64_loss
    return model


def lora_on(target, **options):
    import peft  # The tests on a GPU do without it.

    return peft.LoraConfig(r=1, target_modules=[target], task_type="CAUSAL_LM", **options)


def with_adapter(model, config):
    import peft

    return peft.get_peft_model(model, config).to(model.dtype)


def lora():
    """At rank 1, a worker's shard of an adapter may be empty."""
    return with_adapter(gpt(), lora_on("c_attn", fan_in_fan_out=True))


def added_adapter():
    (model := gpt()).add_adapter(lora_on("c_attn", fan_in_fan_out=True))
    return model.double()


def half_gpt():
    return gpt().bfloat16()


def classifier():
    return hf.classifier().double()


def sharded_by_the_script():
    model = gpt()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        for module in (*model.transformer.h, model):
            fully_shard(module)
    return model


def pretrained_lora():
    """Each process reads only its own shards of the base model, and the adapters are not sharded."""
    config = transformers.DistributedConfig(fsdp_size=int(os.environ.get("WORLD_SIZE", 1)))
    base = AutoModelForCausalLM.from_pretrained(Path.cwd().parents[1] / "base", distributed_config=config)
    return with_adapter(base, lora_on("v_proj"))


def accuracy(output):
    predictions = output.predictions[0] if isinstance(output.predictions, tuple) else output.predictions
    guesses = predictions.argmax(-1) if predictions.dtype.kind == "f" else predictions
    return {"accuracy": guesses.sum() / guesses.size}


class ScoresAStream(Trainer):
    def __init__(self, eval_dataset, **given):
        given["preprocess_logits_for_metrics"] = lambda logits, _: logits.argmax(-1)
        super().__init__(eval_dataset=hf.Stream(eval_dataset), **given)


class SavesOnTheLeaderAlone(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_save |= state.is_world_process_zero and state.global_step == 1


@dataclass
class Script(hf.Script):
    """At 2 workers an epoch is 4 steps. The last has a whole batch and a short one."""

    model: object = gpt
    trainer: type = Trainer
    samples: int = 54
    fsdp: dict | None = field(default_factory=dict)
    """The `fsdp_config`, or None to leave `fsdp` off."""

    def build(self, wrap=elastic, gate=None):
        arguments = {"gradient_accumulation_steps": 2, "per_device_eval_batch_size": 3, "max_grad_norm": 1.0}
        if self.fsdp is not None:
            arguments |= {"fsdp": True, "fsdp_config": dict(self.fsdp)}
        trainer = hf.Script.build(replace(self, arguments=arguments | self.arguments), wrap, gate)
        trainer.compute_metrics = accuracy
        return trainer

    def unsharded(self, folder, workers=2):
        """What the stock Trainer gives in one process, at the same global batch."""
        accumulation = self.arguments.get("gradient_accumulation_steps", 2) * workers
        arguments = self.arguments | {"gradient_accumulation_steps": accumulation}
        return replace(self, arguments=arguments, fsdp=None).stock(folder)


def work(script, gate):
    model_files.FILE_BYTES = 8000
    hf.work(script, gate)


def work_under_torchrun(script):
    model_files.FILE_BYTES = 8000
    keep_on_first(script.run(gate=Gate()))


def watch_layers(script):
    """Notes which modules FSDP manages, and what a layer's passes are like."""
    trainer, passes = script.build(), Counter()
    trainer.model.transformer.h[0].ln_1.register_forward_pre_hook(
        lambda norm, _: passes.update([(norm.training, norm.weight.dtype)])
    )
    trainer.evaluate()
    trainer.train()
    managed = [name for name, one in trainer.model.named_modules() if isinstance(one, FSDPModule)]
    stored = {(type(one), one.dtype) for one in trainer.model.parameters()}
    keep_on_first({"managed": managed, "passes": passes, "stored": stored})


def keep_on_first(result):
    if dist.get_rank() == 0:
        Path("output").mkdir()
        torch.save(result, "output/result.pt")
