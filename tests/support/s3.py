"""A real S3 server, SeaweedFS, on loopback. Import the fixture `s3` into a test module to use it."""

import json
import shutil
import socket
import subprocess
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from pyarrow import fs

from shoal.service.runtime.guard import Guard, socket_folder
from tests.support.processes import wait_until

KEY, SECRET, BUCKET = "test-key", "test/secret", "shoal"
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class S3Server:
    def __init__(self, program):
        self._folder = socket_folder()
        self._guard = Guard(self._folder)
        identity = {
            "name": "test",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin"],
        }
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        with ExitStack() as held:
            listeners = {name: held.enter_context(socket.create_server(("127.0.0.1", 0))) for name in _PORTS}
            ports = {name: listener.getsockname()[1] for name, listener in listeners.items()}
        self.endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        self._sockets = [
            Path(f"/tmp/seaweedfs-{name.split('.')[0]}-grpc-{port}.sock") for name, port in ports.items()
        ]
        self._store = self._run(
            *(program, "server", "-ip=127.0.0.1", f"-dir={self._folder}", "-filer"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=256"),
            *("-volume.max=32", "-volume.minFreeSpace=0", f"-filer.localSocket={self._folder}/filer.sock"),
            *(f"-{name}={port}" for name, port in ports.items() if not name.startswith("s3")),
        )
        self._guard.watch(self._store.pid)
        # The gateway is a process of its own, because the rest takes 15 s to come back from an outage.
        self._gateway_command = [
            *(program, "s3", "-ip.bind=127.0.0.1", "-config=s3.json", f"-localSocket={self._folder}/s3.sock"),
            *(f"-port={ports['s3.port']}", f"-port.grpc={ports['s3.port.grpc']}", "-port.iceberg=0"),
            f"-filer=127.0.0.1:{ports['filer.port']}.{ports['filer.port.grpc']}",
        ]
        self._gateway = None

    def url(self):
        """A storage URL with a prefix of its own, which needs nothing from the environment."""
        secret = SECRET.replace("/", "%2F")
        return f"s3://{KEY}:{secret}@{BUCKET}/{uuid.uuid4().hex}?endpoint={self.endpoint}"

    def start(self):
        """Returns once it takes writes. What was stored before `stop` is still there."""
        if not self._gateway:
            self._gateway = self._run(*self._gateway_command)
            self._guard.watch(self._store.pid, self._gateway.pid)
        # A new store takes one write, and then none until it has warmed up.
        for _ in range(2):
            wait_until(self._takes_writes)

    def stop(self):
        if self._gateway:
            self._gateway.kill()
            self._gateway.wait()
            self._guard.watch(self._store.pid)
        self._gateway = None

    def close(self):
        self.stop()
        self._store.kill()
        self._store.wait()
        for path in self._sockets:
            path.unlink(missing_ok=True)
        self._guard.watch()
        self._guard.close()

    def _run(self, *command):
        with (self._folder / "log").open("ab") as log:
            return subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log, start_new_session=True)

    def _takes_writes(self):
        assert {self._store.poll(), self._gateway.poll()} == {None}, (self._folder / "log").read_text()[
            -2000:
        ]
        client = fs.S3FileSystem(
            access_key=KEY,
            secret_key=SECRET,
            endpoint_override=self.endpoint,
            region="us-east-1",
            allow_bucket_creation=True,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
        )
        with suppress(OSError):
            client.create_dir(BUCKET)
            with client.open_output_stream(f"{BUCKET}/probe") as file:
                file.write(bytes(4096))
            return True
        return False


@pytest.fixture(scope="module")
def s3():
    program = shutil.which("weed")
    if not program:
        pytest.skip("SeaweedFS's `weed` is not on PATH")
    server = S3Server(program)
    try:
        server.start()
        yield server
    finally:
        server.close()
