"""What a script can count on from `Loop`, alone and among peers."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from shoal.trainers import Loop
from shoal.trainers.data.loader import to_device
from tests.support import toy
from tests.support.threaded_job import ThreadedJob, run_in_threads


def make(size=20, batch_size=4, epochs=2, **options):
    model = toy.network()
    optimizer = toy.OPTIMIZERS["sgd"](model.parameters())
    return model, Loop(model, optimizer, toy.dataset(size), batch_size=batch_size, epochs=epochs, **options)


def test_without_a_server_it_is_plain_pytorch_to_the_bit():
    torch.testing.assert_close(
        toy.script(50, 8, 2, "adamw")(), toy.plain_pytorch(50, 8, 2, "adamw"), rtol=0, atol=0
    )


def test_micro_batches_cap_each_forward_pass():
    model, loop = make(size=11, batch_size=8, epochs=1, micro_batch=3)
    sizes = []
    for _ in loop.epochs():
        for batch in loop.batches():
            sizes.append(len(batch[0]))
            loop.step(toy.loss(model, batch))
    assert sizes == [3, 3, 2, 3]
    assert (loop.is_leader, loop.params) == (True, {})


def test_clipping_applies_to_the_whole_batch():
    model = nn.Linear(1, 1, bias=False)
    before = model.weight.item()
    loop = Loop(
        model,
        torch.optim.SGD(model.parameters(), lr=1),
        torch.full([4, 1], 100.0),
        batch_size=4,
        epochs=1,
        micro_batch=1,
        max_grad_norm=2,
    )
    for _ in loop.epochs():
        for batch in loop.batches():
            loop.step(model(batch).mean())
    assert model.weight.item() == pytest.approx(before - 2)


def test_bf16_covers_the_forward_pass_and_sees_each_update():
    model = nn.Linear(1, 1)
    loop = Loop(
        model, torch.optim.SGD(model.parameters(), lr=1), torch.ones(3, 1), batch_size=1, epochs=1, bf16=True
    )
    outputs = []
    for _ in loop.epochs():
        for batch in loop.batches():
            outputs.append(model(batch))
            loop.step(outputs[-1].mean())
        assert model(batch).dtype == torch.float32
    assert {output.dtype for output in outputs} == {torch.bfloat16}
    assert outputs[0] > outputs[1] > outputs[2]


def test_peeking_at_a_batch_loses_nothing():
    model, loop = make(size=20, batch_size=4, epochs=1)
    for _ in loop.epochs():
        next(iter(loop.batches()))
        for batch in loop.batches():
            loop.step(toy.loss(model, batch))
    toy.assert_same([model.state_dict()], toy.plain_pytorch(20, 4, 1))


def test_batches_of_any_shape_move_to_the_device():
    batch = to_device(OrderedDict(x=[torch.ones(1)], y=(torch.ones(1), "text")), torch.device("meta"))
    assert (batch["x"][0].is_meta, batch["y"][0].is_meta, batch["y"][1]) == (True, True, "text")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"epochs": 1.5}, "epochs must be a whole number"),
        ({"steps": 5}, "exactly one of epochs, steps and samples"),
        ({"dataset": []}, "empty"),
        ({"dataset": torch.utils.data.DataLoader([1])}, "not a DataLoader"),
        ({"dataset": iter([1])}, "__len__ and __getitem__"),
    ],
)
def test_bad_arguments_are_named(change, message):
    model = nn.Linear(1, 1)
    arguments = {"dataset": [1.0], "batch_size": 1, "epochs": 1} | change
    with pytest.raises((TypeError, ValueError), match=message):
        Loop(model, torch.optim.SGD(model.parameters()), **arguments)


@pytest.mark.parametrize(
    ("budget", "sizes"), [({"steps": 4}, [[4, 4, 2], [4, 2]]), ({"samples": 5}, [[4, 1]])]
)
def test_a_budget_in_steps_or_samples_ends_within_an_epoch(budget, sizes):
    _, loop = make(size=10, epochs=None, **budget)
    assert [[len(inputs) for inputs, _ in loop.batches()] for _ in loop.epochs()] == sizes


@pytest.mark.slow
def test_what_cannot_be_resized_is_refused_with_the_reason():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        whole = nn.Linear(1, 1)
        for model, optimizer, reason in [
            (whole, ZeroRedundancyOptimizer(whole.parameters(), torch.optim.SGD), "sharded optimiser"),
            (whole, torch.optim.LBFGS(whole.parameters()), "many times"),
            (nn.DataParallel(whole), torch.optim.SGD(whole.parameters()), "one device"),
        ]:
            with pytest.raises(TypeError, match=f"{reason}.*elastic: false"):
                Loop(model, optimizer, [1.0], batch_size=1, epochs=1)
    finally:
        torch.distributed.destroy_process_group()


def test_misuse_is_named():
    _, loop = make()
    with pytest.raises(RuntimeError, match="once for each batch"):
        loop.step(torch.zeros(1))
    with pytest.raises(TypeError, match="'accuracy' must be one number"):
        loop.report(accuracy=torch.zeros(2))
    with pytest.raises(TypeError, match=r"notes\['file'\] is a object"):
        loop.register("notes", {"fine": np.float32(1), "file": object()})
    next(loop.epochs())
    with pytest.raises(RuntimeError, match="Register state before"):
        loop.register("late", {})


def test_reports_are_averaged_whoever_makes_them(tmp_path):
    def train(_job, _block, rank):
        model, loop = make()
        for _ in loop.epochs():
            for batch in loop.batches():
                loop.step(toy.loss(model, batch))
            loop.report(rank=rank)
            if loop.is_leader:
                loop.report(alone=torch.tensor(7.0))
        return loop.is_leader

    job = run_in_threads(tmp_path, train, [3, 1])
    assert job.curve("rank") == [(20, 0.75), (40, 0.75)]
    assert job.curve("alone") == [(20, 7), (40, 7)]
    assert job.curve("loss")[-1][0] == 40
    assert job.values == [True, False, False, False]


@pytest.mark.parametrize("sync", [{}, {"local_steps": 2, "block_rounds": 3, "overlap": True}])
@pytest.mark.parametrize(("how", "epochs"), [("stop", [0]), ("break", [0, 1, 2]), ("continue", [0, 1, 2])])
@pytest.mark.slow
def test_one_worker_going_its_own_way_hangs_nobody(tmp_path, sync, how, epochs):
    def train(_job, _block, rank):
        model, loop = make(size=90, batch_size=6, epochs=3)
        seen = []
        for epoch in loop.epochs():
            seen.append(epoch)
            for step, batch in enumerate(loop.batches()):
                if rank == 1 and step == 1:
                    if how == "break":
                        break
                    if how == "continue":
                        continue
                    loop.stop()
                loop.step(toy.loss(model, batch))
        return seen, model.state_dict()

    job = run_in_threads(tmp_path, train, [2, 1], sync=sync)
    assert [seen for seen, _ in job.values] == [epochs] * 3
    toy.assert_same([state for _, state in job.values], job.values[0][1])


def test_thawed_parameters_and_those_outside_the_model_are_averaged(tmp_path):
    def train(*_):
        model, scale = toy.network(), nn.Parameter(torch.ones(1, dtype=torch.float64))
        loop = Loop(
            model,
            toy.OPTIMIZERS["sgd"]([*model.parameters(), scale]),
            toy.dataset(20),
            batch_size=4,
            epochs=2,
        )
        for epoch in loop.epochs():
            model[0].requires_grad_(epoch > 0)
            for batch in loop.batches():
                loop.step(scale * toy.loss(model, batch))
        return model.state_dict() | {"scale": scale.detach()}

    toy.assert_same(run_in_threads(tmp_path, train, [1, 1], sync={}).values, train())


def test_a_worker_with_another_data_set_is_refused(tmp_path):
    def train(_job, block, _rank):
        return toy.script(20 if block.endswith("0") else 21, 4, 1)()

    with ThreadedJob(tmp_path, train, workers={"min": 2}) as job:
        job.until_block(job.add(), "training")
        job.add()
        with pytest.raises(RuntimeError, match=r"dataset_size=21.*dataset_size=20"):
            job.results()


def scored(scores):
    def train(*_):
        model, loop = make(epochs=len(scores))
        for epoch in loop.epochs():
            for batch in loop.batches():
                loop.step(toy.loss(model, batch))
            loop.report(score=scores[epoch])
        return epoch

    return train


@pytest.mark.parametrize(
    ("rule", "last_epoch", "reason"),
    [
        ({"target": 0.6}, 1, "score reached 0.7"),
        ({"patience": 2, "min_delta": 0.05}, 3, "not improved for 2 epochs"),
    ],
)
def test_a_stop_rule_ends_training(tmp_path, rule, last_epoch, reason):
    script = scored([0.5, 0.7, 0.72, 0.6, 0.9, 0.9])
    job = run_in_threads(tmp_path, script, [1, 1], stop={"metric": "score", "mode": "max"} | rule)
    assert job.values == [last_epoch] * 2
    assert reason in job.of_kind("stopping")[0].message


def test_each_best_epoch_is_saved_with_its_score(tmp_path):
    job = run_in_threads(tmp_path, scored([3, 1, 2, 2]), [1], checkpoints={"best": {"metric": "score"}})
    assert [(each.progress.epoch, each.metrics["score"]) for each in job.checkpoints] == [
        (1, 3),
        (2, 1),
        (4, 2),
    ]
