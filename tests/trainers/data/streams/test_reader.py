import multiprocessing
import os
import random
import signal
import weakref
from collections import Counter

import numpy as np
import psutil
import pytest
import torch

from shoal.trainers import Shards
from shoal.trainers.data.streams.reader import ShardReader, ShardSpan
from tests.support.processes import is_gone, wait_until

LENGTHS = [50, 0, 7, 120, 1, 16]
EVERYWHERE = pytest.mark.parametrize("processes", [0, pytest.param(2, marks=pytest.mark.slow)])


def numbered(shard):
    return [(shard, offset) for offset in range(LENGTHS[shard])]


def reader_of(read, count=1, *, shuffle=True, processes=0, buffer=16):
    return ShardReader(
        Shards(range(count), read, buffer=buffer, interleave=2), shuffle=shuffle, processes=processes
    )


def whole_pass(reader, count, seed=0, pass_number=0):
    """Each shard's samples, in the pass's order of shards."""
    shards = []
    for place in range(count):
        (length,) = reader.scout(seed, [ShardSpan(pass_number, place, 0, 10**4)], [(pass_number, place)])
        shards.append(reader.take(seed, [ShardSpan(pass_number, place, 0, length)]))
    return shards


def test_a_pass_has_every_sample_once_in_an_order_that_follows_the_seed_and_the_pass():
    reader, in_order = reader_of(numbered, 6), [numbered(shard) for shard in range(6)]
    passes = [whole_pass(reader, 6, seed, number) for seed, number in [(0, 0), (0, 1), (1, 0)]]
    assert all(sorted(map(sorted, one)) == sorted(in_order) for one in passes)
    assert (
        len({tuple(map(len, one)) for one in passes})
        == len({tuple(max(one, key=len)) for one in passes})
        == 3
    )
    assert whole_pass(reader_of(numbered, 6, shuffle=False), 6, 1, 1) == in_order


def test_the_order_never_changes_since_checkpoints_hold_positions_in_it():
    reader = reader_of(lambda shard: range(100 * shard, 100 * shard + 6), 3, buffer=3)
    assert whole_pass(reader, 3, seed=7, pass_number=2) == [
        [0, 2, 1, 3, 5, 4],
        [101, 102, 103, 100, 104, 105],
        [201, 200, 204, 205, 202, 203],
    ]
    assert whole_pass(reader_of(lambda _: [random.randrange(1000)]), 1, seed=7) == [[706]]


def test_a_shard_that_fits_the_buffer_is_shuffled_evenly_and_a_longer_one_as_far_as_the_buffer_allows():
    reader = reader_of(lambda _: range(3))
    orders = Counter(tuple(*whole_pass(reader, 1, seed)) for seed in range(300))
    assert len(orders) == 6
    assert sum((seen - 50) ** 2 / 50 for seen in orders.values()) < 20.5  # χ² with 5 degrees, at 0.1%.
    (order,) = whole_pass(reader_of(lambda _: range(5000)), 1)
    waits = [offset + 16 - sample for offset, sample in enumerate(order)]
    assert min(waits) == 1
    assert np.std(waits) == pytest.approx((16 * 15) ** 0.5, rel=0.1)  # They are geometric, with p = 1/16.


def drawing(shard):
    for sample in numbered(shard):
        yield *sample, random.gauss(0, 1), np.random.randn(), torch.randn(1).item()


@EVERYWHERE
def test_any_sequence_of_scouts_and_takes_finds_the_same_samples(processes):
    expected = {number: whole_pass(reader_of(drawing, 6, buffer=4), 6, 3, number) for number in (0, 1)}
    reader, choose = reader_of(drawing, 6, processes=processes, buffer=4), random.Random(0)
    for _ in range(150):
        starts = [
            (choose.randrange(2), choose.randrange(6), choose.choice([0, choose.randrange(130)]))
            for _ in range(3)
        ]
        spans = [ShardSpan(*start, start[2] + choose.randrange(30)) for start in starts]
        ends = [min(span.end, len(expected[span.pass_number][span.place])) for span in spans]
        if choose.random() < 0.7:
            still_open = [(number, place) for number in (0, 1) for place in range(6) if choose.random() < 0.9]
            assert reader.scout(3, spans, still_open) == ends
        spans = [span._replace(end=end) for span, end in zip(spans, ends, strict=True) if span.start < end]
        samples = [one for number, place, start, end in spans for one in expected[number][place][start:end]]
        assert reader.take(3, spans) == samples


def test_read_and_the_script_do_not_disturb_each_other_s_generators():
    def seeded(shard):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        return drawing(shard)

    alone, reader = list(seeded(0)), reader_of(seeded, shuffle=False, buffer=2)
    scripts, reads = [], []
    for offset, sample in enumerate(seeded(0)):
        scripts.append(sample)
        reads += reader.take(0, [ShardSpan(0, 0, offset, offset + 1)])
    assert scripts == reads == alone


@EVERYWHERE
@pytest.mark.parametrize("shared", [False, True])
def test_steady_reading_opens_each_shard_once(processes, shared, tmp_path):
    def read(shard):
        with (tmp_path / "opened").open("a") as opened:
            opened.write(str(shard))
        return range(200)

    reader, steps = reader_of(read, 6, processes=processes, buffer=4), range(0, 40, 10)
    for places in [(0, 1), (2, 3), (4, 5)]:
        for first in range(0, 200, 40):
            size = 5 if shared else 10
            spans = [
                ShardSpan(0, place, first + one, first + one + size) for one in steps for place in places
            ]
            reader.scout(0, spans, [(0, place) for place in places])
            assert len(reader.take(0, spans)) == 8 * size
    assert sorted((tmp_path / "opened").read_text()) == list("012345")


class Sample:
    pass


def test_memory_is_bounded_by_the_buffer_and_what_was_scouted_and_closing_frees_it():
    alive, most = weakref.WeakSet(), 0

    def read(_):
        nonlocal most
        for _ in range(20_000):
            alive.add(sample := Sample())
            most = max(most, len(alive))
            yield sample

    reader = reader_of(read)
    for start in [*range(10_000, 11_000, 50), 15_000, 5000]:
        reader.scout(0, [ShardSpan(0, 0, start, start + 50)], [(0, 0)])
        reader.take(0, [ShardSpan(0, 0, start, start + 50)])
    assert most <= 2 * (50 + 16) + 16 + 2
    reader.scout(0, [], [])
    assert not alive


def test_a_shard_that_has_changed_is_named():
    lengths = iter([100, 60, 60])
    reader = reader_of(lambda _: range(next(lengths)))
    whole_pass(reader, 1)
    with pytest.raises(RuntimeError, match=r"same each time.* the shard 0 no longer has 100 samples"):
        reader.take(0, [ShardSpan(0, 0, 0, 70)])
    with pytest.raises(RuntimeError, match="the shard 0 has 60 samples, and earlier it had at least 70"):
        reader.take(0, [ShardSpan(1, 0, 50, 70)])


@EVERYWHERE
def test_an_error_in_read_names_its_shard_and_never_passes_for_its_end(processes):
    reader = reader_of(lambda shard: (1 / (20 - n) for n in range(30)), 2, shuffle=False, processes=processes)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="the shard 1 failed with ZeroDivisionError"):
            reader.scout(0, [ShardSpan(0, 1, 0, 25)], [(0, 1)])


@pytest.mark.slow
def test_tensors_come_from_a_process_whole_and_without_what_they_are_views_of():
    table = torch.arange(400_000).reshape(-1, 4)
    halves = table.bfloat16()

    def read(_):
        for row in range(3):
            yield {"row": table[row], "column": table[:2, row], "one": table[row, 0], "half": halves[row]}
        yield {"empty": table[:0], "flags": table[0] > 1, "array": table.numpy()[1]}

    (samples,) = whole_pass(reader_of(read, shuffle=False, processes=1), 1)
    torch.testing.assert_close(samples, list(read(0)), rtol=0, atol=0)
    assert all(tensor.untyped_storage().nbytes() <= 32 for tensor in samples[0].values())
    samples[0]["row"] += 1
    samples[3]["array"] += 1


@pytest.mark.slow
def test_a_process_that_dies_or_cannot_send_its_samples_is_reported():
    with pytest.raises(RuntimeError, match="exit code 3 while it read the shard 0"):
        whole_pass(reader_of(lambda _: os._exit(3), processes=1), 1)
    with pytest.raises(RuntimeError, match="samples of the shard 0 must be picklable"):
        whole_pass(reader_of(lambda _: [lambda: 0], processes=1), 1)


@pytest.mark.slow
def test_processes_read_ahead_and_open_the_next_shard_while_the_worker_trains(tmp_path):
    def read(shard):
        for offset in range(100):
            (tmp_path / f"{shard}-{offset}").touch()
            yield os.getpid()

    reader = reader_of(read, 4, shuffle=False, processes=2, buffer=1)
    spans = [ShardSpan(0, place, 0, 20) for place in (0, 1)]
    reader.scout(0, spans, [(0, 0), (0, 1)])
    assert len({os.getpid(), *reader.take(0, spans)}) == 3
    wait_until((tmp_path / "1-59").exists)
    assert not (tmp_path / "1-99").exists()
    reader.scout(0, [ShardSpan(0, 0, 20, 120)], [(0, 0), (0, 1)])
    wait_until((tmp_path / "2-0").exists)


@pytest.mark.slow
def test_processes_end_with_their_reader_and_with_a_worker_that_is_killed():
    ((pid,),) = whole_pass(reader_of(lambda _: [os.getpid()], processes=1), 1)
    wait_until(lambda: is_gone(pid))

    def wait_for_ever():
        whole_pass(reader_of(lambda _: signal.pause(), processes=2), 1)

    worker = multiprocessing.get_context("fork").Process(target=wait_for_ever)
    worker.start()
    wait_until(lambda: len(psutil.Process(worker.pid).children()) == 2)
    children = psutil.Process(worker.pid).children()
    worker.kill()
    wait_until(lambda: all(is_gone(child.pid) for child in children))
    worker.join()
