"""Tokens, users, the audit trail and the tenants file. Who may call which route is in test_permissions.py."""

import io
import time

import pytest
from sqlalchemy import event, select

from shoal.access_wire import Role, TenantsFile, UserPatch
from shoal.errors import Conflict, Forbidden, Invalid, NotFound, Unauthorized
from shoal.service.artifacts import uploads
from shoal.service.db import tables
from shoal.service.identity import audit, members, sign_ins, tokens, users
from shoal.service.identity.auth import authenticate, install_admin_token
from shoal.service.jobs import jobs
from shoal.service.searches import searches
from shoal.service.tenants import tenants
from shoal.spec import JobSpec
from shoal.wire import Quota
from tests.support.cluster import ADMIN, submit
from tests.support.people import add_tenants, add_user, issue
from tests.support.searches import search_spec

pytestmark = pytest.mark.slow


def caller(service, name, **roles):
    return authenticate(service, add_user(service, name, **roles).secret)


def apply(service, *entries, **options):
    applied = tenants.apply(service, ADMIN, TenantsFile(tenants=entries), **options)
    return [(change.action, change.target) for change in applied.changes]


def roles_in(service, tenant):
    return {member.user: member.role for member in members.list_members(service, ADMIN, tenant).items}


def test_a_token_is_stored_hashed_and_checked_in_one_query_against_todays_roles(service):
    add_tenants(service, "vision")
    token = add_user(service, "lead", default="viewer", vision="admin")
    with service.database.read() as session:
        for table in (tables.Token, tables.AuditEntry):
            assert token.secret not in str(session.execute(select(table.__table__)).all())

    statements = []
    event.listen(service.database.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    assert authenticate(service, token.secret).roles == {"default": "viewer", "vision": "admin"}
    assert [text.split()[0] for text in statements if not text.startswith("BEGIN")] == ["SELECT"]

    members.remove(service, ADMIN, "vision", "lead")
    assert authenticate(service, token.secret).roles == {"default": "viewer"}
    users.patch(service, ADMIN, "lead", UserPatch(cluster_admin=True))
    assert authenticate(service, token.secret).is_cluster_admin


def test_a_removed_user_leaves_nothing_for_the_next_of_that_name(service):
    token = add_user(service, "lead", default="admin")
    cookie = sign_ins.sign_in(service, authenticate(service, token.secret))
    users.remove(service, ADMIN, "lead")
    assert caller(service, "lead").roles == {}
    with pytest.raises(Unauthorized):
        authenticate(service, token.secret)
    with pytest.raises(Unauthorized):
        sign_ins.authenticate(service, cookie)


def test_a_user_issues_tokens_for_nobody_else_and_none_that_outlasts_their_own(service, monkeypatch):
    first = add_user(service, "lead", default="admin")
    lead, other = authenticate(service, first.secret), add_user(service, "other", default="member")
    assert issue(service, lead, expires_in_s=None).expires_at == first.expires_at
    piped = issue(service, lead, tenant="default", role="admin", expires_in_s=None)
    assert piped.expires_at == first.expires_at
    tokens.revoke(service, lead, piped.id)
    assert issue(service, lead, expires_in_s=60).expires_at.timestamp() == pytest.approx(
        time.time() + 60, abs=30
    )
    with pytest.raises(Forbidden):
        issue(service, lead, user="other")
    with pytest.raises(NotFound):
        tokens.revoke(service, lead, other.id)
    assert [token.user for token in tokens.list_tokens(service, lead).items] == ["lead"] * 3

    monkeypatch.setattr(tokens, "MAX_TOKENS", 3)
    with pytest.raises(Invalid, match="lead has 3 tokens"):
        issue(service, lead)
    tokens.revoke(service, lead, first.id)
    issue(service, user="lead")


def test_there_is_always_a_way_in(service):
    for lock_out in (
        lambda: users.remove(service, ADMIN, "admin"),
        lambda: users.patch(service, ADMIN, "admin", UserPatch(cluster_admin=False)),
        lambda: tokens.revoke(service, ADMIN, "admin"),
    ):
        with pytest.raises(Conflict):
            lock_out()


def test_an_issued_token_cannot_become_the_first_admins(service):
    secret = add_user(service, "lead").secret
    with pytest.raises(Invalid, match="was issued as token"), service.database.write() as session:
        install_admin_token(session, secret)


def test_a_spec_reaches_only_its_own_tenants_uploads_and_keys(service):
    add_tenants(service, "vision", "speech")
    code = uploads.store(service, ADMIN, io.BytesIO(b"archive"), "speech").digest
    jobs.submit(service, ADMIN, theirs := JobSpec(command="train", tenant="speech"), "key")
    member = caller(service, "member", vision="member", speech="viewer")

    with pytest.raises(NotFound, match="vision has no upload"):
        jobs.submit(service, member, JobSpec(command="train", code=code))
    with pytest.raises(NotFound, match="vision has no upload"):
        searches.submit(service, member, search_spec({"code": code}))
    with pytest.raises(NotFound, match="no tenant 'speech'"):
        jobs.submit(service, caller(service, "stranger"), theirs, "key")
    uploads.store(service, member, io.BytesIO(b"archive"))
    assert jobs.submit(service, member, JobSpec(command="train", code=code), "key").tenant == "vision"


def test_the_audit_trail_has_each_change_once_and_shows_a_tenants_admin_their_own(service):
    add_tenants(service, "vision")
    lead = caller(service, "lead", vision="admin", default="member")
    job_id = submit(service, tenant="vision")
    submit(service)
    for _ in range(2):
        jobs.cancel(service, lead, job_id)

    first = audit.list_entries(service, lead, limit=1)
    entries = first.items + audit.list_entries(service, lead, cursor=first.next).items
    assert [(entry.actor, entry.action, entry.target) for entry in entries] == [
        ("lead", "job.cancel", job_id),
        ("admin", "job.submit", job_id),
        ("admin", "member.set", "lead"),
        ("admin", "tenant.create", "vision"),
    ]
    assert entries[0].token == lead.token_id
    assert audit.list_entries(service, ADMIN, actor="lead").items == entries[:1]
    with pytest.raises(Forbidden):
        audit.list_entries(service, caller(service, "member", vision="member"))


def test_a_change_whose_entry_cannot_be_written_does_not_happen(service):
    job_id = submit(service)

    @event.listens_for(service.database.engine, "before_cursor_execute")
    def refuse_entries(connection, cursor, statement, *_):
        if statement.startswith("INSERT INTO audit_entries"):
            raise OSError("the disk is full")

    for change in (lambda: jobs.cancel(service, ADMIN, job_id), lambda: submit(service)):
        with pytest.raises(OSError, match="disk is full"):
            change()
    assert [job.state for job in jobs.list_jobs(service, ADMIN).items] == ["queued"]


def test_a_file_makes_its_tenants_what_it_says_and_a_second_time_changes_nothing(service):
    vision = {"name": "vision", "ceiling": {"gpus": 8}, "members": {"lead": "admin", "intern": "viewer"}}
    speech = {"name": "speech", "members": {"lead": "viewer"}}
    planned = apply(service, vision, speech, dry_run=True)
    assert [tenant.name for tenant in tenants.list_tenants(service, ADMIN).items] == ["default"]
    assert audit.list_entries(service, ADMIN).items == []
    assert apply(service, vision, speech) == planned != []
    assert apply(service, vision, speech) == []

    assert apply(service, {"name": "vision", "members": {"lead": "member"}}, {"name": "speech"}) == [
        ("tenant.update", "vision"),
        ("member.remove", "intern"),
        ("member.set", "lead"),
    ]
    assert tenants.get(service, ADMIN, "vision").ceiling == Quota()
    assert (roles_in(service, "vision"), roles_in(service, "speech")) == (
        {"lead": Role.MEMBER},
        {"lead": Role.VIEWER},
    )

    with pytest.raises(Invalid, match="vision's guarantee"):
        apply(service, speech | {"members": {}}, vision | {"guarantee": {"gpus": 9}})
    assert roles_in(service, "speech") == {"lead": Role.VIEWER}
