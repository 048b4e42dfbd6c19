"""The example of the guide to trackers, with the real libraries, each of which stays on this machine."""

import json
import os
import re
import struct
from collections import defaultdict
from unittest import mock

import pytest

from shoal.storage.output_folder import OutputFolder
from shoal.storage.stores import output_prefix
from tests.support.examples import EXAMPLES, run_example
from tests.support.forked_job import ForkedJob
from tests.support.gate import Gate
from tests.support.polling import JOB_ID

BATCH, STEPS_PER_EPOCH, EPOCHS = 32, 20, 5


def variables_for(folder):
    return {
        "SHOAL_JOB_ID": JOB_ID,
        "SHOAL_JOB_NAME": "sine",
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_META": "true",
        **{f"WANDB_{kind}_DIR": str(folder / "wandb") for kind in ("CACHE", "CONFIG", "DATA")},
    }


def worker(gate, variables):
    os.environ.update(variables)
    run_example("tracking", gate)


# Each reader checks that there is one run, and returns its points as the tracker holds them.


def read_tensorboard(output):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (run,) = {file.parent for file in output.rglob("*tfevents*")}
    events = EventAccumulator(str(run), purge_orphaned_data=False).Reload()
    return [(name, one.step, one.value) for name in events.Tags()["scalars"] for one in events.Scalars(name)]


def read_mlflow(_output):
    from mlflow import MlflowClient

    client = MlflowClient()
    (run,) = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert (run.info.run_name, run.info.status) == ("sine", "FINISHED")
    histories = [client.get_metric_history(run.info.run_id, name) for name in run.data.metrics]
    return [(one.key, one.step, one.value) for history in histories for one in history]


def read_wandb(output):
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = output.rglob("*.wandb")
    records = [Record.FromString(record) for record in leveldb_records(file.read_bytes())]
    (run,) = [record.run for record in records if record.HasField("run")]
    assert (run.run_id, run.display_name) == (JOB_ID, "sine")
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    return [(name, row["_step"], row[name]) for row in rows for name in row if not name.startswith("_")]


def leveldb_records(content):
    """W&B has no reader for its offline file, which is a header of 7 bytes and then a LevelDB log."""
    block, header, at, record = 32768, struct.Struct("<IHB"), 7, b""
    while at < len(content):
        if (left := -at % block) < header.size:
            at += left
        _, length, kind = header.unpack_from(content, at)
        at += header.size + length
        record += content[at - length : at]
        if kind in (1, 4):  # A whole record, or the last part of one.
            yield record
            record = b""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tracker", "read", "local_steps"),
    [
        ("tensorboard", read_tensorboard, 1),
        ("tensorboard", read_tensorboard, 4),
        ("mlflow", read_mlflow, 1),
        ("wandb", read_wandb, 1),
    ],
    ids=["tensorboard", "tensorboard under local SGD", "mlflow", "wandb"],
)
def test_a_job_is_one_whole_run_whatever_happens_to_its_leaders(
    tmp_path, monkeypatch, tracker, read, local_steps
):
    variables, gate = variables_for(tmp_path), Gate(0)
    params = {"tracker": tracker, "epochs": EPOCHS, "log_every": 1}
    spec = {"params": params, "sync": {"local_steps": local_steps}, "workers": {"min": 1, "max": 4}}
    spec["checkpoints"] = {"every_s": 3600}  # So that the pause saves the only one.

    def train_to(job, step):
        gate.move_to(step * BATCH)
        job.until(lambda _: gate.reached)

    def kill(job, block):
        job.processes[block][0].kill()
        job.until_block(block, "ended")

    with ForkedJob(tmp_path, worker, gate, variables, **spec) as first:
        killed = first.add()
        train_to(first, 0)
        vanished, retired, paused = (first.until_block(first.add(), "ready").block for _ in range(3))
        train_to(first, 14)
        kill(first, killed)
        train_to(first, 30)
        with mock.patch.object(OutputFolder, "store"):  # Its node is lost, with the files that it wrote.
            kill(first, vanished)
        train_to(first, 45)
        first.retire(retired)
        train_to(first, 55)
        first.retire(paused)
        gate.move_to()
        first.until_block(paused, "ended")

    gate.move_to(85 * BATCH)
    with ForkedJob(tmp_path, worker, gate, variables, attempt=2, **spec) as second:
        last_block = second.add()
        train_to(second, 85)
        kill(second, last_block)
        gate.move_to()
        second.add()
        assert second.finish().outcome == "succeeded"
    assert second.of_kind("restored")[-1].cost_samples > 20 * BATCH
    assert [
        e.message for job in (first, second) for e in job.events if e.kind in ("warning", "differed")
    ] == []

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    curves = defaultdict(list)
    for name, step, value in read(tmp_path / "storage" / output_prefix(JOB_ID)):
        curves[name].append((step, value))
    steps = {name: sorted(step for step, _ in curve) for name, curve in curves.items()}
    every_step = range(1, EPOCHS * STEPS_PER_EPOCH + 1)
    assert steps == {
        "loss": list(every_step),
        "val_loss": list(every_step[STEPS_PER_EPOCH - 1 :: STEPS_PER_EPOCH]),
    }
    assert max(curves["val_loss"])[1] < min(curves["val_loss"])[1] / 2


def test_the_guide_shows_the_examples_own_code():
    guide = (EXAMPLES.parent / "docs/guides/tracking.md").read_text()
    source = "".join(file.read_text() for file in (EXAMPLES / "tracking").glob("*.py"))
    shown = re.findall(r"^```python\n(.*?)^```", guide, re.DOTALL | re.MULTILINE)
    assert len(shown) == 4
    assert [code for code in shown if code not in source] == []
