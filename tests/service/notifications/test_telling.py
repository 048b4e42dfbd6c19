"""What webhooks are told of, and how often."""

import time

import pytest
from sqlalchemy import event, select, text

from shoal.search_wire import SearchPatch
from shoal.service.coordinator.control import Event, HardwareFault
from shoal.service.coordinator.supervision import GpuUse, Used
from shoal.service.db import job_state, tables
from shoal.service.jobs import jobs
from shoal.service.notifications import pruning, webhooks
from shoal.service.notifications.waits import tell_of_long_waits
from shoal.service.searches import searches
from shoal.service.tenants import tenant_secrets
from shoal.storage.checkpoints import STATE, CheckpointStore
from shoal.wire import JobState
from tests.support.cluster import ADMIN, events, settle, skip_ahead, submit
from tests.support.continuing import end, go_on, inherit, save
from tests.support.people import add_tenants
from tests.support.plain_script import Script
from tests.support.searches import coordinator, finish, look, start_search
from tests.support.served import start_job
from tests.support.webhooks import NOWHERE, add_webhook, deliveries, send

HOUR_S = 3600
on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@pytest.fixture(autouse=True)
def webhook(service):
    return add_webhook(service, NOWHERE)


def told(service, webhook="hook"):
    return [(one.kind, one.job or one.search) for one in deliveries(service, webhook)]


def happen(service, scripted, kind, samples=0, after_s=0):
    scripted.spool.add(Event(time.time() + after_s, kind, kind, samples))
    settle(service)


def check_waits(service, after_s):
    skip_ahead(service, after_s)
    settle(service)
    tell_of_long_waits(service, service.reconciler.clock())


def test_each_end_goes_to_the_tenants_webhooks_that_have_chosen_it(service):
    add_tenants(service, "other")
    add_webhook(service, NOWHERE, "failures", kinds=["failed"])
    add_webhook(service, NOWHERE, tenant="other")
    good, scripted = start_job(service)
    scripted.finish()
    bad, scripted = start_job(service, retries=1)
    scripted.finish("KeyError")
    settle(service)
    assert told(service) == [("succeeded", good)]
    service.runtime.coordinator(bad).finish("KeyError")
    settle(service)
    jobs.cancel(service, ADMIN, queued := submit(service))
    settle(service)
    assert told(service) == [("succeeded", good), ("failed", bad), ("cancelled", queued)]
    assert told(service, "failures") == [("failed", bad)]
    assert deliveries(service, tenant="other") == []


@on_sqlite
def test_a_time_limit_is_told_of_once_and_so_is_each_job_that_fails_with_it(service):
    parent, scripted = start_job(service, time_limit_s=100)
    child = submit(service, after=[parent])
    grandchild = submit(service, after=[parent, child])
    scripted.ran_s = 100
    settle(service)
    jobs.cancel(service, ADMIN, parent)
    settle(service)
    assert told(service) == [("failed", parent), ("failed", child), ("failed", grandchild)]


@on_sqlite
def test_a_job_that_cannot_be_continued_or_is_cancelled_first_is_told_of_once(service):
    parent, _ = start_job(service)
    checkpoint = save(service, parent, 100)
    end(service, parent)
    service.storage.delete_file(CheckpointStore(service.storage, parent).key(checkpoint, STATE))
    jobs.cancel(service, ADMIN, cancelled := go_on(service, parent))
    failed = inherit(service, go_on(service, parent)).id
    assert told(service)[1:] == [("cancelled", cancelled), ("failed", failed)]


@on_sqlite
def test_a_search_that_is_extended_is_told_of_at_each_end(service):
    search_id = start_search(service, trials=1)
    finish(service, search_id, 1, accuracy=0.5)
    searches.extend(service, ADMIN, search_id, SearchPatch(trials=2))
    finish(service, search_id, 2, accuracy=0.7)
    searches.extend(service, ADMIN, search_id, SearchPatch(trials=3))
    settle(service)
    for _ in range(2):
        searches.cancel(service, ADMIN, search_id)
        settle(service)
    assert told(service) == [("succeeded", search_id), ("succeeded", search_id), ("cancelled", search_id)]


@on_sqlite
def test_a_damaged_webhook_stops_no_job_and_no_other_webhook_and_can_be_removed(service, receiver):
    add_webhook(service, receiver.url, "sound")
    with service.database.write() as session:
        session.execute(text("UPDATE webhooks SET kinds = '[ failed', sealed_url = '' WHERE name = 'hook'"))
    job_id, scripted = start_job(service, retries=0)
    scripted.finish("KeyError")
    assert settle(service, job_id).state == "failed"
    tell_of_long_waits(service, time.time())
    pruning.prune(service, time.time())
    send(service)
    assert [one.json["job"] for one in receiver.received] == [job_id]
    webhooks.remove(service, ADMIN, "default", "hook")


@on_sqlite
@pytest.mark.parametrize("source", ["stack", "error", "fault"])
def test_a_jobs_secrets_are_masked_in_what_its_workers_tell_the_coordinator(service, receiver, source):
    webhooks.remove(service, ADMIN, "default", "hook")
    add_webhook(service, receiver.url)
    tenant_secrets.put(service, ADMIN, "default", "KEY", "hunter2-of-the-deep")
    said = "login('hunter2-of-the-deep')"
    job_id, scripted = start_job(service, secrets=["KEY"], retries=0)
    if source == "stack":
        scripted.spool.add(Event(time.time(), "hang", said, 0))
    elif source == "error":
        scripted.finish(said)
    while source == "fault" and not settle(service, job_id).state.final:
        for name in scripted.blocks:
            scripted.end(name, "lost", said)
            scripted.change(name, fault=HardwareFault(0, said, said))
        skip_ahead(service, 60)
    settle(service)
    send(service)
    [sent] = receiver.received
    assert "login('[secret]')" in sent.json["reason"]
    assert "hunter2" not in f"{sent.body} {events(service, job_id)} {settle(service, job_id)}"


@on_sqlite
def test_the_event_that_a_coordinator_makes_of_an_idle_gpu_is_sent(service, receiver):
    webhooks.remove(service, ADMIN, "default", "hook")
    add_webhook(service, receiver.url, kinds=["idle_gpus"])
    script = Script()
    script.say(Used(HOUR_S, 1, 1, [GpuUse(0, 0)]))
    [idle] = script.status().records.events
    job_id, scripted = start_job(service)
    scripted.spool.add(idle)
    settle(service)
    send(service)
    assert [(one.json["job"], one.json["reason"]) for one in receiver.received] == [(job_id, idle.message)]


def test_an_end_that_is_rolled_back_is_not_told_of(service):
    submit(service)
    with service.database.write() as session:
        job_state.set_state(session, session.scalar(select(tables.Job)), JobState.FAILED, "", time.time())
        assert session.scalar(select(tables.Notification))
        session.rollback()
    assert told(service) == []


@on_sqlite
def test_a_tenant_without_webhooks_pays_one_query_for_a_jobs_whole_life(service):
    add_tenants(service, "other")
    statements = []
    event.listen(service.database.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    _, scripted = start_job(service, tenant="other")
    happen(service, scripted, "checkpoint")
    scripted.finish()
    settle(service)
    assert sum("webhooks" in one or "notifications" in one for one in statements) == 1


def test_a_search_is_told_of_and_its_trials_ends_are_not(service):
    search_id = start_search(service)
    finish(service, search_id, 1, "KeyError")
    finish(service, search_id, 2, accuracy=0.5)
    finish(service, search_id, 3, accuracy=0.7)
    assert look(service, search_id).state == "succeeded"
    assert told(service) == [("succeeded", search_id)]


@on_sqlite
def test_a_search_that_ends_with_its_parent_is_told_of(service):
    parent, scripted = start_job(service, retries=0)
    search_id = start_search(service, {"after": [parent]})
    scripted.finish("KeyError")
    settle(service)
    assert told(service) == [("failed", parent), ("failed", search_id)]


def test_a_loops_hang_is_one_episode_until_training_has_moved_on(service):
    job_id, scripted = start_job(service)
    scripted.progress(100)
    for after_s in (0, 0, 500):
        happen(service, scripted, "hang", 100, after_s)
    assert told(service) == [("hang", job_id)]
    happen(service, scripted, "hang", 200, 1000)
    happen(service, scripted, "idle_gpus", 200, 1000)
    assert told(service) == [("hang", job_id), ("hang", job_id), ("idle_gpus", job_id)]


def test_a_hang_before_the_loop_is_a_new_episode_once_the_job_has_trained(service):
    job_id, scripted = start_job(service)
    happen(service, scripted, "hang")
    scripted.progress(100)
    happen(service, scripted, "checkpoint", 100)
    for after_s in (1000, 2000):
        happen(service, scripted, "hang", 0, after_s)
    assert told(service) == [("hang", job_id)] * 2


@on_sqlite
def test_each_silence_of_a_plain_script_is_an_episode(service):
    job_id, scripted = start_job(service, elastic=False)
    for after_s in (0, 1, 700):
        happen(service, scripted, "hang", after_s=after_s)
    assert told(service) == [("hang", job_id)] * 2


def test_the_hangs_of_a_searchs_trials_are_one_episode_until_a_day_has_none(service):
    search_id = start_search(service)
    for number in (1, 2, 3):
        happen(service, coordinator(service, search_id, number), "hang", after_s=number * HOUR_S)
    [first] = deliveries(service)
    assert (first.job, first.search) == (look(service, search_id).trials[0].id, search_id)
    happen(service, coordinator(service, search_id, 2), "hang", after_s=28 * HOUR_S)
    assert len(told(service)) == 2


def test_each_webhook_is_told_once_of_a_wait_that_is_long_by_its_own_measure(service):
    add_webhook(service, NOWHERE, "patient", long_wait_s=3 * HOUR_S)
    add_webhook(service, NOWHERE, "failures", kinds=["failed"])
    running, _ = start_job(service, workers=4)
    waiting = submit(service)
    submit(service, after=[running])
    jobs.pause(service, ADMIN, submit(service))
    check_waits(service, 0.9 * HOUR_S)
    assert told(service) == []
    for _ in range(2):
        check_waits(service, 0.2 * HOUR_S)
        assert (told(service), told(service, "patient")) == ([("long_wait", waiting)], [])
    check_waits(service, 2 * HOUR_S)
    assert told(service) == told(service, "patient") == [("long_wait", waiting)]
    assert told(service, "failures") == []


def test_a_job_that_loses_its_workers_begins_a_new_wait(service):
    service.runtime.slow = True
    job_id = submit(service)
    settle(service)
    tell_of_long_waits(service, time.time() + 1.1 * HOUR_S)
    assert (settle(service, job_id).state, len(told(service))) == ("starting", 1)
    service.runtime.slow = False
    settle(service)
    check_waits(service, 5 * HOUR_S)
    service.runtime.nodes.clear()
    check_waits(service, 1)
    check_waits(service, 0.9 * HOUR_S)
    assert len(told(service)) == 1
    check_waits(service, 0.2 * HOUR_S)
    assert told(service) == [("long_wait", job_id)] * 2


@on_sqlite
def test_a_wait_begins_once_the_parents_have_succeeded(service):
    parent, scripted = start_job(service)
    child = submit(service, after=[parent], workers=4)
    start_job(service)
    check_waits(service, 5 * HOUR_S)
    scripted.finish()
    settle(service)
    check_waits(service, 0.9 * HOUR_S)
    assert told(service) == [("succeeded", parent)]
    check_waits(service, 0.2 * HOUR_S)
    assert told(service)[1:] == [("long_wait", child)]


def test_a_search_waits_as_a_whole_while_none_of_its_trials_runs(service):
    _, blocker = start_job(service, workers=4)
    search_id = start_search(service)
    check_waits(service, 1.1 * HOUR_S)
    blocker.finish()
    settle(service)
    check_waits(service, 5 * HOUR_S)
    assert searches.get(service, ADMIN, search_id).state == "running"
    service.runtime.nodes.clear()
    check_waits(service, 1)
    check_waits(service, 0.9 * HOUR_S)
    assert [one for one in told(service) if one[0] == "long_wait"] == [("long_wait", search_id)]
    check_waits(service, 0.2 * HOUR_S)
    assert [one for one in told(service) if one[0] == "long_wait"] == [("long_wait", search_id)] * 2
