"""A real kube-apiserver and etcd on loopback. Nothing acts on what they store, so no pod runs."""

import json
import secrets
import socket
import ssl
import subprocess
from contextlib import ExitStack, closing, contextmanager, suppress

import httpx

from shoal.service.runtime.guard import Guard, socket_folder
from tests.support.chart import helm, program
from tests.support.processes import wait_until

_RBAC = "rbac.authorization.k8s.io"


class ApiServer:
    """`http` may do anything. `helm` runs as a user whose only rights are in the namespaces made here."""

    def __init__(self, folder, url, tokens):
        self._kubeconfig = folder / "kubeconfig"
        cluster = {"server": url, "certificate-authority": str(folder / "apiserver.crt")}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": tokens["installer"]}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._kubeconfig.touch(0o600)
        self._kubeconfig.write_text(json.dumps(config))
        self.http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {tokens['root']}"},
            verify=ssl.create_default_context(cafile=cluster["certificate-authority"]),
            trust_env=False,
            timeout=60,
        )

    def close(self):
        self.http.close()

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success
        return False

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def create(self, path, body):
        reply = self.http.post(path, json=body)
        assert reply.is_success, reply.text

    def patch(self, path, operations):
        headers = {"Content-Type": "application/json-patch+json"}
        reply = self.http.patch(path, content=json.dumps(operations), headers=headers)
        assert reply.is_success, reply.text

    def define(self, definition):
        """Adds a custom resource."""
        self.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        spec = definition["spec"]
        path = f"/apis/{spec['group']}/v1/{spec['names']['plural']}"
        wait_until(lambda: self.http.get(path).is_success)

    def new_namespace(self):
        """One that admits only pods of the restricted Pod Security level."""
        name = f"team-{secrets.token_hex(3)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        # Under a RoleBinding, even this role ends at the namespace.
        binding = {
            "metadata": {"name": "installer"},
            "roleRef": {"apiGroup": _RBAC, "kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [{"kind": "User", "name": "installer"}],
        }
        self.create(f"/apis/{_RBAC}/v1/namespaces/{name}/rolebindings", binding)
        return name

    def helm(self, *arguments, values=None):
        cache = {"KUBECACHEDIR": str(self._kubeconfig.with_name("cache"))}
        return helm(*arguments, values=values, kubeconfig=self._kubeconfig, env=cache)


@contextmanager
def running():
    etcd, apiserver, openssl = map(program, ["etcd", "kube-apiserver", "openssl"])
    with ExitStack() as held:
        listeners = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        port, *etcd_ports = (listener.getsockname()[1] for listener in listeners)
    clients, peers = (f"http://127.0.0.1:{each}" for each in etcd_ports)
    folder = socket_folder()
    tokens = {"root": secrets.token_hex(), "installer": secrets.token_hex()}
    (folder / "tokens").write_text("{root},root,1,system:masters\n{installer},installer,2\n".format(**tokens))
    subprocess.run([openssl, "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
    commands = [
        [
            *(etcd, f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"),
            *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
            *(f"--initial-cluster=default={peers}", "--unsafe-no-fsync"),
        ],
        [
            *(apiserver, f"--etcd-servers={clients}", "--cert-dir=.", f"--secure-port={port}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *("--token-auth-file=tokens", "--authorization-mode=RBAC", "--service-account-issuer=test"),
            *("--service-account-key-file=key", "--service-account-signing-key-file=key"),
            "--service-cluster-ip-range=10.0.0.0/24",
        ],
    ]
    with ExitStack() as stack:
        guard = stack.enter_context(closing(Guard(folder)))
        log = stack.enter_context((folder / "log").open("wb"))
        processes = []
        for command in commands:
            processes.append(subprocess.Popen(command, cwd=folder, stderr=log, start_new_session=True))
            stack.callback(processes[-1].wait)
            stack.callback(processes[-1].kill)
        guard.watch(*(process.pid for process in processes))
        stack.callback(guard.watch)

        def is_listening():
            assert all(process.poll() is None for process in processes), (folder / "log").read_text()[-2000:]
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        # Its key is written after its certificate.
        wait_until(lambda: is_listening() and (folder / "apiserver.key").exists())
        server = stack.enter_context(closing(ApiServer(folder, f"https://127.0.0.1:{port}", tokens)))
        wait_until(lambda: is_listening() and server.is_ready())
        yield server
