"""The sweep of unused uploads, and its races with a submit and with the same folder sent again."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from sqlalchemy import text, update

from shoal.errors import NotFound, Unavailable
from shoal.service.artifacts import uploads
from shoal.service.db import tables
from shoal.service.jobs import jobs, submission
from shoal.service.searches import searches
from shoal.storage.stores import upload_key
from tests.support.cluster import ADMIN, submit
from tests.support.leftovers import clean_up, contents, delete, upload
from tests.support.people import add_tenants
from tests.support.processes import wait_until
from tests.support.searches import search_spec

DAY_S = 86400


def pass_a_day(service):
    row = tables.Upload
    with service.database.write() as session:
        session.execute(update(row).values(unused_since=row.unused_since - DAY_S))


def is_stored(service, digest):
    return service.storage.version(upload_key(digest)) is not None


def once_before(owner, name, action):
    """Runs `action` just before the first call of a function."""
    original, actions = getattr(owner, name), [action]

    def call(*arguments):
        if actions:
            actions.pop()()
        return original(*arguments)

    return mock.patch.object(owner, name, call)


def test_an_upload_goes_once_nothing_has_used_it_for_the_grace_period(service):
    unused, again, of_job, of_search = (upload(service, bytes([number])) for number in range(4))
    job = jobs.cancel(service, ADMIN, submit(service, code=of_job)).id
    searches.submit(service, ADMIN, search_spec({"code": of_search}))
    pass_a_day(service)
    upload(service, bytes([1]))
    clean_up(service, DAY_S)
    assert [is_stored(service, one) for one in (unused, again, of_job, of_search)] == [
        False,
        True,
        True,
        True,
    ]
    with pytest.raises(NotFound, match="send the folder again"):
        submit(service, code=unused)

    delete(service, job)
    clean_up(service, DAY_S)
    assert is_stored(service, of_job)
    pass_a_day(service)
    clean_up(service, DAY_S)
    assert contents(service)["files"] == [upload_key(of_search)]


def test_a_digest_in_a_name_or_label_neither_keeps_an_upload_nor_lets_it_go(service):
    mentioned, used, of_first_release = (upload(service, bytes([number])) for number in range(3))
    with service.database.write() as session:
        session.execute(update(tables.Upload).filter_by(digest=of_first_release).values(unused_since=None))
    submit(service, code=used)
    submit(service, name=mentioned, labels={"code": mentioned, "other": used})
    delete(service, jobs.cancel(service, ADMIN, submit(service, labels={"code": of_first_release})).id)
    clean_up(service)
    assert [is_stored(service, one) for one in (mentioned, used, of_first_release)] == [False, True, True]


def test_the_file_stays_while_another_tenant_has_the_same_upload(service):
    add_tenants(service, "speech")
    digest = upload(service, b"code")
    submit(service, tenant="speech", code=upload(service, b"code", "speech"))
    clean_up(service)
    assert (contents(service)["uploads"], is_stored(service, digest)) == (1, True)


@pytest.mark.parametrize("tenant", ["default", "speech"])
def test_a_folder_that_is_sent_while_its_file_is_being_deleted_must_be_sent_again(service, tenant):
    add_tenants(service, "speech")
    digest = upload(service, b"code")

    def send():
        with pytest.raises(Unavailable, match="Send it again"):
            upload(service, b"code", tenant)
        with pytest.raises(NotFound):
            submit(service, tenant=tenant, code=digest)

    with once_before(service.storage, "delete_file", send):
        uploads.sweep(service, 0)
    assert not is_stored(service, digest)
    submit(service, tenant=tenant, code=upload(service, b"code", tenant))
    clean_up(service)
    assert is_stored(service, digest)


@pytest.mark.parametrize("rescue", ["submit", "upload"])
def test_an_upload_that_is_wanted_after_the_sweep_has_found_it_unused_stays(service, rescue):
    digest = upload(service, b"code")
    pass_a_day(service)
    rescues = {"submit": lambda: submit(service, code=digest), "upload": lambda: upload(service, b"code")}
    with once_before(service.lease, "write", rescues[rescue]):
        assert uploads.sweep(service, DAY_S)
    assert is_stored(service, digest)


@pytest.mark.slow
@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_the_sweep_waits_for_a_submit_that_has_not_committed(service):
    digest = upload(service, b"code")

    def is_blocked():
        with service.database.read() as session:
            return session.scalar(text("SELECT count(*) FROM pg_locks WHERE NOT granted"))

    def sweep():
        sweeping = pool.submit(uploads.sweep, service, 0)
        wait_until(lambda: is_blocked() or sweeping.done())

    with ThreadPoolExecutor() as pool, once_before(submission, "_enqueue", sweep):
        submit(service, code=digest)
    assert is_stored(service, digest)


def test_a_file_that_was_stored_just_before_a_crash_is_swept(service):
    put = service.storage.put

    def put_and_crash(*arguments):
        put(*arguments)
        raise SystemExit

    with mock.patch.object(service.storage, "put", put_and_crash), pytest.raises(SystemExit):
        upload(service, b"code")
    clean_up(service)
    assert (contents(service)["uploads"], contents(service)["files"]) == (0, [])


def test_an_unused_upload_that_the_first_release_stored_is_kept(service):
    digest = upload(service, b"code")
    with service.database.write() as session:
        session.execute(text("DELETE FROM uploads"))
        row = "INSERT INTO uploads (digest, tenant, size_bytes, created_at) VALUES (:digest, 'default', 1, 0)"
        session.execute(text(row), {"digest": digest})
    assert not uploads.sweep(service, grace_s=0)
    assert is_stored(service, digest)
