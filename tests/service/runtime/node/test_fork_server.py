"""A forked command is held to a new interpreter, which is run beside it as the oracle."""

import os
import signal
import sys

import pytest

from shoal.service.runtime.node.command import Command, python_arguments
from shoal.service.runtime.node.environment import base_environment
from tests.support.process_runtime import shared_fork_server

slow = pytest.mark.slow

INSPECT = """
import atexit, os, pickle, signal, sys, threading, time
class Own: pass
print(sys.argv, sys.path, sys.orig_argv, os.getcwd(), sorted(os.environ.items()), sys.flags)
print(sorted(globals()), __name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__))
print([signal.getsignal(n) for n in (2, 13, 15, 17)], signal.pthread_sigmask(0, []))
print(os.getpgrp() == os.getpid())
print(repr(sys.stdin.read()), sys.stdout.write_through, sys.stdout.seekable(), sorted(os.listdir("/dev/fd")))
atexit.register(lambda: print("at exit", len(pickle.dumps(Own()))))
threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
unclosed = open("/dev/stdout", "w")
unclosed.write("flushed at exit")
"""
PRELOADED = "import sys; print('torch' in sys.modules)"


def run(folder, command, server, **env):
    started = Command(command, folder, base_environment(1) | env, server)
    with os.fdopen(started.output) as output:
        return output.read(), started.wait()


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


@slow
@pytest.mark.parametrize(
    ("command", "files"),
    [
        ("python bin/train.py 'a b' --lr=1", {"bin/train.py": INSPECT}),
        ("python -m pack x", {"pack/__init__.py": "", "pack/__main__.py": INSPECT}),
        ("python t.py", {"t.py": "\ufeffdef f():\r\n    raise ValueError('é')\r\nf()\r\n"}),
        (
            "python t.py",
            {"t.py": "import atexit, sys; atexit.register(lambda: print(sys.last_value)); 1 / 0"},
        ),
        ("python t.py", {"t.py": "raise SystemExit('why')"}),
        ("python t.py", {"t.py": "raise KeyboardInterrupt"}),
        ("python t.py", {"t.py": "def ("}),
        ("python absent.py", {}),
        ("python -m absent.module", {}),
        ("python t.py", {"t.py": "import sympy; print(sympy.OWN)", "sympy.py": "OWN = 1"}),
    ],
)
def test_a_fork_behaves_as_a_new_interpreter(tmp_path, command, files):
    write(tmp_path, files)
    assert run(tmp_path, command, shared_fork_server(), X="1") == run(tmp_path, command, None, X="1")


@slow
def test_forks_start_with_torch_and_share_neither_seeds_nor_state(tmp_path):
    script = """
import sys
assert "torch._dynamo" in sys.modules
import random, numpy, torch
assert not hasattr(torch, "left_behind") and not torch.cuda.is_initialized() and torch.get_num_threads() == 1
torch.left_behind = True
assert torch.initial_seed() >= 2**32 and numpy.random.get_bit_generator().seed_seq, "it looks seeded"
print(random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item())
"""
    write(tmp_path, {"t.py": script})
    (first, code), (second, other_code) = (run(tmp_path, "python t.py", shared_fork_server()) for _ in "12")
    assert (code, other_code) == (0, 0), first + second
    assert len({*first.split(), *second.split()}) == 6


@slow
def test_a_steps_temporary_memory_is_not_faulted_in_again_at_each_step(tmp_path):
    script = """
import resource
def faults_of_a_step():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    tensors = [b"x" * (size << 20) for size in [1] * 16]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
print([faults_of_a_step() for _ in range(4)][-1])
"""
    write(tmp_path, {"t.py": script})
    pages = (16 << 20) // os.sysconf("SC_PAGESIZE")
    for server in (shared_fork_server(), None):
        assert int(run(tmp_path, "python t.py", server)[0]) < pages / 100


@slow
def test_strings_hash_alike_in_every_process_of_a_job_unless_its_env_says_otherwise(tmp_path, monkeypatch):
    server = shared_fork_server()
    monkeypatch.setenv("PYTHONHASHSEED", "random")  # The node's own setting, which nodes need not share.
    write(tmp_path, {"t.py": "print(hash('label'))"})

    def hashes(**env):
        ways = [("python t.py", server), ("python t.py", None), (f"{sys.executable} t.py && true", server)]
        return {int(run(tmp_path, *way, **env)[0]) for way in ways}

    default, chosen = hashes(), hashes(PYTHONHASHSEED="7")
    assert (len(default), len(chosen), len(hashes(PYTHONHASHSEED="random"))) == (1, 1, 3)
    assert default != chosen


@slow
@pytest.mark.parametrize("env", [{"OMP_NUM_THREADS": "2"}, {"PYTHONHASHSEED": "1"}, {"TORCH_LOGS": "dynamo"}])
def test_settings_that_are_read_at_import_get_a_new_interpreter(tmp_path, env):
    write(tmp_path, {"t.py": PRELOADED})
    assert run(tmp_path, "python t.py", shared_fork_server(), **env) == ("False\n", 0)


@slow
def test_a_killed_fork_reports_its_signal(tmp_path):
    write(tmp_path, {"t.py": "import os; os.kill(os.getpid(), 9)"})
    assert run(tmp_path, "python t.py", shared_fork_server()) == ("", -signal.SIGKILL)


def test_a_command_still_runs_when_the_server_is_gone(tmp_path):
    write(tmp_path, {"t.py": PRELOADED})
    assert run(tmp_path, "python t.py", tmp_path / "gone") == ("False\n", 0)


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        (" python3  -u a.py 'b c'\n", ["a.py", "b c"]),
        ("python -m a.b -x", ["-m", "a.b", "-x"]),
        ("python", None),
        ("python -m", None),
        ("python -O a.py", None),
        ("python a.py $X", None),
        ("python a.py > log", None),
        ("python a.py\npython b.py", None),
        ("python a.py 'open", None),
        ("X=1 python a.py", None),
        ("/other/python a.py", None),
        ("", None),
    ],
)
def test_only_plain_python_commands_skip_the_shell(command, arguments):
    assert python_arguments(command) == arguments
