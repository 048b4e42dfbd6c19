import threading

import pyarrow as pa
import pytest
from pyarrow import parquet

from shoal.trainers.data.streams.reader import ShardReader, ShardSpan
from shoal.trainers.data.streams.shards import as_shards

pytestmark = pytest.mark.slow


@pytest.fixture
def datasets(monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)
    return datasets


def numbers(firsts):
    for first in firsts:
        yield from ({"n": n} for n in range(first, first + 10 + first // 100))


@pytest.fixture(params=["generator", "parquet"])
def stream(request, datasets, tmp_path):
    firsts = [0, 100, 200, 300]
    if request.param == "generator":
        return datasets.IterableDataset.from_generator(numbers, gen_kwargs={"firsts": firsts})
    for first in firsts:
        parquet.write_table(pa.Table.from_pylist(list(numbers([first]))), tmp_path / f"{first}.parquet")
    files = str(tmp_path / "*.parquet")
    return datasets.IterableDataset.from_parquet(files, cache_dir=str(tmp_path / "cache"))


def one_pass(shards, processes=0):
    reader = ShardReader(shards, shuffle=True, processes=processes)
    reader.fingerprint()
    spans = [ShardSpan(0, place, 0, 1000) for place in range(len(shards.paths))]
    spans = [span._replace(end=end) for span, end in zip(spans, reader.scout(0, spans, []), strict=True)]
    return reader.take(0, spans)


def in_order(samples):
    return sorted(map(repr, samples))


def test_a_stream_is_read_by_its_own_shards_and_has_the_same_samples(datasets, stream):
    for dataset, count in [
        (stream, 4),
        (stream.map(lambda row: {"twice": 2 * row["n"]}).select_columns("twice"), 4),
        (stream.map(lambda rows: {"n": rows["n"] * 2}, batched=True, batch_size=4), 4),
        (stream.filter(lambda row: row["n"] % 2 and row["n"] > 99), 4),
        (stream.shuffle(seed=1, buffer_size=5).with_format("torch"), 4),
        (datasets.concatenate_datasets([stream, stream]), 8),
    ]:
        assert len(as_shards(dataset).paths) == count
        assert in_order(one_pass(as_shards(dataset))) == in_order(dataset)
    assert in_order(one_pass(as_shards(stream), processes=2)) == in_order(stream)


def test_shuffling_starts_no_thread_that_could_draw_the_script_s_random_numbers(stream):
    dataset = stream.map(lambda _: {"thread": threading.get_ident()}).shuffle(seed=0)
    assert {row["thread"] for row in one_pass(as_shards(dataset))} == {threading.get_ident()}


def test_a_stream_that_splitting_would_change_is_read_whole(datasets, stream):
    for dataset in [
        stream.take(15),
        stream.shuffle(seed=1).skip(15).map(lambda row: row),
        stream.map(lambda _, index: {"index": index}, with_indices=True),
        datasets.interleave_datasets([stream, stream.skip(20)], probabilities=[0.3, 0.7], seed=0),
    ]:
        with pytest.warns(UserWarning, match="shards are read as one"):
            shards = as_shards(dataset)
        assert in_order(one_pass(shards)) == in_order(dataset)


@pytest.mark.filterwarnings("ignore:This data set's")
def test_set_epoch_does_not_move_the_samples(stream):
    for dataset in (stream.shuffle(seed=1), stream.shuffle(seed=1).take(15)):
        before = one_pass(as_shards(dataset))
        dataset.set_epoch(3)
        assert one_pass(as_shards(dataset)) == before


def test_workers_that_shuffled_differently_or_split_by_node_are_refused(stream):
    first, second = (
        ShardReader(as_shards(stream.shuffle(seed=seed)), shuffle=True, processes=0).fingerprint()
        for seed in (1, 2)
    )
    with pytest.raises(RuntimeError, match="seed any shuffle"):
        second.load_state_dict(first.state_dict())
    from datasets.distributed import split_dataset_by_node

    with pytest.raises(ValueError, match="without split_dataset_by_node"):
        as_shards(split_dataset_by_node(stream, 0, 2))
