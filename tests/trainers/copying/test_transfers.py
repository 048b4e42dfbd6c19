"""Copies of state on their own connections: slow, stalled and broken ones, and what they cost in memory."""

import socket
import threading
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch import nn

from shoal.protocol import messages as m
from shoal.service.coordinator.boundary import following
from shoal.trainers import Loop
from shoal.trainers.copying import pieces, wire
from shoal.trainers.copying.fetching import CopyError, Fetcher, Link
from shoal.trainers.copying.landing import Landing
from shoal.trainers.copying.outline import CutState
from shoal.trainers.copying.serving import Offer, StateServer
from shoal.trainers.engine.state_copier import StateCopier
from tests.support import toy
from tests.support.forked_job import ForkedJob
from tests.support.gate import Gate
from tests.support.threaded_job import ThreadedJob

DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")],
    ),
]


def state_of(seed, device="cpu", *, stepped=True):
    """It has tied weights, channels_last, bf16, an empty tensor, and a dict that shows the model's memory."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(5, 5), nn.Linear(5, 5).bfloat16())
    model[2].tied, model[2].empty = model[2].weight, nn.Parameter(torch.empty(0, 3))
    model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters())
    with patch("shoal.trainers.frameworks.device", lambda: torch.device(device)):
        loop = Loop(model, optimizer, range(4), batch_size=2, epochs=1)
    kept = loop.register("kept", {"best": model.state_dict(), "mask": torch.rand(9, device=device) > 0.5})
    if stepped:
        kept["best"] = {name: one.clone() for name, one in model.state_dict().items()}
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    return loop._session._worker.state


@pytest.fixture
def serve():
    with ExitStack() as servers:

        def serve(state, copy=1):
            server = servers.enter_context(closing(StateServer("127.0.0.1", state.device, lambda: None)))
            cut = CutState(state.capture())
            server.offer(copy, Offer(cut.pieces, cut.with_checksums().to_bytes()))
            return server.address

        yield serve


def copy(sources, state, *, in_place=True, cancelled=False):
    with closing(Fetcher(state.device, lambda _: cancelled)) as fetcher:
        landing = Landing(fetcher.outline(1, sources[0]), state, in_place=in_place)
        assert fetcher.fill(1, sources, [[one] for one in landing.missing], landing) == set(landing.missing)
    return landing


def tensors_of(state):
    tree = state.capture()
    return tree["model"], tree["stepper"]["optimizer"]["state"], state.registered["kept"]


def unused_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"{'0' * wire.TOKEN_BYTES}@127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("device", DEVICES)
def test_state_lands_in_a_workers_own_tensors_and_only_what_differs_travels(serve, monkeypatch, device):
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 16)
    leader, newcomer = state_of(0, device), state_of(1, device, stepped=False)
    landing = copy([serve(leader)], newcomer)
    torch.testing.assert_close(tensors_of(newcomer)[0], tensors_of(leader)[0], rtol=0, atol=0)
    newcomer.load(landing.tree, adopt=True)

    torch.testing.assert_close(tensors_of(newcomer), tensors_of(leader), rtol=0, atol=0, check_stride=True)
    moment = tensors_of(newcomer)[1][0]["exp_avg"]
    assert (
        moment.data_ptr() == landing.pieces["['stepper']['optimizer']['state'][0]['exp_avg']", 0].data_ptr()
    )
    tensors_of(newcomer)[0]["2.weight"][-1, -1] += 1
    assert copy([serve(leader)], newcomer).missing == [("['model']['2.weight']", 1)]


def test_a_members_own_parts_stay_whole_until_it_loads_the_leaders(serve):
    leader, member = state_of(0), state_of(1)
    landing = copy([serve(leader)], member, in_place=False)
    torch.testing.assert_close(tensors_of(member), tensors_of(state_of(1)), rtol=0, atol=0)
    member.load(landing.tree, adopt=True)
    torch.testing.assert_close(tensors_of(member), tensors_of(leader), rtol=0, atol=0)


def test_pieces_come_from_each_member_that_has_the_leaders_bytes_and_the_rest_from_the_leader(serve):
    leader, newcomer, came_from, fill = state_of(0), state_of(1, stepped=False), {}, Link.fill

    def noted(link, copy, wanted, pieces, filled):
        fill(link, copy, wanted, pieces, filled)
        came_from[link.place] = came_from.get(link.place, 0) + len(filled & wanted.keys())

    sources = [serve(leader), serve(state_of(0)), serve(state_of(2)), unused_address()]
    with patch.object(Link, "fill", noted):
        landing = copy(sources, newcomer)
    newcomer.load(landing.tree, adopt=True)

    torch.testing.assert_close(tensors_of(newcomer), tensors_of(leader), rtol=0, atol=0)
    assert came_from[Link(sources[1]).place] >= len(landing.missing) // 4


@pytest.mark.parametrize("device", DEVICES)
def test_a_devices_checksums_notice_changes_that_cancel_in_a_plain_sum(device):
    values = torch.rand(64, dtype=torch.float64, device=device)
    nudged = values.clone()
    nudged.view(torch.int64)[:2] += torch.tensor([1, -1], device=device)
    versions = [values, values.clone(), nudged, -values, values.flip(0)]
    sums = pieces.weighted_sums([one.view(torch.uint8) for one in versions] + [values.view(torch.uint8)[1:]])
    assert sums[0] == sums[1]
    assert len(set(sums)) == len(sums) - 1


def test_a_caller_without_the_token_is_given_nothing(serve):
    link = Link(f"{'0' * wire.TOKEN_BYTES}@{Link(serve(state_of(0))).place}")
    with pytest.raises(CopyError):
        link.run(lambda: link.whole(wire.Request("outline", 1)), lambda: False, persist=False)


def test_a_copy_from_a_member_that_never_answers_ends_when_it_is_cancelled(serve):
    with pytest.raises(CopyError, match="cancelled"):
        copy([serve(state_of(0), copy=0)], state_of(1), cancelled=True)


def test_a_transfer_may_take_far_longer_than_its_timeout_while_it_moves(serve, monkeypatch):
    """The taker's clock gains most of the timeout with each piece."""
    now, next_length = [0.0], Link._next_length

    def slowly(link):
        now[0] += 0.9 * wire.STALL_S
        return next_length(link)

    monkeypatch.setattr("shoal.trainers.copying.fetching.time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(Link, "_next_length", slowly)
    copy([serve(state_of(0))], state_of(1))
    assert now[0] > 20 * wire.STALL_S


@pytest.mark.slow
def test_five_newcomers_join_at_once_and_one_whose_copy_stalls_costs_nobody_else(tmp_path, monkeypatch):
    def train(_job, block, _rank):
        if block == "b1.3":
            threading.current_thread().name = "cut off"
        return toy.script(48, 12, 1)()

    def read_into(link, space, read=Link._read_into):
        if threading.current_thread().name == "cut off":
            link._moved_at -= wire.STALL_S
            link._move(_nothing_comes, space, counts=True)
        read(link, space)

    monkeypatch.setattr(Link, "_read_into", read_into)
    with ThreadedJob(tmp_path, train, sync={}, workers={"min": 6}) as job:
        job.until_block(job.add(), "training")
        for _ in range(5):
            job.add()
        job.until(lambda _: len(job.of_kind("joined")) == 4)
        status = job.until(lambda status: any(block.ending for block in status.blocks))

    (lost,) = [block for block in status.blocks if block.state != "training"]
    assert lost.block == "b1.3"
    assert "it could not copy the job's state: nothing came from the worker at" in lost.reason


def _nothing_comes(_space):
    raise TimeoutError


WEIGHTS = 16 << 20
STATE_BYTES = 3 * 4 * WEIGHTS


def held_bytes(name):
    return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0]) << 10


def notes_its_peak(gate):
    """Writes down the most that it has held during any copy, beyond what it held before or after that."""
    model = nn.Linear(1, 1)
    model.ballast = nn.Parameter(torch.rand(WEIGHTS))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loop = Loop(model, optimizer, torch.ones(1000, 1), batch_size=4, epochs=1)
    obey = StateCopier.obey

    def measured(copier, order):
        before = held_bytes("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")
        yield from obey(copier, order)
        # A taker comes to hold moments that it lacked. All that a giver adds is extra.
        after = before if isinstance(order, m.GiveSlice | m.GiveState) else held_bytes("VmRSS")
        with Path("peaks").open("a") as file:
            print(type(order).__name__, held_bytes("VmHWM") - max(before, after), after - before, file=file)

    with patch.object(StateCopier, "obey", measured):
        for _ in loop.epochs():
            for batch in loop.batches():
                gate.wait(loop)
                loop.step(model(batch).mean() + model.ballast[0])


@pytest.mark.slow
@pytest.mark.parametrize("follows", [False, True])
def test_a_join_costs_no_worker_half_a_copy_of_the_state_in_host_memory(tmp_path, monkeypatch, follows):
    monkeypatch.setattr(following, "SMALL_BYTES", WEIGHTS * (1 if follows else 8))
    gate = Gate(8)
    with ForkedJob(tmp_path, notes_its_peak, gate, sync={"local_steps": 2, "block_rounds": 1}) as job:
        job.join(1)
        job.until(lambda _: gate.reached)
        job.until_block(newcomer := job.add(2), "ready")
        gate.move_to(56)
        job.until_block(newcomer, "training")

    lines = [line.split() for file in tmp_path.glob("*/*/peaks") for line in file.read_text().splitlines()]
    assert [kind for kind, _, _ in lines].count("TakeState") == 2
    assert any(kind == "GiveSlice" for kind, _, _ in lines) == follows
    assert max(int(extra) for _, extra, _ in lines) < 0.4 * STATE_BYTES
    assert max(int(gained) for _, _, gained in lines) < (2 / 3 + 0.2) * STATE_BYTES


def test_all_copies_share_one_stream_that_no_collective_has_and_stay_on_their_own_gpu(monkeypatch):
    calls = []

    def stream(device, priority=0):
        calls.append(f"new stream of priority {priority}")
        return SimpleNamespace(device=device)

    cuda = SimpleNamespace(Stream=stream, set_device=calls.append, stream=lambda _: calls.append("entered"))
    monkeypatch.setattr(pieces, "cuda", cuda)
    monkeypatch.setattr(pieces, "_copying_stream", cache(pieces._copying_stream.__wrapped__))
    for _ in range(2):
        pieces.own_stream(gpu := torch.device("cuda", 3))
    assert calls == ["new stream of priority -1", gpu, "entered", gpu, "entered"]
