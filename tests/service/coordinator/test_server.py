"""Processes of two releases tell each other so."""

import socket
from contextlib import closing

import pytest

from shoal.protocol import channel, version, worker_settings
from shoal.protocol.version import PROTOCOL, ProtocolMismatch
from shoal.service.coordinator.control import AttemptSettings, DesiredState, Poll, Status, poll
from shoal.service.coordinator.server import CoordinatorServer
from shoal.spec import JobSpec

POLL = Poll("secret", DesiredState(min_workers=1), 0)
UNVERSIONED = channel.encode(POLL).partition(b" ")[2]


@pytest.mark.parametrize("line", [UNVERSIONED, b"99 " + UNVERSIONED], ids=["first release", "later release"])
def test_a_caller_of_another_release_is_told_the_coordinators_protocol(tmp_path, monkeypatch, caplog, line):
    spec = JobSpec(command="true")
    settings = AttemptSettings(job_id="j", attempt=1, secret="secret", spec=spec, storage=str(tmp_path))
    with closing(CoordinatorServer(settings, "127.0.0.1")) as server:
        with socket.create_connection(server.address.split(":"), timeout=60) as caller:
            caller.sendall(line)
            answer = caller.recv(1000)
        assert poll(server.address, POLL, timeout_s=60).outcome is None
    assert "A caller is refused" in caplog.text

    for module in (channel, version):
        monkeypatch.setattr(module, "PROTOCOL", 99)
    with pytest.raises(ProtocolMismatch, match=f"an earlier release .* protocol {PROTOCOL}, not 99"):
        channel.Decoder(Status)(answer)


def test_a_script_that_imports_another_release_than_its_nodes_is_told_so(tmp_path, monkeypatch):
    (tmp_path / "settings.json").write_text('{"protocol": 99}')
    monkeypatch.setenv(worker_settings.VARIABLE, str(tmp_path / "settings.json"))
    with pytest.raises(ProtocolMismatch, match=r"node runs a later release .* installed on the node"):
        worker_settings.read_worker_settings()
