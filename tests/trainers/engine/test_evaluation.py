import pytest
import torch

from shoal.protocol import messages as m
from shoal.protocol.ledger import count
from shoal.service.coordinator.block import BlockHandle, WorkerHandle
from shoal.service.coordinator.boundary.evaluation import SharedEvaluations
from shoal.trainers import Loop
from tests.support import toy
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


def test_a_lost_workers_samples_go_to_the_others():
    sent = {name: [] for name in "abc"}
    evaluations = SharedEvaluations(
        [BlockHandle(name, 1, {0: WorkerHandle(0, own.append, None)}) for name, own in sent.items()]
    )
    for name in sent:
        evaluations.ask((name, 0), m.Evaluate("score", 10))
    evaluations.leave(("b", 0))
    for name in "ac":
        for order in list(sent[name]):
            assert count(order.spans)
            total = sum(sum(range(*span)) for span in order.spans)
            evaluations.note_scores((name, 0), m.Scored({"index": total}))
    assert sent["a"][-1] == sent["c"][-1] == m.Evaluated({"index": 4.5})
