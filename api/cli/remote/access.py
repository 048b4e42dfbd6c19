"""The commands for logging in, and for users, members, tokens and the audit trail."""

import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import islice
from typing import Annotated

import typer

from shoal.access_wire import (
    DAY_S,
    DeviceLogin,
    Member,
    NewToken,
    NewUser,
    Role,
    Token,
    User,
    UserLink,
    UserPatch,
)
from shoal.api.cli.inputs import AsJson, Limit, read_hidden, validated
from shoal.api.cli.output import format_fields, format_table, note, print_result, say
from shoal.client import Client, credentials
from shoal.errors import Invalid, ShoalError

users = typer.Typer(help="List users, add one, or remove one.")
members = typer.Typer(help="List a tenant's members, or change their roles.", no_args_is_help=True)
tokens = typer.Typer(help="List tokens, issue one, or revoke one.")

TenantName = Annotated[str, typer.Argument(metavar="TENANT", help="The tenant's name.")]
UserName = Annotated[str, typer.Argument(metavar="USER", help="The user's name.")]
ClusterAdmin = Annotated[bool, typer.Option(help="Whether they may do everything, in every tenant.")]

_UNITS_S = {"m": 60, "h": 3600, "d": DAY_S}


def login(
    url: Annotated[str, typer.Argument(help="The server's address.")],
    sso: Annotated[
        bool, typer.Option("--sso", help="Get a token by single sign-on, in any browser.")
    ] = False,
) -> None:
    """Keep a server's URL and your token for later commands. The token is asked for, or read from stdin."""
    client = Client.from_sso(url, _show_code) if sso else Client(url, read_hidden("Token"))
    say(f"Logged in as {client.login().name}")
    _note_variables()


def logout() -> None:
    """Forget the saved login, and revoke its token if single sign-on made it."""
    kept = credentials.last_login()
    credentials.forget_login()
    if kept is None:
        note("No login was kept.")
    elif kept.is_sso:
        note(f"Logged out of {kept.url}. {_revoke(kept)}")
    else:
        note(f"Logged out of {kept.url}. The token itself stays valid.")
    _note_variables()


def whoami(as_json: AsJson = False) -> None:
    """Show who holds this token, and their roles."""
    me = Client().whoami()
    roles = "cluster admin" if me.cluster_admin else _format_roles(me.roles)
    fields = {"name": me.name, "roles": roles, "token": me.token, "expires": _when(me.expires_at)}
    print_result(me, format_fields(fields), as_json)


@users.callback(invoke_without_command=True)
def _list_users(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        found = list(Client().users())
        print_result(found, _format_users(found), as_json)


@users.command("create")
def create_user(name: UserName, cluster_admin: ClusterAdmin = False, as_json: AsJson = False) -> None:
    """Add a user."""
    user = Client().create_user(validated(NewUser, name=name, cluster_admin=cluster_admin))
    print_result(user, _format_users([user]), as_json)


@users.command("set")
def set_user(name: UserName, cluster_admin: ClusterAdmin, as_json: AsJson = False) -> None:
    """Make a user a cluster admin, or take that away."""
    user = Client().update_user(name, UserPatch(cluster_admin=cluster_admin))
    print_result(user, _format_users([user]), as_json)


@users.command("remove")
def remove_user(name: UserName) -> None:
    """Remove a user with their roles and tokens. Their jobs go on."""
    Client().remove_user(name)
    note(f"Removed {name}. A new user of that name would own their jobs.")


@users.command("link")
def link_user(
    name: UserName,
    subject: Annotated[str, typer.Argument(help="Their id at the provider. A refused sign-in shows it.")],
    as_json: AsJson = False,
) -> None:
    """Let a person at the identity provider sign in as this user."""
    user = Client().link_user(name, validated(UserLink, subject=subject))
    print_result(user, _format_users([user]), as_json)


@users.command("unlink")
def unlink_user(name: UserName) -> None:
    """End a user's single sign-on, and the roles that their groups gave."""
    Client().unlink_user(name)
    note(f"Unlinked {name}.")


@members.command("list")
def list_members(tenant: TenantName, as_json: AsJson = False) -> None:
    """List a tenant's members."""
    found = list(Client().members(tenant))
    print_result(found, _format_members(found), as_json)


@members.command("set")
def set_member(
    tenant: TenantName,
    user: UserName,
    role: Annotated[Role, typer.Argument(help="In place of any that they had.")],
    as_json: AsJson = False,
) -> None:
    """Give a user a role in a tenant."""
    member = Client().set_member(tenant, user, role)
    print_result(member, _format_members([member]), as_json)


@members.command("remove")
def remove_member(tenant: TenantName, user: UserName) -> None:
    """Take a user out of a tenant."""
    Client().remove_member(tenant, user)
    note(f"Removed {user} from {tenant}.")


@tokens.callback(invoke_without_command=True)
def _list_tokens(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        found = sorted(Client().tokens(), key=lambda token: token.created_at)
        table = format_table(["ID", "NAME", "ACTS AS", "ISSUED BY", "EXPIRES"], map(_token_row, found))
        print_result(found, table, as_json)


@tokens.command("create")
def create_token(
    name: Annotated[str, typer.Argument(help="What it is for, such as laptop or ci.")],
    user: Annotated[str | None, typer.Option(help="For this user, and not for yourself.")] = None,
    tenant: Annotated[str | None, typer.Option(help="For a service of this tenant.")] = None,
    role: Annotated[Role | None, typer.Option(help="That service's role.")] = None,
    expires_in: Annotated[str, typer.Option(metavar="TIME", help="Such as 30m, 12h, 7d or never.")] = "90d",
    as_json: AsJson = False,
) -> None:
    """Issue a token, and print its secret."""
    lifetime_s = _lifetime_s(expires_in)
    new = validated(NewToken, name=name, user=user, tenant=tenant, role=role, expires_in_s=lifetime_s)
    token = Client().create_token(new)
    if not as_json:
        note(f"Token {token.id} expires: {_when(token.expires_at)}. Its secret is not shown again.")
        if token.sponsor:
            note(f"It works only while {token.sponsor} is an admin, which now depends on their groups.")
    print_result(token, token.secret, as_json)


@tokens.command("revoke")
def revoke_token(token_id: Annotated[str, typer.Argument(metavar="ID", help="Not its secret.")]) -> None:
    """End a token and its sign-ins."""
    Client().revoke_token(token_id)
    note(f"Revoked {token_id}.")


def audit(
    tenant: Annotated[str | None, typer.Option(help="Only in this tenant.")] = None,
    actor: Annotated[str | None, typer.Option(help="Only by this user or service.")] = None,
    action: Annotated[str | None, typer.Option(help="Only this, such as job.cancel.")] = None,
    target: Annotated[str | None, typer.Option(help="Only to what has this id or name.")] = None,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """Show who changed what, newest first."""
    found = list(islice(Client().audit(tenant=tenant, actor=actor, action=action, target=target), limit))
    rows = [
        (_when(one.at), one.actor, one.action, one.tenant or "-", one.target, one.detail) for one in found
    ]
    print_result(found, format_table(["WHEN", "WHO", "ACTION", "TENANT", "TARGET", "DETAIL"], rows), as_json)


def _show_code(login: DeviceLogin) -> None:
    note(f"Open {login.url} in a browser, and enter or confirm the code {login.code}")


def _revoke(kept: credentials.Credentials) -> str:
    """Revokes a token with itself, and says how that went. Logging out must also work without a server."""
    try:
        client = Client(kept.url, kept.token, timeout_s=10, patience_s=10)
        client.revoke_token(client.whoami().token)
    except ShoalError as error:
        return f"Its token could not be revoked: {error}"
    return "Its token is revoked."


def _note_variables() -> None:
    for name in ("SHOAL_URL", "SHOAL_TOKEN"):
        if os.environ.get(name):
            note(f"{name} is set, and commands use it whether or not you are logged in.")


def _lifetime_s(text: str) -> int | None:
    if found := re.fullmatch(r"([0-9]{1,9}) *([mhd])", text.strip().lower()):
        return int(found[1]) * _UNITS_S[found[2]]
    if text.strip().lower() != "never":
        raise Invalid(f"--expires-in should be such as 30m, 12h, 7d or never, not {text!r}")
    return None


def _when(moment: datetime | None) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}" if moment else "never"


def _token_row(token: Token) -> tuple[str, ...]:
    holder = token.user or f"{token.role} of {token.tenant}"
    return token.id, token.name, holder, token.created_by, _when(token.expires_at)


def _format_roles(roles: Mapping[str, Role]) -> str:
    return ", ".join(f"{role} of {tenant}" for tenant, role in roles.items()) or "-"


def _format_users(found: Sequence[User]) -> str:
    rows = [(user.name, "yes" if user.cluster_admin else "-", _format_roles(user.roles)) for user in found]
    header = ["USER", "CLUSTER ADMIN", "ROLES"]
    if not any(user.subject for user in found):
        return format_table(header, rows)
    linked = [(*row, user.subject or "-") for row, user in zip(rows, found, strict=True)]
    return format_table([*header, "SUBJECT"], linked)


def _format_members(found: Sequence[Member]) -> str:
    if not any(member.by_groups for member in found):
        return format_table(["USER", "ROLE"], [(member.user, member.role) for member in found])
    rows = [(one.user, one.role, one.by_hand or "-", one.by_groups or "-") for one in found]
    return format_table(["USER", "ROLE", "BY HAND", "BY GROUPS"], rows)
