"""Sends the notifications that are due, and has those that fail tried again later.

A try is recorded after it is made. So a crash between the two repeats a notification, and loses none.
"""

import logging
import threading
import time
from collections import deque

from sqlalchemy import select, update

from shoal.errors import Invalid
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.notifications import hosts, messages, posting
from shoal.service.notifications.posting import Failure
from shoal.service.settings import Settings

MOST_TRIES = 36
_LONGEST_WAIT_S = 3600
"""The wait between tries doubles from a second up to this, so that all the tries take about a day."""
_STOP_S = 1.0
_OTHER_KEY = "Its URL was encrypted under another SHOAL_SECRETS_KEY. Remove the webhook, and add it again."
_log = logging.getLogger(__name__)


class Sender:
    """Each webhook with something due gets a thread, so that a slow receiver delays only itself."""

    def __init__(self, context: Context, settings: Settings) -> None:
        self.clock = time.time
        self._context = context
        self._public_url = settings.public_url
        self._proxy = settings.webhook_proxy.get_secret_value() if settings.webhook_proxy else None
        self._threads: dict[int, threading.Thread] = {}
        self._errors: deque[Exception] = deque(maxlen=1)
        self._stopping = False

    def send_due(self) -> None:
        """Starts the sending, and returns at once. It raises what has gone wrong since the last call."""
        if self._context.lease.epoch is None:
            return
        earlier_error = self._errors.pop() if self._errors else None
        due = select(tables.Notification.webhook_id).where(tables.Notification.next_try_at <= self.clock())
        with self._context.database.read() as session:
            webhook_ids = session.scalars(select(tables.Webhook.id).where(tables.Webhook.id.in_(due))).all()
        threads = {webhook_id: one for webhook_id, one in self._threads.items() if one.is_alive()}
        try:
            for webhook_id in set(webhook_ids) - threads.keys():
                thread = threading.Thread(target=self._drain, args=(webhook_id,), name="webhook", daemon=True)
                thread.start()
                threads[webhook_id] = thread
        finally:
            self._threads = threads
        if earlier_error:
            raise earlier_error

    def join(self, timeout_s: float) -> None:
        """Waits for the sending that is under way."""
        deadline = time.monotonic() + timeout_s
        for thread in self._threads.values():
            thread.join(deadline - time.monotonic())

    def close(self) -> None:
        """A try that takes longer is left behind, and the next leader repeats it."""
        self._stopping = True
        self.join(_STOP_S)

    def _drain(self, webhook_id: int) -> None:
        """It stops at the first failure, so a receiver in trouble gets one try for each `send_due`."""
        try:
            while not self._stopping and self._send_next(webhook_id):
                pass
        except Exception as error:
            self._errors.append(error)

    def _send_next(self, webhook_id: int) -> bool:
        """Returns whether a notification was due, and has been delivered."""
        table = tables.Notification
        due = select(table).filter_by(webhook_id=webhook_id).where(table.next_try_at <= self.clock())
        with self._context.lease.write() as session:  # Only the leader gets past this.
            webhook = session.get(tables.Webhook, webhook_id)
            notification = session.scalar(due.order_by(table.next_try_at, table.number).limit(1))
            allowed = session.scalars(select(tables.Cluster.webhook_hosts)).one()
        if webhook is None or notification is None:
            return False
        try:
            failure = self._try(webhook, notification, allowed)
        except Exception as error:
            # Unless it counts as a try, this notification stays first in line for ever.
            self._errors.append(error)
            failure = Failure(f"Shoal could not send it ({type(error).__name__}). See the server's log.")
        self._record(webhook, notification, failure)
        return failure is None

    def _try(
        self, webhook: tables.Webhook, notification: tables.Notification, allowed: list[str]
    ) -> Failure | None:
        address, secret = map(self._context.vault.open, (webhook.sealed_url, webhook.sealed_secret))
        if address is None or secret is None:
            return Failure(_OTHER_KEY)
        try:
            url = hosts.checked_url(address, allowed)
        except Invalid as refusal:
            return Failure(str(refusal))
        body = messages.body(webhook, notification, self._public_url)
        headers = messages.signed_headers(secret, notification.id, body, time.time())
        return posting.post(url, headers, body, self._proxy)

    def _record(
        self, webhook: tables.Webhook, notification: tables.Notification, failure: Failure | None
    ) -> None:
        now, tries, error = self.clock(), notification.tries + 1, failure.error if failure else None
        outcome = {"tries": tries, "last_try_at": now, "last_error": error or notification.last_error}
        if failure and tries < MOST_TRIES and notification.kind != messages.TEST:
            wait_s = min(max(2 ** (tries - 1), failure.retry_after_s), _LONGEST_WAIT_S)
            outcome |= {"next_try_at": now + wait_s}
        else:
            outcome |= {"next_try_at": None, "status": "failed" if failure else "delivered"}
        # Either row may have been deleted meanwhile. They are locked in the same order as for that.
        with self._context.lease.write() as session:
            session.execute(update(tables.Webhook).filter_by(id=webhook.id).values(error=error))
            session.execute(update(tables.Notification).filter_by(number=notification.number).values(outcome))
        if error and error != webhook.error:
            _log.warning("Webhook %s of tenant %s fails. %s", webhook.name, webhook.tenant, error)
