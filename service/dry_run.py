"""What would become of a spec if it were submitted now. Nothing is written."""

import time
from dataclasses import replace
from datetime import UTC, datetime

from shoal import wire
from shoal.schedulers import policy_named
from shoal.search_spec import SearchSpec
from shoal.service.active.rows import ActiveRows
from shoal.service.context import Context
from shoal.service.db import scheduler_inputs, tables
from shoal.service.db.job_state import waiting_reason
from shoal.service.identity.auth import Caller
from shoal.service.jobs import admission, chains, priorities, spec_warnings, starting_weights
from shoal.service.reconciler import snapshot
from shoal.service.reconciler.curve_cache import CurveCache
from shoal.service.searches import space
from shoal.spec import JobSpec

_ID = "new"


def forecast(context: Context, caller: Caller, spec: JobSpec) -> wire.Forecast:
    """Refuses whatever a submit would. The forecast for a search is that of one trial."""
    spec, now = admission.with_tenant(caller, spec), time.time()
    empty = chains.without_outputs(context, caller, spec)
    with context.database.read() as session:
        checker = admission.Checker(session)
        table: type[tables.Submitted] = tables.Search if isinstance(spec, SearchSpec) else tables.Job
        specs = space.check(spec) if isinstance(spec, SearchSpec) else [spec]
        first, *others = [checker.admit(caller, one) for one in specs]
        priorities.check_new(session, caller, spec.tenant, max(one.priority for one in specs))
        awaited = chains.check(session, spec, empty)
        checker.reserve_queue_place(table, spec.tenant, context.limits.max_queued_jobs)
        first = starting_weights.resolve(session, first, hold=False, waits=bool(awaited))
        rows, curves = ActiveRows(session, now, context.limits, failures=None), CurveCache()
        curves.refresh(rows)
        situation = snapshot.take(rows, curves)
    # In a search, a setting that some of the trials use is no mistake.
    warnings = [
        text for text in spec_warnings.find(first) if all(text in spec_warnings.find(one) for one in others)
    ]
    if awaited:
        reason = waiting_reason(awaited)
        return wire.Forecast(workers=0, reason=reason, estimated_start_at=None, spec=first, warnings=warnings)
    job = replace(scheduler_inputs.request(_ID, first), submitted_at_s=now, user=caller.name)
    plan = policy_named(rows.cluster.policy).plan(replace(situation, jobs=(*situation.jobs, job))).jobs[_ID]
    start_s = now if plan.workers else plan.starts_at_s
    known = start_s is not None and abs(start_s - now) < scheduler_inputs.FARTHEST_S
    start = datetime.fromtimestamp(start_s, UTC) if start_s and known else None
    return wire.Forecast(
        workers=plan.workers, reason=plan.reason, estimated_start_at=start, spec=first, warnings=warnings
    )
