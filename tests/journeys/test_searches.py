"""Searches whose trials really run, on nodes that are plain processes."""

from pathlib import Path

import pytest

from shoal.client import Client
from shoal.search_spec import SearchSpec
from shoal.service.app import Service
from shoal.service.settings import Settings
from shoal.specfile import read_spec_file, revised
from tests.support.journey import finish_search
from tests.support.process_runtime import ProcessRuntime
from tests.support.served import served

pytestmark = pytest.mark.slow


@pytest.fixture
def client(tmp_path):
    settings = Settings(home=tmp_path / "home")
    with Service(settings, ProcessRuntime(nodes=1)) as service, served(service) as url:
        service.start()
        yield Client(url, service.admin_token)


def test_the_example_runs(client):
    spec = read_spec_file(Path(__file__).parents[2] / "examples/search/search.yaml")
    if not Path(spec.params["path"]).exists():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    shorter = revised(spec, {"search.trials": 2, "params.epochs": 1})
    assert finish_search(client, client.submit_search(shorter).id).best.value > 0.5


def test_a_search_over_a_parameter_that_the_script_never_gets_fails(client, tmp_path):
    def ended(script, values):
        (code / "train.py").write_text(f"import shoal\n{script}\n")
        search = {"metric": "loss", "parallel": 1, "space": {"params.lr": {"grid": values}}}
        search_id = client.submit_search(SearchSpec(command="python train.py", search=search), code).id
        return list(client.follow_search(search_id))[-1]

    (code := tmp_path / "code").mkdir()
    failed = ended("shoal.report(loss=1)", [1, 2, 3])
    assert (failed.state, len(failed.trials)) == ("failed", 1)
    assert failed.reason.startswith("params.lr never reached the script of trial 1")

    succeeded = ended("from shoal.trainers import job_params\nshoal.report(loss=job_params()['lr'])", [2])
    assert (succeeded.state, succeeded.best.value, succeeded.best.warnings) == ("succeeded", 2, [])
