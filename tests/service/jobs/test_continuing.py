"""Which jobs can be continued, and what the new job is given before it starts."""

from unittest import mock

import pytest
from sqlalchemy import select

from shoal.errors import Conflict, Invalid, NotFound
from shoal.model_wire import NewModel
from shoal.protocol.progress import Verdicts
from shoal.service.artifacts import measuring, registry, storage_use
from shoal.service.db import tables
from shoal.service.history import history
from shoal.service.jobs import continuing, inheriting, jobs
from shoal.storage.checkpoints import STATE, CheckpointStore
from shoal.storage.output_folder.stored_files import StoredFiles
from tests.support.cluster import ADMIN, events, scale, settle
from tests.support.continuing import end, failed_job, go_on, inherit, save
from tests.support.leftovers import clean_up, delete
from tests.support.searches import start_search
from tests.support.served import start_job, store_output

only_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def copies(service, job_id):
    store = CheckpointStore(service.storage, job_id)
    return [store.manifest(name) for name in store.names()]


def points(service, job_id):
    found = history.metrics(service, ADMIN, job_id, rolled_back=True).items
    return [(point.samples, point.value) for point in found]


def test_a_job_waits_for_its_own_copies_which_a_restart_midway_does_not_double(service, monkeypatch):
    best = {"metric": "loss"}
    parent, coordinator = start_job(service, checkpoints={"keep": 3, "best": best}, workers={"max": 2})
    scale(service, parent, min=2)
    coordinator.report(150, loss=9)
    coordinator.tell("restored", 0)
    settle(service)
    for samples in (100, 200, 300, 400):
        coordinator.report(samples, loss=samples)
        save(service, parent, samples, metrics={"loss": samples})
    coordinator.report(450, loss=450)
    store_output(service, parent, "log.txt", b"so far")
    end(service, parent)

    child = go_on(service, parent)
    waiting = settle(service, child)
    assert (waiting.state, waiting.reason) == ("queued", f"Copying the state of job {parent}.")
    monkeypatch.setattr(inheriting, "_POINTS", 2)
    monkeypatch.setattr(inheriting, "_TURN_S", 0)
    while not points(service, child):
        assert service.inheritances.advance()
    assert settle(service, child).attempts == 0
    service.inheritances = inheriting.Inheritances(service)

    assert inherit(service, child).state == "running"
    assert points(service, child) == [(100, 100), (200, 200), (300, 300), (400, 400)]
    assert [one.progress.samples for one in copies(service, child)] == [400, 300, 100]
    assert service.storage.sizes(f"jobs/{child}/output") == {"log.txt": 6}
    settings = service.runtime.coordinator(child).settings
    assert (settings.newest_checkpoint, settings.best_value, settings.ran_s) == ("00000-000003", 100, 0)
    work = next(one for one in service.runtime.work.values() if one.job_id == child)
    assert (work.first_job, work.first_workers) == (parent, 1)
    with service.database.read() as session:
        assert session.scalar(select(tables.Job.metric_points).filter_by(id=child)) == 4


def test_a_key_gives_one_job_and_no_key_another(service):
    parent, other = failed_job(service), failed_job(service)
    first = go_on(service, parent, key="a")
    assert first == go_on(service, parent, key="a") != go_on(service, parent)
    with pytest.raises(Conflict, match="idempotency key"):
        go_on(service, other, key="a")


@only_sqlite
def test_a_job_that_is_cancelled_midway_leaves_no_files_and_is_not_continued_itself(service, monkeypatch):
    parent = failed_job(service)
    child = go_on(service, parent)
    monkeypatch.setattr(inheriting, "_TURN_S", 0)
    service.inheritances.advance()
    assert service.storage.sizes(f"jobs/{child}")
    jobs.cancel(service, ADMIN, child)
    inherit(service)
    assert service.storage.sizes(f"jobs/{child}") == {}
    with pytest.raises(Conflict, match=f"before it had the state of job {parent}"):
        go_on(service, child)


@only_sqlite
def test_storage_that_fails_for_one_job_is_named_and_retried(service, monkeypatch):
    child = go_on(service, failed_job(service))
    monkeypatch.setattr(inheriting, "_RETRY_S", 0)
    with mock.patch.object(service.storage, "put", side_effect=OSError("disk full")):
        assert inherit(service, child).reason.endswith("That will be retried: disk full")
    assert inherit(service, child).state == "running"


@only_sqlite
def test_a_checkpoint_that_lacks_a_file_is_passed_over_and_the_last_fails_the_job(service):
    parent, _ = start_job(service)
    older, newer = save(service, parent, 100), save(service, parent, 200)
    end(service, parent)
    store = CheckpointStore(service.storage, parent)
    service.storage.delete_file(store.key(newer, STATE))
    child = inherit(service, go_on(service, parent))
    assert child.samples == 100
    assert newer in events(service, child.id, "warning")[0].message
    service.storage.delete_file(store.key(older, STATE))
    child = inherit(service, go_on(service, parent))
    assert (child.state, child.attempts) == ("failed", 0)
    assert "no checkpoint that can be read" in child.reason


@only_sqlite
@pytest.mark.parametrize(
    ("error", "settings", "expected"),
    [
        (None, {}, Verdicts(best_score=-1)),
        ("after its loop", {}, Verdicts("no better", best_score=-1, stale=2)),
        ("after its loop", {"stop.patience": 5}, Verdicts(best_score=-1)),
        (None, {"stop.metric": "other"}, Verdicts()),
    ],
)
def test_a_stop_is_forgotten_unless_the_job_failed_after_it_under_the_same_rule(
    service, error, settings, expected
):
    parent, _ = start_job(service, stop={"metric": "loss", "patience": 2})
    save(service, parent, 100, verdicts=Verdicts("no better", best_score=-1, stale=2))
    end(service, parent, error)
    child = inherit(service, go_on(service, parent, settings))
    assert copies(service, child.id)[0].verdicts == expected


@only_sqlite
def test_a_checkpoint_from_after_the_loop_still_names_the_one_before(service):
    parent, _ = start_job(service)
    save(service, parent, 200, resume_from=save(service, parent, 100))
    end(service, parent, None)
    child = inherit(service, go_on(service, parent))
    after, before = copies(service, child.id)
    assert (after.resume_from, child.samples) == (before.name, 100)


@only_sqlite
def test_a_job_that_ended_before_its_first_checkpoint_starts_again_and_says_so(service):
    first, _ = start_job(service)
    save(service, first, 100)
    end(service, first, None)
    parent, coordinator = start_job(service, start_from={"job": first})
    coordinator.progress(50)
    coordinator.report(50, loss=1)
    end(service, parent)
    with pytest.raises(Invalid, match="needs those weights"):
        go_on(service, parent, {"start_from": None})

    accepted = continuing.continue_job(service, ADMIN, parent, {})
    child = inherit(service, accepted.id)
    assert (child.state, child.samples, child.metrics, points(service, child.id)) == ("running", 0, {}, [])
    assert service.runtime.coordinator(child.id).settings.newest_checkpoint is None
    assert [event.message for event in events(service, child.id, "warning")] == accepted.warnings
    assert "ended at 50 samples, before its first checkpoint" in accepted.warnings[0]


@only_sqlite
def test_what_cannot_be_continued_is_refused_with_the_cause(service):
    running, coordinator = start_job(service)
    with pytest.raises(Conflict, match="in state running"):
        go_on(service, running)
    coordinator.progress(50)
    end(service, running, None)
    with pytest.raises(Conflict, match="finished, but could not save a checkpoint"):
        go_on(service, running)

    plain, _ = start_job(service, elastic=False)
    end(service, plain)
    with pytest.raises(Conflict, match="no checkpoint and no outputs"):
        go_on(service, plain, {"resumable": True})
    store_output(service, plain, "state", b"1")
    with pytest.raises(Conflict, match="set resumable=true"):
        go_on(service, plain)
    assert inherit(service, go_on(service, plain, {"resumable": True})).state == "running"

    parent = failed_job(service)
    search = {"metric": "loss", "trials": 2, "space": {"params.lr": [1, 2]}}
    refused = {"tenant": "other", "check": True, "start_from": {"job": parent}, "search": search}
    for field, value in (refused | {"federated": {"sites": ["a"]}, "epochs": 3}).items():
        with pytest.raises(Invalid, match=field):
            go_on(service, parent, {field: value})
    with pytest.raises(Invalid, match="at most 100 parts"):
        go_on(service, parent, {"params" + ".deep" * 3000: 1})


@only_sqlite
def test_the_jobs_that_the_parent_followed_are_dropped_and_its_inputs_and_weights_kept(service):
    first, _ = start_job(service)
    save(service, first, 100)
    store_output(service, first, "data", b"1")
    end(service, first, None)
    registry.register(service, ADMIN, NewModel(name="base", job=first))
    parent = failed_job(service, after=[first], inputs={"data": first}, start_from={"model": "base"})
    spec = jobs.get(service, ADMIN, go_on(service, parent)).spec
    assert (spec.after, list(spec.inputs), spec.start_from.model) == ([], ["data"], "default/base:1")

    with service.database.write() as session:
        session.scalars(select(tables.Model)).one().removed = True
    with pytest.raises(NotFound, match="set start_from=null"):
        go_on(service, parent)
    go_on(service, parent, {"start_from": None})


@only_sqlite
def test_a_trial_goes_on_as_a_job_of_its_own(service):
    start_search(service, {"command": "python train.py"})
    with service.database.read() as session:
        trial = session.scalars(select(tables.Trial.job_id).filter_by(number=1)).one()
    save(service, trial, 100)
    end(service, trial, None)
    child = inherit(service, go_on(service, trial))
    assert child.spec.params == jobs.get(service, ADMIN, trial).spec.params != {}
    with service.database.read() as session:
        assert child.id not in session.scalars(select(tables.Trial.job_id)).all()


def test_a_parent_can_be_deleted_only_once_its_child_has_its_copies(service):
    parent, _ = start_job(service)
    save(service, parent, 100)
    store_output(service, parent, "log.txt", b"so far")
    end(service, parent)
    child = go_on(service, parent)
    with pytest.raises(Conflict, match=f"is needed by job {child}"):
        delete(service, parent)

    while service.inheritances.advance():
        pass
    delete(service, parent)
    measuring.measure(service)
    (stored,) = storage_use.of_tenant(service, ADMIN, "default").items
    assert (stored.job, stored.output_bytes) == (child, len(b"so far"))
    assert [copy.progress.samples for copy in copies(service, child)] == [100]


@only_sqlite
def test_a_job_that_is_deleted_midway_with_its_parent_leaves_no_files(service):
    parent, _ = start_job(service)
    save(service, parent, 100)
    for name in ("first", "second"):
        store_output(service, parent, name, b"so far")
    end(service, parent)
    child = go_on(service, parent)

    put = StoredFiles.put

    def put_once_both_are_gone(files, name, content):
        jobs.cancel(service, ADMIN, child)
        for job_id in (child, parent):
            delete(service, job_id)
        clean_up(service)
        put(files, name, content)

    with mock.patch.object(StoredFiles, "put", put_once_both_are_gone):
        service.inheritances.advance()
    assert service.storage.sizes("jobs") == {}
