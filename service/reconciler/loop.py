"""A turn of the reconciler: observe, record what was observed, decide, record the decision, and act.

Nothing is done to the cluster that is not on record first, and every call can be repeated. So a turn may be
cut short anywhere, by an error or by `kill -9`, and the next one carries on, also on another replica.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shoal.schedulers import Plan, Snapshot, policy_named
from shoal.service.active import waiting
from shoal.service.active.failures import StepFailures
from shoal.service.active.rows import ActiveRows
from shoal.service.context import Context
from shoal.service.jobs import owners
from shoal.service.reconciler import (
    accounting,
    actions,
    allocation,
    attempts,
    autoscaling,
    compatibility,
    job_states,
    observing,
    planning,
    polling,
    snapshot,
)
from shoal.service.reconciler.curve_cache import CurveCache
from shoal.service.runtime.interface import (
    ClusterIncompatible,
    ClusterUnreachable,
    ClusterView,
    NodeDemand,
    Runtime,
)
from shoal.service.searches.controller import SearchController
from shoal.service.settings import Settings

_log = logging.getLogger(__name__)

_CONNECT_S = 120
"""For how long after its first turn a cluster that has never answered is taken to be starting."""


class Reconciler:
    """The only part of the service that touches the cluster. One thread at a time may call `turn`."""

    def __init__(self, context: Context, runtime: Runtime, settings: Settings) -> None:
        self.clock: Callable[[], float] = time.time
        self.unreachable: str | None = "It has not been asked yet."
        """Why the cluster did not answer in the last turn."""
        self.mismatch: compatibility.Mismatch | None = None
        """Which parts of the cluster ran another release in the last turn."""
        self._context = context
        self._runtime = runtime
        self._settings = settings
        self._failures = StepFailures()
        self._poller = polling.Poller()
        self._curves = CurveCache()
        self._searches = SearchController(runtime, context.changed.set, settings.max_running_searches)
        self._last_actions: set[str] = set()
        self._has_asked_for_nodes = True  # An earlier server may have.
        self._policy_failed = False
        self._answer_due_at: float | None = None

    def turn(self) -> None:
        """Sets `Context.changed` if there is reason to turn again at once. Only the leader may turn."""
        self._failures.begin_turn()
        view = self._observe_cluster()
        connecting = self._is_connecting(view)
        polls = self._poll_coordinators()

        with self._write_rows() as rows:
            rows.cluster.reachable = view is not None
            owners.fill_in(rows.session, rows.jobs.values())
            polls = observing.record_reports(rows, polls, self._context.vault)
            if view:
                autoscaling.record_supply(rows, view)
                observing.record_cluster(rows, view, polls, self._settings.idle_block_s)
            attempts.end_attempts(rows, view, polls)
            waiting.follow_parents(rows, rows.jobs.values())
            if view:
                accounting.charge_jobs(rows)
                accounting.update_recent_shares(rows, self._settings.usage_half_life_s)
            self._curves.refresh(rows)
            situation = self._advance_searches(rows)
        self._searches.update_drivers(rows.now)

        plan = self._make_plan(rows.cluster.policy, situation) if view else None

        with self._write_rows() as rows:
            if plan:
                planning.record_plan(rows, plan)
            if view:
                allocation.assign_blocks(rows, view)
            job_states.update_job_states(rows, polls, self.mismatch, connecting=connecting)
            calls = actions.prepare_calls(rows, view, self._runtime, self._context) if view else {}

        if view:
            self._act(calls, autoscaling.demand(rows.cluster))
            self.unreachable = None
        if polls.have_more_records or calls.keys() - self._last_actions:
            self._context.changed.set()
        self._last_actions = set(calls)

    def close(self) -> None:
        self._poller.close()
        self._searches.close()

    @contextmanager
    def _write_rows(self) -> Iterator[ActiveRows]:
        with self._context.lease.write() as session:
            rows = ActiveRows(session, self.clock(), self._context.limits, self._failures)
            yield rows
        if rows.needs_follow_up:
            self._context.changed.set()

    def _observe_cluster(self) -> ClusterView | None:
        view, earlier = None, self.mismatch
        try:
            view = self._runtime.observe()
            self.mismatch = compatibility.check_nodes(view)
        except ClusterIncompatible as error:
            self.mismatch = compatibility.Mismatch(str(error), leaves_no_nodes=True)
        except ClusterUnreachable as error:
            if self.unreachable is None:
                _log.warning("The cluster does not answer: %s", error)
            self.unreachable, self.mismatch = str(error), None
        if self.mismatch and self.mismatch != earlier:
            _log.warning("%s", self.mismatch.message)
        return view

    def _is_connecting(self, view: ClusterView | None) -> bool:
        if view:
            self._answer_due_at = 0
        elif self._answer_due_at is None:
            self._answer_due_at = self.clock() + _CONNECT_S
        return self.clock() < self._answer_due_at

    def _poll_coordinators(self) -> polling.PollResults:
        with self._context.database.read() as session:
            requests = polling.read_requests(session, self._searches.rungs, self.clock())
        self._context.lease.confirm()
        return self._poller.poll_all(requests)

    def _advance_searches(self, rows: ActiveRows) -> Snapshot:
        """Returns the snapshot for the policy, with the trials that the searches have just made."""
        situation = snapshot.take(rows, self._curves)
        if self._searches.advance(rows, situation) and rows.needs_follow_up:
            situation = snapshot.take(rows, self._curves)
        return self._searches.weigh_trials(situation)

    def _make_plan(self, policy: str, situation: Snapshot) -> Plan | None:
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

    def _act(self, calls: actions.Calls, demand: list[NodeDemand]) -> None:
        # The runtime drops a demand when a node arrives, so one that still holds is repeated.
        if demand or self._has_asked_for_nodes:
            calls = calls | {"ask for nodes": lambda: self._ask_for_nodes(demand)}
        for purpose, call in calls.items():
            self._context.lease.confirm()
            try:
                call()
            except ClusterUnreachable:
                return
            except Exception:
                _log.exception("Could not %s", purpose)

    def _ask_for_nodes(self, demand: list[NodeDemand]) -> None:
        self._has_asked_for_nodes = True
        self._runtime.demand(demand)
        self._has_asked_for_nodes = bool(demand)
