"""Makes a trial's spec from a point of the space, and checks a space before any trial is made."""

from collections.abc import Iterator
from typing import Any

from shoal import overrides, placeholders, specfile
from shoal.errors import Invalid, TooLarge
from shoal.recipes import RECIPE_METRICS
from shoal.search_space import Space, Variable, has_nested_distribution
from shoal.search_spec import DEFAULT_TRIALS, MAX_TRIALS, SEED, Search, SearchSpec, Settings
from shoal.service.tuning.finite_space import point_count
from shoal.spec import JobSpec
from shoal.sync_spec import Sync

_SHARED = ("name", "tenant", "code", "secrets", "start_from", "after", "inputs", "check", "search")
_SIZES = ("workers", "workers.min", "workers.max", "workers.per_block")


def with_defaults(spec: SearchSpec) -> SearchSpec:
    """Resolves the defaults that depend on which fields were left out, since storing fills them all in."""
    search, changes = spec.search, dict[str, object]()
    if search.nested is None and has_nested_distribution(search):
        # Release 0.1.0 gave such a mapping to the script, and the searches that it stored still do.
        search = search.model_copy(update={"nested": True})
    varies_sync = any(name.startswith("sync.") for name in search.space)
    if varies_sync and "sync" not in spec.model_fields_set and not _needs_default_periods(search):
        changes["sync"] = Sync()
    if _varies_min_below_given_max(spec):
        # Each trial replaces `min`. Left equal to `max`, it would take `max` along.
        smallest = spec.workers.per_replica if spec.workers.per_block else 1
        changes["workers"] = spec.workers.model_copy(update={"min": smallest})
    return spec.model_copy(update=changes | {"search": search.model_copy(update={"trials": _trials(search)})})


def _trials(search: Search) -> int | None:
    """`trials`, filled in unless the default that the search itself works out is right."""
    space = Space(search)
    if any(dimension.grid for dimension in search.space.values()):
        count = len(space.grid(MAX_TRIALS + 1))
    else:
        count = point_count(space, DEFAULT_TRIALS)
    return search.trials or (None if count == search.setting_count else count)


def _needs_default_periods(search: Search) -> bool:
    """If one value cannot be tried without them, all trials have them, so that they can be compared."""
    return any(all(map(overrides.needs_default_periods, probe)) for probe in _probes(Space(search)))


def _varies_min_below_given_max(spec: SearchSpec) -> bool:
    least = spec.search.space.get("workers.min")
    if least is None or "max" not in spec.workers.model_fields_set:
        return False
    return all(
        isinstance(one, int | float) and one <= spec.workers.max for one in least.values or least.bounds
    )


def common_spec(spec: SearchSpec) -> JobSpec:
    """The spec that all the trials have in common."""
    data = overrides.without_implied_max(spec)
    del data["search"]
    return JobSpec.model_validate(data)


def trial_spec(spec: SearchSpec, settings: Settings, repeat: int = 0) -> JobSpec:
    """The spec of a trial with these settings. Raises `Invalid` if they do not make a valid one."""
    common, search = common_spec(spec), spec.search
    defaults: Settings = {}
    if search.target is not None and spec.stop is None:
        # The trial that reaches the target stops on the spot, with the weights that reached it.
        defaults["stop"] = search.model_dump(include={"metric", "mode", "target"})
    if spec.recipe and "onnx" not in spec.params:
        defaults["params.onnx"] = False  # It would take longer than a short trial does.
    if search.rank_by == "best" and spec.elastic and spec.checkpoints.best is None:
        defaults["checkpoints.best"] = search.model_dump(include={"metric", "mode"})
    seed: Settings = {SEED: _first_seed(spec) + repeat} if search.repeats > 1 else {}
    try:
        trial = specfile.revised(common, {**defaults, **settings, **seed})
    except TooLarge as error:
        raise Invalid(str(error)) from None
    placeholders.check(trial)
    return trial


def _first_seed(spec: SearchSpec) -> int:
    if type(seed := spec.params.get("seed", 0)) is not int:
        raise Invalid(f"{SEED} must be a whole number, since repeats count up from it")
    return seed


def check(spec: SearchSpec) -> list[JobSpec]:
    """Tries each listed value and bound. Returns one of those specs for each priority and kind of workers."""
    spec = with_defaults(spec)
    search = spec.search
    check_trial_count(search)
    if spec.recipe and search.metric and search.metric not in (known := RECIPE_METRICS[spec.recipe]):
        raise Invalid(f"search.metric: {spec.recipe} reports {' and '.join(known)}, not {search.metric!r}")
    for name in search.space:
        if name.split(".")[0] in _SHARED:
            raise Invalid(f"search.space: {name} cannot vary, since it belongs to the whole search")
        if name.split(".")[0] not in JobSpec.model_fields and f"${{params.{name}" in (spec.command or ""):
            raise Invalid(f"search.space: {name} is no field of a spec; write params.{name}")
        if outer := next((other for other in search.space if name.startswith(f"{other}.")), None):
            raise Invalid(f"search.space: {name} lies within {outer}, which varies too")
    kinds = {}
    for probe in _probes(Space(search)):
        trial = _first_valid(spec, probe)
        kinds[trial.workers.model_dump_json(), trial.priority] = trial
    if any(trial.workers.per_replica > 1 for trial in kinds.values()):
        _require_listed_sizes(search)
    return list(kinds.values())


def _require_listed_sizes(search: Search) -> None:
    """Only a range's ends are tried beforehand, and the sizes between them may not be whole blocks."""
    for name in _SIZES:
        if name in search.space and not search.space[name].values:
            raise Invalid(f"search.space: a sharded job has only whole blocks, so list the values of {name}")


def check_trial_count(search: Search) -> None:
    """Refuses a number of trials that does not fit the grid, or is above the limit."""
    space = Space(search)
    is_grid = [bool(variable.dimension.grid) for variable in space.variables]
    size = len(space.grid(MAX_TRIALS + 1))
    if any(is_grid) and search.searcher == "tpe":
        raise Invalid("search: tpe cannot cover a grid: use choice, or the random searcher")
    if size > MAX_TRIALS:
        raise Invalid(
            f"search: the grid has over {MAX_TRIALS} points, and at most {MAX_TRIALS} trials may run"
        )
    if size > search.setting_count:
        raise Invalid(f"search: the grid has {size} points, and at most {search.trials} trials may run")
    if size < search.setting_count and all(is_grid):
        raise Invalid(f"search: the grid has only {size} points for {search.trials} trials")
    if search.metric is None and not all(is_grid):
        raise Invalid("search: give a metric. Only a plain grid can do without, as a job array")
    if search.trial_count > MAX_TRIALS:
        raise Invalid(
            f"search: {search.repeats} repeats of {search.setting_count} settings "
            f"are over {MAX_TRIALS} trials"
        )


def _first_valid(spec: SearchSpec, candidates: list[Settings]) -> JobSpec:
    faults = []
    for settings in candidates:
        try:
            return trial_spec(spec, settings)
        except Invalid as error:
            faults.append(error)
    raise Invalid(f"search.space: {faults[0]}")


def _probes(space: Space) -> Iterator[list[Settings]]:
    """Two settings for each listed value and bound, with the other variables at their first and their last.

    A value that clashes with the first may still go with the last.
    """
    for variable in space.variables:
        needed = _needed_by(variable)
        for coordinate in _ends_and_values(variable):
            given = needed | {variable: [coordinate]}
            yield [_settings_at_end(space, given, end) for end in (0, -1)]


def _settings_at_end(space: Space, given: dict[Variable, list[Any]], end: int) -> Settings:
    return space.settings(space.point(lambda one: (given.get(one) or _ends_and_values(one))[end]))


def _needed_by(variable: Variable) -> dict[Variable, list[Any]]:
    """The coordinates that other variables may have at the points where this one exists."""
    needed: dict[Variable, set[int]] = {}
    waiting = [variable]
    while waiting:
        for other, allowed in waiting.pop().conditions.items():
            if other not in needed:
                waiting.append(other)
            needed[other] = needed.get(other, allowed) & allowed
    if not all(needed.values()):
        raise Invalid(f"search.space: no trial can meet all the conditions of {variable.name}")
    return {other: sorted(allowed) for other, allowed in needed.items()}


def _ends_and_values(variable: Variable) -> list[Any]:
    if variable.listed or variable.dimension.integer:
        return list(range(len(variable.listed))) or variable.dimension.bounds
    # Both bounds may be whole, for a field that takes nothing between them.
    low, high = variable.dimension.bounds
    return [low, low + (high - low) * 0.5**0.5, high]
