"""The client commands run against a scripted service behind a real socket."""

import json
from dataclasses import dataclass

import pytest

from shoal.api.cli import commands
from tests.support.cluster import scripted_service
from tests.support.served import served


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def service(app, tmp_path, monkeypatch):
    def shared_app(service):
        app.state.service = service
        return app

    monkeypatch.setattr("shoal.api.server.create_app", shared_app)
    monkeypatch.setattr("shoal.client.resources.jobs._POLL_S", 0.01)
    monkeypatch.setattr("shoal.client.resources.searches._POLL_S", 0.02)
    with scripted_service(tmp_path) as service, served(service) as url:
        monkeypatch.setenv("SHOAL_URL", url)
        monkeypatch.setenv("SHOAL_TOKEN", service.admin_token)
        yield service


@pytest.fixture
def shoal(service, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            commands.run([str(argument) for argument in arguments])
        return Outcome(exit.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def spec(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "train.py").write_text("pass")
    (folder / ".env").write_text("KEY=secret")
    (folder / "job.yaml").write_text("command: python train.py")
    return folder / "job.yaml"
