"""What a new script does with an earlier job's checkpoint: which settings count, and what is refused."""

import itertools
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler

from shoal.storage.checkpoints import STATE, CheckpointStore, Inherited
from shoal.storage.job_copies import JobCopy
from shoal.storage.stores import Storage
from shoal.trainers import Loop, Shards
from tests.support.threaded_job import ThreadedJob

pytestmark = pytest.mark.slow

COPY = "00000-000001"


def one_cycle(optimizer, steps):
    return lr_scheduler.OneCycleLR(optimizer, 10 * optimizer.defaults["lr"], total_steps=steps + 1)


def warm_cosine(optimizer, steps):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2),
        lr_scheduler.CosineAnnealingLR(optimizer, steps),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


def linear(optimizer, steps):
    return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)


def chained(optimizer, steps):
    parts = [lr_scheduler.ExponentialLR(optimizer, 0.9), lr_scheduler.StepLR(optimizer, steps // 2)]
    return lr_scheduler.ChainedScheduler(parts)


def plateau(optimizer, _steps):
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)


@dataclass(frozen=True)
class Script:
    steps: int = 8
    lr: float = 0.01
    decay: float = 0.0
    dropout: float = 0.0
    schedule: object = None
    by_hand: bool = False
    optimizer: type = SGD
    batch_size: int = 2
    size: int = 8
    shift: float = 0.0
    bias: bool = True
    frozen: bool = False
    groups: bool = False
    registered: tuple = (("best", 1.0),)
    seed: int = 0
    steps_per_epoch: int | None = None
    stream: bool = False
    own_count: bool = False
    class_weight: float = 1.0
    training: bool = True

    def __call__(self, *_):
        """Returns the weights, and the settings in force at each step."""
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2, self.bias), nn.Dropout(self.dropout), nn.Linear(2, 1))
        model[0].weight.requires_grad_(not self.frozen)
        model.register_buffer("class_weight", torch.tensor(self.class_weight))
        model.register_buffer("packed", torch.empty(2, dtype=torch.uint4), persistent=False)
        model[1].train(self.training)
        trained = [{"params": model[at].parameters()} for at in (0, 2)] if self.groups else model.parameters()
        optimizer = self.optimizer(trained, lr=self.lr, weight_decay=self.decay)
        schedule = self.schedule and self.schedule(optimizer, self.steps)
        data = torch.randn(self.size, 2) + self.shift
        loop = Loop(
            model,
            optimizer,
            Shards([0, 1], lambda shard: data[shard::2]) if self.stream else data,
            batch_size=self.batch_size,
            steps=self.steps,
            steps_per_epoch=self.steps_per_epoch,
            lr_scheduler=None if self.by_hand else schedule,
            seed=self.seed,
        )
        for name, value in self.registered:
            loop.register(name, {"value": value})
        group, seen = optimizer.param_groups[0], []
        for _ in loop.epochs():
            for batch in loop.batches():
                if self.own_count:
                    group["lr"] = self.lr / (1 + len(seen))
                seen.append((group["lr"], group.get("momentum"), group["weight_decay"], model[1].p))
                loop.step(model(batch).square().mean())
                if self.by_hand and self.schedule is not plateau:
                    schedule.step()
            if self.schedule is plateau:
                schedule.step(1.0)
        return [one.tolist() for one in model.parameters()], seen


@pytest.fixture
def run(tmp_path):
    numbers, storage = itertools.count(), Storage(str(tmp_path / "storage"))

    def run(script, after=None, edit=None, **changes):
        """`edit` is called with the file of the state that is inherited."""
        job_id = f"job-{next(numbers)}"
        if after:
            original, training = after.checkpoints[-1], after.last.training
            sizes = {"epoch_size": training.dataset_size, "total_samples": training.total_samples}
            earlier = Inherited(job="first", batch_size=training.base_batch_size, finished=True, **sizes)
            copy = original.model_copy(update={"name": COPY, "inherited": earlier} | changes)
            list(JobCopy(storage, "default", after.settings.job_id, job_id).checkpoint(original, copy))
            if edit:
                store = CheckpointStore(storage, job_id)
                edit(path := tmp_path / "storage" / store.key(COPY, STATE))
                store.seal(
                    copy.model_copy(update={"sha256": copy.sha256 | {STATE: store.put(COPY, path)}}), 0
                )
        (tmp_path / job_id).mkdir()
        options = {"storage": storage.url, "job_id": job_id, "newest_checkpoint": after and COPY}
        with ThreadedJob(tmp_path / job_id, script, first_job=after and "first", **options) as job:
            job.add()
            job.error = job.until(lambda status: status.outcome).error
            if not job.error:
                ((job.weights, job.seen),) = job.results()
        job.warnings = [event.message for event in job.of_kind("warning")]
        return job

    return run


@pytest.mark.parametrize("by_hand", [False, True], ids=["given", "stepped by hand"])
@pytest.mark.parametrize("schedule", [one_cycle, warm_cosine, linear, chained])
def test_a_schedule_takes_the_new_length_and_rate(run, schedule, by_hand):
    first = Script(schedule=schedule, by_hand=by_hand)
    second = replace(first, steps=16, lr=0.02)
    job = run(second, after=run(first))
    assert job.seen == run(second).seen[8:]
    (warning,) = job.warnings
    assert "not that of one run with the new budget" in warning


def test_new_settings_take_effect_and_are_not_applied_twice_down_a_chain(run):
    first = Script(schedule=plateau, by_hand=True)
    second = replace(first, steps=12, lr=0.04, decay=0.1, dropout=0.5)
    job = run(second, after=run(first))
    assert job.seen == [(0.02, 0, 0.1, 0.5)] * 4  # One plateau had halved the first rate.
    assert [event.message for event in job.of_kind("continued")] == [
        "The optimiser's lr goes from 0.005 to 0.02",
        "The optimiser's weight_decay goes from 0 to 0.1",
        "The model's 1.p goes from 0.0 to 0.5",
    ]
    third = run(replace(second, steps=16), after=job)
    assert third.seen == [(0.01, 0, 0.1, 0.5)] * 4
    assert job.warnings == third.warnings == third.of_kind("continued") == []


def test_a_schedule_whose_function_reads_registered_state_keeps_its_rate(run):
    def script(epochs, *_):
        model, state = nn.Linear(1, 1), {"factor": 1.0}
        optimizer = SGD(model.parameters(), lr=0.01)
        schedule = lr_scheduler.LambdaLR(optimizer, lambda _: state["factor"])
        loop, rates = Loop(model, optimizer, torch.ones(2, 1), batch_size=2, epochs=epochs), []
        loop.register("state", state)
        for _ in loop.epochs():
            for batch in loop.batches():
                rates.append(optimizer.param_groups[0]["lr"])
                loop.step(model(batch).mean())
            state["factor"] /= 2
            schedule.step()
        return None, rates

    assert run(partial(script, 4), after=run(partial(script, 2))).seen == [0.0025, 0.00125]


def test_a_whole_number_takes_the_place_of_a_fraction_and_the_reverse(run):
    second = run(Script(steps=12, dropout=0), after=run(Script(dropout=0.5)))
    third = run(Script(steps=16, dropout=0.25), after=second)
    for job, was, now in [(second, 0.5, 0), (third, 0, 0.25)]:
        assert [step[-1] for step in job.seen] == [now] * 4
        assert [event.message for event in job.of_kind("continued")] == [
            f"The model's 1.p goes from {was} to {now}"
        ]


@pytest.mark.parametrize(("stream", "steps"), [(False, 6), (True, 6), (True, 4)])
def test_a_budget_that_ended_an_epoch_goes_on_in_it(run, stream, steps):
    whole = Script(steps=11, optimizer=Adam, dropout=0.3, stream=stream)
    job = run(whole, after=run(replace(whole, steps=steps)))
    assert job.weights == run(whole).weights
    assert "which now goes on" in job.warnings[0]


def test_what_does_not_fit_is_refused_with_the_difference(run):
    first, longer = run(Script()), Script(steps=12)
    for changes, difference in [
        ({"bias": False}, "The model lacks 0.bias, which the checkpoint has"),
        ({"optimizer": Adam}, "The optimiser is Adam, and was SGD"),
        ({"groups": True}, "The number of the optimiser's groups is 2, and was 1"),
        ({"frozen": True}, "The script freezes 0.weight, which it trained before"),
        ({"schedule": linear}, "schedule is LambdaLR, and was none"),
        ({"batch_size": 4}, "The global batch is 4, and was 2"),
        ({"size": 10}, "The data set has 10 samples, and had 8"),
        ({"shift": 1}, "samples differ, such as dataset["),
        ({"stream": True}, "The data is read as a stream"),
        ({"steps_per_epoch": 3}, "An epoch has 6 samples, and had 8"),
        ({"registered": (("best", 1.0), ("new", 0))}, "The script registers 'new'"),
        ({"steps": 8}, "budget of 8 steps leaves nothing to train"),
        ({"steps": 5}, "budget of 5 steps leaves nothing to train"),
    ]:
        assert difference in str(run(replace(longer, **changes), after=first).error), changes


def test_what_cannot_take_effect_is_said(run):
    first = run(Script(registered=(("best", 1.0), ("gone", 0))))
    second = Script(steps=12, seed=1, registered=(("best", 2.0),), class_weight=2.0, training=False)
    job = run(second, after=first, resume_from="not kept")
    expected = ["new values of the model's class_weight", "new train() or eval() of 1"]
    expected += ["no longer registers 'gone'", "overwrites the new value of", "another seed", "left its loop"]
    assert all(part in warning for part, warning in zip(expected, job.warnings, strict=True))


def test_a_schedule_from_a_count_that_starts_again_is_noticed_at_a_new_rate_too(run):
    job = run(Script(steps=12, lr=0.03, own_count=True), after=run(Script(own_count=True)))
    assert "from a count that began again" in job.warnings[0]


def test_a_schedule_of_the_script_s_own_that_keeps_the_old_rate_is_named(run):
    class Own:
        def __init__(self, optimizer, _steps):
            self.rates = [optimizer.defaults["lr"]]

        def step(self): ...

        def state_dict(self):
            return vars(self)

        def load_state_dict(self, state):
            vars(self).update(state)

    job = run(Script(steps=12, lr=0.03, schedule=Own), after=run(Script(schedule=Own)))
    assert job.warnings == ["The checkpoint overwrites the new rates of 'Own'."]


def test_a_damaged_checkpoint_is_no_reason_to_start_afresh(run):
    first = run(Script())
    job = run(Script(steps=12), after=first, sha256=dict.fromkeys(first.checkpoints[-1].sha256, "other"))
    assert "does not match its checksum" in job.error


def test_a_checkpoint_of_the_first_release_takes_a_new_schedule_and_names_what_it_keeps(run):
    def as_then(path):
        tree = torch.load(path)
        del tree["declared"], tree["place"]["global_step"]
        torch.save(tree, path)

    first, second = run(Script(schedule=linear)), Script(steps=16, lr=0.02, decay=0.1, schedule=linear)
    progress = replace(first.checkpoints[-1].progress, steps=None, epoch_start=(0, 0))
    job = run(second, after=first, edit=as_then, progress=progress)
    assert [step[0] for step in job.seen] == [step[0] for step in run(second).seen[8:]]
    assert "weight_decay stays at the checkpoint's 0.0, and not at the script's 0.1" in job.warnings[0]
    other = run(replace(second, optimizer=Adam), after=first, edit=as_then, progress=progress)
    assert "The optimiser is Adam, and was one without its amsgrad" in other.error
