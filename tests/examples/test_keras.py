import os
import subprocess
import sys

import pytest

from shoal.client import Client
from shoal.service.app import Service
from shoal.service.settings import Settings
from shoal.specfile import read_spec_file, revised
from tests.support.examples import EXAMPLES
from tests.support.process_runtime import ProcessRuntime
from tests.support.served import served

SCORE = """
import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
pixels, digits = load_digits(return_X_y=True)
_, x, _, y = train_test_split(pixels / 16, digits, random_state=0)
print((keras.saving.load_model("model.keras")(x).argmax(axis=1) == y).mean())
"""


@pytest.mark.slow
def test_the_search_has_curves_stops_a_poor_trial_and_keeps_the_best_model(tmp_path):
    spec = read_spec_file(EXAMPLES / "keras/search.yaml")
    space = {"params.lr": {"grid": [1e-2, 1e-7]}, "params.width": {"grid": [64]}}
    # The poor trial would train for hours, so it cannot end before its verdict.
    space["params.epochs"] = {"choice": [6], "when": {"params.lr": 1e-2}}
    command = spec.command + " --epochs ${params.epochs:-1000000}"
    changes = {"command": command, "requirements": [], "search.parallel": 1, "search.trials": 2}
    spec = revised(spec, changes | {"search.space": space})
    settings = Settings(home=tmp_path / "home")
    with Service(settings, ProcessRuntime(nodes=1)) as service, served(service) as url:
        service.start()
        client = Client(url, service.admin_token)
        *_, search = client.follow_search(client.submit_search(spec, EXAMPLES / "keras").id)
        best, poor = sorted(search.trials, key=lambda trial: trial.rank)
        assert (search.state, poor.state, best.stopped_early) == ("succeeded", "succeeded", None)
        assert "was not among the best" in poor.stopped_early
        assert (best.samples, best.total_samples) == (6, 6)
        assert [point.samples for point in client.metrics(best.id, "val_loss")] == [1, 2, 3, 4, 5, 6]
        client.download(best.id, tmp_path / "best")

    env = os.environ | spec.env
    accuracy = float(subprocess.check_output([sys.executable, "-c", SCORE], cwd=tmp_path / "best", env=env))
    assert accuracy == pytest.approx(best.value)
    assert accuracy > 0.9
