"""A job's curves as a TensorBoard run."""

from collections.abc import Iterable
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from shoal.wire import MetricPoint


def write_run(folder: Path, points: Iterable[MetricPoint]) -> Path:
    """Writes a run's file. Its name is fixed, so that a later export replaces it and no point shows twice."""
    in_order = sorted(points, key=lambda point: point.samples)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder.absolute() / "events.out.tfevents.shoal"
    records = RecordWriter(str(path))
    records.write(Event(file_version="brain.Event:2").SerializeToString())
    for point in in_order:
        summary = Summary(value=[Summary.Value(tag=point.name, simple_value=point.value)])
        event = Event(wall_time=point.at.timestamp(), step=point.samples, summary=summary)
        records.write(event.SerializeToString())
    records.close()
    return path
