"""Removes the rows and files of deleted jobs and searches, a little at a time.

Every step can be repeated, and the job's own row goes last, so a server may stop anywhere. That row stays,
hidden, for as long as a model or another job holds something of the job. Whoever lets go of it sets the
job's `clean_up_at`, which brings it here again.
"""

import time
from collections.abc import Collection

from sqlalchemy import Column, delete, select, update
from sqlalchemy.orm import Session

from shoal.service.artifacts import measuring, retention, uploads
from shoal.service.artifacts.output_copies import OutputCopies
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.db.database import delete_some
from shoal.service.deletion import needs
from shoal.service.jobs import owners, starting_weights
from shoal.service.notifications import pruning
from shoal.service.tenants import usage
from shoal.storage.checkpoints import CheckpointStore
from shoal.storage.frozen import FrozenStore
from shoal.storage.stores import Storage, job_prefix, output_prefix

_AT_A_TIME = 20
_ROWS = 5000
"""The most rows to delete in one transaction, which on SQLite holds up every other writer."""
_WAIT_S = 1.0

_job, _search, _checkpoint = tables.Job, tables.Search, tables.Checkpoint


def purge(context: Context) -> bool:
    """Does a part of what is due, and returns whether there was any."""
    due = select(_job).where(_job.deleted_at > 0, _job.clean_up_at <= time.time()).order_by(_job.clean_up_at)
    with context.database.read() as session:
        jobs = session.scalars(due.limit(_AT_A_TIME)).all()
        tenants = {job.tenant for job in jobs}
        # A submit locks only the parents that are over, so one that has just ended can slip past a deletion.
        needed = {job_id for tenant in tenants for job_id in needs.in_tenant(session, tenant)}
    later = time.time() + retention.RETRY_S
    retention.work_through(context, jobs, lambda job: later if job.id in needed else _purge_job(context, job))
    return _purge_searches(context) or bool(jobs)


def references_to(table: type[tables.Submitted]) -> list[Column[str]]:
    """Each column that is a foreign key to these rows, in an order in which their tables can be emptied."""
    return [
        key.parent
        for other in reversed(tables.Base.metadata.sorted_tables)
        for key in other.foreign_keys
        if key.references(table.__table__)
    ]


def _purge_job(context: Context, job: tables.Job) -> float | None:
    """Returns when to go on with the job, if there is more to do than to wait for its holders."""
    with context.lease.write() as session:
        if _may_still_write(session, job):
            return time.time() + _WAIT_S
        if not job.start_released:
            _release_start(session, job)
    with context.lease.write() as session:
        locked = session.scalars(select(_job).filter_by(id=job.id).with_for_update()).one()
        owners.fill_in(session, [locked])  # For its usage. A trial needs its row in `trials` for this.
        if not _delete_references(session, locked):
            return time.time()
        kept = retention.list_kept(session, job.id, lock=True)
        for checkpoint in kept:
            checkpoint.pinned, checkpoint.discarded = False, not checkpoint.holds
        held = {checkpoint.name for checkpoint in kept if checkpoint.holds}
        models = session.scalars(select(tables.Model).filter_by(job_id=job.id)).all()

    context.lease.confirm()
    copies = OutputCopies(context.storage, job.tenant, job.id)
    copying_until = copies.clean_up(models)
    is_held = bool(held or copying_until) or not all(model.removed for model in models)
    _delete_files(context.storage, job, held)
    if not is_held:
        copies.delete_all()
    measuring.measure_frozen(context, job.tenant)

    with context.lease.write() as session:
        locked = session.scalars(select(_job).filter_by(id=job.id).with_for_update()).one()
        session.execute(delete(_checkpoint).filter_by(job_id=job.id, discarded=True))
        if not is_held:
            usage.outlive(session, locked)
            uploads.release(session, locked)
            session.delete(locked)
    return copying_until


def _may_still_write(session: Session, job: tables.Job) -> bool:
    """A cancelled job is over before its blocks have gone, and until then they may store files."""
    served = select(tables.Assignment.block_id).filter_by(job_id=job.id)
    stopping = select(tables.Block.id).where(tables.Block.id.in_(served), tables.Block.stopping_since > 0)
    return session.scalar(stopping) is not None


def _release_start(session: Session, job: tables.Job) -> None:
    """A trial holds nothing itself: its search does. So this comes before the trial's row goes."""
    unreleased = update(_job).filter_by(id=job.id, start_released=False).values(start_released=True)
    is_trial = session.scalar(select(tables.Trial.number).filter_by(job_id=job.id)) is not None
    if session.connection().execute(unreleased).rowcount and not is_trial:
        starting_weights.release(session, job.spec)


def _delete_references(session: Session, row: tables.Submitted) -> bool:
    """Deletes some of the rows that belong to a job or search, and returns whether that was all of them.

    A row belongs to it if the foreign key is named `job_id` or `search_id`. Any other key is set to null.
    """
    rows_left = _ROWS
    for column in references_to(type(row)):
        if column.name != f"{row.kind()}_id":
            session.execute(update(column.table).where(column == row.id).values({column: None}))
        elif column.table is not _checkpoint.__table__:  # Those go after their files, unless they are held.
            rows_left -= delete_some(session, column, row.id, rows_left)
    if rows_left:
        pruning.delete_sent(session, row)
    return rows_left > 0


def _delete_files(storage: Storage, job: tables.Job, held: Collection[str]) -> None:
    """Deletes all that the job has stored, apart from these checkpoints."""
    folder = job_prefix(job.id)
    if held:
        storage.delete(output_prefix(job.id))  # It may have too many files to list.
        checkpoints = CheckpointStore(storage, job.id)
        for name in set(checkpoints.names(unsealed=True)).difference(held):
            checkpoints.delete(name)
        for entry, is_folder in {key.partition("/")[:2] for key in storage.listing(folder)}:
            if not is_folder:
                storage.delete_file(f"{folder}/{entry}")
            elif f"{folder}/{entry}" != checkpoints.prefix:
                storage.delete(f"{folder}/{entry}")
    else:
        storage.delete(folder)
    FrozenStore(storage, job.tenant).release_all(job.id, but=held)


def _purge_searches(context: Context) -> bool:
    has_trials = select(tables.Trial).where(tables.Trial.search_id == _search.id).exists()
    due = select(_search.id).where(_search.deleted_at > 0, ~has_trials).limit(_AT_A_TIME)
    with context.database.read() as session:
        ids = session.scalars(due).all()
    for search_id in ids:
        with context.lease.write() as session:
            search = session.scalars(select(_search).filter_by(id=search_id).with_for_update()).one()
            if _delete_references(session, search):
                starting_weights.release(session, search.spec)
                uploads.release(session, search)
                session.delete(search)
    return bool(ids)
