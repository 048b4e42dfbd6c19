import os
import subprocess
import sys

import pytest
import torch

from shoal.service.reconciler.diagnosis import diagnose
from shoal.service.runtime.interface import Assignment
from shoal.service.runtime.node.environment import WorkerPlacement, command_environment
from shoal.service.runtime.node.gpu_memory import lost_limit_warning
from shoal.spec import JobSpec

CUDA, ANY = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
LIMIT, GROWING = "per_process_memory_fraction", "expandable_segments:True"
# The tests of `make gpu` run side by side on one GPU, so this takes little of it.
ALLOCATE = """
import torch
total = torch.cuda.get_device_properties(0).total_memory
kept = torch.empty(int(0.03 * total), dtype=torch.uint8, device="cuda")
print("within", flush=True)
torch.empty(int(0.03 * total), dtype=torch.uint8, device="cuda")
"""


def environment(folder, gpus, env=None):
    device = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    placement = WorkerPlacement(0, ["a"], 1, [[device]], "127.0.0.1:29500", folder)
    spec = JobSpec(command="python t.py", workers={"gpus": gpus}, env=env or {})
    return command_environment(placement, Assignment("b1", "job", 1, spec, "", "", "", job_name="job"))


@pytest.mark.parametrize(
    ("gpus", "env", "options"),
    [
        (1, {}, None),
        (0.5, {}, f"{LIMIT}:0.5"),
        (0.5, {ANY: GROWING}, f"{GROWING},{LIMIT}:0.5"),
        (0.5, {CUDA: f"{LIMIT}:0.9,{GROWING}"}, f"{GROWING},{LIMIT}:0.5"),
        (0.5, {CUDA: f"{GROWING}, {LIMIT}: .25"}, f"{GROWING},{LIMIT}:0.25"),
    ],
)
def test_the_limit_joins_the_jobs_own_options(tmp_path, monkeypatch, gpus, env, options):
    for name in (CUDA, ANY):
        monkeypatch.delenv(name, raising=False)
    assert environment(tmp_path, gpus, env).get(CUDA) == options


@pytest.mark.parametrize(
    ("gpus", "command", "script", "warns"),
    [
        (0.5, "python t.py", f"import os\nos.environ['{CUDA}'] = '{GROWING}'", True),
        (0.5, f"{ANY}={GROWING} python t.py", "", True),
        (0.5, "python t.py", "import torch", False),
        (1, f"{CUDA}={GROWING} python t.py", "", False),
    ],
)
def test_a_script_that_sets_the_options_itself_gets_a_warning(tmp_path, gpus, command, script, warns):
    (tmp_path / "t.py").write_text(script)
    assert bool(lost_limit_warning(JobSpec(command=command, workers={"gpus": gpus}), tmp_path)) == warns


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_torch_keeps_a_script_to_its_part_of_the_memory(tmp_path):
    env = environment(tmp_path, 0.05)
    ran = subprocess.run([sys.executable, "-c", ALLOCATE], env=env, capture_output=True, text=True)
    assert ran.stdout == "within\n"
    assert "raise `workers.gpus`" in diagnose(ran.stderr, 1)[0]
