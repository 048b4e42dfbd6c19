"""Event files from the real writers, read while they grow."""

import time

import numpy as np
import pytest
import tensorboardX
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from torch.utils.tensorboard import SummaryWriter

from shoal.service.runtime.node.tensorboard_runs import TensorBoardRuns


class Reader:
    def __init__(self, folder):
        self.warnings = []
        self._runs = TensorBoardRuns(
            lambda: {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
        )

    def read(self):
        reports = self._runs.read(self.warnings.append, 60)
        return [(name, report.step, value) for report in reports for name, value in report.values.items()]


@pytest.fixture
def reader(tmp_path):
    return Reader(tmp_path)


def write(folder, *scalars):
    """Returns the event file."""
    with SummaryWriter(folder) as writer:
        for tag, step, value in scalars:
            writer.add_scalar(tag, value, step)
    return max(folder.glob("*tfevents*"), key=lambda path: path.stat().st_mtime_ns)


@pytest.mark.parametrize("writer_class", [SummaryWriter, tensorboardX.SummaryWriter])
def test_only_scalars_become_values(tmp_path, reader, writer_class):
    with writer_class(str(tmp_path / "runs/Dec31_node")) as writer:
        writer.add_scalar("Loss/val", 0.0, 0)
        writer.add_text("args", "lr 0.1", 1)
        writer.add_histogram("weights", np.arange(9), 1)
        writer.add_image("noise", np.random.default_rng(0).random((3, 400, 400)), 1)
        writer.add_scalar("Loss/val", -2.5, 2**40)
        writer.add_scalar("Loss/val", 1, -1)
        writer.add_scalars("accuracy", {"val": 0.5}, 3)
    assert sorted(reader.read()) == [("Loss/val", 0, 0), ("Loss/val", 2**40, -2.5), ("accuracy/val", 3, 0.5)]
    assert (reader.read(), reader.warnings) == ([], [])


def test_scalars_that_are_tensors_as_keras_writes_them_are_named_by_their_split(tmp_path, reader):
    for split, value in [("train", 0.25), ("validation", 0.0)]:
        writer = EventFileWriter(str(tmp_path / "logs" / split))
        writer.add_event(Event(step=3, summary=scalar_pb("epoch_loss", value)))
        packed = scalar_pb("packed", 0)
        del packed.value[0].tensor.float_val[:]
        packed.value[0].tensor.tensor_content = np.float32(value).tobytes()
        writer.add_event(Event(step=4, summary=packed))
        writer.close()
    with SummaryWriter(tmp_path / "torch") as writer:
        writer.add_scalar("double", 0.1, 5, new_style=True, double_precision=True)
    assert reader.read() == [
        ("train/epoch_loss", 3, 0.25),
        ("train/packed", 4, 0.25),
        ("validation/epoch_loss", 3, 0),
        ("validation/packed", 4, 0),
        ("double", 5, 0.1),
    ]


def test_a_file_that_grows_a_byte_at_a_time_gives_each_value_once(tmp_path, reader):
    scalars = [("loss", step, step / 2) for step in range(3)]
    path = write(tmp_path, *scalars)
    whole, heard = path.read_bytes(), []
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        heard += reader.read()
    assert (heard, reader.warnings) == (scalars, [])


def test_no_flipped_bit_gives_a_wrong_value_or_an_exception(tmp_path):
    scalars = [("loss", 1, 1.5), ("loss", 2, 2.5)]
    path = write(tmp_path, *scalars)
    whole, warnings = path.read_bytes(), set()
    for index in range(8 * len(whole)):
        damaged = bytearray(whole)
        damaged[index // 8] ^= 1 << index % 8
        path.write_bytes(damaged)
        reader = Reader(tmp_path)
        assert set(reader.read()) <= set(scalars)
        warnings.update(reader.warnings)
    assert warnings == {f"The TensorBoard file {path.name!r} is damaged, so its curves end early."}


def test_a_second_run_with_the_same_tag_gets_a_curve_of_its_own(tmp_path, reader):
    write(tmp_path / "fold0", ("loss", 1, 1))
    write(tmp_path / "fold1", ("loss", 1, 2))
    write(tmp_path / "fold0", ("loss", 2, 3))
    assert sorted(reader.read()) == [("fold1/loss", 1, 2), ("loss", 1, 1), ("loss", 2, 3)]


def test_the_files_that_come_with_a_downloaded_model_are_not_the_jobs_curves(tmp_path, reader, monkeypatch):
    yesterday = time.time() - 86400
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: yesterday)
        write(tmp_path / "base/runs", ("eval/loss", 9000, 0.5))
    write(tmp_path / "runs", ("eval/loss", 1, 3))
    assert reader.read() == [("eval/loss", 1, 3)]


def test_lightnings_placeholder_is_not_a_curve(tmp_path, reader):
    write(tmp_path, ("hp_metric", 0, -1), ("hp_metric", 9, 0.5))
    assert reader.read() == [("hp_metric", 9, 0.5)]
