"""What the chart renders, checked against those who will read it."""

import json
import re
from functools import cache

import pytest
import yaml

from shoal import __version__
from shoal.service.db import scheduler_inputs
from shoal.service.db.tables import Cluster
from shoal.service.runtime.interface import Node
from shoal.service.runtime.on_ray.nodes import _SPOT_LABELS, MARKET_LABEL
from shoal.service.settings import Settings
from tests.support.chart import (
    CHART,
    EXAMPLES,
    POSTGRESQL,
    ROOT,
    HelmFailed,
    containers,
    helm,
    render,
    variables,
)

pytestmark = pytest.mark.slow


@cache
def on_eks():
    more = {
        "storage": {"secret": "keys"},
        "serviceMonitor": {"enabled": True},
        "prometheusRule": {"enabled": True},
        "dashboard": {"enabled": True},
    }
    return render(f"--values={CHART / 'examples/eks.yaml'}", values=more)


def selects(selector, labels):
    def holds(rule):
        return (labels.get(rule["key"]) in rule["values"]) == {"In": True, "NotIn": False}[rule["operator"]]

    rules = selector.get("matchExpressions", [])
    return selector.get("matchLabels", {}).items() <= labels.items() and all(map(holds, rules))


def selected(selector, objects):
    return {name for name, pod in objects.pods().items() if selects(selector, pod["metadata"]["labels"])}


@pytest.mark.parametrize("values", [CHART / "values.yaml", *EXAMPLES], ids=lambda path: path.stem)
def test_lint(values):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, f"--values={values}")


def test_the_chart_names_the_versions_in_the_image():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["appVersion"] == __version__
    assert (
        f"ray=={chart['annotations']['shoal/ray-version']}" in (ROOT / "constraints.txt").read_text().split()
    )


def test_the_server_reads_every_variable_that_it_is_given():
    known = {f"SHOAL_{name.upper()}" for name in Settings.model_fields} | {
        "SHOAL_HTTP_HOST",
        "SHOAL_HTTP_PORT",
    }
    assert {name for name in variables(on_eks().pods()["server"]) if name.startswith("SHOAL_")} <= known


def test_the_scheduler_s_pools_are_the_autoscaler_s_node_types():
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    from shoal.service.reconciler.autoscaling import demand

    kinds = _derive_autoscaling_config_from_ray_cr(on_eks().only("RayCluster"))["available_node_types"]
    pools = Settings(pools=json.loads(variables(on_eks().pods()["server"])["SHOAL_POOLS"])).pools
    assert {pool.name: pool.max_nodes for pool in pools} == {"gpu": 2, "gpu-spot": 8}
    assert kinds["headgroup"]["resources"]["CPU"] == 0

    for pool in pools:
        cluster = Cluster(pools=pools, nodes_wanted={pool.name: 1})
        [wanted] = demand(cluster)
        assert [
            name for name, kind in kinds.items() if wanted.labels.items() <= kind.get("labels", {}).items()
        ] == [pool.name]
        offers, labels = kinds[pool.name]["resources"], kinds[pool.name]["labels"]
        spot = labels[MARKET_LABEL] == "spot"
        assert (wanted.worker.cpus, wanted.worker.gpus, wanted.spot) == (offers["CPU"], offers["GPU"], spot)
        assert (pool.memory_gb * 2**30, pool.max_nodes) == (offers["memory"], kinds[pool.name]["max_workers"])
        arrived = Node(
            "new", offers["CPU"], offers["GPU"], 1, labels["ray.io/accelerator-type"], labels, spot
        )
        assert scheduler_inputs.node(arrived, cluster).pool == pool.name


def test_a_group_s_price_reaches_its_pool_and_free_differs_from_unpriced():
    workers = {
        "gpu": {"maxNodes": 1, "price": 0},
        "large": {"cpus": 8, "memoryGb": 8, "maxNodes": 1, "price": 0.75},
    }
    server = render(values={"ray": {"workers": workers}}).pods()["server"]
    pools = Settings(pools=json.loads(variables(server)["SHOAL_POOLS"])).pools
    assert {pool.name: pool.price for pool in pools} == {"cpu": None, "gpu": 0, "large": 0.75}


def test_the_autoscaler_cancels_orders_that_are_withdrawn_and_has_an_alert():
    from ray.autoscaler._private import constants

    [variable] = on_eks().only("RayCluster")["spec"]["autoscalerOptions"]["env"]
    assert (getattr(constants, variable["name"]), variable["value"]) == (-1, "60")
    [group] = on_eks().only("PrometheusRule")["spec"]["groups"]
    service = on_eks().only("Service")["metadata"]["name"]
    assert f'service="{service}"}}) == 0' in group["rules"][0]["expr"]


@pytest.mark.parametrize("label", [None, *(name for name in _SPOT_LABELS if name != MARKET_LABEL)])
def test_only_spot_groups_run_on_spot_nodes(label):
    node = {label: "SPOT" if label.startswith("eks") else _SPOT_LABELS[label]} if label else {}
    for name, pod in on_eks().pods().items():
        required = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        fits = any(selects(term, node) for term in required["nodeSelectorTerms"])
        assert fits == ((name == "gpu-spot") == bool(label)), name


def test_a_worker_has_time_to_drain_and_memory_to_share():
    pod = on_eks().pods()["gpu-spot"]
    assert variables(pod)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] == "90"
    assert pod["spec"]["terminationGracePeriodSeconds"] > 90
    [mount] = [
        each for each in pod["spec"]["containers"][0]["volumeMounts"] if each["mountPath"] == "/dev/shm"
    ]
    assert {"name": mount["name"], "emptyDir": {"medium": "Memory", "sizeLimit": "170Gi"}} in pod["spec"][
        "volumes"
    ]


def test_ray_s_pods_hold_the_storage_s_keys_and_no_others():
    objects = on_eks()
    for name, group in objects.ray_groups().items():
        assert "secretKeyRef" not in json.dumps(group)
        assert group["template"]["spec"]["containers"][0]["envFrom"] == [{"secretRef": {"name": "keys"}}], (
            name
        )
    specs = {name: pod["spec"] for name, pod in objects.pods().items()}
    assert [name for name, spec in specs.items() if spec["automountServiceAccountToken"]] == ["head"]
    assert [name for name, spec in specs.items() if spec["serviceAccountName"] == "shoal-head"] == ["head"]


def test_only_ray_nodes_reach_ray_and_anyone_reaches_the_api():
    objects = on_eks()
    ray_nodes = {"server", *objects.ray_groups()}
    guarded, open_ports = set(), []
    for policy in objects.of_kind("NetworkPolicy"):
        guarded |= (targets := selected(policy["spec"]["podSelector"], objects))
        for rule in policy["spec"]["ingress"]:
            if "from" in rule:
                assert [selected(peer["podSelector"], objects) for peer in rule["from"]] == [ray_nodes]
            else:
                open_ports.append((targets, rule["ports"]))
    assert guarded == ray_nodes
    assert open_ports == [({"server"}, [{"port": 8470, "protocol": "TCP"}])]


def test_the_service_the_budget_and_the_monitor_find_the_control_plane():
    objects = on_eks()
    service, monitor = objects.only("Service"), objects.only("ServiceMonitor")["spec"]
    assert selected({"matchLabels": service["spec"]["selector"]}, objects) == {"server"}
    assert selected(objects.only("PodDisruptionBudget")["spec"]["selector"], objects) == {"server"}
    assert selects(monitor["selector"], service["metadata"]["labels"])
    token = variables(objects.pods()["server"])["SHOAL_METRICS_TOKEN"]["secretKeyRef"]
    assert monitor["endpoints"][0]["authorization"]["credentials"] == token
    [shipped] = (each["data"] for each in objects.of_kind("ConfigMap") if "shoal.json" in each["data"])
    assert shipped["shoal.json"] == (CHART / "dashboards/shoal.json").read_text()


def test_sqlite_never_has_two_servers_and_its_volume_keeps_the_pods_together():
    objects = render()
    deployment = objects.only("Deployment")["spec"]
    assert (deployment["replicas"], deployment["strategy"]) == (1, {"type": "Recreate"})
    assert on_eks().only("Deployment")["spec"]["replicas"] == 2
    sharers = {"server", *objects.ray_groups()}
    for name in sharers:
        affinity = objects.pods()[name]["spec"]["affinity"]["podAffinity"]
        [term] = affinity["requiredDuringSchedulingIgnoredDuringExecution"]
        assert selected(term["labelSelector"], objects) == sharers


def test_pod_options_add_up():
    def options(name):
        return {
            "tolerations": [{"key": name, "operator": "Exists"}],
            "nodeSelector": {name: "yes"},
            "volumes": [{"name": name, "emptyDir": {}}],
            "volumeMounts": [{"name": name, "mountPath": f"/{name}"}],
            "env": [{"name": "SHOAL_LOG_FORMAT", "value": name}],
        }

    own = options("own") | {"serviceAccountName": "trainer"}
    values = {"pod": options("all"), "server": {"pod": own}, "ray": {"workers": {"cpu": {"pod": own}}}}
    for name, pod in render(values=values).pods().items():
        expected = ["all", "own"] if name in ("server", "cpu") else ["all"]
        spec = pod["spec"]
        assert [each["key"] for each in spec["tolerations"]][-len(expected) :] == expected
        assert [each["name"] for each in spec["volumes"]][-len(expected) :] == expected
        assert list(spec["nodeSelector"]) == expected
        assert (spec["serviceAccountName"] == "trainer") == ("own" in expected)
        for container in containers(pod):
            assert [each["name"] for each in container["volumeMounts"]][-len(expected) :] == expected
            given = [each["value"] for each in container["env"] if each["name"] == "SHOAL_LOG_FORMAT"]
            assert given == expected[-1:]


def test_the_server_can_read_the_values_of_single_sign_on(monkeypatch):
    groups = [{"group": 'a "b"', "tenant": "vision", "role": "member"}, {"group": "c", "cluster_admin": True}]
    oidc = {"issuer": "https://id.example.org", "clientId": "123", "clientSecret": {"name": "own"}}
    oidc |= {"groups": groups, "askConsent": False, "maxAgeSeconds": 2_592_000}
    given = variables(
        render(values={"oidc": oidc, "ingress": {"host": "shoal.example.org"}}).pods()["server"]
    )
    assert given.pop("SHOAL_OIDC_CLIENT_SECRET") == {"secretKeyRef": {"name": "own", "key": "client_secret"}}
    for name, value in given.items():
        if name.startswith(("SHOAL_OIDC_", "SHOAL_PUBLIC_")):
            assert name.removeprefix("SHOAL_").lower() in Settings.model_fields
            monkeypatch.setenv(name, value)
    settings = Settings()
    assert [rule.model_dump(exclude_unset=True) for rule in settings.oidc_groups] == groups
    assert (settings.oidc_ask_consent, settings.oidc_max_age_s) == (False, 2_592_000)
    assert settings.public_url == "https://shoal.example.org"


def test_only_workers_are_allowed_ptrace():
    as_root = {"runAsUser": 0, "runAsNonRoot": False}
    pods = render(values={"ray": {"allowPtrace": True}, "podSecurityContext": as_root}).pods()
    added = {
        name: containers(pod)[0]["securityContext"]["capabilities"].get("add") for name, pod in pods.items()
    }
    assert {name for name in added if added[name] == ["SYS_PTRACE"]} == pods.keys() - {
        "server",
        "head",
        "test",
    }


def test_jobs_can_have_an_image_of_their_own():
    pods = render("--set=ray.image=with-packages:1").pods()
    with_packages = {name for name, pod in pods.items() if containers(pod)[0]["image"] == "with-packages:1"}
    assert with_packages == pods.keys() - {"server", "test"}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("server.replicas=2", "SQLite allows one replica"),
        ("server.replica=2", "replica"),
        ("ray.allowPtrace=true", "Only root can use the capability"),
        ("storage.url=gs://bucket", "url"),
        ("storage.url=s3://key:secret@bucket", "must hold no keys"),
        ("ray.address=ray://head:10001", "address"),
        ("ray.address=head:6379", "must reach the storage"),
        ("ray.address=head:6379,storage.url=s3://bucket", "networkPolicy.rayPeers"),
        ("ray.workers.cpu.minNodes=2", "ray.workers.cpu has minNodes 2"),
        ("ray.workers.cpu=null", "No job could run"),
        ("ray.workers.big.cpus=8", "memoryGb"),
        ("ray.workers.gpu-spot.maxNodes=1", "cannot share a ReadWriteOnce volume"),
        ("pod.serviceAccountName=shared", "jobs must not share it"),
        ("oidc.issuer=https://id.example.org,oidc.clientId=shoal", "publicUrl or ingress.host"),
        ("oidc.recheckSeconds=43200", "must be longer"),
        ("publicUrl=https://shoal.example.org/ui", "publicUrl"),
        ("oidc.groups[0].group=staff,oidc.groups[0].tenant=vision", "role"),
        ("tenants[0].name=Vision", "name"),
        ("tenants[0].name=vision,tenants[0].max_priority=-1", "minimum"),
    ],
)
def test_values_that_cannot_work_are_refused(setting, message):
    with pytest.raises(HelmFailed, match=re.escape(message)):
        render(f"--set={setting}")


def test_the_control_plane_can_be_stopped():
    assert render("--set=server.replicas=0", values=POSTGRESQL).only("Deployment")["spec"]["replicas"] == 0
