"""Users, their roles, accounts and tokens, secrets, and the audit trail."""

from sqlalchemy import Enum, ForeignKey, Index, UniqueConstraint, false
from sqlalchemy.orm import Mapped, mapped_column

from shoal.access_wire import Role
from shoal.service.db.columns import Serial
from shoal.service.db.tables.base import NEW_IDS, Base
from shoal.service.db.tables.cluster import Tenant

_ROLE = Enum(Role, native_enum=False, length=16)


class User(Base):
    __tablename__ = "users"
    name: Mapped[str] = mapped_column(primary_key=True)
    cluster_admin: Mapped[bool]


class Member(Base):
    """A role that was given by hand."""

    __tablename__ = "members"
    user: Mapped[str] = mapped_column(ForeignKey(User.name, ondelete="CASCADE"), primary_key=True)
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name), primary_key=True)
    role: Mapped[Role] = mapped_column(_ROLE)


class Account(Base):
    """Who a user is at the identity provider, and what the provider last said of them."""

    __tablename__ = "accounts"
    __table_args__ = (UniqueConstraint("issuer", "subject"),)
    user: Mapped[str] = mapped_column(ForeignKey(User.name, ondelete="CASCADE"), primary_key=True)
    issuer: Mapped[str]
    subject: Mapped[str]
    cluster_admin: Mapped[bool] = mapped_column(default=False)
    """Whether a group makes the user a cluster admin."""
    valid_until: Mapped[float] = mapped_column(default=0)
    """When all that groups give lapses, unless the provider confirms it first. 0 once it is withdrawn."""
    sealed_refresh_token: Mapped[str | None]
    recheck_at: Mapped[float] = mapped_column(default=0)


class GroupRole(Base):
    """A role that a user's groups give. Release 0.1.0 would never let it lapse, so it is no `Member`."""

    __tablename__ = "group_roles"
    user: Mapped[str] = mapped_column(ForeignKey(Account.user, ondelete="CASCADE"), primary_key=True)
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name), primary_key=True)
    role: Mapped[Role] = mapped_column(_ROLE)


class Token(Base):
    """A token acts as its user, or else as a service with one role in one tenant. Revoking deletes it."""

    __tablename__ = "tokens"
    id: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(unique=True)
    name: Mapped[str]
    user: Mapped[str | None] = mapped_column(ForeignKey(User.name, ondelete="CASCADE"))
    tenant: Mapped[str | None] = mapped_column(ForeignKey(Tenant.name))
    role: Mapped[Role | None] = mapped_column(_ROLE)
    created_by: Mapped[str]
    created_at: Mapped[float]
    expires_at: Mapped[float | None]
    is_sso: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Whether single sign-on made it. It then works only while the user's account is valid."""
    sponsor: Mapped[str | None]
    """The user whose groups allowed it to be issued. It works only while they could issue it again."""


class SignIn(Base):
    """A secret that stands in for a token, in a browser's cookie or in a link."""

    __tablename__ = "sign_ins"
    sha256: Mapped[str] = mapped_column(primary_key=True)
    token_id: Mapped[str] = mapped_column(ForeignKey(Token.id, ondelete="CASCADE"))
    is_ticket: Mapped[bool]
    expires_at: Mapped[float]


class AuditEntry(Base):
    """An entry has no foreign keys, so that it outlives whatever it is about."""

    __tablename__ = "audit_entries"
    __table_args__ = (Index(None, "tenant", "id"), Index(None, "target", "id"), NEW_IDS)
    id: Mapped[int] = mapped_column(Serial, primary_key=True)
    at: Mapped[float]
    actor: Mapped[str]
    token: Mapped[str]
    action: Mapped[str]
    tenant: Mapped[str | None]
    target: Mapped[str]
    detail: Mapped[str]


class Secret(Base):
    __tablename__ = "secrets"
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    sealed: Mapped[str]
    set_by: Mapped[str]
    set_at: Mapped[float]
