"""Scripts for transformers' `Trainer` on tiny models, which run the same with and without `elastic`."""

import os
from contextlib import chdir
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import transformers
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import EarlyStoppingCallback, Seq2SeqTrainer, Trainer, TrainerCallback

import shoal.trainers.huggingface.trainer  # noqa: F401
from shoal.protocol.worker_settings import read_worker_settings
from shoal.storage.stores import Storage, output_prefix
from shoal.trainers.huggingface import elastic
from tests.support.forked_job import ForkedJob, preload
from tests.support.gate import Gate
from tests.support.polling import JOB_ID

preload(__name__, "peft")

WORDS = 30
SMALL = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
LAYERS = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def gpt():
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, n_positions=16, **dropouts, **SMALL)
    return transformers.GPT2LMHeadModel(config)


def lora():
    from peft import LoraConfig, get_peft_model  # The tests on a GPU do without it.

    return get_peft_model(gpt(), LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))


def experts():
    """Its loss is a mean over tokens, plus a term for each batch."""
    router = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.1}
    config = transformers.MixtralConfig(num_key_value_heads=2, **router, **LAYERS, **SMALL)
    return transformers.MixtralForCausalLM(config)


def classifier():
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertForSequenceClassification(transformers.BertConfig(**dropouts, **LAYERS, **SMALL))


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(dropout_rate=0.0, decoder_start_token_id=0, **sizes, **SMALL)
    return transformers.T5ForConditionalGeneration(config)


def sentences(count, *, seed=0, classes=False):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 12, [count], generator=generator).tolist()
    rows = [torch.randint(2, WORDS, [length], generator=generator) for length in lengths]
    return [{"input_ids": row, "labels": row[0] % 2 if classes else row} for row in rows]


def pad(samples):
    ids, labels = ([sample[name] for sample in samples] for name in ("input_ids", "labels"))
    ids = pad_sequence(ids, batch_first=True)
    labels = pad_sequence(labels, True, -100) if labels[0].ndim else torch.stack(labels)
    return {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": labels}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self._samples = samples

    def __iter__(self):
        return iter(self._samples)


class WeightedClasses(Trainer):
    """As in transformers' own guide, it takes `num_items_in_batch` and ignores it."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = cross_entropy(outputs.logits, labels, weight=outputs.logits.new_tensor([1.0, 5.0]))
        return (loss, outputs) if return_outputs else loss


class PullsWeightsIn(Trainer):
    """It passes `num_items_in_batch` on, and adds a term for each batch."""

    def compute_loss(self, model, inputs, **options):
        return super().compute_loss(model, inputs, **options) + 0.1 * model.lm_head.weight.square().sum()


class TwoBackwardPasses(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        backwards = {name: one.flip(1) for name, one in inputs.items()}
        return sum(Trainer.training_step(self, model, one, num_items_in_batch) for one in (inputs, backwards))


class Scores(TrainerCallback):
    """The best score is at step 4."""

    def on_evaluate(self, args, state, control, metrics, **_):
        metrics["eval_score"] = -abs(state.global_step - 4)


class ScoresFirst(Trainer):
    def evaluate(self, *arguments, **options):
        if not isinstance(self.callback_handler.callbacks[1], Scores):
            self.callback_handler.callbacks.insert(1, Scores())
        return super().evaluate(*arguments, **options)


class Recorder(TrainerCallback):
    """Notes each event. Like many callbacks, it opens a file when training begins on the main process."""

    def __init__(self, gate):
        self.events, self.evaluated, self._gate = [], {}, gate

    def on_train_begin(self, args, state, control, **_):
        if state.is_world_process_zero:
            self._path = Path(args.output_dir, "steps.txt")

    def on_step_begin(self, args, state, control, **_):
        self._gate.wait_at(state.global_step)

    def on_step_end(self, args, state, control, **_):
        self.events.append((state.global_step, round(state.epoch, 6)))
        if state.is_world_process_zero:
            with self._path.open("a") as file:
                print(state.global_step, file=file)

    def on_evaluate(self, args, state, control, model, **_):
        self.evaluated[state.global_step] = weights_of(model)


@dataclass
class Script:
    """By default an epoch is 4 steps, the last of which has a whole batch and a short one."""

    model: object = gpt
    trainer: type = Trainer
    arguments: dict = field(default_factory=dict)
    samples: int = 42
    stream: bool = False
    patience: int | None = None
    callbacks: tuple = ()
    resume: str | None = None

    def with_arguments(self, **arguments):
        return replace(self, arguments=self.arguments | arguments)

    def build(self, wrap=elastic, gate=None):
        if "RANK" in os.environ:  # As torchrun does. accelerate would give each process all the cores.
            os.environ["OMP_NUM_THREADS"] = "1"
        transformers.set_seed(0)
        model, classes = self.model(), self.model.__name__ == "classifier"
        kind = transformers.Seq2SeqTrainingArguments if self.trainer is Seq2SeqTrainer else None
        arguments = {
            "output_dir": "out",
            "per_device_train_batch_size": 4,
            "gradient_accumulation_steps": 3,
            "num_train_epochs": 3,
            # Adam would hide a gradient of the wrong size.
            "optim": "sgd",
            "learning_rate": 0.1,
            "max_grad_norm": 3.0,
            "warmup_steps": 2,
            "logging_steps": 2,
            "save_strategy": "no",
            "use_cpu": True,
        }
        data = sentences(self.samples, classes=classes)
        stopping = [EarlyStoppingCallback(self.patience)] if self.patience else []
        return wrap(self.trainer)(
            model=model,
            args=(kind or transformers.TrainingArguments)(**arguments | self.arguments),
            train_dataset=Stream(data) if self.stream else data,
            eval_dataset=sentences(8, seed=1, classes=classes),
            data_collator=pad,
            callbacks=[Recorder(gate or Gate()), *stopping, *(one() for one in self.callbacks)],
        )

    def run(self, wrap=elastic, gate=None):
        trainer = self.build(wrap, gate)
        output = trainer.train(self.resume)
        trainer.save_model()
        (recorder,) = (one for one in trainer.callback_handler.callbacks if isinstance(one, Recorder))
        return {
            "weights": weights_of(trainer.model),
            "state": trainer.state,
            "loss": output.training_loss,
            "events": recorder.events,
            "evaluated": recorder.evaluated,
        }

    def here(self, folder, wrap=elastic):
        folder.mkdir(exist_ok=True)
        with chdir(folder):
            return self.run(wrap)

    def stock(self, folder):
        return self.here(folder / "stock", lambda trainer: trainer)


def weights_of(model):
    return {
        name: (one.full_tensor() if isinstance(one, DTensor) else one).to("cpu", copy=True)
        for name, one in model.state_dict().items()
    }


def work(script, gate):
    # As a supervisor does, which makes accelerate use DDP.
    if not (script.arguments.get("use_cpu", True) or "RANK" in os.environ):
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.save(script.run(gate=gate), read_worker_settings().output_dir.with_name("result.pt"))


class TrainerJob(ForkedJob):
    """Its workers wait at the start of the step that follows `gate.position` steps."""

    def __init__(self, folder, script, gate, worker=work, **spec):
        super().__init__(folder, worker, script, gate, **{"workers": {"min": 1, "max": 8}} | spec)
        self.gate = gate

    def run_to(self, step):
        self.gate.move_to(step)
        self.until(lambda _: self.gate.reached)

    def grow(self, size=1):
        return self.until_block(self.add(size), "ready").block

    def kill(self, block):
        self.processes[block][0].kill()
        self.until_block(block, "ended")

    def pause(self):
        self.retire(*self.processes)
        self.gate.move_to(self.gate.position + 2)
        for block in self.processes:
            self.until_block(block, "ended")

    def succeed(self):
        self.gate.move_to()
        status = self.finish()
        assert status.outcome == "succeeded", status.error
        return status

    def results(self):
        return [torch.load(path, weights_only=False) for path in sorted(self.folder.glob("b*/*/result.pt"))]


def stored(job):
    return set(Storage(job.settings.storage).sizes(output_prefix(JOB_ID)))


def warnings_of(job):
    return [event.message for event in job.of_kind("warning") + job.of_kind("differed")]


def logged(result, name):
    return {entry["step"]: entry[name] for entry in result["state"].log_history if name in entry}


def assert_same(found, expected, tolerance=1e-5):
    """The weights, the counts, and all that was logged apart from times."""
    close = {"rtol": tolerance * 10, "atol": tolerance}
    torch.testing.assert_close(found["weights"], expected["weights"], **close)
    for name in ("loss", "grad_norm", "learning_rate", "eval_loss", "epoch", "train_loss"):
        torch.testing.assert_close(logged(found, name), logged(expected, name), **close)
    for name in ("global_step", "epoch", "max_steps", "best_global_step", "best_model_checkpoint"):
        assert getattr(found["state"], name) == getattr(expected["state"], name)
    assert found["events"] == expected["events"][-len(found["events"]) :] or not found["events"]
