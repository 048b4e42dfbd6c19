"""A loss that is a mean over tokens, and one that is scaled for float16, train as in plain PyTorch."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from shoal.trainers import Loop
from shoal.trainers.step import loss_scale
from tests.support import toy
from tests.support.threaded_job import run_in_threads

# In this order, some passes have no tokens, and nor has the whole third step.
LENGTHS = torch.tensor([2, 30, 0, 0, 0, 0, 5, 1, 0, 0, 0, 0, 9, 0, 30, 2, 7])
TOKENS = torch.randint(12, (len(LENGTHS), 30), generator=torch.Generator().manual_seed(0))
SENTENCES = TensorDataset(TOKENS, torch.arange(30) < LENGTHS[:, None])


def language_model():
    model = toy.seeded(lambda: nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 12)).double())
    return model, torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)


def token_loss(model, tokens, mask):
    losses = nn.functional.cross_entropy(model(tokens).mT, (tokens + 1) % 12, reduction="none")
    return (losses * mask).sum() / mask.sum()


def weighted(micro_batch, *, leaves_out_empty=False):
    def train(*_):
        model, optimizer = language_model()
        loop = Loop(
            model, optimizer, SENTENCES, batch_size=4, epochs=2, shuffle=False, micro_batch=micro_batch
        )
        for _ in loop.epochs():
            for tokens, mask in loop.batches():
                if mask.any() or not leaves_out_empty:
                    loop.step(token_loss(model, tokens, mask), weight=mask.sum())
        return model.state_dict()

    return train


def in_plain_pytorch():
    model, optimizer = language_model()
    for tokens, mask in [*torch.utils.data.DataLoader(SENTENCES, 4)] * 2:
        if mask.any():
            optimizer.zero_grad()
            token_loss(model, tokens, mask).backward()
            optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("micro_batch", [None, 1, 3])
@pytest.mark.parametrize("leaves_out_empty", [False, True])
def test_weights_make_micro_batches_exact(micro_batch, leaves_out_empty):
    toy.assert_same([weighted(micro_batch, leaves_out_empty=leaves_out_empty)()], in_plain_pytorch())


@pytest.mark.parametrize(("blocks", "sync"), [([1, 1], {}), ([2, 1], {}), ([2], {"block_rounds": 2})])
def test_weights_make_workers_exact(tmp_path, blocks, sync):
    job = run_in_threads(tmp_path, weighted(1), blocks, sync=sync)
    toy.assert_same(job.values, in_plain_pytorch())
    assert not job.of_kind("skipped")


@pytest.mark.parametrize("sparse", [False, True])
def test_a_parameter_that_only_weightless_samples_use_gets_a_gradient_of_zero(sparse):
    def train(micro_batch):
        experts = toy.seeded(lambda: nn.ModuleList(nn.Embedding(1, 1, sparse=sparse) for _ in range(2)))
        optimizer = torch.optim.SGD(experts.parameters(), 0.1, momentum=0.9)
        data = [(0, 1.0), (1, 1.0), (0, 1.0), (1, 0.0)]
        loop = Loop(experts, optimizer, data, batch_size=2, epochs=1, shuffle=False, micro_batch=micro_batch)
        for _ in loop.epochs():
            for chosen, weights in loop.batches():
                losses = torch.cat([experts[index](torch.tensor(0)) for index in chosen])
                loop.step(losses.double() @ weights / weights.sum(), weight=weights.sum())
        return experts.state_dict()

    torch.testing.assert_close(train(micro_batch=1), train(micro_batch=None))


@pytest.mark.parametrize("blocks", [[1, 1, 1, 1], [2, 2]])
def test_under_local_sgd_a_part_with_more_tokens_still_counts_for_more(tmp_path, blocks):
    """The mean is 0.25 over samples, 0.9 over all tokens, and 0.63 over the tokens of a batch of four."""
    data = [(1.0, 27.0), (0.0, 1.0), (0.0, 1.0), (0.0, 1.0)] * 1000

    def train(*_):
        model = nn.ParameterList([torch.zeros(())])
        loop = Loop(model, torch.optim.SGD(model.parameters(), 0.01), data, batch_size=4, steps=400)
        for _ in loop.epochs():
            for values, tokens in loop.batches():
                loop.step((model[0] - values).square() @ tokens / tokens.sum(), weight=tokens.sum())
        return model[0].item()

    job = run_in_threads(tmp_path, train, blocks, sync={"block_rounds": 8})
    assert 0.63 < job.values[0] < 0.9


def test_the_loss_curve_is_weighted_too(tmp_path):
    def train(*_):
        model, optimizer = language_model()
        loop = Loop(model, optimizer, SENTENCES, batch_size=len(SENTENCES), epochs=1, micro_batch=3)
        for _ in loop.epochs():
            for tokens, mask in loop.batches():
                loop.step(token_loss(model, tokens, mask), weight=int(mask.sum()))

    ((_, loss),) = run_in_threads(tmp_path, train, [1, 1], sync={}).curve("loss")
    assert loss == pytest.approx(token_loss(language_model()[0], *SENTENCES[:]).item())


@pytest.mark.parametrize("weight", [-1, float("nan"), torch.ones(2), "many"])
def test_a_weight_that_is_not_a_count_is_refused(weight):
    model, optimizer = language_model()
    with pytest.raises(ValueError, match="weight must be one number from 0 up"):
        Loop(model, optimizer, SENTENCES, batch_size=4, epochs=1).step(torch.ones(()), weight=weight)


def half_precision(size):
    """`size` scales the loss: when small its gradient underflows in float16, and when large it overflows."""
    model = toy.network().float()
    optimizer = torch.optim.SGD(model.parameters(), 0.05 / size)
    data = TensorDataset(*(tensor.float() for tensor in toy.dataset(32).tensors))
    return model, optimizer, data


def with_a_loop(size, epochs=8):
    model, optimizer, data = half_precision(size)
    loop = Loop(model, optimizer, data, batch_size=8, epochs=epochs, fp16=True, max_grad_norm=size)
    for _ in loop.epochs():
        for batch in loop.batches():
            assert model(batch[0]).dtype == torch.float16
            loop.step(toy.loss(model, batch) * size)
    return model.state_dict()


def with_a_grad_scaler(size, growth_interval):
    model, optimizer, data = half_precision(size)
    scaler = torch.amp.GradScaler("cpu", growth_interval=growth_interval)
    for indices in toy.global_batches(32, 8, 8):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = toy.loss(model, data[indices]) * size
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), size)
        scaler.step(optimizer)
        scaler.update()
    return model.state_dict()


@pytest.mark.parametrize(("size", "growth_interval"), [(1e-7, 2000), (1, 3), (1000, 2000)])
def test_fp16_trains_as_with_a_grad_scaler(monkeypatch, size, growth_interval):
    monkeypatch.setattr(loss_scale, "_GROWTH_INTERVAL", growth_interval)
    trained = with_a_loop(size)
    torch.testing.assert_close(trained, with_a_grad_scaler(size, growth_interval))
    assert (trained["0.weight"] - toy.network()[0].weight).abs().max() > 0.01


def test_an_overflow_that_no_scale_mends_is_divergence():
    with pytest.raises(FloatingPointError, match="10 steps in a row"):
        with_a_loop(1e9)


@pytest.mark.parametrize("sync", [{}, {"local_steps": 2}])
def test_workers_back_off_and_train_on(tmp_path, sync):
    job = run_in_threads(tmp_path, lambda *_: with_a_loop(4), [2], sync=sync)
    assert job.last.outcome == "succeeded"
    assert job.of_kind("skipped")
    torch.testing.assert_close(job.values[0], job.values[1], rtol=0, atol=0)
    model, _, data = half_precision(4)
    untrained = toy.loss(model, data[:])
    model.load_state_dict(job.values[0])
    assert toy.loss(model, data[:]) < untrained / 1.2
