import json
import os
import signal
import sys
import time
from contextlib import ExitStack
from dataclasses import replace

import psutil
import pytest

from shoal.service.coordinator.supervision import (
    HEARTBEAT_S,
    Exited,
    Heartbeat,
    Noticed,
    Printed,
    Terminate,
    Warned,
)
from shoal.service.runtime.interface import BlockOrder, WorkerShape
from shoal.service.runtime.node.coordinator_connection import MAX_BATCH_LINES
from shoal.service.runtime.node.independent_copies import NO_LOOP
from shoal.service.runtime.node.notices import Notice
from shoal.storage.stores import output_prefix
from tests.support.process_runtime import ProcessBlock, shared_fork_server
from tests.support.processes import is_gone, wait_until

pytestmark = pytest.mark.slow

SLEEPER = "import os, time; print(os.getpid()); time.sleep(600)"
SHOW_ENV = "import json, os; print(json.dumps(dict(os.environ, CWD=os.getcwd())))"


def start_block(nodes, **options):
    return ProcessBlock(BlockOrder("block", list(nodes), WorkerShape(1, 0, 0)), **options)


@pytest.fixture
def new_block():
    with ExitStack() as cleanup:

        def start(nodes="a", **options):
            block = start_block(nodes, **options)
            cleanup.callback(block.kill)
            return block

        yield start


@pytest.fixture(scope="module")
def block():
    block = start_block("a")
    yield block
    block.kill()


@pytest.fixture
def run(block, coordinator):
    def run(command, files=None, **spec):
        block.assign(coordinator.assignment(command, files, **spec))
        return coordinator.answer()

    return run


def test_each_assignment_runs_in_a_fresh_copy_of_its_upload_and_its_output_is_stored(run, coordinator, block):
    command = 'ls; touch litter; mkdir -p "$SHOAL_OUTPUT_DIR/é"; cp data/x "$SHOAL_OUTPUT_DIR/é"'
    for _ in range(2):
        call = run(command, {"data/x": "hello"}).finish()
        assert (call.lines, call.exited, call.error) == (["data", "output"], Exited(0, False), None)
    assert coordinator.storage.sizes(output_prefix("job")) == {"é/x": 5}
    wait_until(lambda: block.view().state == "idle")
    assert not list(block.folder.rglob("litter"))


def test_the_command_gets_its_settings_and_no_credentials(coordinator, new_block, monkeypatch):
    for name in ("SHOAL_ADMIN_TOKEN", "SHOAL_TOKEN", "SHOAL_DATABASE", "RAY_AUTH_TOKEN", "PGPASSWORD"):
        monkeypatch.setenv(name, "hush")
    command = 'python env.py && cat "$SHOAL_WORKER" && echo && python -c "import sys; print(sys.executable)"'
    env = {"MINE": "a b", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    block = new_block("aa", gpus=[["2"], ["3"]])
    block.assign(coordinator.assignment(command, {"env.py": SHOW_ENV}, env=env, params={"lr": 0.1}))
    first, second = (call.finish().lines for call in coordinator.answer_all(2))
    env, settings = json.loads(second[0]), json.loads(second[1])
    assert "hush" not in env.values()
    assert (env["MINE"], env["CUDA_VISIBLE_DEVICES"], env["OMP_NUM_THREADS"]) == ("a b", "3", "1")
    assert env["HOME"] == os.environ["HOME"]
    assert (env["RANK"], env["WORLD_SIZE"]) == ("0", "1")
    assert (settings["rank"], settings["size"], settings["params"]) == (1, 2, {"lr": 0.1})
    assert settings["block_dir"] == json.loads(first[1])["block_dir"]
    assert settings["output_dir"] != json.loads(first[1])["output_dir"]
    assert second[2] == sys.executable


@pytest.mark.parametrize("elastic", [True, False])
@pytest.mark.parametrize("command", ["python env.py", "exec python env.py"], ids=["forked", "in a shell"])
def test_the_command_is_told_which_job_it_is(coordinator, new_block, command, elastic):
    name = """007 $(echo hi) `echo ho` 'a' "b" \\ é 鱼\n"""
    block = new_block(fork_server=shared_fork_server())

    def variables(search_id, **spec):
        work = coordinator.assignment(command, {"env.py": SHOW_ENV}, elastic=elastic, tenant="1e5", **spec)
        block.assign(replace(work, attempt=3, search_id=search_id))
        env = json.loads(coordinator.answer().finish().lines[-1])
        return [env.get(f"SHOAL_{one}") for one in ("JOB_ID", "JOB_NAME", "TENANT", "ATTEMPT", "SEARCH_ID")]

    assert variables("s1", name=name) == ["job", name, "1e5", "3", "s1"]
    assert variables(None, env={"SHOAL_JOB_NAME": "mine"}) == ["job", "mine", "1e5", "3", None]


def test_a_rigid_job_and_then_a_sharded_one_have_a_block_as_under_torchrun(coordinator, new_block):
    script = f"""
import torch, torch.distributed as dist
dist.init_process_group("gloo")
open(f"{{dist.get_rank()}}.ran", "x")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print(total.item())
dist.destroy_process_group()
{SHOW_ENV}
"""
    block = new_block("aab", gpus=[["4"], ["5"], ["0"]], fork_server=shared_fork_server())
    for spec in ({"elastic": False}, {"workers": {"min": 3, "sharded": True}}):
        block.assign(coordinator.assignment("python ddp.py", {"ddp.py": script}, **spec))
        calls = [call.finish() for call in coordinator.answer_all(3)]
        assert [(call.lines[-2], warnings(call)) for call in calls] == [("6", [])] * 3
        envs = [json.loads(call.lines[-1]) for call in calls]
        names = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "CUDA_VISIBLE_DEVICES")
        assert [" ".join(env[name] for name in names) for env in envs] == [
            "0 2 0 4,5",
            "1 2 0 4,5",
            "0 1 1 0",
        ]
        assert envs[0]["CWD"] == envs[1]["CWD"]


def warnings(call):
    return [message.message for message in call.heard if isinstance(message, Warned)]


def test_workers_do_not_run_as_copies_without_a_word(run):
    two = {"workers": {"min": 2}}
    refused = run("python t.py", {"t.py": "print('ran')\ndist.init_process_group()"}, **two).finish()
    assert (refused.exited.code, refused.lines) == (127, [])
    assert "`elastic: false`" in refused.error

    running = run("python t.py", {"t.py": SLEEPER}, **two)
    assert running.until(Warned).message == NO_LOOP
    running.send(Terminate(grace_s=0))
    running.finish()

    script = """
import sys
from shoal.storage.output_folder import OutputFolder
from shoal.protocol.worker_settings import read_worker_settings
if sys.argv[1:]:
    OutputFolder.of_worker(read_worker_settings()).follow()  # As a Loop does.
if "never" in sys.argv:
    from shoal.trainers import Loop  # So its source does not settle the matter.
"""
    assert warnings(run("python t.py", {"t.py": script}, **two).finish()) == [NO_LOOP]
    assert warnings(run("python t.py loop", {"t.py": script}, **two).finish()) == []
    assert warnings(run("true").finish()) == []


def test_an_elastic_script_without_a_loop_finds_its_files_and_loses_none(run, coordinator):
    for command in ("echo 1 >> output/log", "echo 2 >> output/log"):
        assert warnings(run(command).finish()) == []
    (warning,) = warnings(run("echo 3 > output/log").finish())
    assert "log.earlier-1" in warning
    assert coordinator.storage.sizes(output_prefix("job")) == {"log": 2, "log.earlier-1": 4}


def test_a_command_and_its_script_may_have_windows_line_ends(run):
    call = run("X=a\r\nbash run.sh\r\n", {"run.sh": "set -e\r\nY=b\r\necho ${#Y}\r\n"}).finish()
    assert (call.exited.code, call.lines) == (0, ["1"])


def test_a_script_that_raises_closes_with_its_own_traceback(run):
    call = run("python t.py", {"t.py": "print('fine')\nraise ValueError('bad lr')"}).finish()
    assert call.exited.code == 1
    assert call.error.startswith("Traceback")
    assert call.error.endswith("ValueError: bad lr")


def test_a_missing_upload_program_or_secret_is_named(run):
    call = run("true", code="0" * 64).finish()
    assert call.exited.code == 127
    assert "000.tar.gz" in call.error
    assert "no-such-program" in run("no-such-program").finish().error
    assert "the secret KEY has been removed" in run("true", secrets=["KEY"]).finish().error


def test_a_signal_is_reported_through_a_shell_and_stragglers_are_killed(run):
    call = run("sleep 600 & python t.py && echo never", {"t.py": SLEEPER})
    script = int(call.line())
    family = psutil.Process(call.hello.pid).children()
    os.kill(script, signal.SIGKILL)
    assert call.finish().exited == Exited(-signal.SIGKILL, terminated=False)
    assert len(family) == 2
    wait_until(lambda: all(is_gone(process.pid) for process in family))


def test_a_script_under_a_shell_gets_its_grace_period(run):
    script = "import signal, time\nsignal.signal(15, lambda *_: (time.sleep(0.3), print('saved'), exit()))\n"
    call = run("python t.py; echo never", {"t.py": script + SLEEPER})
    call.line()
    call.send(Terminate(grace_s=60))
    assert call.finish().exited == Exited(-signal.SIGTERM, terminated=True)
    assert call.lines[1:] == ["saved"]


@pytest.mark.parametrize(("then", "grace_s", "size"), [("exit()", 60, 1), ("time.sleep(600)", 0.5, 4)])
def test_what_a_script_under_a_shell_saves_within_its_grace_period_is_stored(
    run, coordinator, then, grace_s, size
):
    run("echo 123 > output/state").finish()
    save = f"signal.signal(15, lambda *_: (os.truncate('output/state', 1), {then}))\n"
    call = run("python t.py; echo never", {"t.py": f"import signal\n{save}{SLEEPER}"})
    call.line()
    call.send(Terminate(grace_s=grace_s))
    call.finish()
    assert coordinator.storage.sizes(output_prefix("job"))["state"] == size


SAVES_ALL_THE_TIME = """
import time
while True:
    with open("output/model", "wb", buffering=0) as model:
        model.write(bytes(1))
        time.sleep(0.002)
        model.write(bytes(1))
    print("saved")
    time.sleep(0.002)
"""


def test_an_early_stop_never_falls_within_a_save_however_often_the_script_saves(run, coordinator):
    for _ in range(5):
        call = run("python t.py", {"t.py": SAVES_ALL_THE_TIME})
        call.line()
        call.send(Terminate(grace_s=60, spare_outputs=True))
        assert call.finish().exited == Exited(-signal.SIGTERM, terminated=True)
        assert coordinator.storage.sizes(output_prefix("job")) == {"model": 2}
        assert not [message for message in call.heard if isinstance(message, Warned)]


def test_an_early_stop_names_a_file_that_it_could_not_wait_for(run):
    script = (
        "import time\nfile = open('output/x', 'wb', 0)\nwhile True: print(file.write(b'.')); time.sleep(.01)"
    )
    call = run("python t.py", {"t.py": script})
    call.line()
    call.send(Terminate(grace_s=0.2, spare_outputs=True))
    assert call.until(Warned).message == "The script was stopped while writing 'x', which may be incomplete."
    call.finish()


@pytest.mark.parametrize("command", ["python t.py", "python t.py; echo never"])
def test_an_early_stop_says_so_if_it_kills_a_script_that_saves_too_slowly(run, command):
    save = "signal.signal(15, lambda *_: (open('output/model', 'wb', 0).write(b'half'), time.sleep(600)))\n"
    call = run(command, {"t.py": f"import signal, time\n{save}{SLEEPER}"})
    call.line()
    call.send(Terminate(grace_s=0.3, spare_outputs=True))
    (warning,) = warnings(call.finish())
    assert "was killed" in warning


def test_a_command_that_ignores_sigterm_is_killed(run):
    call = run("python t.py", {"t.py": "import signal; signal.signal(15, signal.SIG_IGN)\n" + SLEEPER})
    call.line()
    call.send(Terminate(grace_s=0.1))
    assert call.finish().exited == Exited(-signal.SIGKILL, terminated=True)


def test_heartbeats_pause_while_any_process_of_the_command_is_stopped(run):
    script = "import os, signal; print(os.getpid()); os.kill(os.getpid(), signal.SIGSTOP); print('awake')"
    call = run("python t.py; sleep 600", {"t.py": script})
    pid = int(call.line())
    call.connection.settimeout(3 * HEARTBEAT_S)
    heard = []
    with pytest.raises(TimeoutError):  # noqa: PT012
        while len(heard) < 20:
            heard.append(call.connection.recv(4096))
    call.connection.settimeout(60)
    os.kill(pid, signal.SIGCONT)
    assert call.line() == "awake"
    call.until(Heartbeat)


def test_a_flood_of_output_arrives_whole_in_bounded_batches(run):
    call = run("seq 100000").finish()
    assert call.lines == [str(n) for n in range(1, 100_001)]
    assert max(len(each.lines) for each in call.heard if isinstance(each, Printed)) <= MAX_BATCH_LINES


def test_when_the_coordinator_hangs_up_the_command_dies_and_stores_nothing(run, coordinator, block):
    call = run('touch "$SHOAL_OUTPUT_DIR/stale"; python t.py', {"t.py": SLEEPER})
    pid = int(call.line())
    call.close()
    wait_until(lambda: is_gone(pid) and block.view().state == "idle")
    assert coordinator.storage.sizes(output_prefix("job")) == {}


def test_output_waits_for_storage_to_come_back(run, coordinator, tmp_path):
    obstacle = tmp_path / "storage"
    call = run(f'touch {obstacle}; echo model > "$SHOAL_OUTPUT_DIR/m"')
    call.until(Exited)
    call.until(Heartbeat)
    obstacle.unlink()
    assert call.finish().error is None
    assert coordinator.storage.sizes(output_prefix("job")) == {"m": 6}


@pytest.mark.parametrize("forked", [False, True])
def test_nothing_outlives_a_killed_supervisor(coordinator, new_block, forked):
    block = new_block(fork_server=shared_fork_server() if forked else None)
    script = "import subprocess; child = subprocess.Popen(['sleep', '600']); print(child.pid); child.wait()"
    block.assign(coordinator.assignment("python t.py", {"t.py": script}))
    call = coordinator.answer()
    grandchild = int(call.line())
    block.supervisors[0].kill()
    wait_until(lambda: is_gone(call.hello.pid) and is_gone(grandchild) and not block.folder.exists())


def test_a_notice_reaches_the_present_job_and_the_next(coordinator, new_block):
    block = new_block()
    block.assign(coordinator.assignment("sleep 600"))
    call = coordinator.answer()
    block.tell(Notice("reclaimed", time.time() + 1000))
    noticed = call.until(Noticed)
    assert noticed.reason == "reclaimed"
    assert 800 < noticed.seconds_left <= 1000
    call.close()
    block.assign(coordinator.assignment("sleep 600"))
    assert coordinator.answer().until(Noticed).reason == "reclaimed"
