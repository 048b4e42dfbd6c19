"""The Trainer example's own script on distilgpt2, against the same script without its two lines."""

import runpy
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from huggingface_hub import try_to_load_from_cache
from transformers import DefaultFlowCallback

from shoal.storage.stores import Storage, output_prefix
from tests.support.examples import EXAMPLES
from tests.support.forked_job import start
from tests.support.gate import Gate
from tests.support.hugging_face import TrainerJob
from tests.support.polling import JOB_ID

pytestmark = pytest.mark.slow

SCRIPT = EXAMPLES / "trainer/train.py"
ADAPTER = "out/adapter_model.safetensors"


def run(command, gate):
    DefaultFlowCallback.on_step_begin = lambda _, args, state, *__, **___: gate.wait_at(state.global_step)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


def open_without_shoal(folder):
    for name in [name for name in sys.modules if name.partition(".")[0] == "shoal"]:
        sys.modules[name] = None
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    assert torch.load(folder / "training_args.bin", weights_only=False).gradient_accumulation_steps == 2
    ids = AutoTokenizer.from_pretrained(folder)("The object is returned.", return_tensors="pt").input_ids
    model = AutoPeftModelForCausalLM.from_pretrained(folder)
    with model.disable_adapter():
        before = model(ids).logits
    assert not model(ids).logits.allclose(before)


def succeeds(folder, function, *arguments):
    process = start(folder, function, arguments)
    process.join()
    assert process.exitcode == 0, (folder / "log").read_text()


def test_a_join_a_killed_leader_and_a_pause_end_with_the_stock_trainers_weights(tmp_path):
    if not (found := try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors")):
        pytest.skip("distilgpt2 is not downloaded: see docs/contributing.md")
    options = [f"--model={Path(found).parent}", "--steps=9", "--batch=2", "--tokens=20", "--dropout=0"]
    stock = SCRIPT.read_text().replace("from shoal.trainers.huggingface import elastic\n", "", 1)
    stock = stock.replace("elastic(Trainer)", "Trainer", 1)
    assert "shoal" not in stock
    (tmp_path / "stock.py").write_text(stock)
    succeeds(tmp_path / "stock", run, [str(tmp_path / "stock.py"), *options], Gate())

    arguments, exact = ([str(SCRIPT), *options], Gate(0), run), {"sync": {"local_steps": 1}}
    with TrainerJob(tmp_path, *arguments, **exact) as first:
        leader = first.add()
        first.run_to(1)
        survivor = first.grow()
        first.run_to(4)
        first.kill(leader)
        first.run_to(6)
        assert first.processes[survivor][0].is_alive()
        first.pause()
    assert (len(first.of_kind("joined")), first.of_kind("restored")) == (1, [])
    with TrainerJob(tmp_path, *arguments, attempt=2, **exact) as job:
        job.add()
        assert job.succeed().training.samples == 9 * 4
    assert 6 * 4 <= job.of_kind("restored")[0].samples < 9 * 4

    expected = safetensors.torch.load_file(tmp_path / "stock" / ADAPTER)
    found = safetensors.torch.load(job.output(ADAPTER))
    # The second factors start at zero, so their size is how far training has moved them.
    moved = torch.cat([one.flatten() for name, one in expected.items() if "lora_B" in name]).norm()
    apart = torch.cat([(found[name] - one).flatten() for name, one in expected.items()]).norm()
    assert apart < 1e-4 * moved

    for name in Storage(job.settings.storage).sizes(output_prefix(JOB_ID)):
        (path := tmp_path / "download" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(job.output(name))
    succeeds(tmp_path / "reader", open_without_shoal, tmp_path / "download/out")
