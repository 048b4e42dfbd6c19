import ctypes
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from shoal.protocol.channel import encode
from shoal.service.runtime.node.command import Command
from shoal.service.runtime.node.environment import base_environment
from shoal.service.runtime.node.stacks import DENIED, read_stacks
from tests.support.process_runtime import shared_fork_server
from tests.support.processes import wait_until

pytestmark = pytest.mark.slow

WAITS = """\
import os, time
def wait():
    open(f"ready-{os.getpid()}", "w").close(); time.sleep(600)
"""
LOADS = """
import torch
class Slow(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, index): wait()
next(iter(torch.utils.data.DataLoader(Slow(), num_workers=2)))
"""


@contextmanager
def running(folder, line, script, *, waiters=1, fork_server=None, env=os.environ):
    (folder / "train.py").write_text(WAITS + script)
    command = Command(line, folder, dict(env), fork_server)
    try:
        wait_until(lambda: len(list(folder.glob("ready-*"))) == waiters)
        yield command
    finally:
        command.signal(signal.SIGKILL)
        command.wait()
        os.close(command.output)


def stacks_of(command, folder):
    return read_stacks(command.processes(), folder, 60, str)


def test_a_forked_script_and_its_loaders_are_read_without_shoals_own_frames(tmp_path):
    options = {"waiters": 2, "fork_server": shared_fork_server(), "env": base_environment(1)}
    with running(tmp_path, "python train.py", LOADS, **options) as command:
        assert "fork_server" in " ".join(psutil.Process(command.pid).cmdline())
        stacks, problem = stacks_of(command, tmp_path)
    main = next(stack for stack in stacks if stack.threads[0].pid == command.pid)
    (loaders,) = [stack for stack in stacks if stack.frames[-1] == "wait (train.py:3)"]
    assert (main.frames[0], problem) == ("<module> (train.py:9)", None)
    assert [thread.process for thread in loaders.threads] == ["pt_data_worker"] * 2


def test_the_ranks_under_torchrun_are_read_although_they_have_sessions_of_their_own(tmp_path):
    line = f"{sys.executable} -m torch.distributed.run --nproc-per-node 2 --master-port 0 train.py; true"
    with running(tmp_path, line, "wait()", waiters=2) as command:
        stacks, _ = stacks_of(command, tmp_path)
    (ranks,) = [stack for stack in stacks if stack.frames == ["<module> (train.py:4)", "wait (train.py:3)"]]
    assert len({thread.pid for thread in ranks.threads}) == 2


def test_a_stopped_orphan_deep_in_recursion_is_read_and_stays_stopped(tmp_path):
    script = "def down(n): down(n - 1) if n else wait()\ndown(500)"
    with running(tmp_path, f"({sys.executable} train.py &); sleep 600", script) as command:
        script = psutil.Process(int(next(tmp_path.glob("ready-*")).name.removeprefix("ready-")))
        script.suspend()
        wait_until(lambda: script.status() == psutil.STATUS_STOPPED)
        (stack,), problem = stacks_of(command, tmp_path)
        assert script.status() == psutil.STATUS_STOPPED
    assert (len(stack.frames), stack.frames[100], problem) == (201, "[303 more frames]", None)
    assert (stack.frames[0], stack.frames[-1]) == ("<module> (train.py:5)", "wait (train.py:3)")


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_a_process_whose_name_is_cut_within_a_character_can_be_reported(tmp_path):
    script = "import ctypes; ctypes.CDLL(None).prctl(15, '\\xe9'.encode() * 8); wait()"
    with running(tmp_path, "python train.py", script) as command:
        (stack,), _ = stacks_of(command, tmp_path)
    assert "ééééééé?".encode() in encode(stack)


def test_a_command_without_python_says_so(tmp_path):
    with running(tmp_path, "touch ready-1; sleep 600", "") as command:
        assert stacks_of(command, tmp_path) == ([], "None of its processes runs Python.")


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_where_ptrace_is_denied_the_remedy_is_given(tmp_path):
    def read_without_the_capability():
        capbset_drop, sys_ptrace = 24, 19
        ctypes.CDLL(None).prctl(capbset_drop, sys_ptrace)  # It holds for this thread's children alone.
        return stacks_of(command, tmp_path)

    not_dumpable = "import ctypes; ctypes.CDLL(None).prctl(4, 0); wait()"
    with running(tmp_path, "python train.py", not_dumpable) as command, ThreadPoolExecutor(1) as thread:
        assert thread.submit(read_without_the_capability).result() == ([], DENIED)
