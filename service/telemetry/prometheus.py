"""What Prometheus is told: this process's counts, and the installation as the database has it."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy import case, func, select

from shoal.errors import Unavailable
from shoal.service import cluster
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.job_state import UNFINISHED
from shoal.service.identity.auth import Caller
from shoal.wire import JobState

_process = CollectorRegistry()
ProcessCollector(registry=_process)

requests = Counter("shoal_http_requests", "Requests answered.", ["route", "status"], registry=_process)
request_seconds = Histogram("shoal_http_request_seconds", "Time to answer.", ["route"], registry=_process)
turn_seconds = Histogram("shoal_reconciler_turn_seconds", "Time of a reconciler's turn.", registry=_process)
failures = Counter("shoal_background_failures", "Failures of recurring work.", ["work"], registry=_process)
records = Counter("shoal_records_stored", "Records taken in from jobs.", ["kind"], registry=_process)


def exposition(context: Context) -> bytes:
    """All the metrics, in Prometheus's text format."""
    return generate_latest(_process) + generate_latest(_Installation(context))


class _Installation(Collector):
    """Metrics from the database, which are alike on every replica. No finished job is read."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def collect(self) -> Iterator[Metric]:
        try:
            stored = [*self._cluster(), *self._tenants()]
        except Unavailable:
            stored = []
        yield GaugeMetricFamily("shoal_leader", "Whether it leads.", self._context.lease.epoch is not None)
        yield GaugeMetricFamily("shoal_database_up", "Whether the database answers.", bool(stored))
        yield from stored

    def _cluster(self) -> Iterator[Metric]:
        view = cluster.view(self._context, Caller("prometheus"))
        yield GaugeMetricFamily("shoal_cluster_up", "Whether Ray answers the leader.", view.reachable)
        nodes = GaugeMetricFamily("shoal_nodes", "Nodes that can hold workers.", labels=["market"])
        for market, spot in (("on-demand", False), ("spot", True)):
            nodes.add_metric([market], sum(node.spot == spot for node in view.nodes))
        yield nodes
        for name, meaning, amounts in (
            ("shoal_capacity", "What the nodes have.", view.capacity),
            ("shoal_in_use", "What jobs hold.", view.in_use),
        ):
            family = GaugeMetricFamily(name, meaning, labels=["resource"])
            for resource, amount in amounts:
                family.add_metric([resource], amount)
            yield family
        if view.autoscaler_up is not None:
            yield GaugeMetricFamily("shoal_autoscaler_up", "Whether it is at work.", view.autoscaler_up)
        for name, meaning in (
            ("preemption_rate", "The nodes that a pool is expected to lose in a node-hour."),
            ("sold_out", "Whether a pool has lately failed to deliver a node."),
        ):
            family = GaugeMetricFamily(f"shoal_pool_{name}", meaning, labels=["pool"])
            for supply in view.supply:
                family.add_metric([supply.pool], getattr(supply, name))
            yield family

    def _tenants(self) -> list[Metric]:
        job, now = tables.Job, time.time()
        # A job that waits for its parents has no `ready_at`, and is no sign of a full cluster.
        since = case((job.ready_at < job.wanted_at, job.wanted_at), else_=func.coalesce(job.ready_at, now))
        totals = select(job.tenant, job.state, func.count(), func.sum(job.allocated), func.min(since))
        with self._context.database.read() as session:
            rows = session.execute(totals.where(job.state.in_(UNFINISHED)).group_by(job.tenant, job.state))
            found = {(tenant, state): figures for tenant, state, *figures in rows}
            tenants = session.scalars(select(tables.Tenant)).all()

        jobs = GaugeMetricFamily("shoal_jobs", "Unfinished jobs.", labels=["tenant", "state"])
        workers = GaugeMetricFamily("shoal_workers", "Workers that jobs hold.", labels=["tenant"])
        oldest = GaugeMetricFamily(
            "shoal_oldest_queued_seconds", "The longest wait of a job for workers.", labels=["tenant"]
        )
        used = CounterMetricFamily("shoal_worker_seconds", "Workers' time charged.", labels=["tenant"])
        cost = CounterMetricFamily("shoal_cost", "What that time has cost.", labels=["tenant"])
        for tenant in tenants:
            by_state = {state: found.get((tenant.name, state), [0, 0, now]) for state in UNFINISHED}
            for state, (count, _, _) in by_state.items():
                jobs.add_metric([tenant.name, state], count)
            workers.add_metric([tenant.name], sum(held for _, held, _ in by_state.values()))
            oldest.add_metric([tenant.name], now - by_state[JobState.QUEUED][2])
            used.add_metric([tenant.name], tenant.worker_s)
            cost.add_metric([tenant.name], tenant.cost)
        return [jobs, workers, oldest, used, cost]
