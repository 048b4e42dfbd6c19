"""A turn of the reconciler: look, record what was seen, decide, record the decision, act.

Nothing is done to the cluster that is not on record first, and every call can be repeated. So a turn may be
cut short anywhere, by an error or by `kill -9`, and the next one carries on, also on another replica.
"""

import logging
import time
from collections.abc import Callable

from shoal.schedulers import Plan, Snapshot, policy_named
from shoal.service.active.rows import Live
from shoal.service.context import Context
from shoal.service.reconciler import (
    accounting,
    actions,
    allocation,
    attempts,
    autoscaling,
    observing,
    planning,
    polling,
    snapshot,
)
from shoal.service.reconciler.curve_cache import Curves
from shoal.service.runtime.interface import ClusterUnreachable, ClusterView, NodeDemand, Runtime
from shoal.service.searches.controller import Steering
from shoal.service.settings import Settings

_log = logging.getLogger(__name__)


class Reconciler:
    """The only part of the service that touches the cluster. One thread at a time may call `turn`."""

    def __init__(self, context: Context, runtime: Runtime, settings: Settings) -> None:
        self.clock: Callable[[], float] = time.time
        self.unreachable: str | None = "It has not been asked yet."
        """Why the cluster did not answer in the last turn."""
        self._context = context
        self._runtime = runtime
        self._settings = settings
        self._poller = polling.Poller()
        self._curves = Curves()
        self._searches = Steering(runtime, context.changed.set, settings.max_running_searches)
        self._ordered: set[str] = set()
        self._demanding = True  # An earlier server may have been.
        self._spot_supply = autoscaling.SpotSupply()
        self._policy_failed = False

    def turn(self) -> None:
        """Sets `Context.changed` if there is reason to turn again at once. Only the leader may turn."""
        database, lease, limits = self._context.database, self._context.lease, self._context.limits
        view = self._observe()
        with database.read() as session:
            calls = polling.calls(session, self._searches.rungs)
        lease.confirm()
        contacts = self._poller.ask(calls)

        with lease.write() as session:
            seen = Live(session, self.clock(), limits)
            seen.cluster.reachable = view is not None
            observing.hear(seen, contacts)
            if view:
                observing.see(seen, view, contacts, self._settings.idle_block_s)
            attempts.advance(seen, view, contacts)
            if view:
                accounting.account(seen, self._settings.usage_half_life_s)
            situation = self._searches.advance(seen, lambda: snapshot.take(seen, self._curves))
            situation = self._spot_supply.limit(situation, seen.cluster.nodes_wanted)
        self._searches.brief(seen.now)

        plan = self._decide(seen.cluster.policy, situation) if view else None

        with lease.write() as session:
            live = Live(session, self.clock(), limits)
            if plan:
                planning.adopt(live, plan)
            if view:
                allocation.house(live, view)
            attempts.show(live, contacts)
            due = actions.due(live, view, self._runtime, self._context) if view else {}

        if view:
            self._act(due, autoscaling.demand(live.cluster))
        self.unreachable = None if view else self.unreachable
        if seen.unsettled or live.unsettled or due.keys() - self._ordered:
            self._context.changed.set()
        self._ordered = set(due)

    def close(self) -> None:
        self._poller.close()
        self._searches.close()

    def _observe(self) -> ClusterView | None:
        try:
            return self._runtime.observe()
        except ClusterUnreachable as error:
            if self.unreachable is None:
                _log.warning("The cluster does not answer: %s", error)
            self.unreachable = str(error)
            return None

    def _decide(self, policy: str, situation: Snapshot) -> Plan | None:
        """A policy that fails changes nothing, and jobs can still finish or be cancelled."""
        try:
            plan = policy_named(policy).plan(situation) if situation.jobs else Plan({})
        except Exception:
            if not self._policy_failed:
                _log.exception("Policy %s failed. Jobs keep their sizes until it works.", policy)
            self._policy_failed = True
            return None
        self._policy_failed = False
        return plan

    def _act(self, due: actions.Orders, demand: list[NodeDemand]) -> None:
        # The runtime drops a demand when a node arrives, so one that stands is repeated.
        if demand or self._demanding:
            due = due | {"ask for nodes": lambda: self._demand(demand)}
        for purpose, call in due.items():
            self._context.lease.confirm()
            try:
                call()
            except ClusterUnreachable:
                return
            except Exception:
                _log.exception("Could not %s", purpose)

    def _demand(self, demand: list[NodeDemand]) -> None:
        self._demanding = True
        self._runtime.demand(demand)
        self._demanding = bool(demand)
