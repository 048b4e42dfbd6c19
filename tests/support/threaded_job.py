"""A job whose workers are threads: the real loop, coordinator, sockets and Gloo, with nothing to start up."""

import itertools
import threading
from concurrent.futures import Future, as_completed
from unittest.mock import patch

from shoal.protocol.worker_settings import WorkerSettings
from tests.support.polling import SECRET, Poller


class ThreadedJob(Poller):
    """`script(job, block, rank)` is what each worker runs."""

    def __init__(self, folder, script, attempt=1, storage=None, weights_from=None, first_job=None, **spec):
        super().__init__(storage or folder / "storage", attempt, **spec)
        self._weights_from = weights_from
        self._first_job = first_job
        self._folder = folder
        self._script = script
        self._local = threading.local()
        self._numbers = itertools.count()
        self._results = {}
        self._patches = [
            *(
                patch(
                    f"shoal.trainers.{module}.read_worker_settings",
                    lambda: getattr(self._local, "settings", None),
                )
                for module in ("loop", "frameworks", "engine.session")
            ),
            # These two act on the whole process.
            patch("shoal.trainers.coordinator_client._cut_off"),
            patch("shoal.trainers.engine.session.atexit"),
        ]
        self._before = set(threading.enumerate())

    def __enter__(self):
        for each in self._patches:
            each.start()
        return self

    def __exit__(self, *_):
        self.server.close()
        for thread in set(threading.enumerate()) - self._before:
            if thread.name == "coordinator":
                thread.join()
        for each in self._patches:
            each.stop()

    def add(self, size=1):
        block = f"b{self.settings.attempt}.{next(self._numbers)}"
        (self._folder / block).mkdir()
        for rank in range(size):
            settings = WorkerSettings(
                job_id=self.settings.job_id,
                coordinator=self.server.address,
                secret=SECRET,
                block=block,
                rank=rank,
                size=size,
                params=self.spec.params,
                storage=self.settings.storage,
                output_dir=self._folder / block / str(rank) / "output",
                block_dir=self._folder / block,
                hang_after_s=self.spec.hang_after_s,
                start_from=self._weights_from,
                first_job=self._first_job,
                tenant=self.spec.tenant,
                first_workers=self.spec.workers.min,
            )
            self._results[block, rank] = Future()
            threading.Thread(target=self._work, args=[settings], daemon=True).start()
        return block

    def results(self):
        """What each worker's script returned, leaving out those that retired."""

        results = self._results.values()
        # With no supervisors to wait for, the job has its outcome before its scripts have returned.
        self.until(lambda status: status.outcome or any(r.done() and r.exception() for r in results))
        for result in as_completed(results, timeout=60):
            result.result()
        self.last = self.status()
        return [value for result in results if (value := result.result()) is not None]

    def _work(self, settings):
        self._local.settings = settings
        result = self._results[settings.block, settings.rank]
        try:
            result.set_result(self._script(self, settings.block, settings.rank))
        except SystemExit:
            result.set_result(None)
        except BaseException as error:
            result.set_exception(error)


def run_in_threads(folder, script, blocks, **spec):
    """Runs a job at one size. Its blocks join in the order given."""
    with ThreadedJob(folder, script, workers={"min": sum(blocks)}, **spec) as job:
        for size in blocks[:-1]:
            job.until_block(job.add(size), "training")
        job.add(blocks[-1])
        job.values = job.results()
    return job
