"""Runs the chart's pods as processes, doing the parts of the kubelet and of KubeRay.

Each pod has a process namespace of its own, so it sees no other pod's raylet, and ends whole. Its commands
and variables are the rendered ones, except that volumes are folders, and addresses are ports on loopback.
"""

import base64
import os
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from shoal.service.runtime.guard import Guard, socket_folder
from shoal.service.runtime.on_ray.local_cluster import RAY_COMMAND
from tests.support.chart import containers, program
from tests.support.processes import wait_until

_UNSHARE = ["unshare", "--pid", "--fork", "--mount-proc"]
_NSENTER = ["nsenter", "--pid", "--mount"]
if os.geteuid():
    _UNSHARE.append("--map-current-user")
    _NSENTER += ["--user", "--preserve-credentials"]


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Namespace(ExitStack):
    """A release's pods. `secrets` are those that the admin has made."""

    def __init__(self, objects, folder, secrets):
        super().__init__()
        program("pidof")
        if subprocess.run([program("unshare"), *_UNSHARE[1:], "true"], capture_output=True).returncode:
            pytest.skip("no process namespace can be made here")
        self.objects, self.folder, self.secrets = objects, folder, dict(secrets)
        for secret in objects.of_kind("Secret"):
            decoded = {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
            self.secrets[secret["metadata"]["name"]] = decoded
        self._cluster = objects.only("RayCluster")
        self._head_port = _free_port()
        head = "{name}-head-svc.{namespace}.svc:6379".format(**self._cluster["metadata"])
        self.addresses = {head: f"127.0.0.1:{self._head_port}", "0.0.0.0": "127.0.0.1"}

    def start(self, name):
        return self.enter_context(Pod(self, self.objects.pods()[name]))

    def route_service_to(self, pod):
        service = self.objects.only("Service")
        [port] = service["spec"]["ports"]
        address = "{name}.{namespace}.svc:{port}".format(**service["metadata"], port=port["port"])
        self.addresses[address] = f"127.0.0.1:{pod.ports[port['targetPort']]}"

    def start_ray_group(self, name):
        group, auth = self.objects.ray_groups()[name], self._cluster["spec"]["authOptions"]
        options = [
            f"--{key}" if on == "true" else f"--{key}={on}" for key, on in group["rayStartParams"].items()
        ]
        if name == "head":
            options += ["--head", "--no-monitor", f"--port={self._head_port}"]
        else:
            labels = ",".join(map("=".join, group["labels"].items()))
            options += [f"--address=127.0.0.1:{self._head_port}", f"--labels={labels}"]
        token = {"secretKeyRef": {"name": auth["secretName"], "key": "auth_token"}}
        added = [
            {"name": "RAY_AUTH_MODE", "value": auth["mode"]},
            {"name": "RAY_AUTH_TOKEN", "valueFrom": token},
        ]
        [ray] = containers(group["template"])
        ray = ray | {"command": ["ray", "start", "--block", *options], "env": ray["env"] + added, "ports": []}
        return self.enter_context(Pod(self, {"spec": group["template"]["spec"] | {"containers": [ray]}}))


class Pod(ExitStack):
    def __init__(self, namespace, template):
        super().__init__()
        self._namespace, self._spec = namespace, template["spec"]
        assert len(containers(template)) == 1 or self._spec["shareProcessNamespace"]
        [self._main] = self._spec["containers"]
        self.ports = {port["name"]: _free_port() for port in self._main.get("ports", [])}
        self._folder = socket_folder()
        self._make_ray_command()

        guard = Guard(self._folder)
        self.callback(guard.close)
        command = [*_UNSHARE, "sh", "-c", "sleep infinity & wait"]
        pause = subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True)
        self.callback(pause.wait)
        guard.watch(pause.pid)
        self.callback(guard.watch)
        self._first, _ = wait_until(lambda: (family := _family(pause))[1:] and family)
        self.callback(self._first.kill)
        for container in containers(template):
            self.process = self._run(container, container["command"])
            self.callback(self.process.wait)
            self.callback(_kill_under, self.process)

    def url(self, port="http"):
        return f"http://127.0.0.1:{self.ports[port]}"

    def passes(self, probe):
        assert self.process.poll() is None, "the pod's main container has exited"
        request, timeout_s = self._main[probe]["httpGet"], self._main[probe].get("timeoutSeconds", 1)
        with suppress(httpx.TransportError):
            url = self.url(request["port"]) + request["path"]
            return httpx.get(url, timeout=timeout_s, trust_env=False).is_success
        return False

    def execute(self, *command):
        """As `kubectl exec`. Gives the exit status and the output."""
        process = self._run(self._main, command, stdout=subprocess.PIPE, text=True)
        output, _ = process.communicate()
        return process.returncode, output

    def delete(self):
        """Gives the main container's exit status, unless it outlasts the grace period."""
        _family(self.process)[0].terminate()
        status = self.process.wait(self._spec["terminationGracePeriodSeconds"])
        self.close()
        return status

    def _make_ray_command(self):
        """A `ray` that keeps to loopback, and shares no port or folder with another pod's."""
        own = [f"--{port}-port=0" for port in ("min-worker", "max-worker", "dashboard-agent-listen")]
        own.append(f"--temp-dir={self._folder}")
        (self._folder / "bin").mkdir()
        (self._folder / "bin/ray").touch(0o700)
        (self._folder / "bin/ray").write_text(
            f'#!/bin/sh\nexec {shlex.join(RAY_COMMAND)} "$@" {shlex.join(own)}\n'
        )

    def _run(self, container, command, **options):
        here = self._namespace.addresses | {
            mount["mountPath"]: str(self._volume(mount["name"]))
            for mount in container.get("volumeMounts", [])
        }
        here |= {
            str(port["containerPort"]): str(self.ports[port["name"]]) for port in container.get("ports", [])
        }

        def translated(text):
            there = max((each for each in here if each in text), key=len, default=None)
            return text.replace(there, here[there]) if there else text

        path = [self._folder / "bin", Path(sys.executable).parent, os.environ["PATH"]]
        env = {"PATH": os.pathsep.join(map(str, path)), "HOME": str(self._folder)}
        env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        for each in container["env"]:
            env[each["name"]] = (
                translated(each["value"]) if "value" in each else self._value(each["valueFrom"])
            )
        enter = [*_NSENTER, f"--target={self._first.pid}"]
        return subprocess.Popen([*enter, *map(translated, command)], env=env, **options)

    def _value(self, source):
        if source == {"fieldRef": {"fieldPath": "status.podIP"}}:
            return "127.0.0.1"
        return self._namespace.secrets[source["secretKeyRef"]["name"]][source["secretKeyRef"]["key"]]

    def _volume(self, name):
        [volume] = (each for each in self._spec["volumes"] if each["name"] == name)
        claim = volume.get("persistentVolumeClaim")
        folder = self._namespace.folder / claim["claimName"] if claim else self._folder / name
        folder.mkdir(exist_ok=True)
        if source := volume.get("configMap"):
            maps = {each["metadata"]["name"]: each for each in self._namespace.objects.of_kind("ConfigMap")}
            for file, text in maps[source["name"]]["data"].items():
                (folder / file).write_text(text)
        return folder


def _family(process):
    """All that `unshare` or `nsenter` has started, the command itself first."""
    return psutil.Process(process.pid).children(recursive=True)


def _kill_under(process):
    if process.poll() is None:
        with suppress(psutil.Error, IndexError):
            _family(process)[0].kill()
