import os
import signal

import pytest
import torch
from sklearn.metrics import f1_score
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from shoal.protocol import messages as m
from shoal.protocol.channel import MAX_LINE_BYTES
from shoal.protocol.worker_settings import read_worker_settings
from shoal.trainers import Gather, Loop, Mean, Shards, Sum
from shoal.trainers.coordinator_client import RemoteCoordinator
from tests.support import toy
from tests.support.forked_job import keep, run_forked
from tests.support.scenes import epochs_of, evaluate_in_threads, linear_loop
from tests.support.threaded_job import run_in_threads


@pytest.mark.parametrize("size", [2, 23])
def test_workers_share_the_samples_and_all_get_the_mean_even_if_only_some_ask(tmp_path, size):
    seen = []

    def train(*_):
        model = toy.network(batch_norm=True)
        loop = Loop(model, toy.OPTIMIZERS["sgd"](model.parameters()), toy.dataset(16), batch_size=8, epochs=1)

        def score(batch):
            seen.extend(batch[0])
            return {"error": toy.loss(model, batch)}

        for _ in loop.epochs():
            for batch in loop.batches():
                loop.step(toy.loss(model, batch))
            if loop.is_leader:
                assert loop.evaluate([7] * size, lambda batch: {"error": batch[0]}) == {"error": 7}
            shared = loop.evaluate(toy.dataset(size), score, batch_size=3)
            assert model.training
        return shared["error"], toy.loss(model.eval(), toy.dataset(size)[:]).item()

    job = run_in_threads(tmp_path, train, [2, 1])
    assert len(torch.stack(seen).unique(dim=0)) == len(seen) == size
    for shared, alone in job.values:
        assert shared == job.values[0][0] == pytest.approx(alone, rel=1e-12)


@pytest.mark.parametrize("size", [6, 23])
def test_every_worker_gets_the_whole_sets_weighted_mean_sums_and_values(tmp_path, size):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(size, 4, 5, dtype=torch.float64, generator=generator)
    labels = torch.randint(4, (size, 5), generator=generator)
    labels[torch.rand(size, 5, generator=generator) < 0.4] = -100
    labels[:3] = -100  # The first batch has no tokens, so its loss is NaN.

    def score(batch):
        index, logits, labels = batch
        tokens = (labels != -100).sum()
        return {
            "loss": Mean(cross_entropy(logits, labels), weight=tokens),
            "tokens": Sum(tokens),
            "counts": Sum(labels[labels >= 0].bincount(minlength=4)),
            "guesses": Gather(logits.argmax(1)),
            "texts": Gather([f"text {one}" for one in index]),
            "files": Gather([bytes(int(one)) for one in index]),
            "widest": index.max() - index.min(),
        }

    dataset = TensorDataset(torch.arange(size), logits, labels)
    job = evaluate_in_threads(tmp_path, lambda loop: loop.evaluate(dataset, score, batch_size=3))
    assert len(job.values) == 3
    for result in job.values:
        assert result["loss"] == job.values[0]["loss"] == pytest.approx(cross_entropy(logits, labels).item())
        assert result["tokens"] == (labels >= 0).sum()
        assert result["counts"].tolist() == [(labels == label).sum() for label in range(4)]
        assert result["guesses"].equal(logits.argmax(1))
        assert result["texts"] == [f"text {index}" for index in range(size)]
        assert result["files"] == [bytes(index) for index in range(size)]
        # This is no mean over samples, so it is right only if the batches are cut as by one process.
        batches = torch.arange(size).split(3)
        assert result["widest"] == sum(len(batch) * (len(batch) - 1) for batch in batches) / size


def test_whole_shards_are_shared_and_other_streams_are_read_whole(tmp_path):
    opened = []

    def read(shard):
        opened.append(shard)
        return range(10 * shard, 11 * shard)

    def evaluate(loop):
        streams = [Shards(range(5), read), dict.fromkeys(range(9)).keys(), iter(range(9))]
        return [
            loop.evaluate(one, lambda b: {"all": Gather(b)}, batch_size=3)["all"].tolist() for one in streams
        ]

    sharded = [10, 20, 21, 30, 31, 32, 40, 41, 42, 43]
    assert evaluate_in_threads(tmp_path, evaluate).values == [[sharded, [*range(9)], [*range(9)]]] * 3
    assert sorted(opened) == [*range(5)]


def test_a_score_that_collects_in_a_list_of_its_own_gets_a_warning(tmp_path):
    def evaluate(loop):
        guesses = []
        return loop.evaluate(range(32), lambda batch: guesses.extend(batch) or {})

    job = evaluate_in_threads(tmp_path, evaluate, blocks=(1, 1))
    assert any("'guesses'" in event.message for event in job.events if event.kind == "warning")


def loses_two_workers():
    from torchmetrics.classification import BinaryF1Score

    dies_while = [None, "scoring", "sending"][int(read_worker_settings().block[-1])]
    send = RemoteCoordinator.send

    def send_or_die(coordinator, message):
        if dies_while == "sending" and isinstance(message, m.Scored) and message.piece.offset:
            os.kill(os.getpid(), signal.SIGKILL)
        send(coordinator, message)

    def score(index):
        if dies_while == "scoring" and metric.update_count:
            os.kill(os.getpid(), signal.SIGKILL)
        metric.update(index % 2 == 0, index < 7)
        rows = index[:, None].expand(-1, MAX_LINE_BYTES // 8 // 20)
        return {"rows": Gather(rows), "samples": Sum(len(index))}

    RemoteCoordinator.send = send_or_die
    model, loop = linear_loop(epochs=1)
    for _ in epochs_of(model, loop):
        metric = BinaryF1Score()
        result = loop.evaluate(range(24), score, batch_size=2)
    keep(loop, result | {"f1": metric.compute().item()})


@pytest.mark.slow
def test_a_result_longer_than_a_line_is_whole_though_workers_are_lost(tmp_path):
    job = run_forked(tmp_path, loses_two_workers, blocks=(1, 1, 1))
    result, index = job.result(), torch.arange(24)
    assert [process.exitcode for (process,) in job.processes.values()] == [
        0,
        -signal.SIGKILL,
        -signal.SIGKILL,
    ]
    assert result["rows"].nbytes > MAX_LINE_BYTES
    assert (result["rows"] == index[:, None]).all()
    assert result["samples"] == 24
    assert result["f1"] == pytest.approx(f1_score(index < 7, index % 2 == 0))
