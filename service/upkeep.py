"""The leader's work besides reconciling. Each task has a thread of its own, so that none holds up a turn."""

import threading
import time
from collections.abc import Callable

from shoal.service.artifacts import measuring, quotas, retention, uploads
from shoal.service.context import Context
from shoal.service.deletion import age_rule, purging
from shoal.service.history import expiry, worker_use
from shoal.service.identity.sso import rechecks
from shoal.service.identity.sso.provider import Provider
from shoal.service.jobs import inspections, owners
from shoal.service.jobs.inheriting import Inheritances
from shoal.service.notifications import pruning, waits
from shoal.service.notifications.sender import Sender
from shoal.service.periodic import PeriodicTask
from shoal.service.settings import Settings


def tasks(
    context: Context,
    settings: Settings,
    provider: Provider | None,
    sender: Sender,
    inheritances: Inheritances,
) -> list[PeriodicTask]:
    """Their names are labels of `shoal_background_failures_total`."""

    def clean_up() -> bool:
        # These share a thread, since two of them must not work on one job's files at once.
        retention.clean_up(context)
        more = purging.purge(context), measuring.measure(context)
        return uploads.sweep(context, settings.upload_grace_s) or any(more)

    def expire() -> bool:
        more = bool(settings.history_days and expiry.expire(context, settings.history_days))
        return age_rule.apply(context) or more

    def prune() -> None:
        now = time.time()
        pruning.prune(context, now)
        inspections.prune(context, now)
        worker_use.thin(context, now)

    return [
        _leaders_task(context, "inheritance", inheritances.advance, every_s=0.5),
        _leaders_task(context, "clean-up", clean_up, every_s=1),
        _leaders_task(context, "storage count", lambda: quotas.count_large_tenants(context), every_s=30),
        _leaders_task(context, "expiry", expire, every_s=60),
        _leaders_task(context, "pruning", prune, every_s=60),
        _leaders_task(context, "owners", lambda: owners.fill_in_the_rest(context), every_s=60),
        _leaders_task(context, "recheck", lambda: rechecks.run(context, provider), every_s=1),
        _leaders_task(context, "notifier", sender.send_due, every_s=0.5),
        _leaders_task(
            context, "wait check", lambda: waits.tell_of_long_waits(context, time.time()), every_s=10
        ),
    ]


def _leaders_task(
    context: Context, name: str, work: Callable[[], bool | None], every_s: float
) -> PeriodicTask:
    """It first runs as it starts, and again at once whenever `work` says that there is more to do."""
    wake = threading.Event()
    wake.set()

    def run() -> None:
        if context.lease.epoch is not None and work():
            wake.set()

    return PeriodicTask(name, run, every_s, wake)
