"""The rendered pods' own commands and variables, on PostgreSQL and Ray."""

import json

import httpx
import pytest

from shoal.client import Client
from tests.support.chart import POSTGRESQL, render
from tests.support.journey import PATIENCE_S, Counting
from tests.support.oidc import CLIENT_ID, CLIENT_SECRET, GROUPS
from tests.support.pods import Namespace
from tests.support.processes import wait_until

pytestmark = pytest.mark.ray

ISSUER, PUBLIC_URL = "https://id.example.org", "https://shoal.example.org"
TERMS = {"weight": 2, "storage_quota_gb": 5_000_000, "delete_after_days": 0.5}
VALUES = POSTGRESQL | {
    "tenants": [{"name": "vision", **TERMS, "members": {"lead@example.org": "admin"}}],
    "publicUrl": PUBLIC_URL,
    "oidc": {"issuer": ISSUER, "clientId": CLIENT_ID, "clientSecret": {"name": "oidc"}, "groups": GROUPS},
    "ray": {"workers": {"gpu": {"gpus": 64}}},
}


def start_server(namespace):
    """Returns the pod and its client, once Kubernetes would send it requests."""
    pod = namespace.start("server")
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        wait_until(lambda probe=probe: pod.passes(probe), PATIENCE_S)
    namespace.route_service_to(pod)
    return pod, Client(pod.url(), namespace.secrets["shoal"]["admin_token"])


def test_a_release_trains_through_an_upgrade(postgres_server, idp, tmp_path):
    secrets = {"database": {"url": postgres_server.new_database()}, "oidc": {"client_secret": CLIENT_SECRET}}
    idp.reset(PUBLIC_URL)
    idp.set_person("one", "vision")
    with Namespace(render(values=VALUES), tmp_path, secrets) as namespace:
        namespace.addresses[ISSUER] = idp.issuer
        namespace.start_ray_group("head")
        namespace.start_ray_group("cpu")
        old, client = start_server(namespace)
        job = Counting(client, tmp_path)

        assert namespace.start("tenants").process.wait() == 0
        person = Client.from_sso(old.url(), lambda login: idp.allow(login.url, "one"))
        assert [tenant.model_dump(include=set(TERMS)) for tenant in person.tenants()] == [TERMS]
        scraper = {"Authorization": f"Bearer {namespace.secrets['shoal']['metrics_token']}"}
        assert httpx.get(f"{old.url()}/metrics", headers=scraper, trust_env=False).is_success

        # A rolling update takes away the Ray node from which the job was started.
        new, job.client = start_server(namespace)
        workers = job.trains().workers
        assert old.delete() == 0
        assert job.trains().workers == workers
        job.finish()
        job.assert_printed_each_epoch_once()
        cluster = job.client.cluster()
        [pool], [node] = cluster.pools, cluster.nodes
        assert (node.capacity.cpus, node.labels["shoal/pool"]) == (pool.cpus, pool.name)

        assert namespace.start("test").process.wait() == 0
        [trained] = job.client.jobs(name="helm-test")
        assert trained.metrics["accuracy"] > 0.5

        # This node claims GPUs that it does not have, and only KubeRay itself would start the autoscaler.
        namespace.start_ray_group("gpu")
        wait_until(lambda: job.client.cluster().capacity.gpus)
        status, output = new.execute("shoal", "doctor", "--json")
        findings = {each["check"]: each for each in json.loads(output)}
        assert findings.keys() == {"database", "storage", "ray", "nodes", "autoscaler", "gpus", "sign-on"}
        faults = [name for name, each in findings.items() if not each["ok"]]
        assert (status, faults) == (1, ["autoscaler", "gpus"]), output
        assert "has never run here" in findings["autoscaler"]["detail"]
        assert "of the 64 on node" in findings["gpus"]["detail"]
