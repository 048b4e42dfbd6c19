"""A removed group takes its role away, whatever tokens its holder has made."""

import time

import pytest
from sqlalchemy import select, update

from shoal.access_wire import NewUser, Role, TenantsFile, UserPatch
from shoal.errors import Forbidden, Unauthorized, Unavailable
from shoal.service.db import tables
from shoal.service.identity import audit, members, users
from shoal.service.identity.auth import authenticate
from shoal.service.identity.sso import accounts, rechecks
from shoal.service.identity.sso.provider import Provider
from shoal.service.tenants import tenants
from tests.support.cluster import ADMIN
from tests.support.oidc import recheck
from tests.support.people import add_user, issue

pytestmark = pytest.mark.slow

NAME = "one@example.org"


def logged_in(idp, service, *groups):
    """The secrets of a login, and of a personal token that was issued with it."""
    idp.set_person("one", *groups)
    login = idp.log_in(service, "one")
    return login, issue(service, authenticate(service, login)).secret


def refusal(service, secret):
    with pytest.raises(Unauthorized) as refused:
        authenticate(service, secret)
    return str(refused.value)


def latest_entry(service, action):
    entry = audit.list_entries(service, ADMIN, action=action).items[0]
    return entry.actor, entry.tenant, entry.target, entry.detail


def pass_the_max_age(service):
    with service.database.write() as session:
        earlier = tables.Account.valid_until - service.settings.oidc_max_age_s
        session.execute(update(tables.Account).values(valid_until=earlier))


def test_every_token_of_a_user_follows_their_groups(idp, service):
    secrets = logged_in(idp, service, "operators", "vision-leads")
    for groups, roles in [
        (["vision", "staff"], {"vision": "member", "default": "viewer"}),
        (["operators"], None),
    ]:
        idp.set_person("one", *groups)
        recheck(service)
        assert [authenticate(service, secret).roles for secret in secrets] == [roles, roles]
    assert latest_entry(service, "member.remove") == ("single sign-on", "vision", NAME, "by groups")

    idp.set_person("one")
    rechecks.run(service, service.provider)
    assert authenticate(service, secrets[0]).is_cluster_admin  # The next check is not due yet.
    recheck(service)
    assert all("None of your groups" in refusal(service, secret) for secret in secrets)
    assert latest_entry(service, "user.update")[3] == "no longer a cluster admin, by groups"


def test_a_refused_sign_in_takes_the_last_role_away_too(idp, service):
    _, personal = logged_in(idp, service, "vision")
    idp.set_person("one", "chess")
    with pytest.raises(Forbidden, match="None of your groups"):
        idp.log_in(service, "one")
    assert "None of your groups" in refusal(service, personal)


def test_a_disabled_person_is_signed_out_and_keeps_only_what_was_given_by_hand(idp, service):
    login, personal = logged_in(idp, service, "vision")
    members.grant(service, ADMIN, "default", NAME, Role.VIEWER)
    idp.disable("one")
    recheck(service)
    assert authenticate(service, personal).roles == {"default": "viewer"}
    assert "expired. Sign in again" in refusal(service, login)
    assert latest_entry(service, "user.sign_out")[2] == NAME

    logged_in(idp, service, "vision")
    assert authenticate(service, personal).roles == {"default": "viewer", "vision": "member"}
    refusal(service, login)


def test_roles_outlast_an_outage_until_their_max_age_and_return_after_it(idp, service):
    login, personal = logged_in(idp, service, "vision")
    local = add_user(service, "local", vision="admin")
    idp.control(outage="error")
    with pytest.raises(Unavailable, match="groups cannot be checked"):
        recheck(service)
    assert authenticate(service, login).roles == {"vision": "member"}

    pass_the_max_age(service)  # No task need run for this to count.
    assert all("has not confirmed your groups" in refusal(service, secret) for secret in (login, personal))
    members.grant(service, ADMIN, "default", NAME, Role.VIEWER)
    assert authenticate(service, personal).roles == {"default": "viewer"}
    assert "has not confirmed your groups" in refusal(service, login)
    assert authenticate(service, local.secret).roles == {"vision": "admin"}
    rechecks.run(service, None)
    assert [one.user for one in members.list_members(service, ADMIN, "vision").items] == ["local"]
    assert "not confirmed" in latest_entry(service, "member.remove")[3]

    idp.control(outage=None)
    recheck(service)
    assert authenticate(service, login).roles == {"default": "viewer", "vision": "member"}


def test_a_fault_on_shoals_side_signs_nobody_out(idp, service):
    login, _ = logged_in(idp, service, "vision")
    good = service.provider
    service.provider = Provider(
        type(service.settings)(**dict(service.settings) | {"oidc_client_secret": "old"})
    )
    with pytest.raises(Unavailable, match="invalid_client"):
        recheck(service)
    service.provider = good
    idp.control(idTokenS=-3600)  # The refresh token is rotated, although the answer is then refused.
    with pytest.raises(Unavailable, match="expired"):
        recheck(service)
    idp.control(idTokenS=600)
    idp.set_person("one", "staff")
    recheck(service)
    assert authenticate(service, login).roles == {"default": "viewer"}


def test_a_slow_recheck_does_not_undo_a_later_sign_in(idp, service, monkeypatch):
    login, _ = logged_in(idp, service, "operators")
    identify = service.provider.identify

    def overtaken(*arguments, **options):
        person = identify(*arguments, **options)
        monkeypatch.undo()
        logged_in(idp, service, "staff")
        return person

    monkeypatch.setattr(service.provider, "identify", overtaken)
    recheck(service)
    assert authenticate(service, login).roles == {"default": "viewer"}


def test_a_refresh_token_is_sealed_and_goes_only_to_its_own_issuer(idp, service):
    logged_in(idp, service, "vision")
    with service.database.write() as session:
        account = session.scalars(select(tables.Account)).one()
        assert service.vault.open(account.sealed_refresh_token) not in account.sealed_refresh_token
        assert account.valid_until <= time.time() + service.settings.oidc_max_age_s
        account.issuer = "https://earlier.example.org"
    idp.control(outage="error")
    recheck(service)  # It would fail if it asked.


def test_a_tenants_admin_by_groups_cannot_keep_the_role(idp, service):
    login, _ = logged_in(idp, service, "vision-leads")
    lead = authenticate(service, login)
    pipeline = issue(service, lead, tenant="vision", role="admin")
    assert pipeline.sponsor == NAME
    for caller in (lead, authenticate(service, pipeline.secret)):
        with pytest.raises(Forbidden, match="only by groups"):
            members.grant(service, caller, "vision", NAME, Role.ADMIN)

    idp.set_person("one", "vision")
    recheck(service)
    assert f"only while {NAME}" in refusal(service, pipeline.secret)

    members.grant(service, ADMIN, "vision", NAME, Role.ADMIN)
    authenticate(service, pipeline.secret)
    lasting = issue(service, authenticate(service, login), tenant="vision", role="admin")
    users.remove(service, ADMIN, NAME)
    authenticate(service, lasting.secret)
    assert "not valid" in refusal(service, pipeline.secret)


def test_a_cluster_admin_by_groups_cannot_keep_the_role(idp, service):
    login, _ = logged_in(idp, service, "operators")
    operator = authenticate(service, login)
    users.create(service, operator, NewUser(name="spare", cluster_admin=True))
    made = [issue(service, operator, user=name, expires_in_s=None) for name in ("admin", "spare")]
    as_admin = authenticate(service, made[0].secret)
    made += [issue(service, as_admin), issue(service, as_admin, tenant="vision", role="admin")]
    for caller in (operator, as_admin):
        with pytest.raises(Forbidden, match="only by groups"):
            users.patch(service, caller, NAME, UserPatch(cluster_admin=True))
        with pytest.raises(Forbidden, match="only by groups"):
            tenants.apply(service, caller, TenantsFile(tenants=[{"name": "new", "members": {NAME: "admin"}}]))
        with pytest.raises(Forbidden, match="only by groups"):
            accounts.link(service, caller, service.provider, NAME, "other")
        for free_the_subject in (accounts.unlink, users.remove):
            with pytest.raises(Forbidden, match="only by groups"):
                free_the_subject(service, caller, NAME)
    for token in made:
        authenticate(service, token.secret)

    pass_the_max_age(service)
    assert all(f"only while {NAME}" in refusal(service, token.secret) for token in made)
    idp.set_person("one", "staff")
    recheck(service)
    assert all(f"only while {NAME}" in refusal(service, token.secret) for token in made)


def test_a_token_from_another_admin_by_groups_is_no_way_round(idp, service):
    logged_in(idp, service, "vision-leads")
    idp.set_person("two", "operators")
    given = issue(service, authenticate(service, idp.log_in(service, "two")), user=NAME)
    lead = authenticate(service, given.secret)
    with pytest.raises(Forbidden, match="only by groups"):
        members.grant(service, lead, "vision", NAME, Role.ADMIN)
    with pytest.raises(Forbidden, match="depends on two@"):
        issue(service, lead, tenant="vision", role="admin")
