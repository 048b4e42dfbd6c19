"""The example search, whose trials really train, on nodes that are plain processes."""

from pathlib import Path

import pytest

from shoal.client import Client
from shoal.service.app import Service
from shoal.service.settings import Settings
from shoal.specfile import read_spec_file, revised
from tests.support.journey import finish_search
from tests.support.process_runtime import ProcessRuntime
from tests.support.served import served


@pytest.mark.slow
def test_the_example_runs(tmp_path):
    spec = read_spec_file(Path(__file__).parents[2] / "examples/search/search.yaml")
    if not Path(spec.params["path"]).exists():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    shorter = revised(spec, {"search.trials": 2, "params.epochs": 1})
    with Service(Settings(home=tmp_path), ProcessRuntime(nodes=1)) as service, served(service) as url:
        service.start()
        client = Client(url, service.admin_token)
        assert finish_search(client, client.submit_search(shorter).id).best.value > 0.5
