"""`shoal top`, `stacks` and `exec`, through the API and the reconciler to real supervisors."""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil
import pytest
import torch

from shoal.api.cli import commands
from shoal.client import Client
from shoal.service.app import Service
from shoal.service.runtime.interface import Node
from shoal.service.settings import Settings
from shoal.trainers import Loop
from tests.support import gpu_driver, sqlite
from tests.support.journey import Run
from tests.support.nvml import Nvml
from tests.support.process_runtime import ProcessBlock, ProcessRuntime
from tests.support.processes import is_gone, wait_until
from tests.support.served import served

pytestmark = pytest.mark.slow

SECRET = "hunter2-of-the-deep"
SCRIPT = """\
import os, subprocess, sys, time
def wait_for_others(password=os.environ["KEY"]):
    time.sleep(600)
def load():
    time.sleep(600)
held = bytearray(b"x" * 100_000_000)
if os.environ["RANK"] == "0":
    os.fork() or time.sleep(600)
    subprocess.Popen([sys.executable, "-c", "import time\\nwhile time.process_time() < 1: pass"]).wait()
load() if os.environ["RANK"] == "2" else wait_for_others()
"""
NEVER_ENDS = "sleep 600 & echo $!; wait"


class Scene:
    """A server that can be restarted on its port, over a cluster that outlives it."""

    def __init__(self, folder, runtime):
        self.folder, self.runtime = folder, runtime
        self._settings = Settings(home=folder / "home", admin_token="token", max_idle_gpu_s=1)
        sqlite.copy_template(self._settings.database_url)
        self._running = ExitStack()
        self.url = self._start(0)
        self.client = Client(self.url, "token")

    def _start(self, port):
        service = self._running.enter_context(Service(self._settings, self.runtime))
        service.start()
        return self._running.enter_context(served(service, port))

    @contextmanager
    def server_down(self):
        self.close()
        yield
        self._start(int(self.url.rpartition(":")[2]))

    def close(self):
        self._running.close()


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    nodes = [Node("a" * 56, 3, 0, 16, host="cpu-1"), Node("b" * 56, 2, 2, 16, host="gpu-7")]
    with ProcessRuntime(nodes, warm=False, external=True) as runtime, pytest.MonkeyPatch.context() as patch:
        scene = Scene(tmp_path_factory.mktemp("inside"), runtime)
        patch.setenv("SHOAL_URL", scene.url)
        patch.setenv("SHOAL_TOKEN", "token")
        yield scene
        scene.close()


@pytest.fixture(scope="module")
def job(scene):
    """Three workers under a shell, of which one is somewhere else than the others."""
    (code := scene.folder / "code").mkdir()
    (code / "train.py").write_text(SCRIPT)
    scene.client.set_secret("default", "KEY", SECRET)
    fields = {"workers": {"min": 3, "gpus": 0}, "elastic": False, "secrets": ["KEY"], "env": {"MINE": "yes"}}
    job = Run(scene.client, "train.py", code, command="cd . && python train.py", **fields)
    workers = job.until(lambda now: len(now.workers) == 3).workers
    job.names = [f"{worker.block}/{worker.rank}" for worker in workers]
    yield job
    assert (job.now().workers, job.now().attempts, job.now().metrics) == (workers, 1, {})


@pytest.fixture
def shoal(scene, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            commands.run(list(arguments))
        return exit.value.code, *capsys.readouterr()

    return run


def first_line(parts):
    return int(next(parts).output[0].text)


def test_hosts_are_named(job, shoal):
    assert {worker.host for worker in job.now().workers} == {"cpu-1"}
    assert shoal("show", job.id)[1].count("aaaaaaaaaaaa  cpu-1") == 3
    assert "bbbbbbbbbbbb  gpu-7" in shoal("cluster")[1]


def test_use_counts_a_child_that_has_ended_and_shared_memory_once(scene, job, shoal):
    def cpu_s(worker):
        return sum(point.cpus * point.seconds for point in scene.client.worker_use(job.id, worker))

    wait_until(lambda: cpu_s(job.names[0]) > 1 and cpu_s(job.names[1]) and cpu_s(job.names[2]))
    latest = {point["rank"]: point for point in json.loads(shoal("top", job.id, "--json")[1])}
    assert 100e6 < latest[0]["memory_bytes"] < 170e6
    assert {(point["host"], point["gpu_busy"]) for point in latest.values()} == {("cpu-1", None)}
    assert [line.split()[0] for line in shoal("top", job.id)[1].splitlines()] == ["WORKER", *job.names]


def test_equal_stacks_are_shown_once_and_the_rare_one_first(job, shoal):
    def all_waiting():
        status, out, err = shoal("stacks", job.id)
        assert (status, err) == (0, "")
        return out.count("\n\n") == 2 and "subprocess" not in out and "load (" in out and out.split("\n\n")

    *rare, common = wait_until(all_waiting)
    heading, *frames = common.splitlines()
    assert frames == ["    <module> (train.py:10)", "    wait_for_others (train.py:3)"]
    assert [name in heading for name in job.names] == [True, True, False]
    assert f"{job.names[2]} (cpu-1, pid " in rare[1]
    chosen = shoal("stacks", job.id, "--worker", job.names[1], "--json")[1]
    assert [thread["worker"] for one in json.loads(chosen)["stacks"] for thread in one["threads"]] == [
        job.names[1]
    ]
    assert SECRET not in chosen


def test_a_command_runs_in_the_workers_environment_with_its_own_arguments_and_status(job, shoal):
    program = (
        "import os, sys, shoal; shoal.report(loss=1); env = os.environ\n"
        "print(sys.argv[1:], os.path.exists('train.py'), env['MINE'], env['RANK'], sys.stdin.read())\n"
        "print({'SHOAL_WORKER', 'MASTER_PORT'} & set(env), env['KEY'], end='', file=sys.stderr); exit(7)"
    )
    words = ["a b", "$HOME; ls", "", "--worker", "é"]
    status, out, err = shoal("exec", job.id, "--worker", job.names[1], "--", "python", "-c", program, *words)
    assert (status, out, err) == (7, f"{words} True yes 1 \n", "set() [secret]")


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--", "no-such-program"], 127, "'no-such-program' could not be started: No such file"),
        (["--", "sh", "-c", "kill -9 $$"], 137, ""),
        (["--time-limit", "1", "--", "sh", "-c", "trap '' TERM; sleep 600"], 125, "time limit of 1s"),
        (["printf", "\\377"], 0, "was not UTF-8 text, and has been changed"),
        (["--", "echo", "\udcff"], 1, "command"),
        (["--worker", "first", "--", "ls"], 1, "a worker such as b3/0"),
    ],
)
def test_a_command_that_goes_wrong_says_why(job, shoal, arguments, status, said):
    outcome = shoal("exec", job.id, *arguments)
    assert (outcome[0], said in outcome[2]) == (status, True), outcome[2]


def test_without_dashes_a_command_still_has_all_that_follows_its_name(job, shoal):
    words = ["-h", "--gpus", "--", "--worker", "b999"]
    outcome = shoal("exec", "--time-limit", "60", job.id, "--worker", job.names[1], "--gpus", "echo", *words)
    assert outcome == (0, " ".join(words) + "\n", "")


def test_ctrl_c_ends_a_command_whose_output_came_while_it_ran(job):
    program = [sys.executable, "-m", "shoal", "exec", job.id, "--", "sh", "-c", NEVER_ENDS]
    with subprocess.Popen(program, stdout=subprocess.PIPE) as client:
        child = psutil.Process(int(client.stdout.readline()))
        assert child.parent().nice() == 19
        client.send_signal(signal.SIGINT)
    assert client.returncode == 130
    wait_until(lambda: is_gone(child.pid))


def test_a_command_runs_once_through_a_restart_of_the_server(scene, job, tmp_path):
    line = 'echo $$ | tee -a "$0/runs"; until [ -e "$0/go" ]; do sleep 0.05; done; echo done'
    parts = scene.client.exec(job.id, ("sh", "-c", line, str(tmp_path)))
    pid = first_line(parts)
    with scene.server_down():
        (tmp_path / "go").touch()
        wait_until(lambda: is_gone(pid))
    rest = list(parts)
    assert ([piece.text for part in rest for piece in part.output], rest[-1].exit_status) == (["done\n"], 0)
    assert (tmp_path / "runs").read_text() == f"{pid}\n"


@pytest.mark.parametrize("how", ["the job finishes", "the supervisor is killed"])
def test_a_command_ends_with_its_worker(scene, job, tmp_path, how):
    command = f"until [ -e {tmp_path}/go ]; do sleep 0.05; done"
    short = Run(scene.client, command=command, workers={"gpus": 0})
    (worker,) = short.until(lambda now: now.workers).workers
    parts = scene.client.exec(short.id, ["sh", "-c", NEVER_ENDS])
    pid = first_line(parts)
    if how == "the supervisor is killed":
        psutil.Process(worker.pid).parent().kill()
    (tmp_path / "go").touch()
    *_, last = parts
    assert (last.exit_status, "worker has" in last.problem) == (None, True)
    wait_until(lambda: is_gone(pid))
    short.reaches("succeeded")


def test_each_worker_reports_its_own_gpu_and_an_idle_one_is_an_event(
    scene, job, shoal, tmp_path, monkeypatch
):
    nvml = Nvml(tmp_path)
    nvml.set(2, 80, 30_000_000_000)
    nvml.set(3, 0, 500_000_000)
    gpu_driver.install(tmp_path, monkeypatch)
    monkeypatch.setattr(
        "tests.support.process_runtime.ProcessBlock",
        lambda order, _: ProcessBlock(order, gpus=[["2"], ["3"]]),
    )
    run = Run(scene.client, command="sleep 600", workers={"min": 2, "gpus": 1}, elastic=False)
    block = run.until(lambda now: len(now.workers) == 2).workers[0].block
    wait_until(lambda: len(list(scene.client.worker_use(run.id, latest=True))) == 2)
    rows = [line.split() for line in shoal("top", run.id)[1].splitlines()[1:]]
    assert [row[5:8] for row in rows] == [["80%", "30", "GB"], ["0%", "500", "MB"]]
    (event,) = wait_until(lambda: run.events("idle_gpus"))
    assert f"has been less than 5% busy for 1s, on {block}/1." in event.message

    asked = ["--", "printenv", "CUDA_VISIBLE_DEVICES"]
    assert (shoal("exec", run.id, *asked)[1], shoal("exec", run.id, "--gpus", *asked)[1]) == ("\n", "2,3\n")
    run.cancel()


def test_a_script_with_a_loop_is_refused_beside_a_worker(monkeypatch):
    monkeypatch.setenv("SHOAL_EXEC", "1")
    model = torch.nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match="cannot train under `shoal exec"):
        Loop(model, torch.optim.SGD(model.parameters()), torch.ones(4, 1), batch_size=2, epochs=1)
