"""A check meets what the job will: another worker, the buffers for averaging, a save and a restore."""

from dataclasses import replace

import pytest

from tests.support.forked_job import ForkedJob, keep
from tests.support.scenes import epochs_of, linear_loop

pytestmark = pytest.mark.slow


class Unloadable:
    def state_dict(self):
        return {}

    def load_state_dict(self, _):
        raise KeyError("only a restore shows this")


def checked(fault=None, epochs=30):
    model, loop = linear_loop(epochs=epochs)
    if fault:
        loop.register("faulty", fault)
    list(epochs_of(model, loop))
    keep(loop, loop._session._trainer.exchanger.averager._anchor is not None)


def check(folder, blocks, *arguments):
    with ForkedJob(folder, checked, *arguments, check=True, workers={"max": 4}) as job:
        job.desired = replace(job.desired, assigned=[f"b1.{number}" for number in range(blocks)])
        job.status()
        job.join(*[1] * (blocks - 1))
        job.add()
        job.last = job.finish()
    return job


@pytest.mark.parametrize("blocks", [1, 2])
def test_it_waits_for_its_blocks_and_averages_as_the_job_will(tmp_path, blocks):
    job = check(tmp_path, blocks)
    assert (job.last.outcome, job.result()) == ("succeeded", True)
    assert [event.samples for event in job.of_kind("joined")] == [0] * (blocks - 1)
    assert job.last.training.samples < 5 * 32


@pytest.mark.parametrize("epochs", [1, 30])
def test_state_that_does_not_restore_fails_it(tmp_path, epochs):
    assert "only a restore shows this" in check(tmp_path, 1, Unloadable(), epochs).last.error
