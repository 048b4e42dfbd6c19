"""Jobs followed through the REST API, and a `shoal serve` that a test can kill."""

import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from shoal.client import Client
from shoal.errors import Unavailable
from shoal.spec import JobSpec
from shoal.wire import JobPatch
from tests.support.processes import wait_until

SCRIPTS = Path(__file__).with_name("scripts")
PATIENCE_S = 300


class Run:
    """A submitted job."""

    def __init__(self, client, script=None, folder=SCRIPTS, **fields):
        self.client = client
        spec = JobSpec(**{"command": f"python {script}"} | fields)
        self.id = client.submit(spec, folder if script else None).id

    def now(self):
        return self.client.job(self.id)

    def until(self, condition):
        """Returns the job as it was when it met the condition."""

        def met():
            job = self.now()
            if condition(job):
                return job
            assert not job.state.final, job.error
            return None

        try:
            return wait_until(met, PATIENCE_S)
        except AssertionError as error:
            error.add_note("\n".join([self.now().reason, *(event.message for event in self.events())]))
            raise

    def reaches(self, state):
        return self.until(lambda job: job.state == state)

    def trains(self, workers=1, without=()):
        """Waits until that many workers, none of them one of those given, have committed samples."""
        first = self.until(
            lambda job: len(job.workers) == workers and all(w not in without for w in job.workers)
        )
        # The first change may be a restore, which takes samples back.
        moved = self.until(lambda job: job.samples != first.samples)
        return self.until(lambda job: len(job.workers) == workers and job.samples > moved.samples)

    def scale(self, **workers):
        self.client.update_job(self.id, JobPatch(workers=workers))

    def cancel(self):
        self.client.cancel(self.id)
        return self.reaches("cancelled")

    def events(self, kind=None):
        return [event for event in self.client.events(self.id) if kind in (None, event.kind)]

    def lines(self):
        return [line.text for line in self.client.logs(self.id)]


class Counting(Run):
    """A job that trains until it is told to finish."""

    def __init__(self, client, folder, **fields):
        self._cue = folder / f"cue-{id(self)}"
        super().__init__(client, "counting.py", params={"cue": str(self._cue)}, **fields)

    def wind_up(self):
        self._cue.touch()

    def finish(self):
        """Checks that the history has each epoch once, whatever happened on the way."""
        self.wind_up()
        job = self.reaches("succeeded")
        counts = [point.value for point in self.client.metrics(self.id, "count")]
        assert counts == list(range(len(counts)))
        assert len(counts) >= job.epoch > 0
        return job

    def assert_printed_each_epoch_once(self):
        printed = [line for line in self.lines() if line.startswith("epoch")]
        assert printed == [f"epoch {number}" for number in range(int(self.now().metrics["count"]) + 1)]


def finish_search(client, search_id):
    *_, search = client.follow_search(search_id)
    assert search.state == "succeeded", search.reason
    assert {trial.state for trial in search.trials} == {"succeeded"}
    return search


class ServeProcess:
    """`shoal serve` on a cluster that outlives it. It restarts on the same port, so one client serves."""

    def __init__(self, home, cluster):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._command = [
            *cluster.shoal,
            "serve",
            "--home",
            home,
            "--port",
            str(port),
            "--ray",
            cluster.address,
        ]
        self._env = os.environ | cluster.env | {"SHOAL_ADMIN_TOKEN": "token", "SHOAL_IDLE_BLOCK_S": "600"}
        self.url = f"http://127.0.0.1:{port}"
        self.client = Client(self.url, "token")
        self._process = None

    def start(self):
        self._process = subprocess.Popen(self._command, env=self._env)

        def ready():
            assert self._process.poll() is None, "the server has exited"
            with suppress(Unavailable):
                return self.client.cluster().reachable

        wait_until(ready, PATIENCE_S)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()
