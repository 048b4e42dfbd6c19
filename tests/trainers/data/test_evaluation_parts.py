import pytest

from shoal.trainers.data.evaluation_parts import parts_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("change", "count"),
    [
        (lambda stream: stream, 4),
        (lambda stream: stream.map(lambda row: {"y": row["x"]}).filter(lambda row: row["x"] % 3), 4),
        (lambda stream: stream.select_columns("x").with_format("numpy"), 4),
        (lambda stream: stream.take(7), 1),
        (lambda stream: stream.skip(7).map(dict), 1),
        (lambda stream: stream.map(lambda _, index: {"y": index}, with_indices=True), 1),
        (lambda stream: stream.map(lambda rows: {"x": [sum(rows["x"])]}, batched=True), 1),
    ],
)
def test_a_hugging_face_stream_is_cut_at_its_shards_only_if_that_keeps_its_samples(change, count):
    from datasets import Dataset

    stream = change(Dataset.from_dict({"x": range(20)}).to_iterable_dataset(num_shards=4))
    parts = parts_of(stream, 3)
    assert len(parts) == count
    assert [row for part in range(count) for rows, _ in parts.read(part) for row in rows] == list(stream)
