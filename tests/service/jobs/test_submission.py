"""Submits that share a transaction."""

import threading
from unittest import mock

import pytest

from shoal.access_wire import Role
from shoal.errors import Conflict, Forbidden, Invalid, NotFound, TooMany
from shoal.service.db import tables
from shoal.service.db.batching import Batcher
from shoal.service.identity import audit
from shoal.service.identity.auth import Caller, sha256
from shoal.service.jobs import jobs, submission
from shoal.spec import JobSpec
from tests.support.cluster import ADMIN, events
from tests.support.processes import wait_until


def request(key=None, caller=ADMIN, **fields):
    return submission.JobRequest(caller, JobSpec(**{"command": "true"} | fields), key)


def test_each_request_of_a_batch_is_judged_as_if_it_came_alone(service):
    service.limits.max_queued_jobs = 2
    first, *refused, again, second, third = submission.accept(
        service,
        [
            request("key"),
            request("key", command="other"),
            request("key", Caller("viewer", {"default": Role.VIEWER})),
            request("key", Caller("stranger", {"other": Role.ADMIN})),
            request(workers={"min": 100}),
            request("key"),
            request(caller=Caller("member", {"default": Role.MEMBER})),
            request(),
        ],
    )
    assert [type(one) for one in (*refused, third)] == [Conflict, Forbidden, NotFound, Invalid, TooMany]
    assert again is first
    assert [job.id for job in jobs.list_jobs(service, ADMIN).items] == [second.id, first.id]
    assert [event.message for event in events(service, second.id)] == ["Submitted by member."]
    entries = audit.list_entries(service, ADMIN, action="job.submit").items
    assert [(entry.actor, entry.target) for entry in entries] == [("member", second.id), ("admin", first.id)]


def test_a_request_that_breaks_the_transaction_fails_alone(service):
    nameless = request(caller=Caller(None))
    before, broken, after = submission.accept(service, [request(), nameless, request()])
    assert not isinstance(broken, tables.Job)
    assert [job.id for job in jobs.list_jobs(service, ADMIN).items] == [after.id, before.id]


def test_a_retry_that_another_replica_took_meanwhile_gives_that_job(service):
    (job,) = submission.accept(service, [request("key")])
    found = [{}, {}, {("default", "key"): (job.id, job.request_sha256)}]
    with mock.patch.object(submission, "_earlier_jobs", side_effect=found):
        assert [one.id for one in submission.accept(service, [request("key")])] == [job.id]


def test_what_arrives_during_a_batch_makes_up_the_next():
    batcher, batches, go_on = Batcher("test"), [], threading.Event()

    def work(items):
        batches.append(items)
        go_on.wait()
        return [10 // item if item else ZeroDivisionError() for item in items]

    first = batcher.add(1, work)
    wait_until(lambda: batches)
    two, zero, given_up, five = (batcher.add(item, work) for item in (2, 0, 7, 5))
    given_up.cancel()
    go_on.set()
    assert (first.result(), two.result(), five.result()) == (10, 5, 2)
    assert batches == [[1], [2, 0, 5]]
    with pytest.raises(ZeroDivisionError):
        zero.result()


def test_balance_is_left_out_until_it_is_chosen_and_a_choice_is_kept(service):
    for sync, stored in [({}, "left out"), ({"balance": True}, True), ({"balance": False}, False)]:
        (job,) = submission.accept(service, [request(sync=sync)])
        read_back = jobs.get(service, ADMIN, job.id).model_dump(mode="json")["spec"]["sync"]
        assert read_back.get("balance", "left out") == stored


def test_a_key_stored_while_balance_was_on_by_default_still_matches():
    stored = sha256('{"command": "true", "sync": {"local_steps": 4}}')
    assert submission.request_digest(request(sync={"local_steps": 4, "balance": True}).spec) == stored
