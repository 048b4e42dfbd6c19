"""The body of a notification, as plain JSON or for Slack, and its signature."""

import base64
import hmac
import html
import json
import re
import secrets
from datetime import UTC, datetime
from typing import Any

from shoal.service.db import tables
from shoal.text import shortened

TEST = "test"
"""The kind of a notification that an admin has asked for."""

_VERSION = 1
_SECRET_PREFIX = "whsec_"
_HEADLINES = {
    "succeeded": "has succeeded",
    "failed": "has failed",
    "cancelled": "was cancelled",
    "long_wait": "is still waiting",
    "hang": "seems to hang",
    "idle_gpus": "holds idle GPUs",
}
_SLACK_CHARACTERS = 580
"""Escaping makes a text up to five times as long, and Slack refuses a section of over 3,000 characters."""
_MENTION_OR_LINK = re.compile(r"(?<=@)|(?<=:)(?=//)|(?<=\])(?=\()")


def new_secret() -> str:
    return _SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()


def signed_headers(secret: str, notification_id: str, body: bytes, now: float) -> dict[str, str]:
    """The headers of the Standard Webhooks specification."""
    key, timestamp = base64.b64decode(secret.removeprefix(_SECRET_PREFIX)), str(int(now))
    digest = hmac.digest(key, f"{notification_id}.{timestamp}.".encode() + body, "sha256")
    return {
        "webhook-id": notification_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{base64.b64encode(digest).decode()}",
    }


def body(webhook: tables.Webhook, notification: tables.Notification, public_url: str | None) -> bytes:
    form = _for_slack if webhook.format == "slack" else _plain
    link = public_url.rstrip("/") + _page(webhook.tenant, notification) if public_url else None
    return json.dumps(form(webhook.tenant, notification, link)).encode()


def _page(tenant: str, notification: tables.Notification) -> str:
    if notification.job:
        return f"/ui/jobs/{notification.job}"
    return f"/ui/searches/{notification.search}" if notification.search else f"/ui/tenants/{tenant}/webhooks"


def _plain(tenant: str, notification: tables.Notification, link: str | None) -> dict[str, Any]:
    return {
        "version": _VERSION,
        "id": notification.id,
        "kind": notification.kind,
        "at": datetime.fromtimestamp(notification.at, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        "job": notification.job,
        "search": notification.search,
        "name": notification.name,
        "tenant": tenant,
        "owner": notification.owner,
        "state": notification.state,
        "reason": notification.reason,
        "error": notification.error,
        "link": link,
    }


def _for_slack(tenant: str, notification: tables.Notification, link: str | None) -> dict[str, Any]:
    """Slack shows the blocks, and takes `text` for its alerts. Only the link is ever read as markup."""
    headline = _headline(notification)
    texts = [headline, notification.reason, notification.error]
    origin = " · ".join(filter(None, [notification.job, notification.search, tenant, notification.owner]))
    footer = [_plain_text(origin)]
    if link:
        markup = f"<{html.escape(link, quote=False)}|Open in Shoal>"
        footer.append({"type": "mrkdwn", "text": markup, "verbatim": True})
    sections = [{"type": "section", "text": _plain_text(text)} for text in texts if text]
    return {
        "text": _escaped(f"{headline}. {notification.reason}"),
        "blocks": [*sections, {"type": "context", "elements": footer}],
        "mrkdwn": False,
        "unfurl_links": False,
        "unfurl_media": False,
    }


def _headline(notification: tables.Notification) -> str:
    if notification.kind == TEST:
        return f"Webhook {notification.name} works"
    subject = "Search" if not notification.job else "Trial" if notification.search else "Job"
    happened = _HEADLINES.get(notification.kind, f"has an event of the kind {notification.kind}")
    return f"{subject} {notification.name} {happened}"


def _plain_text(text: str) -> dict[str, Any]:
    return {"type": "plain_text", "text": _escaped(text), "emoji": False}


def _escaped(text: str) -> str:
    """Slack's own markup begins with `<`. A zero-width space also breaks a bare `@channel` or URL."""
    broken = _MENTION_OR_LINK.sub("\N{ZERO WIDTH SPACE}", shortened(text, _SLACK_CHARACTERS))
    return html.escape(broken, quote=False)
