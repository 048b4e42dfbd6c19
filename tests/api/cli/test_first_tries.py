"""What a newcomer types first either works, or is answered with advice that does."""

import io
import re
import shlex

import pytest

from shoal.client import Client
from tests.support.people import add_tenants
from tests.support.searches import start_search
from tests.support.served import start_job, store_checkpoint

pytestmark = pytest.mark.slow


@pytest.fixture
def follow(shoal, spec, monkeypatch):
    """Runs a command that fails in the spec's folder, and then the command that its error names."""
    monkeypatch.chdir(spec.parent)

    def follow(*words, extra=(), **placeholders):
        refused = shoal(*words)
        assert refused.status == 1
        command, *rest = shlex.split(re.search("`shoal (.*?)`", refused.err)[1])
        outcome = shoal(command, *extra, *(placeholders.get(word, word) for word in rest))
        assert outcome.status == 0, outcome.err
        return outcome

    return follow


@pytest.mark.parametrize(
    ("words", "command"),
    [
        (["python train.py --lr 0.1 && ls $HOME"], "python train.py --lr 0.1 && ls $HOME"),
        (["train.py", "--note", "a b"], "python train.py --note 'a b'"),
        (["./train.py"], "python ./train.py"),
        (["my run.sh"], "bash 'my run.sh'"),
        (["./my run.sh"], "'./my run.sh'"),
        (["on_the_nodes_path.py"], "on_the_nodes_path.py"),
    ],
)
def test_run_takes_a_command_in_quotes_or_a_bare_script(shoal, spec, monkeypatch, words, command):
    monkeypatch.chdir(spec.parent)
    (spec.parent / "my run.sh").touch(0o755)
    assert shoal("run", "--no-wait", "--json", *words).json["spec"]["command"] == command


def test_a_script_given_to_submit_and_a_spec_given_to_run(follow):
    follow("submit", "train.py", extra=["--no-wait"])
    follow("run", "job.yaml")
    assert [job.spec.command for job in Client().jobs()] == ["python train.py"] * 2


def test_a_search_is_taken_for_a_job_and_a_job_for_a_search(follow, service):
    search_id = start_search(service)
    job_id = Client().search(search_id).trials[0].id
    assert job_id in follow("logs", search_id).out
    assert job_id in follow("searches", "show", job_id).out


def test_another_tenant_lacks_the_secret_and_the_upload(follow, shoal, service, monkeypatch):
    add_tenants(service, "vision")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"a long secret")))
    submit = ("submit", "job.yaml", "--tenant", "vision", "--set", "secrets=[KEY]")
    follow(*submit)
    assert shoal(*submit).status == 0

    with open("job.yaml", "a") as spec:
        spec.write(f"\ntenant: vision\ncode: '{'0' * 64}'")
    follow("submit", "job.yaml", SPEC="job.yaml")


def test_a_fixed_size_job_is_scaled_by_its_max(follow, service):
    job_id, _ = start_job(service, elastic=False)
    follow("scale", job_id, "--max", 2, JOB=job_id)
    assert Client().job(job_id).spec.workers.min == 2


def test_download_suggests_a_checkpoint_only_if_there_is_one(shoal, service, tmp_path):
    job_id, _ = start_job(service)
    assert "--checkpoint" not in shoal("download", job_id, tmp_path / "out").err
    store_checkpoint(service, job_id, "first", b"weights")
    assert "try --checkpoint latest" in shoal("download", job_id, tmp_path / "out").err
