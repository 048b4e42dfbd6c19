"""Which user a person at the provider becomes, and with which roles."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal.access_wire import Role, TenantsFile, UserPatch
from shoal.errors import Conflict, Forbidden, NotFound, Unauthorized
from shoal.service.identity import audit, members, tokens, users
from shoal.service.identity.auth import authenticate
from shoal.service.identity.sso import accounts, flows
from shoal.service.oidc_settings import GroupRule
from shoal.service.tenants import tenants
from tests.support.cluster import ADMIN
from tests.support.people import add_tenants, add_user, issue

pytestmark = pytest.mark.slow


def user_names(service):
    return [user.name for user in users.list_users(service, ADMIN).items]


def test_a_newcomer_gets_the_highest_role_of_their_groups_and_it_is_audited(idp, service):
    idp.set_person("one", "vision-leads", "vision", "staff", "chess", email="One@Example.org")
    caller = authenticate(service, idp.log_in(service, "one"))
    assert (caller.name, caller.roles) == ("one@example.org", {"default": "viewer", "vision": "admin"})
    entries = audit.list_entries(service, ADMIN, limit=5).items[::-1]
    assert [(one.actor, one.action, one.tenant, one.detail) for one in entries] == [
        ("single sign-on", "user.create", None, ""),
        ("single sign-on", "user.link", None, f"one at {idp.issuer}"),
        ("single sign-on", "member.set", "default", "viewer, by groups"),
        ("single sign-on", "member.set", "vision", "admin, by groups"),
        ("one@example.org", "token.sign_in", None, "command-line, by single sign-on"),
    ]


def test_a_changed_name_keeps_its_user_and_cannot_be_taken_by_another(idp, service):
    idp.set_person("one", "staff")
    idp.log_in(service, "one")
    idp.set_person("one", "staff", email="renamed@example.org")
    assert authenticate(service, idp.log_in(service, "one")).name == "one@example.org"
    idp.set_person("two", "staff", email="one@example.org")
    with pytest.raises(Forbidden, match="belongs to a present or former user"):
        idp.log_in(service, "two")


def test_nobody_becomes_a_user_without_a_mapped_group_and_a_free_verified_name(idp, service):
    add_user(service, "kim", vision="admin")
    add_user(service, "former")
    users.remove(service, ADMIN, "former")
    for claims, cause in [
        ({"groups": ["chess"]}, "None of your groups gives a role here: chess"),
        ({"groups": []}, "named no groups of yours in the claim 'groups'"),
        ({"email": "admin"}, "belongs to a present or former user"),
        ({"email": "KIM"}, "belongs to a present or former user"),
        ({"email": "former"}, "belongs to a present or former user"),
        ({"email": "\N{KELVIN SIGN}ay"}, "cannot be a user's name"),
        ({"email": "vision/ci"}, "cannot be a user's name"),
        ({"email_verified": False}, "no verified 'email'"),
        ({"email": None}, "no verified 'email'"),
    ]:
        idp.set_person("a|1", **{"groups": ["operators"], "email": "new@example.org"} | claims)
        with pytest.raises(Forbidden, match=rf"{cause}.*shoal users link USER 'a\|1'"):
            idp.log_in(service, "a|1")
    assert user_names(service) == ["admin", "kim"]


def test_a_rule_waits_for_its_tenant_and_the_refusal_says_so(idp, service):
    service.provider.settings.oidc_groups.append(GroupRule(group="speech", tenant="speech", role="member"))
    idp.set_person("one", "speech")
    with pytest.raises(Forbidden, match="tenants that do not exist yet: speech"):
        idp.log_in(service, "one")
    add_tenants(service, "speech")
    assert authenticate(service, idp.log_in(service, "one")).roles == {"speech": "member"}


def test_an_admin_links_a_local_user_and_unlinks_them(idp, service):
    laptop = add_user(service, "local", vision="viewer")
    add_user(service, "other")
    idp.set_person("one")
    assert accounts.link(service, ADMIN, service.provider, "local", "one").subject == "one"
    assert authenticate(service, laptop.secret).roles == {"vision": "viewer"}
    assert authenticate(service, idp.log_in(service, "one")).name == "local"
    for name, subject, cause in [("other", "one", "linked to local"), ("admin", "two", "stays apart")]:
        with pytest.raises(Conflict, match=cause):
            accounts.link(service, ADMIN, service.provider, name, subject)

    idp.set_person("one", "operators", "staff")
    login = idp.log_in(service, "one")
    assert authenticate(service, laptop.secret).is_cluster_admin
    accounts.link(service, ADMIN, service.provider, "local", "two")
    assert authenticate(service, laptop.secret).roles == {"vision": "viewer"}
    with pytest.raises(Unauthorized):
        authenticate(service, login)

    accounts.unlink(service, ADMIN, "local")
    assert authenticate(service, laptop.secret).subject is None
    with pytest.raises(NotFound, match="not linked"):
        accounts.unlink(service, ADMIN, "local")


def test_roles_by_hand_stand_beside_those_of_groups(idp, service):
    idp.set_person("one", "vision")
    login, name = idp.log_in(service, "one"), "one@example.org"
    for by_hand, highest in [(Role.ADMIN, "admin"), (Role.VIEWER, "member")]:
        member = members.grant(service, ADMIN, "vision", name, by_hand)
        assert (member.role, member.by_hand, member.by_groups) == (highest, by_hand, "member")
        assert members.list_members(service, ADMIN, "vision").items == [member]
        assert authenticate(service, login).roles == {"vision": highest}
        assert users.list_users(service, ADMIN).items[1].roles == {"vision": highest}

    tenants.apply(service, ADMIN, TenantsFile(tenants=[{"name": "vision", "members": {}}]))
    assert [one.by_hand for one in members.list_members(service, ADMIN, "vision").items] == [None]
    with pytest.raises(Conflict, match="comes from a group"):
        members.remove(service, ADMIN, "vision", name)
    idp.set_person("one", "operators")
    idp.log_in(service, "one")
    with pytest.raises(Conflict, match="A group makes"):
        users.patch(service, ADMIN, name, UserPatch(cluster_admin=False))


def test_first_sign_ins_at_the_same_moment_make_one_user(idp, service):
    idp.set_person("one", "staff")
    logins = [flows.begin_on_device(service, service.provider) for _ in range(4)]
    for login in logins:
        idp.allow(login.url, "one")
    with ThreadPoolExecutor(4) as pool:
        done = pool.map(lambda login: flows.poll_on_device(service, service.provider, login.handle), logins)
        assert {authenticate(service, one.secret).name for one in done} == {"one@example.org"}


def test_many_sign_ins_end_the_oldest_and_leave_room_for_other_tokens(idp, service, monkeypatch):
    monkeypatch.setattr(tokens, "MAX_SSO_TOKENS", 2)
    monkeypatch.setattr(tokens, "MAX_TOKENS", 1)
    idp.set_person("one", "staff")
    oldest, second = idp.log_in(service, "one"), idp.log_in(service, "one")
    personal = issue(service, authenticate(service, second), expires_in_s=None)
    assert (personal.expires_at - personal.created_at).total_seconds() == pytest.approx(tokens.SSO_TOKEN_S)
    for secret in (idp.log_in(service, "one"), second, personal.secret):
        authenticate(service, secret)
    with pytest.raises(Unauthorized):
        authenticate(service, oldest)
