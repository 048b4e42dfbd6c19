import os
import signal
import sys

import psutil
import pytest

from shoal.service.runtime.node.command import Command
from shoal.service.runtime.node.memory import MemoryKills
from tests.support.processes import wait_until

MACHINE = "proc/vmstat"


def count(root, counter, kills):
    (root / counter).parent.mkdir(parents=True, exist_ok=True)
    (root / counter).write_text(f"oom_kill_disable 0\noom 9\noom_kill {kills}\n")


@pytest.mark.parametrize(
    ("groups", "own"),
    [
        ("0::/pods/ours\n", "sys/fs/cgroup/pods/ours/memory.events"),
        ("0::/\n", "sys/fs/cgroup/memory.events"),
        ("5:cpu:/\n4:memory:/pods/ours\n0::/\n", "sys/fs/cgroup/memory/pods/ours/memory.oom_control"),
        ("4:memory:/docker/not-mounted\n", "sys/fs/cgroup/memory/memory.oom_control"),
    ],
)
def test_only_kills_in_the_workers_own_control_group_count(tmp_path, groups, own):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(groups)
    others = [MACHINE, "sys/fs/cgroup/pods/memory.events"]
    for counter in (own, *others):
        count(tmp_path, counter, 3)
    kills = MemoryKills(tmp_path)
    for counter in others:
        count(tmp_path, counter, 4)
    assert not kills.caused_the_end()
    count(tmp_path, own, 4)
    assert kills.caused_the_end()


def test_without_a_counter_no_kill_is_for_want_of_memory(tmp_path):
    assert not MemoryKills(tmp_path).caused_the_end()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("victim", ["a neighbour", "the command", "its child"])
def test_a_kill_that_the_command_outlives_was_a_neighbours(tmp_path, victim):
    count(tmp_path, MACHINE, 0)
    kills = MemoryKills(tmp_path)
    # Nothing waits for the child, so it lingers as a large process does while its memory is freed.
    command = Command("sleep 600 & echo $!; exec sleep 600", tmp_path, dict(os.environ), None)
    with os.fdopen(command.output) as output:
        child = int(output.readline())
        wait_until(lambda: psutil.Process(command.pid).name() == "sleep")
        count(tmp_path, MACHINE, 1)
        if victim != "a neighbour":
            os.kill(child if victim == "its child" else command.pid, signal.SIGKILL)
        kills.poll(command.is_dying)
        command.signal(signal.SIGKILL)
        command.wait()
    assert kills.caused_the_end() == (victim != "a neighbour")
