import threading
from pathlib import Path

import pytest

from shoal.service.runtime.node import independent_copies
from shoal.spec import JobSpec

DDP = "import torch.distributed as dist\ndist.init_process_group('gloo')\n"
LOOP = "from shoal.trainers import Loop\n"
TRAINER = "from transformers import Trainer\n"
LIGHTNING = "import lightning as L\n"
EXAMPLE = Path(__file__).parents[4] / "examples/ddp"


@pytest.fixture
def examine(tmp_path):
    def examine(command, files, **spec):
        for name, text in files.items():
            (tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "code" / name).write_text(text)
        spec = JobSpec(**{"command": command, "workers": {"min": 1, "max": 2}} | spec)
        return independent_copies.examine(spec, tmp_path / "code", [str(tmp_path / "installed")])

    return examine


@pytest.mark.parametrize(
    ("command", "files", "cause"),
    [
        ("python t.py", {"t.py": DDP, "other.py": LOOP}, "t.py uses init_process_group"),
        ("python t.py", {"t.py": f"from shoal.trainers import job_params\n{DDP}"}, "t.py"),
        ("python t.py", {"t.py": f"from shoal.trainers import (\n cached as c,\n LAMB,\n)\n{DDP}"}, "t.py"),
        ("python t.py", {"t.py": f"from shoal.trainers import job_params  # Loop\r\n{DDP}"}, "t.py"),
        ("python t.py", {"t.py": f"import shoal\n{DDP}shoal.report(loss=1)"}, "t.py"),
        ("python t.py", {"t.py": f"from shoal import report\n{DDP}"}, "t.py"),
        ("python t.py", {"t.py": f"{TRAINER}# from shoal.trainers.huggingface import elastic"}, "Trainer"),
        ("python t.py", {"t.py": "from lib.setup import x", "lib/setup.py": DDP}, "setup.py"),
        ("python -m pack", {"pack/__main__.py": "from . import world", "pack/world.py": DDP}, "world.py"),
        ("bash 'my run.sh'", {"my run.sh": "cd src\r\npython t.py $LR\r\n", "src/t.py": DDP}, "t.py"),
        ("./train", {"train": f"#!/usr/bin/env python\n{DDP}"}, "train uses"),
        ("python t.py", {"t.py": "from accelerate import Accelerator"}, "accelerate.Accelerator"),
        ("python t.py", {"t.py": "import lightning as L"}, "lightning"),
        ("python t.py", {"t.py": "from transformers import (\n AutoModel,\n Trainer)"}, "Trainer"),
        ("python t.py", {"t.py": "import transformers\ntransformers.Trainer(model)"}, "Trainer"),
        ("cd . && torchrun --nproc-per-node 2 t.py", {"t.py": ""}, "torchrun would"),
        ("python -m torch.distributed.run t.py", {"t.py": ""}, "torch.distributed.run would"),
        ("A=1 python -u t.py -c a.yaml --data /mnt/d 2>&1 | tee log", {"t.py": DDP}, "t.py uses"),
        ("A='a b' exec deepspeed \\\n --num_gpus $(nproc) t.py", {"t.py": ""}, "deepspeed would"),
        ("sh go", {"go": "accelerate launch t.py", "t.py": ""}, "accelerate launch would"),
    ],
)
def test_a_script_that_expects_a_world_is_refused_with_the_line_to_change(examine, command, files, cause):
    with pytest.raises(independent_copies.NeedsProcessGroup, match="`elastic: false`") as refusal:
        examine(command, files)
    assert cause in str(refusal.value)
    assert examine(command, files, workers={"max": 1}) is None


@pytest.mark.parametrize(
    ("command", "files"),
    [
        ("python t.py", {"t.py": DDP + LOOP}),
        ("python t.py", {"t.py": f"{TRAINER}from shoal.trainers.huggingface import elastic"}),
        ("python t.py", {"t.py": f"{TRAINER}from shoal.trainers import huggingface"}),
        ("python t.py", {"t.py": f"{TRAINER}from shoal import (\n report,\n trainers)"}),
        ("python t.py", {"t.py": f"{LIGHTNING}from shoal.trainers.lightning import ElasticStrategy"}),
        ("python t.py fit --trainer.strategy shoal.trainers.lightning.ElasticStrategy", {"t.py": LIGHTNING}),
        (
            "python t.py fit -c fit.yaml",
            {
                "t.py": "from lightning.pytorch.cli import LightningCLI",
                "fit.yaml": "trainer: {strategy: shoal.trainers.lightning.ElasticStrategy}",
            },
        ),
        ("python t.py", {"t.py": f"{DDP}from shoal.trainers import job_params, Loop"}),
        ("python t.py", {"t.py": f"{DDP}def main():\n import engine.fit", "src/engine/fit.py": LOOP}),
        ("python t.py", {"t.py": f"{DDP}import hydra", "engine.py": LOOP}),
        ("python t.py", {"t.py": f"{DDP}import house", "../installed/house/fit.py": LOOP}),
        ("python t.py && python $NEXT", {"t.py": DDP, "next.py": LOOP}),
        ("python t.py && python /opt/unseen.py", {"t.py": DDP}),
        ("python t.py", {"t.py": f"{DDP}sys.path.append('/opt')\nimport unseen"}),
        ("a-program --fast", {"t.py": DDP}),
        ("python t.py && house-train fit", {"t.py": DDP}),
        ("python t.py && python -u -c 'import engine; engine.main()'", {"t.py": DDP}),
        ("python t.py && python -m papermill train.ipynb out.ipynb", {"t.py": DDP}),
        ("python t.py", {"t.py": f"{DDP}from pydoc import locate\nlocate(name)()"}),
        ("python /opt/app/t.py", {"old/t.py": DDP}),
        ("cd /opt/app && python t.py", {"old/t.py": DDP}),
    ],
)
def test_a_script_that_may_make_a_loop_is_left_alone(examine, command, files):
    assert examine(command, files) is None


@pytest.mark.parametrize(
    ("command", "script"),
    [
        ("python t.py", "import torch  # no init_process_group() here"),
        ("python t.py", "from transformers import AutoModel"),
        ("python t.py", "def ("),
        ("python t.py", "import shoal\nshoal.report(loss=1)"),
        ("python t.py", '"""Unlike DistributedDataParallel(model) in unused.py, this is plain."""'),
        ("python t.py --strategy deepspeed --x 1", ""),
        ("pip install deepspeed six\npython t.py  # was torchrun t.py", ""),
    ],
)
def test_any_other_script_gets_a_warning(examine, command, script):
    assert examine(command, {"t.py": script, "unused.py": DDP}) == independent_copies.NO_LOOP


@pytest.mark.parametrize(
    ("command", "script", "change"),
    [
        ("python t.py", TRAINER + DDP, "from shoal.trainers.huggingface import elastic"),
        ("python t.py", "from trl import SFTTrainer", "elastic(Trainer)"),
        ("accelerate launch t.py", TRAINER, "elastic(Trainer)"),
        ("python t.py", f"{LIGHTNING}from transformers import AutoModel", "strategy=ElasticStrategy()"),
        ("python t.py", "import pytorch_lightning", "from shoal.trainers.lightning import ElasticStrategy"),
        ("python t.py", LIGHTNING, 'devices=int(os.environ["LOCAL_WORLD_SIZE"])'),
        ("python t.py", f"{LIGHTNING}L.Fabric()", "shoal.trainers.Loop"),
        ("python t.py", DDP, "shoal.trainers.Loop"),
    ],
)
def test_a_refusal_names_the_change_that_makes_this_script_elastic(examine, command, script, change):
    with pytest.raises(independent_copies.NeedsProcessGroup, match="`elastic: false`") as refusal:
        examine(command, {"t.py": script})
    assert change in str(refusal.value)


def test_a_refusal_names_what_else_a_fixed_size_needs(examine):
    with pytest.raises(independent_copies.NeedsProcessGroup, match=r"`workers.min`.*remove `start_from`"):
        examine("python t.py", {"t.py": DDP}, start_from={"model": "base"})


@pytest.mark.parametrize("script", [TRAINER, LIGHTNING])
def test_a_framework_that_would_use_one_of_a_workers_gpus_gets_a_warning(examine, script):
    files, workers = {"t.py": script, "plain.py": "import torch"}, {"gpus": 4}
    assert "`torchrun_env: false`" in examine("python t.py", files, workers=workers)
    assert examine("python t.py", files, workers=workers, torchrun_env=False) is None
    assert examine("torchrun --nproc-per-node 4 t.py", files, workers=workers) is None
    assert examine("python plain.py", files, workers=workers) is None
    assert examine("python t.py", files, workers={"gpus": 1}) is None


def test_a_namesake_in_another_folder_is_no_cause_for_refusal(examine):
    files = {"t.py": "import utils", "utils.py": "", "vendor/utils.py": DDP, "vendor/t.py": DDP}
    assert examine("python t.py", files) == independent_copies.NO_LOOP


def test_the_ddp_example_is_told_from_its_elastic_neighbour():
    def examine(script):
        return independent_copies.examine(
            JobSpec(command=f"python {script}", workers={"min": 2}), EXAMPLE, []
        )

    assert examine("train_elastic.py") is None
    with pytest.raises(independent_copies.NeedsProcessGroup):
        examine("train.py")


def test_a_launcher_on_each_worker_of_a_job_that_is_not_elastic_gets_a_warning(examine):
    rigid = {"files": {"t.py": DDP}, "elastic": False, "workers": {"min": 2}}
    assert "its own torchrun" in examine("cd . && torchrun --nproc-per-node 2 t.py", **rigid)
    assert examine("cd . && torchrun --nnodes $WORLD_SIZE --node-rank $RANK t.py", **rigid) is None
    assert examine("python t.py", **rigid) is None


def test_a_script_that_runs_long_without_a_loop_gets_a_warning(monkeypatch):
    monkeypatch.setattr(independent_copies, "LOOP_EXPECTED_S", 0)
    warned = threading.Event()
    with independent_copies.warning_if_late(lambda: False, lambda _: warned.set()):
        assert warned.wait(60)


def test_sharded_blocks_without_a_loop_are_refused_unless_there_is_only_one(examine):
    one, two = ({"min": 2, "max": most, "sharded": True} for most in (2, 4))
    assert examine("python t.py", {"t.py": DDP}, workers=one) is None
    with pytest.raises(independent_copies.NeedsProcessGroup, match="each block of 2 would train alone"):
        examine("python t.py", {"t.py": DDP}, workers=two)
    assert examine("python t.py", {"t.py": DDP + LOOP}, workers=two) is None
    assert "starts its own torchrun" in examine("cd . && torchrun t.py", {"t.py": DDP + LOOP}, workers=two)
