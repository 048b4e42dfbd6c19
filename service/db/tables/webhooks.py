"""Tenants' webhooks, and the notifications for them."""

import secrets
from typing import Literal

from sqlalchemy import Dialect, ForeignKey, Index, Text, TypeDecorator, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from shoal.service.db.columns import SafeText, Serial
from shoal.service.db.tables.base import NEW_IDS, Base
from shoal.service.db.tables.cluster import Tenant

DeliveryStatus = Literal["pending", "delivered", "failed"]


class _Words(TypeDecorator[list[str]]):
    """Words between spaces. Unlike JSON, any text can be read, so no row can keep a job from ending."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: list[str] | None, dialect: Dialect) -> str:
        return " ".join(value or [])

    def process_result_value(self, value: str | None, dialect: Dialect) -> list[str]:
        return (value or "").split()


class Webhook(Base):
    __tablename__ = "webhooks"
    __table_args__ = (UniqueConstraint("tenant", "name"), NEW_IDS)
    id: Mapped[int] = mapped_column(Serial, primary_key=True)
    tenant: Mapped[str] = mapped_column(ForeignKey(Tenant.name))
    name: Mapped[str]
    host: Mapped[str]
    """The part of its URL that may be shown."""
    sealed_url: Mapped[str]
    sealed_secret: Mapped[str]
    format: Mapped[str]
    kinds: Mapped[list[str]] = mapped_column(_Words)
    long_wait_s: Mapped[int]
    waits_told_until: Mapped[float] = mapped_column(default=0)
    """It has been told of the waits that became long up to this time."""
    error: Mapped[str | None]
    """Why its latest try failed, if it did."""
    created_by: Mapped[str]
    created_at: Mapped[float]


class Notification(Base):
    """What one webhook is to be told, and how the sending has gone.

    It has no foreign keys. So it outlives its job, and a job can end while the webhook is being removed.
    """

    __tablename__ = "notifications"
    __table_args__ = (Index(None, "webhook_id", "number"), Index(None, "next_try_at", "webhook_id"), NEW_IDS)
    number: Mapped[int] = mapped_column(Serial, primary_key=True)
    id: Mapped[str] = mapped_column(default=lambda: f"msg_{secrets.token_hex(12)}")
    webhook_id: Mapped[int]

    # What it says.
    at: Mapped[float] = mapped_column(index=True)
    kind: Mapped[str]
    job: Mapped[str | None]
    search: Mapped[str | None]
    name: Mapped[str]
    owner: Mapped[str | None]
    state: Mapped[str | None]
    reason: Mapped[str]
    error: Mapped[str | None]

    # Its delivery.
    status: Mapped[DeliveryStatus] = mapped_column(SafeText, default="pending")
    tries: Mapped[int] = mapped_column(default=0)
    last_try_at: Mapped[float | None]
    next_try_at: Mapped[float | None] = mapped_column(default=0)
    """This is 0 before the first try, and null once it is no longer pending."""
    last_error: Mapped[str | None]
