"""Whole journeys on a real Ray cluster, through `shoal serve` and REST.

Blocks are slow to start, so the tests share a cluster and a server, and their jobs take over each other's
blocks. Each test says how many nodes of one slot it needs.
"""

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from shoal.search_spec import SearchSpec
from shoal.specfile import read_spec_file, revised
from shoal.wire import ClusterPatch, TenantPatch
from tests.support.journey import PATIENCE_S, SCRIPTS, Counting, Run, ServeProcess, finish_search
from tests.support.processes import is_gone, wait_until
from tests.support.ray_cluster import RayCluster
from tests.support.sharded_example import ShardedExample

pytestmark = [pytest.mark.ray, pytest.mark.timeout(1200)]


ARGPARSE = Path(__file__).parents[2] / "examples/argparse"
SECRET = "hunter2-of-the-deep"
RAYS_RECORDS = """
import ray, sys
from ray._private import state
context = ray.init(sys.argv[1], log_to_driver=False, logging_level="ERROR")
print(state.jobs(), state.actors(), context.address_info["session_dir"], sep="\\n")
"""

# Ray's own account, from a driver that has nothing to do with the service.
COUNT_GROUPS = """
import ray, sys
ray.init(sys.argv[1], log_to_driver=False, logging_level="ERROR")
print(sum(group["state"] != "REMOVED" for group in ray.util.placement_group_table().values()))
"""


def placement_groups(cluster):
    program = [sys.executable, "-c", COUNT_GROUPS, cluster.address]
    return int(subprocess.check_output(program, env=os.environ | cluster.env).split()[-1])


def actors(*kinds):
    """The processes of the cluster's actors of these classes."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.name().startswith(tuple(f"ray::{kind}" for kind in kinds)) and not is_gone(
                process.pid
            ):
                found.append(process)
    return found


def drivers():
    found = psutil.Process().children(recursive=True)
    return [one for one in found if "tuning.driver" in " ".join(one.as_dict(["cmdline"])["cmdline"] or ())]


def workers(most=1):
    return {"min": 1, "max": most, "per_block": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("journeys")


@pytest.fixture(scope="module")
def cluster(folder):
    with RayCluster(folder / "ray.log", nodes=3, slots=1) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def server(cluster, folder):
    server = ServeProcess(folder / "home", cluster)
    try:
        server.start()
        yield server
    finally:
        server.kill()


@pytest.fixture
def client(server):
    server.client.update_cluster(ClusterPatch(policy="shoal"))
    server.client.update_tenant("default", TenantPatch(ceiling={"cpus": None}))
    yield server.client
    for job in server.client.jobs():
        server.client.cancel(job.id)


@pytest.fixture
def nodes(cluster, client):
    """Brings the cluster to a number of nodes that take work."""

    def usable():
        return [node.id for node in client.cluster().nodes if not node.closed]

    def resize(count):
        wait_until(lambda: {node.id for node in client.cluster().nodes} == set(cluster.nodes), PATIENCE_S)
        kept = usable()[:count]
        for node in set(cluster.nodes) - set(kept):
            cluster.kill_node(node)
        cluster.add_nodes(count - len(kept), slots=1)
        wait_until(lambda: set(usable()) == set(cluster.nodes), PATIENCE_S)

    return resize


def test_a_jobs_curve_changes_its_estimate_and_its_size(client, nodes, tmp_path):
    def spare_goes_to(winner, loser, policy):
        """Returns the seconds that `long` is then expected to take, times its workers."""
        client.update_cluster(ClusterPatch(policy=policy))
        winner.trains(2)
        loser.until(lambda job: len(job.workers) == 1 and job.samples_per_s)
        job = long.until(lambda job: job.workers and job.estimated_finish_at)
        return (job.estimated_finish_at.timestamp() - time.time()) * len(job.workers)

    def measure_speeds(holder):
        """Keeps both sizes for five measurements. A stall in a job's only one would decide the rest."""
        start = holder.trains(2).samples
        holder.until(lambda job: job.samples > start + 1000)

    def last_decision(run):
        return run.events("scheduled")[-1].message

    nodes(3)
    cue = tmp_path / "cue"
    client.update_cluster(ClusterPatch(policy="fifo"))
    # The plateau cuts `long` to a tenth. `short` lies well between the two, as measured speeds are noisy.
    short = Run(client, "curves.py", params={"epochs": 18_000, "fall": 0.01}, workers=workers(2))
    params = {"epochs": 50_000, "fall": 1000, "cue": str(cue)}
    plateau = {"metric": "error", "patience": 4000, "min_delta": 0.01}
    long = Run(client, "curves.py", params=params, stop=plateau, workers=workers(2))
    long.trains(1)
    measure_speeds(short)

    # Optimus gives the spare worker to the job with the most work left, and Shoal to the one with the least.
    optimus_before = spare_goes_to(long, short, "optimus")
    measure_speeds(long)
    long.scale(max=1)
    spare_goes_to(short, long, "shoal")
    long.scale(max=2)
    long.until(lambda job: "of up to 2" in job.reason and "declared budget" in job.reason)
    shoal_before = spare_goes_to(short, long, "shoal")
    cue.touch()
    assert spare_goes_to(long, short, "shoal") < shoal_before / 3
    assert "plateau" in last_decision(long)

    spare_goes_to(short, long, "slaq")
    assert "has flattened" in last_decision(long)
    assert "still falls" in last_decision(short)

    spare_goes_to(long, short, "shoal")
    assert spare_goes_to(short, long, "optimus") < optimus_before / 3
    assert "plateau" in last_decision(long)

    # A pause, unlike a cancel, leaves the blocks to the next test.
    for run in (long, short):
        client.pause(run.id)
        run.reaches("paused")


def test_a_search_outlasts_a_halved_quota_and_returns_every_slot(client, nodes):
    nodes(4)
    client.update_tenant("default", TenantPatch(ceiling={"cpus": 4}))
    # Two good trials end by themselves. A poor one would last a minute, unless it is stopped.
    good, poor = [{"quality": one, "epochs": 2} for one in (1, 0.99)], {"quality": 0.1, "epochs": 300}
    goal = {"metric": "score", "mode": "max", "space": {"params": {"grid": good + [poor] * 6}}}
    spec = SearchSpec(command="python trial.py", workers={"min": 2, "per_block": 1}, search=goal)
    search_id = client.submit_search(spec, SCRIPTS).id
    (driver,) = wait_until(drivers)
    wait_until(lambda: client.search(search_id).trials_ended >= 2, PATIENCE_S)
    assert driver.is_running(), "a new driver gives the same verdicts, but late"
    wait_until(lambda: client.cluster().in_use.cpus == 4, PATIENCE_S)

    client.update_tenant("default", TenantPatch(ceiling={"cpus": 2}))
    wait_until(lambda: client.cluster().in_use.cpus <= 2, PATIENCE_S)
    usage = [sum(trial.allocated for trial in search.trials) for search in client.follow_search(search_id)]
    assert max(usage[len(usage) // 2 :]) == 2

    search = finish_search(client, search_id)
    assert len(search.trials) == 8
    assert all("not among the best" in trial.stopped_early for trial in search.trials[2:])
    assert all(list(client.checkpoints(trial.id)) for trial in search.trials)
    assert (search.best.number, search.best.value) == (1, 0.75)
    assert client.cluster().in_use.cpus == 0
    assert {block.state for node in client.cluster().nodes for block in node.blocks} == {"idle"}
    wait_until(lambda: not drivers())


def test_an_argparse_script_is_tuned_through_a_restart_and_its_best_trial_is_downloaded(
    cluster, server, client, nodes, tmp_path, monkeypatch
):
    def shoal(*arguments):
        env = os.environ | {"SHOAL_URL": server.url, "SHOAL_TOKEN": "token"}
        subprocess.run([*cluster.shoal, *arguments], env=env, cwd=tmp_path, check=True)

    nodes(3)
    note = """it's "one"  argument: $(echo no) `echo no` $HOME * \\ ; #"""
    space = {
        "params.note": {"grid": [note]},
        "params.lr": {"grid": [0.01, 1e-9]},
        # The poor trial would run for days, so that only early stopping can end it.
        "params.epochs": {"grid": [10**6], "when": {"params.lr": 1e-9}},
    }
    fixed = {"params.optimizer": "adam", "params.depth": 2, "params.epochs": 3}
    changes = fixed | {"search.space": space, "search.trials": 2, "search.parallel": 1}
    search_id = client.submit_search(revised(read_spec_file(ARGPARSE / "search.yaml"), changes), ARGPARSE).id
    wait_until(lambda: client.search(search_id).best, PATIENCE_S)
    server.kill()
    server.start()

    best, stopped = finish_search(client, search_id).trials
    assert (best.rank, best.stopped_early, best.warnings) == (1, None, [])
    assert stopped.stopped_early.endswith("was not among the best at step 1")

    shoal("models", "register", "spirals", search_id)
    shoal("models", "download", "spirals", "model")
    assert json.loads((tmp_path / "model/runs/args.json").read_text())["note"] == note
    monkeypatch.setattr(sys, "argv", ["train.py", "--epochs=0", f"--out={tmp_path / 'unused'}"])
    script = runpy.run_path(str(ARGPARSE / "train.py"))
    script["model"].load_state_dict(torch.load(tmp_path / "model/runs/best.pt"))
    loss = torch.nn.functional.cross_entropy(script["model"](script["val_x"]), script["val_y"])
    assert loss.item() == pytest.approx(best.value, rel=1e-4)


def test_an_evaluation_waits_for_its_training_and_finds_the_model(client, nodes):
    nodes(3)
    training = Run(client, "train.py", ARGPARSE.with_name("own-script"), params={"epochs": 3})
    evaluation = Run(client, "evaluating.py", elastic=False, inputs={"trained": training.id})
    assert evaluation.now().reason == f"Waiting for job {training.id} to succeed."
    evaluation.reaches("succeeded")
    accuracy = training.now().metrics["accuracy"]
    assert [float(line) for line in evaluation.lines()] == pytest.approx([accuracy])
    assert accuracy > 0.5


def test_a_new_server_adopts_a_job_and_a_cancel_leaves_no_process_and_no_placement_group(
    cluster, server, client, nodes, tmp_path
):
    nodes(3)
    run = Counting(client, tmp_path, workers=workers(3))
    training = run.trains(3).workers
    server.kill()
    server.start()
    assert run.trains(3).workers == training

    # Each way of looking inside it works on Ray, and leaves it training.
    assert {one.host for one in (*training, *client.cluster().nodes)} == {socket.gethostname()}
    wait_until(lambda: len(list(client.worker_use(run.id, latest=True))) == 3)
    in_script = [one for one in client.stacks(run.id).stacks if "(counting.py:" in one.frames[0]]
    assert {thread.pid for one in in_script for thread in one.threads} == {one.pid for one in training}
    *_, listed = client.exec(run.id, ["test", "-f", "counting.py"])
    assert listed.exit_status == 0
    assert run.trains(3).workers == training

    # It is cancelled while it both recovers from a loss and shrinks.
    os.kill(training[0].pid, signal.SIGKILL)
    run.until(lambda job: len(job.workers) == 2 and job.allocated == 3 and run.events("lost"))
    run.scale(max=2)
    queued = Run(client, command="sleep 600", priority=-1, workers=workers() | {"min": 3, "max": 3})
    for job in (queued.cancel(), run.cancel()):
        assert (job.allocated, job.workers) == (0, [])

    starting = Run(client, command="sleep 600", workers=workers() | {"min": 3, "max": 3})
    starting.until(lambda job: job.allocated == 3 and len(actors("TrainCon")) == 3)
    starting.cancel()
    wait_until(lambda: not any(node.blocks for node in client.cluster().nodes))
    wait_until(lambda: not actors("Block", "Coord", "TrainCon", "RayTrain"))
    assert all(is_gone(worker.pid) for worker in training)
    wait_until(lambda: placement_groups(cluster) == 0)


def test_an_unchanged_script_saves_before_a_preemption_and_its_secret_is_kept_nowhere(
    cluster, client, nodes, folder
):
    nodes(3)
    client.set_secret("default", "API_KEY", SECRET)
    run = Run(client, "preemptible.py", elastic=False, workers={"min": 2}, secrets=["API_KEY"])
    first, second = run.until(lambda job: len(job.workers) == len(run.lines()) == 2).workers
    assert first.node != second.node
    cluster.drain_node(second.node)
    job = run.reaches("succeeded")
    for rank in (0, 1):
        printed = [line.text for line in client.logs(job.id, rank=rank)]
        assert printed == [f"rank {rank} starts", f"rank {rank} goes on from progress with [secret]"]
    assert run.events("retry") == []

    program = [sys.executable, "-c", RAYS_RECORDS, cluster.address]
    records = subprocess.check_output(program, env=os.environ | cluster.env, text=True)
    assert "Coordinator" in records
    kept = [*Path(records.split()[-1], "logs").rglob("*"), *folder.rglob("*")]
    assert [path for path in kept if path.is_file() and SECRET.encode() in path.read_bytes()] == []
    assert SECRET not in records + job.model_dump_json()
    cluster.kill_node(second.node)


def test_a_sharded_job_whose_blocks_span_nodes_gains_one_and_outlives_the_other(
    cluster, client, nodes, tmp_path
):
    nodes(4)
    run = ShardedExample(client, tmp_path, workers={"min": 2, "sharded": True})
    first = run.trains(2).workers
    assert len({worker.node for worker in first}) == 2
    run.scale(min=4)
    second = run.trains(4).workers[2:]
    run.scale(min=2)
    cluster.kill_node(first[1].node)
    assert run.trains(2, without=first).workers == second
    run.finish()
    assert (run.events("restored"), run.events("retry")) == ([], [])


def test_a_federated_job_trains_at_its_sites_and_a_killed_one_comes_back_on_its_node(
    client, cluster, nodes, tmp_path
):
    nodes(1)
    sites, cue = {"north": [1, 2, 3], "south": [10]}, tmp_path / "cue"
    at_sites = []
    for site, numbers in sites.items():
        (data := tmp_path / site).write_text(json.dumps(numbers))
        at_sites += cluster.add_nodes(slots=1, labels={"shoal/site": site}, env={"NODE_DATA": str(data)})
    wait_until(lambda: {node.id for node in client.cluster().nodes} >= set(at_sites), PATIENCE_S)
    run = Run(client, "at_sites.py", federated={"sites": list(sites)}, params={"cue": str(cue)})
    first, _ = run.trains(2).workers
    os.kill(first.pid, signal.SIGKILL)
    assert {worker.node for worker in run.trains(2, without=[first]).workers} == set(at_sites)
    cue.touch()
    metrics = run.reaches("succeeded").metrics
    assert (metrics["weight"], metrics["at_north"], metrics["at_south"]) == (pytest.approx(4), 3, 1)


def test_a_job_finishes_through_a_drain_and_the_loss_of_each_node_its_coordinator_and_the_head(
    cluster, client, nodes, tmp_path
):
    nodes(3)
    run = Counting(client, tmp_path, workers=workers(), checkpoints={"every_s": 3600})
    drained = run.trains()
    drained = run.until(lambda job: job.samples > drained.samples + 100)
    cluster.drain_node(drained.workers[0].node)
    noticed = run.now().samples
    (worker,) = run.trains(without=drained.workers).workers
    assert worker.node != drained.workers[0].node
    (restored,) = run.events("restored")
    assert restored.samples >= noticed
    assert restored.cost_samples == 0

    cluster.add_nodes(1, slots=1)
    run.scale(max=2)
    (second,) = [other for other in run.trains(2).workers if other != worker]
    cluster.kill_node(worker.node)
    assert run.trains(without=[worker]).workers == [second]

    def stops_and_resumes(workers, then=lambda: None):
        run.until(lambda job: not job.workers and job.state != "running")
        then()
        return run.trains(without=workers).workers

    def replace_the_cluster():
        wait_until(lambda: not client.cluster().reachable, PATIENCE_S)
        assert run.lines()[: len(printed)] == printed != [], "logs outlive the cluster"
        cluster.restart(nodes=0)
        cluster.add_nodes(1, slots=1)

    cluster.kill_node(second.node)
    last = stops_and_resumes([second])
    for coordinator in actors("Coord"):
        coordinator.kill()
    last = stops_and_resumes(last)
    printed = run.lines()
    cluster.kill_head()
    stops_and_resumes(last, then=replace_the_cluster)
    assert (run.finish().attempts, run.events("retry")) == (3, [])
