"""Lets a search stand for its best trial when a model is registered."""

from sqlalchemy import select

from shoal.access_wire import Role
from shoal.errors import Conflict
from shoal.model_wire import Model, NewModel
from shoal.service.artifacts import registry
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.identity.auth import Caller
from shoal.service.searches import searches


def register(context: Context, caller: Caller, new: NewModel) -> Model:
    """Registers a result of a job, or of a search's best trial if `new.job` names a search."""
    named = select(tables.Search.id).filter_by(id=new.job).where(caller.sees(tables.Search.tenant))
    with context.database.read() as session:
        is_search = session.scalar(named) is not None
    return registry.register(context, caller, _of_best_trial(context, caller, new) if is_search else new)


def _of_best_trial(context: Context, caller: Caller, new: NewModel) -> NewModel:
    search = searches.get(context, caller, new.job)
    caller.require(Role.MEMBER, search.tenant)
    if not search.spec.search.metric:
        raise Conflict(f"Search {search.id} has no metric, and so no best trial. Register a trial by its id.")
    if not search.state.final:
        so_far = f" So far it is job {search.best.id}." if search.best else ""
        raise Conflict(f"Search {search.id} is {search.state}, so its best trial may still change.{so_far}")
    if search.best is None:
        raise Conflict(f"Search {search.id} has no best trial. {search.reason}")
    if search.best_checkpoint and not new.names_its_source:
        return new.model_copy(update={"job": search.best.id, "checkpoint": search.best_checkpoint})
    return new.model_copy(update={"job": search.best.id})
