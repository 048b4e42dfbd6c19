"""Whose fault it was, when a block is presumed dead, and what reaches the control plane."""

import math
import socket

import pytest

from shoal.protocol import messages as m
from shoal.protocol.progress import Budget
from shoal.service.coordinator import supervision as s
from shoal.service.coordinator.attempt import TICK_S, Attempt
from shoal.service.coordinator.block import WorkerHandle
from shoal.service.coordinator.boundary.saving import young_daly_s
from shoal.service.coordinator.control import AttemptSettings, DesiredState, Poll, poll
from shoal.spec import JobSpec
from tests.support.polling import Poller


class Bench:
    """One block of two commands that have no loop."""

    def __init__(self):
        self.now, self.orders = 0.0, []
        settings = AttemptSettings(job_id="j", attempt=1, secret="", spec=JobSpec(command="x"), storage="")
        self.attempt = Attempt(settings, lambda: self.now, print, print)
        for rank in (0, 1):
            self.attempt.supervisor_called(
                s.Supervising("", "b", rank, 2, 10 + rank), self.orders.append, list
            )

    def exit(self, rank, code, error=None):
        self.attempt.supervisor_said("b", rank, s.Exited(code, terminated=False))
        self.attempt.supervisor_said("b", rank, s.Closing(error))

    def wait(self, seconds, beating=()):
        for _ in range(round(seconds / TICK_S)):
            self.now += TICK_S
            for rank in beating:
                self.attempt.supervisor_said("b", rank, s.Heartbeat())
            self.attempt.tick()

    def status(self, acknowledged=0, **desired):
        return self.attempt.polled(Poll("", DesiredState(1, **desired), acknowledged))


@pytest.mark.parametrize(
    ("codes", "ending", "outcome"),
    [
        ((0, 0), "finished", "succeeded"),
        ((0, 1), "failed", "failed"),
        ((75, 1), "failed", "failed"),
        ((-11, 75), "failed", "failed"),
        ((1, -9), "lost", None),
        ((75, 75), "lost", None),
    ],
)
def test_only_the_scripts_own_errors_fail_a_job(codes, ending, outcome):
    bench = Bench()
    for rank, code in enumerate(codes):
        bench.exit(rank, code)
    status = bench.status()
    assert (status.blocks[0].ending, status.outcome) == (ending, outcome)


def test_the_first_error_is_the_one_shown():
    bench = Bench()
    bench.exit(1, 1, "the cause")
    bench.exit(0, 1, "a consequence")
    assert bench.status().error == "the cause\n\nBlock b: worker 1 exited with status 1"


def test_an_error_caused_by_a_dead_node_is_not_the_scripts():
    bench = Bench()
    bench.exit(0, 1, "connection reset")
    bench.wait(4)
    assert (bench.status().blocks[0].ending, bench.status().outcome) == ("lost", None)


def test_silence_loses_a_block_but_the_coordinators_own_stall_does_not():
    bench = Bench()
    bench.now += 60
    bench.wait(3)
    assert bench.status().blocks[0].working
    bench.wait(1, beating=[0])
    assert "worker 1 was silent" in bench.status().blocks[0].reason


def test_a_command_without_a_loop_is_retired_by_sigterm():
    bench = Bench()
    assert bench.status(retire={"b": "paused"}).blocks[0].ending == "retired"
    assert [order.grace_s > 0 for order in bench.orders] == [True, True]


def test_records_are_repeated_until_acknowledged():
    bench = Bench()
    bench.attempt.supervisor_said("b", 0, s.Printed([str(number) for number in range(6000)]))
    first = bench.status().records
    assert first.more
    assert bench.status().records == first
    second = bench.status(first.through).records
    assert [int(line.text) for line in first.logs + second.logs] == list(range(6000))
    assert not second.more


def test_the_interval_minimises_the_time_lost():
    cost_s, between_failures_s = 20, 7200
    best = min(range(30, 1800), key=lambda every: cost_s / every + every / 2 / between_failures_s)
    assert math.isclose(young_daly_s(cost_s, uptime_s=3 * 7200 - 3600, failures=2), best, abs_tol=1)


def test_the_server_answers_only_to_its_secret(tmp_path):
    job = Poller(tmp_path)
    with pytest.raises(ConnectionError):
        poll(job.server.address, Poll("wrong", DesiredState(1), 0), timeout_s=60)
    with socket.create_connection(job.server.address.split(":")) as stray:
        stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert stray.recv(1) == b""
    assert job.status().blocks == []
    job.server.close()


@pytest.mark.parametrize(("has_loop", "ending"), [(False, "failed"), (True, "lost")])
def test_a_failed_install_costs_only_its_block_once_a_loop_runs_elsewhere(has_loop, ending):
    attempt = Bench().attempt
    if has_loop:
        attempt.worker_called(m.Hello("", "b", 0, 2, 10, Budget(8, 2, 8)), WorkerHandle(10, id, list))
    attempt.supervisor_called(s.Supervising("", "new", 0, 1, 12, installing=True), id, list)
    attempt.supervisor_said("new", 0, s.Exited(1, terminated=False))
    attempt.supervisor_said("new", 0, s.Closing(s.INSTALL_FAILED))
    assert attempt.polled(Poll("", DesiredState(1), 0)).blocks[1].ending == ending
