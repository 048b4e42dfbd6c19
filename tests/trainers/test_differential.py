"""Generated scripts end alike alone, and in exact mode through joins, kills, pauses and notices.

SHOAL_TEST_SCRIPTS says how many to try. `make gpu` runs them on a GPU.
"""

import os
import random
import signal
import time
from contextlib import ExitStack, suppress

import pytest
import safetensors.torch
import torch

from shoal.storage.checkpoints import WEIGHTS, CheckpointStore
from shoal.storage.stores import Storage
from tests.support.forked_job import ForkedJob, run_alone, run_forked
from tests.support.gate import Gate
from tests.support.generated_data import ORDERS
from tests.support.generated_script import BY_SIZE, HABITS, SCHEDULES, Script, train
from tests.support.polling import JOB_ID

pytestmark = pytest.mark.slow

MOST_WORKERS = 4
SCRIPTS = 40


class Disturbed(ExitStack):
    """A job, over all its attempts, with the test as a control plane that keeps it at its minimum."""

    def __init__(self, folder, script, rng, fixed_size):
        super().__init__()
        self._folder, self._script, self._rng, self._fixed_size = folder, script, rng, fixed_size
        self._spec = {
            "sync": {},
            "workers": {"min": fixed_size or 1, "max": fixed_size or MOST_WORKERS},
            "checkpoints": {"every_s": rng.choice([0.001, 0.05, 100])},
        }
        self.gate = Gate(0)
        self.job = None
        self._begin_attempt()

    def run(self, disturbances):
        for position, disturb in disturbances:
            self.gate.move_to(max(position, self.gate.position + 1))
            if self._until(lambda _: self.gate.reached).outcome:
                break
            disturb(self)
        self.gate.move_to()
        return self._until(lambda status: status.outcome)

    def join(self):
        if (room := MOST_WORKERS - sum(map(len, self._living().values()))) > 0:
            block = self.job.add(self._rng.randint(1, min(2, room)))
            self._until(lambda status: self._states(status)[block] != "starting")

    def shrink(self):
        self.job.retire(*self._some(1))

    def notice(self):
        self._signal(self._some(1), signal.SIGTERM)

    def kill(self):
        """A moment after the gate opens, so that it may strike in any phase."""
        self.gate.move_to(self.gate.position + self._script.batch_size * self._rng.randint(0, 2))
        time.sleep(self._rng.choice([0, 0.02 * self._rng.random()]))
        self._signal(self._some(self._rng.choice([1, 1, MOST_WORKERS])), signal.SIGKILL)

    def lose_all(self):
        self._signal(self._some(MOST_WORKERS), signal.SIGKILL)

    def pause(self):
        def ended(status):
            if self.gate.reached:
                self.gate.move_to(self.gate.position + 1)
            return status.outcome or set(self._states(status).values()) == {"ended"}

        self.job.retire(*self.job.processes)
        if not self.job.until(ended).outcome:
            self._begin_attempt()

    def _begin_attempt(self):
        attempt = self.job.settings.attempt + 1 if self.job else 1
        arguments = (self._script, self.gate, self._folder / "results")
        self.job = self.enter_context(
            ForkedJob(self._folder, train, *arguments, attempt=attempt, **self._spec)
        )

    def _until(self, condition):
        def topped_up(status):
            finishing = status.error or status.outcome or (status.training and status.training.finishing)
            if not finishing and sum(map(len, self._living(status).values())) < self.job.spec.workers.min:
                self.job.add(1 if self._fixed_size else self._rng.randint(1, 2))
                return False
            return status.outcome or condition(status)

        return self.job.until(topped_up)

    def _states(self, status):
        return {block.block: block.state for block in status.blocks}

    def _living(self, status=None):
        states = self._states(status or self.job.status())
        return {name: self.job.processes[name] for name in states if states[name] not in ("ending", "ended")}

    def _some(self, most):
        states = self._states(self.job.status())
        members = [name for name, state in states.items() if state == "training"]
        return self._rng.sample(members, min(most, len(members)))

    def _signal(self, blocks, number):
        for block in blocks:
            with suppress(ProcessLookupError):
                os.kill(self._rng.choice(self.job.processes[block]).pid, number)


def load_all(folder):
    return [torch.load(path, weights_only=False) for path in folder.glob("*.pt")]


def test_the_scripts_that_are_always_run_have_every_habit():
    scripts = [Script.draw(random.Random(seed), seed) for seed in range(SCRIPTS)]
    compared_with_alone = [script for script in scripts if not script.habits & BY_SIZE]
    assert set().union(*(script.habits for script in scripts)) >= BY_SIZE
    assert set().union(*(script.habits for script in compared_with_alone)) == HABITS.keys() - BY_SIZE
    assert {script.schedule for script in scripts} == set(SCHEDULES)
    assert {script.schedule for script in compared_with_alone} >= {"function", "timm", "from global_step"}
    assert {script.order for script in compared_with_alone} == set(ORDERS)
    assert any("steps_per_epoch" in script.budget for script in compared_with_alone)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(int(os.environ.get("SHOAL_TEST_SCRIPTS", SCRIPTS))))
def test_the_result_is_the_scripts_own(tmp_path, seed):
    rng = random.Random(seed)
    script = Script.draw(rng, seed)
    by_size = bool(script.habits & BY_SIZE)
    fixed_size = rng.randint(1, 2) if by_size and rng.random() < 0.7 else None
    kinds = [Disturbed.shrink, Disturbed.notice, Disturbed.pause]
    kinds += [] if fixed_size else [Disturbed.join] * 4
    if fixed_size == 1:
        kinds += [Disturbed.lose_all]
    elif not fixed_size:
        kinds += [Disturbed.kill] * 3
    disturbances = [
        (at, rng.choice(kinds)) for at in sorted(rng.sample(range(script.samples), rng.randint(2, 6)))
    ]
    print(script, fixed_size, [(at, kind.__name__) for at, kind in disturbances])

    with Disturbed(tmp_path, script, rng, fixed_size) as run:
        status = run.run(disturbances)
    assert status.outcome == "succeeded", status.error
    result = run.job.result()
    store = CheckpointStore(Storage(run.job.settings.storage), JOB_ID)
    saved = safetensors.torch.load(store.get(store.manifest(store.names()[0]), WEIGHTS))
    downloaded = result["smooth"][1] if "average as the model" in script.habits else result["weights"]
    torch.testing.assert_close(saved, downloaded, rtol=0, atol=0, check_device=False)
    killed = any(kind in (Disturbed.kill, Disturbed.lose_all) for _, kind in disturbances)

    if by_size and not fixed_size:
        for other in [] if killed else load_all(tmp_path / "results"):
            torch.testing.assert_close(other["weights"], result["weights"], rtol=0, atol=0)
        return
    arguments = (train, script, Gate(), tmp_path / "undisturbed results")
    if fixed_size == 2:
        expected = run_forked(tmp_path / "undisturbed", *arguments).result()
    else:
        expected = run_alone(tmp_path / "alone", *arguments)
    if killed:  # What the leader alone does after an epoch is lost if it is killed just then.
        result.pop("best", None), expected.pop("best", None)
    torch.testing.assert_close(result, expected, rtol=1e-7, atol=1e-9)
    expected.pop("best", None)
    for other in load_all(tmp_path / "results"):
        torch.testing.assert_close(other, expected, rtol=1e-7, atol=1e-9)
    if "log file" in script.habits and not killed:
        epochs = 2 if script.ending else status.training.epochs
        assert run.job.output("epochs.txt").split() == [b"%d" % epoch for epoch in range(epochs)]
