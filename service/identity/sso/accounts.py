"""Binds users to their accounts at the provider, and gives them the roles of their groups.

An account is known by its issuer and subject alone. The provider's name for a person only ever names a new
user. A change to an account holds the lock on its user's row.
"""

import shlex
import time
from collections.abc import Collection, Sequence

from pydantic import ValidationError
from sqlalchemy import delete, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from shoal.access_wire import NewUser, Role, User, highest_roles
from shoal.errors import Conflict, Forbidden, NotFound
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.identity import audit, users
from shoal.service.identity.auth import FIRST_ADMIN, Caller
from shoal.service.identity.sso.provider import Person, Provider
from shoal.service.oidc_settings import GroupRule, OidcSettings

PROVIDER = Caller("single sign-on", {})
"""Who the audit trail says made the changes that follow from groups. No user can have this name."""


def link(context: Context, caller: Caller, provider: Provider | None, name: str, subject: str) -> User:
    """Lets the person with this subject sign in as an existing user, in place of any other."""
    caller.require_admin()
    caller.refuse_to_outlast_groups(name, None)
    issuer = required(provider).issuer
    if name == FIRST_ADMIN:
        raise Conflict(f"The user {FIRST_ADMIN} stays apart from the provider, as the way in if that fails.")
    try:
        with context.database.write() as session:
            user = users.find(session, name)
            holder = _user_of(session, issuer, subject)
            if holder not in (None, name):
                raise Conflict(f"That subject is linked to {holder}. Unlink or remove that user first.")
            if holder is None:
                if earlier := session.get(tables.Account, name):
                    _unlink(session, caller, earlier)
                _link(session, caller, name, issuer, subject)
            return users.describe(session, [user])[0]
    except IntegrityError:
        raise Conflict("That subject has just been linked to another user.") from None


def unlink(context: Context, caller: Caller, name: str) -> None:
    """Makes a user a local one, without the roles of their groups or their sign-ins through the provider."""
    caller.require_admin()
    # That would free their subject, which a request at the same moment could link to a user with more rights.
    caller.refuse_to_outlast_groups(name, None)
    with context.database.write() as session:
        users.find(session, name)
        account = session.get(tables.Account, name)
        if account is None:
            raise NotFound(f"The user {name} is not linked to an identity provider.")
        _unlink(session, caller, account)


def required(provider: Provider | None) -> Provider:
    if provider is None:
        raise NotFound("This server has no single sign-on. Use a token.")
    return provider


def find_or_create(session: Session, settings: OidcSettings, person: Person) -> tables.Account:
    """A person's locked account. A newcomer gets one, with a new user, if a group of theirs has a rule."""
    name = _user_of(session, person.issuer, person.subject)
    if name is not None:
        account = lock(session, name)
        if account is None or (account.issuer, account.subject) != (person.issuer, person.subject):
            raise Conflict("An admin has just changed your user. Sign in again.")
        return account
    if not _rules_for(settings, person):
        raise Forbidden(f"{no_role(settings, person)} {_how_to_link(person)}")
    new = _new_user(session, settings, person)
    users.add(session, PROVIDER, new)
    return _link(session, PROVIDER, new.name, person.issuer, person.subject)


def lock(session: Session, name: str) -> tables.Account | None:
    session.get(tables.User, name, with_for_update={"key_share": True})
    return session.get(tables.Account, name)


def confirm(session: Session, settings: OidcSettings, account: tables.Account, person: Person) -> None:
    """Gives an account the roles of the groups that the provider has just named, for a limited time."""
    now = time.time()
    account.valid_until, account.recheck_at = now + settings.oidc_max_age_s, now + settings.oidc_recheck_s
    _set_roles(session, PROVIDER, account, _rules_for(settings, person), "by groups")


def withdraw(session: Session, account: tables.Account, cause: str) -> None:
    """Takes away all that an account's groups gave, until the provider confirms them again."""
    account.valid_until = 0
    _set_roles(session, PROVIDER, account, [], cause)


def no_role(settings: OidcSettings, person: Person) -> str:
    """Why a person has no role. It names the groups, since a rule is often just spelt differently."""
    if not person.groups:
        return f"The identity provider named no groups of yours in the claim {settings.oidc_groups_claim!r}."
    if missing := {rule.tenant for rule in _rules_for(settings, person) if rule.tenant}:
        return f"Your groups give roles only in tenants that do not exist yet: {_listed(missing)}."
    return f"None of your groups gives a role here: {_listed(person.groups)}."


def _rules_for(settings: OidcSettings, person: Person) -> list[GroupRule]:
    return [rule for rule in settings.oidc_groups if rule.group in person.groups]


def _set_roles(
    session: Session, caller: Caller, account: tables.Account, rules: Sequence[GroupRule], cause: str
) -> None:
    is_admin = any(rule.cluster_admin for rule in rules)
    if account.cluster_admin != is_admin:
        account.cluster_admin = is_admin
        detail = f"{'cluster admin' if is_admin else 'no longer a cluster admin'}, {cause}"
        audit.record(session, caller, "user.update", None, account.user, detail)

    wanted: dict[str, Role] = highest_roles((rule.tenant, rule.role) for rule in rules)
    # A rule may name a tenant that is yet to be made.
    tenants = set(session.scalars(select(tables.Tenant.name).where(tables.Tenant.name.in_(wanted))))
    held = {row.tenant: row for row in session.scalars(select(tables.GroupRole).filter_by(user=account.user))}
    for tenant in sorted(held.keys() - tenants):
        session.delete(held[tenant])
        audit.record(session, caller, "member.remove", tenant, account.user, cause)
    for tenant in sorted(tenants):
        if tenant not in held or held[tenant].role != wanted[tenant]:
            session.merge(tables.GroupRole(user=account.user, tenant=tenant, role=wanted[tenant]))
            audit.record(session, caller, "member.set", tenant, account.user, f"{wanted[tenant]}, {cause}")


def _user_of(session: Session, issuer: str, subject: str) -> str | None:
    return session.scalar(select(tables.Account.user).filter_by(issuer=issuer, subject=subject))


def _new_user(session: Session, settings: OidcSettings, person: Person) -> NewUser:
    if person.name is None:
        claim = settings.oidc_user_claim
        raise Forbidden(f"The identity provider gave no verified {claim!r} for you. {_how_to_link(person)}")
    try:
        # The lower case of some other letters is an ASCII letter, by which one name could pass for another.
        new = NewUser(name=person.name.lower() if person.name.isascii() else person.name)
    except ValidationError:
        raise Forbidden(f"{person.name[:200]!r} cannot be a user's name. {_how_to_link(person)}") from None
    # A removed user's name is not free either, because jobs still have it as their owner.
    if session.get(tables.User, new.name) or audit.has_entry(session, "user.remove", new.name):
        raise Forbidden(f"The name {new.name} belongs to a present or former user. {_how_to_link(person)}")
    return new


def _how_to_link(person: Person) -> str:
    return f"A cluster admin can let you in with `shoal users link USER {shlex.quote(person.subject)}`."


def _listed(names: Collection[str], most: int = 20) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(sorted(names)[:most]) + more


def _link(session: Session, caller: Caller, name: str, issuer: str, subject: str) -> tables.Account:
    account = tables.Account(user=name, issuer=issuer, subject=subject)
    session.add(account)
    session.flush()
    audit.record(session, caller, "user.link", None, name, f"{subject} at {issuer}")
    return account


def _unlink(session: Session, caller: Caller, account: tables.Account) -> None:
    _set_roles(session, caller, account, [], "as the user is unlinked")
    session.execute(delete(tables.Token).filter_by(user=account.user, is_sso=True))
    session.delete(account)
    session.flush()
    audit.record(session, caller, "user.unlink", None, account.user, f"{account.subject} at {account.issuer}")
