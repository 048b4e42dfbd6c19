import io
import os
import secrets
import socket
from contextlib import ExitStack
from dataclasses import dataclass, field

import pytest

from shoal.protocol.channel import Decoder, encode
from shoal.service.coordinator.supervision import Closing, Exited, FromSupervisor, Printed
from shoal.service.runtime.interface import Assignment
from shoal.spec import JobSpec
from shoal.storage.stores import Storage, upload_key
from shoal.upload import archive
from tests.support import gpu_driver

DECODE = Decoder(FromSupervisor)


@dataclass
class Call:
    """The coordinator's end of one supervisor's connection."""

    connection: socket.socket
    heard: list = field(default_factory=list)

    def __post_init__(self):
        self.connection.settimeout(120)
        self._lines = self.connection.makefile("rb")
        self.hello = self.next()

    def next(self):
        self.heard.append(DECODE(self._lines.readline()))
        return self.heard[-1]

    def until(self, kind):
        while not isinstance(self.next(), kind):
            pass
        return self.heard[-1]

    def line(self):
        """Waits for more output, and gives the latest line."""
        return self.until(Printed).lines[-1]

    def finish(self):
        self.error = self.until(Closing).error
        self.exited = next(message for message in self.heard if isinstance(message, Exited))
        self.lines = [
            line for message in self.heard if isinstance(message, Printed) for line in message.lines
        ]
        return self

    def send(self, message):
        self.connection.sendall(encode(message))

    def close(self):
        self._lines.close()
        self.connection.close()


class ScriptedCoordinator:
    """Stands where a coordinator would, so that a test sees just what supervisors say."""

    def __init__(self, folder, cleanup):
        self.storage = Storage(str(folder / "storage"))
        self._folder = folder
        self._cleanup = cleanup
        self._listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._listener.settimeout(180)

    def assignment(self, command, files=None, **spec):
        name = secrets.token_hex(32)
        if files:
            for path, text in files.items():
                (self._folder / name / path).parent.mkdir(parents=True, exist_ok=True)
                (self._folder / name / path).write_text(text)
            packed = io.BytesIO()
            archive.pack(self._folder / name, packed)
            self.storage.put(upload_key(name), io.BytesIO(packed.getvalue()))
            spec["code"] = name
        address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        spec = JobSpec(command=command, **spec)
        return Assignment(
            name, "job", 1, spec, address, "s3cret", self.storage.url, job_name=spec.name or "job"
        )

    def answer(self):
        call = Call(self._listener.accept()[0])
        self._cleanup.callback(call.close)
        return call

    def answer_all(self, count):
        return sorted((self.answer() for _ in range(count)), key=lambda call: call.hello.rank)


@pytest.fixture(scope="module", autouse=True)
def _pretend_gpus(tmp_path_factory):
    """A machine's real driver would refuse the GPUs that these tests make up."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if os.path.exists("/dev/nvidiactl"):
            gpu_driver.install(tmp_path_factory.mktemp("driver"), monkeypatch)
        yield


@pytest.fixture
def coordinator(tmp_path):
    with ExitStack() as cleanup:
        yield ScriptedCoordinator(tmp_path, cleanup)
