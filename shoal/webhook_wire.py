"""What the REST API takes and returns for webhooks."""

from datetime import datetime
from typing import Literal, get_args

from pydantic import Field

from shoal.spec_fields import Section
from shoal.wire import Name, Reply

EventKind = Literal["hang", "idle_gpus"]
"""The kinds of a job's events that are passed on. To notify of another, add it here and to the guide."""
Kind = Literal["succeeded", "failed", "cancelled", "long_wait", EventKind]
KINDS: tuple[Kind, ...] = get_args(Kind)
Format = Literal["json", "slack"]


class NewWebhook(Section):
    """An address that is told what happens to a tenant's jobs and searches."""

    name: Name
    url: str = Field(description="It is kept as a secret. Only its host is shown again.", repr=False)
    format: Format = "json"
    kinds: list[Kind] = Field(list(KINDS), min_length=1, max_length=100, description="What it is told of.")
    long_wait_s: int = Field(3600, ge=10, le=10**8, description="How long a wait must be to be told of.")


class Delivery(Reply):
    """One notification for one webhook, and what has become of it."""

    id: str = Field(description="The `webhook-id` header, which is the same at every try.")
    webhook: str
    at: datetime
    kind: str
    job: str | None
    search: str | None
    name: str = Field(description="The name of the job or search.")
    status: Literal["pending", "delivered", "failed"]
    tries: int
    last_try_at: datetime | None
    next_try_at: datetime | None = Field(description="When a failed try will be repeated.")
    last_error: str | None = Field(description="Why the last try that failed did so.")


class Webhook(Reply):
    """A webhook, without its URL and its secret."""

    name: str
    host: str
    format: str
    kinds: list[str]
    long_wait_s: int
    created_by: str
    created_at: datetime
    pending: int = Field(0, description="How many notifications wait to be sent.")
    error: str | None = Field(None, description="Why its latest try failed, if it did.")


class AddedWebhook(Webhook):
    """A new webhook."""

    secret: str = Field(description="What its notifications are signed with. Never shown again.", repr=False)
