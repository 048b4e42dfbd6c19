"""What real supervisors put in `./inputs`."""

import io
import os

import pytest

from shoal.service.coordinator.supervision import Warned
from shoal.service.reconciler.diagnosis import diagnose
from shoal.service.runtime.interface import BlockOrder, WorkerShape
from shoal.storage.stores import output_prefix
from tests.support.process_runtime import ProcessBlock

pytestmark = pytest.mark.slow

SHOW = "grep -r . inputs | sort"


@pytest.fixture
def run(coordinator):
    """Runs one job after another on a block of two workers, and returns what each worker said."""
    block = ProcessBlock(BlockOrder("block", ["a", "a"], WorkerShape(1, 0, 0)))
    for job_id, name, text in [("one", "a", "1"), ("one", "é x/b", "2"), ("two", "c", "3")]:
        coordinator.storage.put(f"{output_prefix(job_id)}/{name}", io.BytesIO(text.encode()))

    def run(command, files=None, **spec):
        block.assign(coordinator.assignment(command, files, workers=2, **spec))
        return [call.finish() for call in coordinator.answer_all(2)]

    yield run
    block.kill()


def warnings(calls):
    return {one.message for call in calls for one in call.heard if isinstance(one, Warned)}


def test_every_worker_of_a_reused_block_has_just_the_inputs_of_its_present_job(run):
    for elastic, source, files in [
        (True, "one", ["inputs/data/a:1", "inputs/data/é x/b:2"]),
        (False, "two", ["inputs/data/c:3"]),
        (True, "two", ["inputs/data/c:3"]),
    ]:
        assert [call.lines for call in run(SHOW, elastic=elastic, inputs={"data": source})] == [files] * 2


def test_inputs_keep_their_times_and_are_neither_stored_again_nor_named_as_lost(run, coordinator):
    coordinator.storage.put(f"{output_prefix('two')}/large", io.BytesIO(bytes(2_000_000)))
    os.utime(f"{coordinator.storage.place}/{output_prefix('two')}/c", (1e9, 1e9))
    calls = run("date +%s -r inputs/data/c", elastic=False, inputs={"data": "two"})
    assert (calls[0].lines, warnings(calls)) == (["1000000000"], set())
    run("touch mine", elastic=False, inputs={"data": "two"}, outputs=["."])
    assert coordinator.storage.sizes(output_prefix("job")) == {"mine": 0}


def test_an_input_replaces_an_uploaded_folder_of_its_name_and_leaves_the_rest(run):
    upload = {"inputs/data/sample": "old", "inputs/other": "kept"}
    calls = run(SHOW, upload, elastic=False, inputs={"data": "two"})
    assert calls[0].lines == ["inputs/data/c:3", "inputs/other:kept"]
    (warning,) = warnings(calls)
    assert warning.startswith("The uploaded inputs/data was replaced by the outputs of job two.")


def test_a_job_whose_input_cannot_be_provided_fails_with_the_cause_and_is_not_retried(run):
    for upload, source, cause in [
        (None, "bare", "job bare has no outputs for inputs/data."),
        ({"inputs": "text"}, "one", "the uploaded folder has a file or a link named inputs."),
    ]:
        for call in run("echo ran", upload, inputs={"data": source}):
            reason, retries = diagnose(f"{call.error}\n\nBlock b1: worker 0 exited with status 127", 3)
            assert (call.exited.code, call.lines, retries) == (127, [], 0)
            assert reason.startswith(f"Its inputs could not be provided: {cause}")
