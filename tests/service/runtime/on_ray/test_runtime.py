"""The runtime on a real cluster. A block takes long to start, so each test takes one through a journey."""

import json
import shutil
import subprocess
import sys
from contextlib import closing, suppress

import psutil
import pytest

from shoal.errors import Invalid
from shoal.protocol.version import PROTOCOL
from shoal.service.coordinator.control import AttemptSettings, DesiredState, Poll, poll
from shoal.service.coordinator.supervision import Noticed
from shoal.service.doctor.checks import examine
from shoal.service.runtime.interface import (
    BlockOrder,
    ClusterIncompatible,
    ClusterUnreachable,
    NodeDemand,
    WorkerShape,
)
from shoal.service.runtime.node.notices import NoticeSource
from shoal.service.runtime.on_ray.runtime import RayRuntime
from shoal.service.settings import Settings
from shoal.spec import JobSpec
from tests.support.metadata import MetadataService
from tests.support.processes import is_gone, wait_until
from tests.support.ray_cluster import RayCluster

REPORT = """
import os, signal, sys
print("torch" in sys.modules, len(signal.pthread_sigmask(0, [])), os.environ["CUDA_VISIBLE_DEVICES"])
"""
ON_A_PART = """
import os, sys
print("torch" in sys.modules, os.environ["CUDA_VISIBLE_DEVICES"], os.getenv("PYTORCH_CUDA_ALLOC_CONF", ""))
"""
# Ray's own account of its placement groups, from a driver that has nothing to do with the runtime.
INSPECTOR = """
import json, ray, sys
ray.init(sys.argv[1], log_to_driver=False, logging_level="ERROR")
for _ in sys.stdin:
    states = [group["state"] for group in ray.util.placement_group_table().values()]
    print("groups", json.dumps([state for state in states if state != "REMOVED"]), flush=True)
"""
# Actors with the names that the first release gave them. A line on stdin ends the coordinator.
EARLIER_SERVER = """
import ray, sys, time
ray.init(sys.argv[1], namespace="shoal-test", log_to_driver=False, logging_level="ERROR")
Actor = ray.remote(num_cpus=0)(type("Earlier", (), {}))
coordinator, block = (Actor.options(name=name).remote() for name in ("coordinator/j-1", "block/b"))
print(ray.get([coordinator.__ray_ready__.remote(), block.__ray_ready__.remote()]), flush=True)
input()
ray.kill(coordinator)
while ray.util.list_named_actors():
    time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    log = tmp_path_factory.mktemp("ray") / "ray.log"
    with RayCluster(log, nodes=0) as cluster, pytest.MonkeyPatch.context() as patch:
        for name, value in cluster.env.items():
            patch.setenv(name, value)
        labels = {"ray.io/market-type": "spot", "ray.io/accelerator-type": "T4", "zone": "b"}
        cluster.add_nodes(gpus=2, labels=labels, env={"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "500"})
        yield cluster


@pytest.fixture(scope="module")
def groups(cluster):
    program = [sys.executable, "-c", INSPECTOR, cluster.address]
    with subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as inspector:

        def ask():
            print(file=inspector.stdin, flush=True)
            line = next(line for line in inspector.stdout if line.startswith("groups "))
            return json.loads(line.removeprefix("groups "))

        yield ask
        inspector.kill()


def see(runtime, condition=lambda view: True):
    def look():
        with suppress(ClusterUnreachable):
            view = runtime.observe()
            return condition(view) and view

    return wait_until(look, 240)


def connect(cluster, home, **options):
    return closing(RayRuntime("test", home, address=cluster.address, **options))


def train_actors(cluster, node):
    found = []
    for process in cluster.processes(node):
        with suppress(psutil.Error):
            if process.name().startswith(
                ("ray::Block", "ray::Train", "ray::RayTrain", "ray::Sync", "ray::Data")
            ):
                found.append(process.pid)
    return [pid for pid in found if not is_gone(pid)]


@pytest.mark.ray
def test_a_block_outlives_its_server_serves_two_jobs_and_leaves_nothing(
    cluster, groups, coordinator, tmp_path
):
    settings = AttemptSettings(
        job_id="job", attempt=1, secret="s", spec=JobSpec(command="true"), storage=coordinator.storage.url
    )
    with connect(cluster, tmp_path) as runtime:
        (node,) = see(runtime, lambda view: view.nodes).nodes
        assert (node.cpus, node.gpus, node.gpu_type, node.spot, node.labels["zone"]) == (
            2,
            2,
            "T4",
            True,
            "b",
        )
        order = BlockOrder("block 1", [node.id] * 2, WorkerShape(cpus=1, gpus=1, memory_gb=0.1))
        for _ in range(2):
            runtime.start_block(order)
            runtime.start_coordinator("one", settings)
        view = runtime.observe()
        assert (view.blocks["block 1"].state, list(view.coordinators)) == ("starting", ["one"])

    with connect(cluster, tmp_path) as runtime:
        address = see(runtime, lambda view: view.coordinators["one"]).coordinators["one"]
        assert poll(address, Poll("s", DesiredState(min_workers=1), 0), timeout_s=60).outcome is None
        assert not [each for each in cluster.processes(node.id) if each.name().startswith("ray::Coord")]
        runtime.stop_coordinator("one")

        first = coordinator.assignment("python report.py", {"report.py": REPORT})
        for _ in range(2):
            runtime.assign("block 1", first)
        assert runtime.observe().blocks["block 1"].assignment == first.id
        assert [call.finish().lines for call in coordinator.answer_all(2)] == [["True 0 0"], ["True 0 1"]]
        see(runtime, lambda view: view.blocks["block 1"].state == "idle")
        assert groups() == ["CREATED"]

        runtime.assign(
            "block 1", coordinator.assignment("python report.py; sleep 600", {"report.py": REPORT})
        )
        assert runtime.observe().blocks["block 1"].state == "busy"
        calls = coordinator.answer_all(2)
        assert [call.line() for call in calls] == ["False 0 0", "False 0 1"]
        runtime.stop_block("block 1")
        assert see(runtime, lambda view: not view.blocks).coordinators == {}
        assert groups() == []
        wait_until(
            lambda: all(is_gone(call.hello.pid) for call in calls) and not train_actors(cluster, node.id)
        )


@pytest.mark.ray
def test_blocks_get_the_gpu_that_they_are_to_share_and_nothing_else_does(
    cluster, groups, coordinator, tmp_path
):
    def start(block, gpus, device=None):
        runtime.start_block(BlockOrder(block, [node], WorkerShape(1, gpus, 0), device))

    def run(block, gpus):
        runtime.assign(
            block, coordinator.assignment("python it.py", {"it.py": ON_A_PART}, workers={"gpus": gpus})
        )
        return coordinator.answer().finish().lines[-1].split()

    with connect(cluster, tmp_path) as runtime:
        node = see(runtime, lambda view: view.nodes).nodes[0].id
        start("a", 0.25, "first")
        start("b", 0.25, "second")  # Left to itself, Ray would put both on one GPU.
        forked, first, limit = run("a", 0.25)
        second = run("b", 0.25)[1]
        assert ({first, second}, forked, limit) == ({"0", "1"}, "True", "per_process_memory_fraction:0.25")
        runtime.stop_block("a")
        see(runtime, lambda view: "a" not in view.blocks)

    with connect(cluster, tmp_path) as runtime:
        see(runtime, lambda view: view.devices == {"first", "second"})
        start("c", 0.5, "second")
        assert run("c", 0.5)[1] == run("b", 0.25)[1] == second
        runtime.stop_block("b")
        runtime.release_device("first")
        start("whole", 1)
        assert run("whole", 1)[1:] == [first]
        for block in ("c", "whole"):
            runtime.stop_block(block)
        runtime.release_device("second")
        see(runtime, lambda view: not (view.blocks or view.devices))
        wait_until(lambda: not groups())


@pytest.mark.ray
def test_a_block_stopped_as_it_starts_leaves_no_placement_group(cluster, groups, tmp_path):
    with connect(cluster, tmp_path) as runtime:
        node = see(runtime, lambda view: view.nodes).nodes[0].id
        runtime.start_block(BlockOrder("early", [node], WorkerShape(1, 0, 0)))
        wait_until(groups, 240)
        runtime.start_block(BlockOrder("at once", [node], WorkerShape(1, 0, 0)))
        runtime.start_block(BlockOrder("nowhere", ["f" * 55 + "0"], WorkerShape(1, 0, 0)))
        see(runtime, lambda view: view.blocks["nowhere"].state == "dead")
        for name in ("early", "at once", "nowhere"):
            runtime.stop_block(name)
        see(runtime, lambda view: not view.blocks)
        wait_until(lambda: not groups() and not train_actors(cluster, node))


@pytest.mark.ray
def test_nodes_and_actors_of_the_first_release_are_told_apart(cluster, tmp_path):
    (earlier,) = cluster.add_nodes(slots=1, env={"PYTHONPATH": str(tmp_path / "earlier")})
    (tmp_path / "earlier/shoal").mkdir(parents=True)
    (tmp_path / "earlier/shoal/__init__.py").touch()

    def protocols(view):
        return {node.id: node.protocol for node in view.nodes}

    def refusal():
        try:
            runtime.observe()
        except ClusterUnreachable as error:
            return isinstance(error, ClusterIncompatible) and str(error)

    program = [sys.executable, "-c", EARLIER_SERVER, cluster.address]
    with (
        subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server,
        connect(cluster, tmp_path) as runtime,
    ):
        assert server.stdout.readline() == "[True, True]\n"
        assert "A coordinator on the cluster runs an earlier release" in wait_until(refusal, 240)
        findings = examine(Settings(home=tmp_path / "home", ray=cluster.address))
        faults = {one.check: one.detail for one in findings if not one.ok}
        assert faults["jobs"] == refusal()
        assert faults["nodes"].startswith(f"node {earlier[:12]}")
        assert faults["nodes"].endswith(f"which speaks protocol 1, not {PROTOCOL}.")

        # Without its coordinator the block is idle, and is ended.
        print(file=server.stdin, flush=True)
        see(runtime, lambda view: protocols(view) == {cluster.nodes[0]: PROTOCOL, earlier: 1})
        assert server.wait(120) == 0
        shutil.rmtree(tmp_path / "earlier")
        see(runtime, lambda view: protocols(view)[earlier] == PROTOCOL)
        cluster.kill_node(earlier)
        see(runtime, lambda view: len(view.nodes) == 1)


@pytest.mark.ray
def test_a_block_across_nodes_hears_every_kind_of_notice_and_dies_with_a_node(
    cluster, groups, coordinator, tmp_path
):
    with MetadataService() as cloud:
        cloud.replies["/computeMetadata/v1/instance/preempted"] = "FALSE"
        with connect(cluster, tmp_path, notices=NoticeSource("gcp", cloud.url)) as runtime:
            see(runtime, lambda view: view.nodes)
            # The present node has room, yet what is asked for is a new one.
            wanted = [NodeDemand(WorkerShape(1, 0, 0), workers=1, spot=spot) for spot in (True, False)]
            for demand, pending in ((wanted, 2), (wanted, 2), ([], 0), (wanted[1:], 1)):
                runtime.demand(demand)
                assert groups() == ["PENDING"] * pending
            old, new = cluster.nodes[0], *cluster.add_nodes(slots=1)
            see(runtime, lambda view: len(view.nodes) == 2)
            assert groups() == []

            runtime.start_block(BlockOrder("wide", [old, new], WorkerShape(1, 0, 0)))
            runtime.assign("wide", coordinator.assignment("echo $RANK $GROUP_RANK; sleep 600", elastic=False))
            calls = coordinator.answer_all(2)
            assert [call.line() for call in calls] == ["0 0", "1 1"]
            assert calls[1].hello.pid in [process.pid for process in cluster.processes(new)]

        cluster.drain_node(old, seconds_left=1000)
        assert 800 < calls[0].until(Noticed).seconds_left <= 1000
        cluster.terminate_node(old)
        assert 300 < calls[0].until(Noticed).seconds_left <= 500
        cloud.replies["/computeMetadata/v1/instance/preempted"] = "TRUE"
        assert "Google Cloud" in calls[0].until(Noticed).reason

        # Each node asks the service by itself, and the other may not have yet.
        with connect(cluster, tmp_path) as runtime:
            see(runtime, lambda view: [node.draining for node in view.nodes] == [True, True])
            cluster.kill_node(new)
            see(runtime, lambda view: view.blocks["wide"].state == "dead")
            runtime.stop_block("wide")
            see(runtime, lambda view: not view.blocks)
            wait_until(lambda: not groups() and all(is_gone(call.hello.pid) for call in calls))


@pytest.mark.parametrize("address", ["ray://127.0.0.1:10001", "127.0.0.1"])
def test_a_ray_client_address_or_one_without_a_port_is_refused(tmp_path, address):
    with pytest.raises(Invalid, match="head's own address"):
        RayRuntime("test", tmp_path, address=address)
