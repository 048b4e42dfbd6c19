"""What follows a deletion: all goes that nothing holds, wherever the server stops."""

import itertools
import shutil
import sqlite3
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from unittest import mock

import pytest
from sqlalchemy import event, select, update

from shoal.errors import NotFound
from shoal.model_wire import NewModel
from shoal.service.artifacts import files, model_files, output_copies, registry, retention
from shoal.service.db import tables
from shoal.service.deletion import purging
from shoal.service.jobs import jobs
from shoal.service.notifications import pruning
from shoal.service.tenants import usage
from shoal.storage.stores import Storage
from tests.support.cluster import ADMIN, FakeCluster, settle, skip_ahead, submit
from tests.support.leftovers import (
    CHECKPOINT,
    cancelled_job_and_search,
    clean_up,
    contents,
    delete,
    fill,
    finished_job,
    upload,
)
from tests.support.processes import wait_until
from tests.support.s3 import s3  # noqa: F401
from tests.support.searches import finish, look, start_search
from tests.support.served import start_job, store_checkpoint, store_output
from tests.support.webhooks import Receiver, add_webhook, deliveries, send

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


class Crash(BaseException):
    """As with `kill -9`, no handler gets to tidy up."""


def register(service, job, name="net", **fields):
    return registry.register(service, ADMIN, NewModel(name=name, job=job, **fields))


def download(service, model, path="model.safetensors"):
    return b"".join(model_files.file(service, ADMIN, None, model, path).chunks)


def changes(before, after):
    return {name: after[name] for name in after if after[name] != before[name]}


def checkpoint_of(job):
    return [
        f"jobs/{job}/checkpoints/{CHECKPOINT}/model.safetensors",
        f"tenants/default/frozen/references/{job}/{CHECKPOINT}",
        "tenants/default/frozen/tensors/base",
    ]


@pytest.mark.slow
@on_sqlite
def test_after_100_jobs_are_deleted_only_usage_the_audit_trail_and_a_model_are_left(service):
    service.runtime.nodes = FakeCluster(nodes=2, slots=50).nodes
    settle(service)
    before = contents(service)
    codes = [upload(service, b"code %d" % number) for number in range(100)]
    ids = [submit(service, code=code, labels={"team": "vision"}) for code in codes]
    settle(service)
    for job in ids:
        service.runtime.coordinator(job).timing(0.1)
    with mock.patch("tests.support.served.settle"):  # One turn stores what all have reported.
        for job in ids:
            fill(service, job, weights=job.encode())
    skip_ahead(service, 5)
    for job in ids:
        service.runtime.coordinator(job).finish()
    settle(service)
    model = register(service, kept := ids[42])
    used = usage.of_tenant(service, ADMIN, "default"), usage.to_csv(service, ADMIN)
    assert len(used[0].items) == 100
    assert all(
        contents(service)[table] >= 100 for table in ("log_lines", "metric_points", "paces", "uploads")
    )

    for job in ids:
        delete(service, job)
    clean_up(service)
    of_model = dict.fromkeys(["models", "model_metrics", "jobs", "checkpoints", "uploads"], 1)
    of_model["files"] = [*checkpoint_of(kept), f"uploads/{codes[42]}.tar.gz"]
    assert changes(before, contents(service)) == of_model
    assert download(service, "net") == kept.encode()
    assert registry.list_models(service, ADMIN).items == [model.model_copy(update={"job_deleted": True})]

    registry.remove(service, ADMIN, None, "net:1")
    clean_up(service)
    assert changes(before, contents(service)) == {"models": 1, "model_metrics": 1}
    assert list(Path(service.storage.place).rglob("j??????????")) == [], "no empty folder is left either"
    assert (usage.of_tenant(service, ADMIN, "default"), usage.to_csv(service, ADMIN)) == used
    assert register(service, finished_job(service)).version == 2


@pytest.mark.parametrize(
    ("database_url", "place"),
    [("sqlite", "folder"), pytest.param("postgresql", "s3", marks=pytest.mark.slow)],
    indirect=["database_url"],
)
def test_a_checkpoint_stays_until_its_last_holder_goes(service, place, request):
    if place == "s3":
        service.storage = Storage(request.getfixturevalue("s3").url())
    before, source = contents(service), finished_job(service)
    register(service, source)
    heir = finished_job(service, start_from={"job": source})
    search = start_search(service, {"start_from": {"job": source}}, trials=2)
    for number in (1, 2):
        finish(service, search, number, accuracy=0.5)
    assert look(service, search).state == "succeeded"
    delete(service, source)
    clean_up(service)
    late_heir = finished_job(service, start_from={"model": "net"})
    assert (source, CHECKPOINT) in [work.start_from for work in service.runtime.work.values()]
    register(service, heir, "tuned")

    registry.remove(service, ADMIN, None, "net:1")
    for holder in (search, late_heir, heir):
        clean_up(service)
        assert checkpoint_of(source)[0] in contents(service)["files"]
        delete(service, holder)
    clean_up(service)
    assert contents(service)["files"] == checkpoint_of(heir), (
        "a model does not hold what its job started from"
    )
    registry.remove(service, ADMIN, None, "tuned:1")
    clean_up(service)
    assert changes(before, contents(service)).keys() == {"models", "model_metrics"}


@on_sqlite
def test_a_job_that_stays_cleans_up_the_checkpoint_that_a_deleted_job_held(service):
    source, _ = start_job(service, checkpoints={"keep": 1})
    fill(service, source)
    heir = finished_job(service, start_from={"job": source})
    store_checkpoint(service, source, "00001-000002", b"later")
    clean_up(service)
    assert len(files.checkpoints(service, ADMIN, source).items) == 2
    delete(service, heir)
    clean_up(service)
    assert [one.name for one in files.checkpoints(service, ADMIN, source).items] == ["00001-000002"]


def test_a_model_of_outputs_outlives_its_job_and_one_that_is_overtaken_leaves_nothing(service):
    job, make = finished_job(service), output_copies.OutputCopies.make
    register(service, job, output="samples")

    def delete_meanwhile(*arguments):
        delete(service, job)
        return make(*arguments)

    with mock.patch.object(output_copies.OutputCopies, "make", delete_meanwhile), pytest.raises(NotFound):
        register(service, job, "late", output=".")
    clean_up(service)
    assert (len(contents(service)["files"]), download(service, "net", "one.txt")) == (1, b"an output")
    registry.remove(service, ADMIN, None, "net:1")
    clean_up(service)
    assert (contents(service)["files"], contents(service)["jobs"]) == ([], 0)


@contextmanager
def crashing_at(service, step):
    """Stops the server just before its `step`th commit or deletion from storage."""
    steps = itertools.count()

    def count(*_):
        if next(steps) == step:
            raise Crash

    def counted(method):
        return lambda *arguments: count() or method(*arguments)

    write = service.lease.write

    @contextmanager
    def counted_write():
        with write() as session:
            yield session
            count()

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(service.lease, "write", counted_write))
        for name in ("delete", "delete_file"):
            stack.enter_context(
                mock.patch.object(service.storage, name, counted(getattr(service.storage, name)))
            )
        yield


def copy_database(source, target):
    with closing(sqlite3.connect(source)) as original, closing(sqlite3.connect(target)) as copy:
        original.backup(copy)


@pytest.mark.slow
@on_sqlite
def test_a_crash_at_any_step_loses_nothing_and_leaves_nothing(service, tmp_path, monkeypatch):
    monkeypatch.setattr(purging, "_ROWS", 8)
    source = finished_job(service)
    register(service, source)
    delete(service, source)
    clean_up(service)
    before = contents(service)

    # Its hold on the model's checkpoint must be released once, and so must not take the model's with it.
    delete(service, finished_job(service, start_from={"model": "net"}, code=upload(service, b"code")))
    database, storage = service.database.engine.url.database, service.storage.place
    copy_database(database, tmp_path / "marked.db")
    shutil.copytree(storage, tmp_path / "marked")
    for step in itertools.count():
        copy_database(tmp_path / "marked.db", database)
        shutil.copytree(tmp_path / "marked", storage, dirs_exist_ok=True)
        try:
            with crashing_at(service, step):
                clean_up(service)
            break
        except Crash:
            clean_up(service)
        finally:
            assert contents(service) == before, step
    assert step > 10
    assert download(service, "net") == b"weights"
    registry.remove(service, ADMIN, None, "net:1")
    clean_up(service)
    assert contents(service)["files"] == []


def test_no_transaction_deletes_more_than_a_batch(service, monkeypatch):
    monkeypatch.setattr(purging, "_ROWS", 4)
    delete(service, finished_job(service))
    deleted = [0]
    event.listen(service.database.engine, "commit", lambda _: deleted.append(0))

    @event.listens_for(service.database.engine, "after_cursor_execute")
    def count(_connection, cursor, statement, *_):
        deleted[-1] += cursor.rowcount if statement.startswith("DELETE") else 0

    clean_up(service)
    assert max(deleted) == 4 < sum(deleted) / 3


@on_sqlite
def test_a_job_whose_files_cannot_be_deleted_holds_up_no_other(service, monkeypatch):
    stuck, other, remove = finished_job(service), finished_job(service), service.storage.delete

    def refuse(prefix):
        if stuck in prefix:
            raise PermissionError(prefix)
        remove(prefix)

    for job in (stuck, other):
        delete(service, job)
    with mock.patch.object(service.storage, "delete", refuse):
        clean_up(service)
    assert contents(service)["jobs"] == 1
    with mock.patch("time.time", return_value=time.time() + retention.RETRY_S):
        purging.purge(service)
    assert (contents(service)["jobs"], contents(service)["files"]) == (0, [])


@on_sqlite
def test_the_files_of_a_cancelled_job_wait_until_its_blocks_have_gone(service):
    job, _ = start_job(service)
    with mock.patch.object(service.runtime, "stop_block"):
        jobs.cancel(service, ADMIN, job)
        assert settle(service, job).state == "cancelled"
        delete(service, job)
        clean_up(service)
        store_output(service, job, "last.txt", b"written on the way out")
    service.start()
    wait_until(lambda: contents(service)["jobs"] == 0)
    assert contents(service)["files"] == []


@on_sqlite
def test_outputs_stay_for_a_job_whose_submit_slipped_past_the_deletion(service):
    parent = finished_job(service)
    submit(service, inputs={"data": {"job": parent}})
    with service.database.write() as session:
        session.execute(update(tables.Job).filter_by(id=parent).values(deleted_at=1, clean_up_at=1))
    clean_up(service)
    assert f"jobs/{parent}/output/samples/one.txt" in contents(service)["files"]


def test_notifications_go_with_their_job_or_search_once_they_have_been_sent(service):
    with Receiver() as receiver:
        add_webhook(service, receiver.url)
        kept, sent = (cancelled_job_and_search(service, {"command": "train"}).values() for _ in range(2))
        send(service)
        pending = cancelled_job_and_search(service, {"command": "train"}).values()
        for row_id in (*sent, *pending):
            delete(service, row_id)
        clean_up(service)
        assert [one.job or one.search for one in deliveries(service)] == [*kept, *pending]
        pruning.prune(service, time.time())
        send(service)
        assert len(receiver.received) == 6
    pruning.prune(service, time.time())
    assert [one.job or one.search for one in deliveries(service)] == [*kept]


@on_sqlite
def test_usage_gets_the_owner_that_the_first_release_left_out(service):
    search = start_search(service, trials=1)
    skip_ahead(service, 5)
    finish(service, search, 1, accuracy=0.5)
    with service.database.write() as session:
        for table in (tables.Job, tables.Search, tables.Usage):
            session.execute(update(table).values(owner=None))
    delete(service, search)
    clean_up(service)
    assert [one.owner for one in usage.of_tenant(service, ADMIN, "default").items] == ["admin"]


@on_sqlite
def test_a_new_job_learns_from_the_last_run_that_is_not_deleted(service):
    for ran_s in (10, 1000):
        job, coordinator = start_job(service)
        coordinator.timing(ran_s / 100)
        fill(service, job)
        coordinator.ran_s = ran_s
        coordinator.finish()
        settle(service)
    register(service, job)  # The model keeps the deleted job's row.
    delete(service, job)
    clean_up(service)
    new = submit(service)
    with service.database.read() as session:
        assert session.scalar(select(tables.Job.earlier_run_s).filter_by(id=new)) == 10
        assert session.scalar(select(tables.StepTiming.step_s).filter_by(job_id=new)) == pytest.approx(0.1)


@pytest.mark.parametrize("table", [tables.Job, tables.Search])
def test_every_foreign_key_to_a_job_or_search_can_be_cleared(table):
    """A row that belongs to a job names it `job_id`, and the rows that belong to that row cascade."""
    columns = purging.references_to(table)
    owned = {column.table for column in columns if column.name == f"{table.kind()}_id"}
    assert tables.Trial.__table__ in owned
    assert [str(column) for column in columns if column.table not in owned and not column.nullable] == []
    keys = (key for other in tables.Base.metadata.tables.values() for key in other.foreign_keys)
    assert [str(key.parent) for key in keys if key.column.table in owned and not key.ondelete] == []
