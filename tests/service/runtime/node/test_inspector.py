import os
import threading
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from shoal.service.coordinator.supervision import Inspect
from shoal.service.runtime.node.inspector import Inspector
from shoal.service.runtime.node.process_tree import ProcessTree
from tests.support.processes import is_gone, wait_until

SECRET = "hunter2-of-the-deep"


class Worker:
    def __init__(self, folder):
        self.answers = SimpleQueue()
        self.inspector = Inspector(self.answers.put)
        assignment = SimpleNamespace(secrets={"KEY": SECRET})
        self._workspace = SimpleNamespace(cwd=folder, env=dict(os.environ), assignment=assignment)

    def serving(self):
        return self.inspector.serving(self._workspace, ProcessTree(os.getpid()))

    def start(self, line, time_limit_s=60):
        self.inspector.obey(Inspect(1, ["bash", "-c", line], time_limit_s))

    def next_output(self):
        return wait_until(lambda: self.answers.get(timeout=60).stdout)

    def finish(self):
        """The rest of the command's stdout, and the last answer."""
        out = ""
        while not (answer := self.answers.get(timeout=60)).last:
            out += answer.stdout
        return out, answer


@pytest.fixture
def worker(tmp_path):
    return Worker(tmp_path)


def test_a_request_is_refused_before_the_jobs_command_and_after_it(worker):
    worker.start("true")
    assert "Its requirements may be being installed" in worker.finish()[1].problem
    with worker.serving():
        pass
    worker.start("true")
    assert worker.finish()[1].problem == "The worker has ended."


@pytest.mark.parametrize("ends_by_itself", [True, False])
@pytest.mark.parametrize(
    "launch",
    [
        "set -m; sleep 600 & echo $!",
        "(setsid sh -c 'echo $$; touch up; exec sleep 600' &); until [ -e up ]; do :; done",
    ],
    ids=["in the background", "as a daemon"],
)
def test_nothing_that_a_command_starts_is_left_for_the_next_job(worker, launch, ends_by_itself):
    with worker.serving():
        worker.start(launch if ends_by_itself else f"{launch}; sleep 600")
        pid = int(worker.next_output())
        if ends_by_itself:
            assert worker.finish()[1].exit_status == 0
    wait_until(lambda: is_gone(pid))


def test_a_long_line_stays_whole_and_a_secret_that_comes_in_parts_is_masked(worker, tmp_path):
    with worker.serving():
        wait = "until [ -e go ]; do sleep 0.01; done"
        worker.start(f"printf '%0100000d\\n{SECRET[:9]}' 0; {wait}; printf '{SECRET[9:]}\\r\\n10%%\\r100%%'")
        first = worker.next_output()
        (tmp_path / "go").touch()
        assert first + worker.finish()[0] == "0" * 100_000 + "\n[secret]\n100%"


def test_a_flood_of_short_lines_is_ended_at_the_limit(worker):
    with worker.serving():
        worker.start("yes")
        out, last = worker.finish()
    assert (len(out), last.exit_status) == (4_000_000, None)
    assert last.problem == "The command was ended for printing more than 4 MB."


def test_a_node_that_has_no_thread_to_spare_refuses_and_goes_on_taking_orders(worker, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with worker.serving():
        worker.start("true")
    assert "can't start new thread" in worker.finish()[1].problem
