"""What a script has registered or changed comes back as it was."""

from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from shoal.storage.checkpoints import WEIGHTS, CheckpointStore
from shoal.storage.stores import Storage
from shoal.trainers.state.encoding import from_bytes, to_bytes
from shoal.trainers.step.optimizer_state import move_optimizer
from tests.support.forked_job import keep, run_alone, run_forked
from tests.support.gate import Gate
from tests.support.polling import JOB_ID
from tests.support.scenes import epochs_of, linear_loop, pause_at, resume

Point = namedtuple("Point", "x y")


def carry(source, target, source_model=None, target_model=None):
    """Takes a registered dict, and a model, from one worker to another."""
    states = []
    for registered, model in ((source, source_model), (target, target_model)):
        _, loop = linear_loop(model=model)
        loop.register("kept", registered)
        states.append(loop._session._worker.state)
    states[1].load(from_bytes(to_bytes(states[0].capture())))
    return target


@pytest.mark.parametrize(
    "value",
    [
        np.float32(1.5),
        np.arange(6, dtype=np.int16).reshape(2, 3).T,
        np.array(["a", "bc"]),
        np.zeros((0, 2)),
        deque([1, [2]], maxlen=3),
        OrderedDict(b=1, a=2),
        Counter("aab"),
        Point(1, [2]),
        {np.int64(3): (1, {2}), ("a", 1): frozenset([4])},
        Path("output/best.pt"),
        torch.Size([2, 3]),
        torch.eye(2).to_sparse(),
    ],
    ids=repr,
)
def test_a_value_comes_back_with_its_type(value):
    assert repr(carry({"value": value}, {"value": None})["value"]) == repr(value)


def test_defaults_still_work_even_in_a_dict_that_the_newcomer_never_made():
    source = {"early": defaultdict(list, a=[1]), "late": defaultdict(lambda: defaultdict(Counter))}
    source["late"]["a"]["b"]["c"] += 1
    target = carry(source, {"early": defaultdict(list)})
    target["early"]["b"].append(2)
    for key in "az":
        target["late"][key]["b"]["c"] += 1
    assert target["early"] == {"a": [1], "b": [2]}
    assert target["late"] == {"a": {"b": {"c": 2}}, "z": {"b": {"c": 1}}}


def test_the_scripts_other_names_for_the_parts_stay_attached():
    rows, average, matrix, counts = [], torch.zeros(2), np.zeros(2), Counter(a=5)
    source = {
        "deep": ({"rows": [1]},),
        "average": torch.ones(2),
        "matrix": np.ones(2),
        "counts": Counter(a=1),
    }
    carry(source, {"deep": ({"rows": rows},), "average": average, "matrix": matrix, "counts": counts})
    assert (rows, average.tolist(), matrix.tolist(), counts) == ([1], [1, 1], [1, 1], {"a": 1})


def test_what_the_newcomer_has_in_two_places_or_in_its_model_is_not_overwritten():
    trained, fresh, start = nn.Linear(4, 1), nn.Linear(4, 1), torch.zeros(1)
    source = {"best": torch.ones(1), "last": torch.full([1], 2.0), "weights": {"bias": torch.full([1], 3.0)}}
    target = carry(source, {"best": start, "last": start, "weights": fresh.state_dict()}, trained, fresh)
    torch.testing.assert_close(target, source)
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict())


def test_modes_numbers_and_frozen_parameters_travel_with_the_model():
    changed, fresh = (nn.Sequential(nn.Linear(4, 1), nn.Dropout(0.5)) for _ in range(2))
    changed[0].eval().bias.requires_grad_(False)
    changed[1].p = 0.1
    carry({}, {}, changed, fresh)
    assert (fresh[0].training, fresh[1].training, fresh[1].p) == (False, True, 0.1)
    assert [parameter.requires_grad for parameter in fresh.parameters()] == [True, False]


def test_tensors_go_to_the_device_of_those_that_they_replace():
    assert carry({"grown": torch.ones(3)}, {"grown": torch.ones(2, device="meta")})["grown"].is_meta


def test_an_optimisers_early_state_follows_its_parameters():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adagrad(model.parameters())
    torch.utils.swap_tensors(model.weight, nn.Parameter(model.weight.to("meta")))
    torch.utils.swap_tensors(model.bias, nn.Parameter(model.bias.to("meta")))
    move_optimizer(optimizer, torch.device("meta"))
    assert optimizer.state[model.weight]["sum"].is_meta


def stores_a_function():
    model, loop = linear_loop()
    kept = loop.register("kept", {})
    for _ in epochs_of(model, loop):
        kept["late"] = print


@pytest.mark.slow
def test_what_cannot_be_kept_is_refused_in_the_epoch_that_adds_it(tmp_path):
    job = run_forked(tmp_path, stores_a_function, blocks=[1])
    assert "kept['late'] is a builtin_function_or_method" in job.last.error
    assert job.last.training.samples == 32


def awkward(gate, kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 3, 2)).to(
        memory_format=torch.channels_last
    )
    model.register_buffer("phases", torch.randn(2, dtype=torch.complex128))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if kind == "compiled part":
        model[1] = torch.compile(model[1], backend="eager")
    wrapped = torch.compile(model, backend="eager") if kind == "compiled" else model
    _, loop = linear_loop(torch.randn(32, 8), wrapped, optimizer=optimizer)
    list(epochs_of(wrapped, loop, gate))
    keep(loop, [parameter.detach() for parameter in model.parameters()])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "compiled", "compiled part"])
def test_a_fused_channels_last_model_resumes_to_the_bit_and_is_saved_under_plain_names(tmp_path, kind):
    job = resume(pause_at(tmp_path, awkward, 40, kind), awkward, kind)
    torch.testing.assert_close(
        job.result(), run_alone(tmp_path / "alone", awkward, Gate(), "plain"), rtol=0, atol=0
    )
    stored = CheckpointStore(Storage(job.settings.storage), JOB_ID).get(job.checkpoints[-1], WEIGHTS)
    assert safetensors.torch.load(stored).keys() == {"1.weight", "1.bias"}


class Both:
    """As people hold Muon and AdamW together. It has no `state`, and its groups cannot be assigned."""

    def __init__(self, *optimizers):
        self._optimizers = optimizers

    @property
    def param_groups(self):
        return [group for one in self._optimizers for group in one.param_groups]

    def step(self):
        for one in self._optimizers:
            one.step()

    def zero_grad(self):
        for one in self._optimizers:
            one.zero_grad()

    def state_dict(self):
        return [one.state_dict() for one in self._optimizers]

    def load_state_dict(self, states):
        for one, state in zip(self._optimizers, states, strict=True):
            one.load_state_dict(state)


def wrapped(gate, kind):
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    if kind == "two optimisers":
        optimizer = Both(torch.optim.Adam([model.weight]), torch.optim.SGD([model.bias], 0.1, 0.9))
    else:
        from timm.optim import Lookahead

        optimizer = Lookahead(torch.optim.SGD(model.parameters(), 0.1))
    _, loop = linear_loop(model=model, optimizer=optimizer)
    average = loop.register("average", nn.Linear(4, 1).requires_grad_(False))
    best = loop.register("best", {"weights": average.state_dict()})
    for epoch in epochs_of(model, loop, gate):
        optimizer.param_groups[0]["lr"] /= 2
        if epoch == 0:
            best["weights"] = {name: tensor.clone() for name, tensor in average.state_dict().items()}
        average.weight.lerp_(model.weight.detach(), 0.5)
    keep(loop, [model.state_dict(), average.state_dict(), best])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["two optimisers", "lookahead"])
def test_wrapped_optimisers_and_a_best_that_began_as_an_average_resume_to_the_bit(tmp_path, kind):
    job = resume(pause_at(tmp_path, wrapped, 40, kind), wrapped, kind)
    torch.testing.assert_close(
        job.result(), run_alone(tmp_path / "alone", wrapped, Gate(), kind), rtol=0, atol=0
    )
