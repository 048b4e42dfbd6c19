import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from shoal.service.runtime.guard import socket_folder
from shoal.service.runtime.on_ray.local_cluster import share_machine
from tests.support.processes import wait_until

# Prints the cluster's nodes whenever they change.
SERVER = """
import os, pathlib, sys, time
from shoal.service.runtime.interface import ClusterUnreachable
from shoal.service.runtime.on_ray.runtime import RayRuntime
runtime, shown = RayRuntime("test", pathlib.Path(sys.argv[1]), address=None, slots=3), []
print(os.getpid(), flush=True)
while True:
    try:
        nodes = [f"{node.id}:{node.cpus}" for node in runtime.observe().nodes]
    except ClusterUnreachable:
        nodes = []
    assert not {"ray", "torch"} & set(sys.modules)
    if nodes and nodes != shown:
        print(*(shown := nodes), flush=True)
    time.sleep(0.2)
"""
STRANGER = "import sys, ray; ray.init(sys.argv[1])"


def descendant(server, word):
    for process in server.children(recursive=True):
        with suppress(psutil.Error):
            if process.name() != "python" and any(word in argument for argument in process.cmdline()):
                return process
    raise AssertionError(f"no process has {word} in its command line")


@pytest.mark.ray
def test_the_own_cluster_keeps_to_loopback_heals_itself_and_dies_with_its_server(tmp_path):
    if not shutil.which("strace") or len(socket.if_nameindex()) > 1:
        pytest.skip("needs strace, and a network namespace with nothing but loopback")
    home, trace = tmp_path / ("deep" * 40), tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=bind,connect,sendto", "-e", "signal=none"]
    env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "AWS_"))}
    with subprocess.Popen(
        [*strace, "-s0", "-o", trace, sys.executable, "-c", SERVER, home],
        env=env | {"SHOAL_ADMIN_TOKEN": "hush"},
        stdout=subprocess.PIPE,
        text=True,
    ) as traced:
        server = psutil.Process(int(next(traced.stdout)))
        try:
            first, cpus = next(traced.stdout).split(":")
            assert int(cpus) == 3
            raylet = descendant(server, f"--node_id={first}")
            assert "hush" not in raylet.environ().values()
            assert raylet.environ()["HOME"] == env["HOME"]

            address = next(word for word in raylet.cmdline() if word.startswith("--gcs-address=")).split("=")[
                1
            ]
            stranger = subprocess.run(
                [sys.executable, "-c", STRANGER, address],
                env=env | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"},
                capture_output=True,
                text=True,
            )
            assert "AuthenticationError" in stranger.stderr

            raylet.kill()
            second = next(line for line in traced.stdout if first not in line).split(":")[0]
            descendant(server, "gcs_server").kill()
            third = next(line for line in traced.stdout if second not in line).split(":")[0]
            folder = os.path.dirname(
                descendant(server, f"--node_id={third}").environ()["RAY_AUTH_TOKEN_PATH"]
            )
        finally:
            server.kill()
        # strace follows orphans too, and exits only when the last has gone.
        wait_until(lambda: traced.poll() is not None)
    assert not os.path.exists(folder)
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_nodes_share_the_gpus_between_them(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,3,4")
    shares = share_machine(nodes=4, slots=2)
    assert [env["CUDA_VISIBLE_DEVICES"] for _, env in shares] == ["1", "3", "4", ""]
    assert all("--num-cpus=2" in options for options, _ in shares)


def test_sockets_get_a_short_path_whatever_the_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    folder = socket_folder()
    folder.rmdir()
    assert len(str(folder)) < 30
