import pytest

from shoal.service.runtime.interface import Assignment
from shoal.service.runtime.node.environment import WorkerPlacement, command_environment
from shoal.spec import JobSpec


@pytest.fixture
def environment(tmp_path):
    def environment(**fields):
        placement = WorkerPlacement(0, ["a"], 1, [["2", "3"]], "10.0.0.1:29500", tmp_path)
        spec = JobSpec(command="python t.py", **fields)
        return command_environment(placement, Assignment("b1", "job", 1, spec, "", "", "", job_name="job"))

    return environment


@pytest.mark.parametrize("elastic", [True, False])
def test_a_command_can_do_without_torchruns_variables_and_keeps_its_gpus(environment, monkeypatch, elastic):
    monkeypatch.setenv("RANK", "7")
    usual, plain = environment(elastic=elastic), environment(elastic=elastic, torchrun_env=False)
    assert (usual["RANK"], usual["LOCAL_RANK"], usual["TORCHELASTIC_RUN_ID"]) == ("0", "0", "job")
    signs = ("RANK", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_", "ROLE_NAME")
    assert [name for name in plain if any(sign in name for sign in signs)] == []
    assert (plain["CUDA_VISIBLE_DEVICES"], plain["SHOAL_JOB_ID"]) == ("2,3", "job")


def test_without_torchruns_variables_the_job_may_set_its_own(environment):
    assert environment(env={"MASTER_PORT": "1234"}, elastic=False)["MASTER_PORT"] == "29500"
    assert environment(env={"MASTER_PORT": "1234"}, torchrun_env=False)["MASTER_PORT"] == "1234"


def test_nccl_between_blocks_gives_up_on_a_dead_one_after_a_minute_unless_the_job_says_otherwise(environment):
    name, nccl = "TORCH_NCCL_NONBLOCKING_TIMEOUT", {"transport": "nccl"}
    assert name not in environment()
    assert (environment(sync=nccl)[name], environment(sync=nccl, env={name: "5"})[name]) == ("60", "5")
