"""Makes a trial's spec from a point of the space, and checks a space before any trial is made."""

from collections.abc import Iterator

from pydantic import JsonValue

from shoal import overrides, specfile
from shoal.document import Location, dotted
from shoal.errors import Invalid, TooLarge
from shoal.recipes import RECIPE_METRICS
from shoal.search_spec import DEFAULT_TRIALS, Dimension, Search, SearchSpec, Settings
from shoal.service.tuning.finite_space import distinct, point_count
from shoal.spec import JobSpec, Sync

_SHARED = ("name", "tenant", "code", "secrets", "start_from", "check", "search")


def with_defaults(spec: SearchSpec) -> SearchSpec:
    """Resolves the defaults that depend on which fields were left out, since storing fills them all in."""
    search, changes = spec.search, dict[str, object]()
    varies_sync = any(name.startswith("sync.") for name in search.space)
    if varies_sync and "sync" not in spec.model_fields_set and not _needs_default_periods(search):
        changes["sync"] = Sync()
    if _varies_min_below_given_max(spec):
        # Each trial replaces `min`. Left equal to `max`, it would take `max` along.
        changes["workers"] = spec.workers.model_copy(update={"min": 1})
    has_grid = any(dimension.grid for dimension in search.space.values())
    if search.trials is None and not has_grid and (count := point_count(search)) and count < DEFAULT_TRIALS:
        changes["search"] = search.model_copy(update={"trials": count})
    return spec.model_copy(update=changes)


def _needs_default_periods(search: Search) -> bool:
    """If one value cannot be tried without them, all trials have them, so that they can be compared."""
    return any(
        all(map(overrides.needs_default_periods, _points_with(search, setting)))
        for setting in _single_settings(search)
    )


def _varies_min_below_given_max(spec: SearchSpec) -> bool:
    least = spec.search.space.get("workers.min")
    if least is None or "max" not in spec.workers.model_fields_set:
        return False
    return all(isinstance(value, int | float) and value <= spec.workers.max for value in _probes(least))


def common_spec(spec: SearchSpec) -> JobSpec:
    """The spec that all the trials have in common."""
    data = overrides.without_implied_max(spec)
    del data["search"]
    return JobSpec.model_validate(data)


def trial_spec(spec: SearchSpec, settings: Settings) -> JobSpec:
    """The spec of a trial with these settings. Raises `Invalid` if they do not make a valid one."""
    common, search = common_spec(spec), spec.search
    defaults: Settings = {}
    if search.target is not None and spec.stop is None:
        # The trial that reaches the target stops on the spot, with the weights that reached it.
        defaults["stop"] = search.model_dump(include={"metric", "mode", "target"})
    if spec.recipe and "onnx" not in spec.params:
        defaults["params.onnx"] = False  # It would take longer than a short trial does.
    try:
        return specfile.revised(common, {**defaults, **settings})
    except TooLarge as error:
        raise Invalid(str(error)) from None


def check(spec: SearchSpec) -> list[JobSpec]:
    """Tries each listed value and each bound. Returns one of those specs for each kind of workers."""
    spec, search = with_defaults(spec), spec.search
    if spec.recipe and search.metric not in (known := RECIPE_METRICS[spec.recipe]):
        raise Invalid(f"search.metric: {spec.recipe} reports {' and '.join(known)}, not {search.metric!r}")
    for name in search.space:
        if name.split(".")[0] in _SHARED:
            raise Invalid(f"search.space: {name} cannot vary, since it belongs to the whole search")
        if outer := next((other for other in search.space if name.startswith(f"{other}.")), None):
            raise Invalid(f"search.space: {name} lies within {outer}, which varies too")
        _refuse_nested_distribution(name, search.space[name])
    by_workers = {}
    for setting in _single_settings(search):
        trial = _trial_with(spec, setting)
        by_workers[trial.workers.model_dump_json()] = trial
    return list(by_workers.values())


def _trial_with(spec: SearchSpec, setting: Settings) -> JobSpec:
    faults = []
    for point in _points_with(spec.search, setting):
        try:
            return trial_spec(spec, point)
        except Invalid as error:
            faults.append(error)
    raise Invalid(f"search.space: {faults[0]}")


def _points_with(search: Search, setting: Settings) -> Iterator[Settings]:
    """A value that clashes with the other fields' first values may still go with their last."""
    for end in (0, -1):
        yield {name: (one.values or one.bounds)[end] for name, one in search.space.items()} | setting


def _single_settings(search: Search) -> Iterator[Settings]:
    for name, dimension in search.space.items():
        yield from ({name: value} for value in _probes(dimension))


def _probes(dimension: Dimension) -> Iterator[JsonValue]:
    yield from dimension.values or dimension.bounds
    if dimension.uniform or dimension.loguniform:
        # Both bounds may be whole, for a field that takes nothing between them.
        low, high = dimension.bounds
        yield low + (high - low) * 0.5**0.5


def _refuse_nested_distribution(name: str, dimension: Dimension) -> None:
    """Nothing is drawn inside a listed value, so the script would be given the distribution itself."""
    found = [one for value in dimension.values or () for one in _one_key_mappings(value, ())]
    # Beside `{normal: [0, 1]}`, for example, `{uniform: [0, 1]}` is the script's own vocabulary.
    own = {at for at, key, _ in found if key not in Dimension.model_fields}
    for at, kind, arguments in found:
        is_shape = kind == "grid" and not at  # As in `{choice: [{grid: [4, 8]}, {grid: [8, 16]}]}`.
        if at not in own and not is_shape and _is_distribution(kind, arguments):
            field = dotted((name, *at))
            raise Invalid(
                f"search.space: {field} is a {kind} inside a listed value, where nothing is drawn. "
                f"To draw it, make it a key of the space. To give the script this mapping as it is, "
                f"list its values under the key {field}.{kind}"
            )


def _one_key_mappings(value: JsonValue, at: Location) -> Iterator[tuple[Location, str, JsonValue]]:
    if isinstance(value, dict):
        for key, item in value.items():
            if len(value) == 1:
                yield at, key, item
            yield from _one_key_mappings(item, (*at, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _one_key_mappings(item, (*at, index))


def _is_distribution(kind: str, arguments: JsonValue) -> bool:
    if kind not in Dimension.model_fields or not isinstance(arguments, list):
        return False
    if kind in ("choice", "grid"):
        return len(distinct(arguments)) == len(arguments) > 0  # `{grid: [4, 4]}` is a shape.
    return len(arguments) == 2 and all(type(bound) in (int, float) for bound in arguments)
