"""Puts the service together from its settings."""

import fcntl
import logging
import secrets
import socket
import time
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from shoal.errors import Conflict, Invalid, Unavailable
from shoal.service import upkeep
from shoal.service.cluster import checked_policy
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.database import Database
from shoal.service.db.leader import RENEW_S, LeaderLease
from shoal.service.db.vault import Vault
from shoal.service.identity import auth
from shoal.service.identity.sso.provider import Provider
from shoal.service.jobs.inheriting import Inheritances
from shoal.service.notifications.sender import Sender
from shoal.service.periodic import PeriodicTask
from shoal.service.reconciler.loop import Reconciler
from shoal.service.runtime.interface import Runtime
from shoal.service.settings import Settings
from shoal.service.telemetry import prometheus
from shoal.storage.stores import Storage

_TURN_S = 0.5
_STOP_S = 10.0
_STUCK_S = 120.0
"""A leader whose turn has lasted this long lets its lease run out, so that another replica can try."""
_CONNECT_S = 30.0
"""How long a replica that takes over stays ready without the cluster. It may be the only one left."""
_log = logging.getLogger(__name__)


class Service(Context, AbstractContextManager["Service"]):
    """A replica of the control plane. It opens its home and database when made, and acts once it is started.

    Every replica answers requests. The one that holds the lease also reconciles, and does the upkeep.
    """

    def __init__(self, settings: Settings, runtime: Runtime | None = None) -> None:
        self.settings = settings
        self.provider = Provider(settings) if settings.oidc_issuer else None
        self._stopping = False
        self._connected_by = 0.0
        self._turn_began = time.monotonic()
        with ExitStack() as opened:
            _claim_home(settings.home, opened)
            database = Database(settings.database_url)
            opened.callback(database.close)
            lease = LeaderLease(database, holder=f"{socket.gethostname()}:{settings.home}")
            super().__init__(
                database, _open_storage(settings.storage_url), lease, settings, _open_vault(settings)
            )
            database.migrate()

            self.token_file = None if settings.admin_token else settings.home / "admin-token"
            given = settings.admin_token.get_secret_value() if settings.admin_token else ""
            self.admin_token = auth.read_or_create_secret(self.token_file) if self.token_file else given
            with database.write_exclusively() as session:
                self._installation = _create_first_rows(session, settings, self.admin_token)

            self._given_runtime = runtime
            self._prepare_to_lead()
            opened.callback(lambda: self.runtime.close())
            self._leads = lease.take(starting=True)
            if not self._leads:
                _log.info("Another replica leads. This one answers requests, and stands by.")
                if not (settings.storage and settings.ray and settings.secrets_key):
                    _log.warning(
                        "Replicas must share --storage, --ray and SHOAL_SECRETS_KEY. This one does not."
                    )
            self._opened = opened.pop_all()

        self._turning = PeriodicTask("reconciler", self._turn, _TURN_S, self.changed)
        self._renewing = PeriodicTask("lease", self._renew, RENEW_S)
        self.sender, self.inheritances = Sender(self, settings), Inheritances(self)
        self._upkeep = upkeep.tasks(self, settings, self.provider, self.sender, self.inheritances)

    def start(self) -> None:
        """Takes the first turn itself, so that no request is answered from an earlier server's view."""
        self._renewing.start()
        self._turning.run_once()
        for task in (self._turning, *self._upkeep):
            task.start()

    def not_ready(self) -> str | None:
        """Why this replica should not be sent jobs now, if there is a reason."""
        if self._stopping:
            return "The service is stopping."
        if self._turning.error or not self._leads:
            return self._turning.error
        if (mismatch := self.reconciler.mismatch) and mismatch.leaves_no_nodes:
            return mismatch.message
        if self.reconciler.unreachable and time.monotonic() > self._connected_by:
            return f"The cluster does not answer: {self.reconciler.unreachable}"
        return None

    def warning(self) -> str | None:
        """What an admin should mend, although this replica is ready."""
        return self.reconciler.mismatch.message if self.reconciler.mismatch else None

    def stop(self) -> None:
        """Ends the leader's work and hands the lease over. Requests can still be answered."""
        if self._stopping:
            return
        self._stopping = True
        tasks = (self._renewing, self._turning, *self._upkeep)
        for task in tasks:
            task.stop()
        # Storage can hang, and whatever is left behind is fenced.
        deadline = time.monotonic() + _STOP_S
        for task in tasks:
            task.join(deadline)
        self.sender.close()
        self.reconciler.close()
        with suppress(Unavailable):
            self.lease.release()

    def close(self) -> None:
        """Jobs train on if the cluster is not the service's own."""
        with self._opened:
            self.stop()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare_to_lead(self) -> None:
        """Makes a runtime and a reconciler. Neither touches the cluster before the first turn."""
        self.runtime = self._given_runtime or _open_runtime(self._installation, self.settings)
        self.reconciler = Reconciler(self, self.runtime, self.settings)

    def _turn(self) -> None:
        self._turn_began = time.monotonic()
        # The lease is taken only between turns, so nothing that was seen in one epoch is acted on in another.
        if self._leads and self.lease.epoch is None:
            _log.warning("Another replica has taken the lease. This one stands by.")
            self._leads = False
            self.reconciler.close()
            self.runtime.close()
            self._prepare_to_lead()
        if not self._leads and self.lease.take():
            _log.info("This replica leads, in epoch %s.", self.lease.epoch)
            self._connected_by = time.monotonic() + _CONNECT_S
            self._leads = True
        if self._leads:
            with prometheus.turn_seconds.time():
                self.reconciler.turn()

    def _renew(self) -> None:
        if self.lease.epoch is not None and time.monotonic() - self._turn_began < _STUCK_S:
            self.lease.renew()


def _claim_home(home: Path, opened: ExitStack) -> None:
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        fcntl.flock(opened.enter_context((home / "lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Conflict(f"Another Shoal service is using {home}.") from None
    except OSError as error:
        raise Unavailable(f"{home} cannot be the service's home: {error.strerror}.") from None


def _open_storage(url: str) -> Storage:
    try:
        return Storage(url)
    except (OSError, ValueError) as error:
        raise Invalid(f"The storage cannot be opened: {error}") from None


def _open_vault(settings: Settings) -> Vault:
    given = settings.secrets_key
    return Vault(
        given.get_secret_value() if given else auth.read_or_create_secret(settings.home / "secrets-key")
    )


def _create_first_rows(session: Session, settings: Settings, admin_token: str) -> str:
    """Makes the rows that every installation has, and returns its id."""
    cluster = session.scalar(select(tables.Cluster))
    if cluster is None:
        cluster = tables.Cluster(id=secrets.token_hex(6))
        session.add_all([cluster, tables.Tenant(name="default")])
    if settings.policy is not None:
        cluster.policy = checked_policy(settings.policy)
    if settings.pools is not None:
        cluster.pools = settings.pools
    auth.install_admin_token(session, admin_token)
    return cluster.id


def _open_runtime(installation: str, settings: Settings) -> Runtime:
    # Ray takes seconds to import, which a service with another runtime need not spend.
    from shoal.service.runtime.node.notices import NoticeSource
    from shoal.service.runtime.on_ray.runtime import RayRuntime

    notices = NoticeSource(settings.spot_notices, settings.metadata_url) if settings.spot_notices else None
    return RayRuntime(
        installation,
        settings.home,
        address=settings.ray,
        nodes=settings.nodes,
        slots=settings.slots,
        notices=notices,
    )
