"""Puts one worker's state together from the stages of a pipeline that was cut in other places."""

from typing import Any

from shoal.trainers.state.encoding import Tree
from shoal.trainers.state.sharded import trees
from shoal.trainers.state.sharded.reading import Unread

_SAME_CUT = "Resume with the block size that saved the checkpoint"
_PER_PARAMETER = ("params", "param_names")
"""The entries of an optimiser's group that are no settings."""


def state_for(stages: list[Tree], live: Tree) -> Tree:
    """The state for the worker whose present state is `live`. The loop's counters are the first stage's."""
    own = next((stage for stage in stages if stage["model"].keys() == live["model"].keys()), None)
    parts = _recut(stages, live) if own is None else own
    names = ("model", "model_settings", "stepper", "rates", "declared", "registered")
    return stages[0] | {name: parts[name] for name in names if name in parts}


def _recut(stages: list[Tree], live: Tree) -> Tree:
    model = _union([stage["model"] for stage in stages])
    trained = _union([stage["model_settings"]["trained"] for stage in stages])
    own_parameters = live["model_settings"]["trained"]
    settings = {
        "trained": {name: trained.get(name, now) for name, now in own_parameters.items()},
        "modules": _union([stage["model_settings"]["modules"] for stage in stages]),
    }
    registered = {
        name: _recut_registered(name, found, own, model, live["model"])
        for name, own in live["registered"].items()
        if (found := [stage["registered"][name] for stage in stages if name in stage["registered"]])
    }
    return {
        "model": {name: model[name] for name in live["model"]},
        "model_settings": settings,
        "stepper": _recut_stepper(
            [stage["stepper"] for stage in stages], live["stepper"], trained, own_parameters
        ),
        "declared": {},  # Each stage has declared the settings of other layers.
        "registered": registered,
    }


def _union(dicts: list[Any]) -> dict[Any, Any]:
    """The first dict that has a key gives its value."""
    union: dict[Any, Any] = {}
    for one in dicts:
        for key, value in one.items():
            union.setdefault(key, value)
    return union


def _recut_stepper(saved: list[Tree], live: Tree, all_parameters: Tree, own_parameters: Tree) -> Tree:
    loose = [stepper["loose_parameters"] for stepper in saved if stepper["loose_parameters"]]
    if len(loose) > 1:
        raise RuntimeError(f"Several stages of the pipeline train parameters outside the model. {_SAME_CUT}")
    takes_loose = bool(loose and live["loose_parameters"])
    outside = {name for stepper in saved for name in _members(stepper)} - all_parameters.keys()
    # A stable order matters: a group's parameters are matched with their state by position.
    order = [*own_parameters, *(sorted(outside) if takes_loose else ())]
    optimizers = [trees.optimizers_in(stepper) for stepper in saved]
    if {len(own) for own in optimizers} != {len(trees.optimizers_in(live))}:
        raise RuntimeError(f"The pipeline's stages had other numbers of optimisers. {_SAME_CUT}")
    first, *others = (
        _recut_optimizer(parts, now, order)
        for now, *parts in zip(trees.optimizers_in(live), *optimizers, strict=True)
    )
    return (
        saved[0] | first | {"other_optimizers": others, "loose_parameters": loose[0] if takes_loose else []}
    )


def _members(stepper: Tree) -> list[str]:
    return [name for part in trees.optimizers_in(stepper) for group in part["groups"] for name in group]


def _recut_optimizer(saved: list[Tree], live: Tree, own: list[str]) -> Tree:
    """Groups keep their positions, by which schedules know them."""
    plain = all(trees.is_like_torchs(part) and len(part["optimizer"]) == 2 for part in saved)
    settings = [_settings(part) for part in saved] if plain else []
    if not plain or any(other != settings[0] for other in settings):
        raise RuntimeError(
            "Layers can move between a pipeline's stages only if every stage has one of torch's optimisers, "
            f"with the same groups and settings. {_SAME_CUT}"
        )
    groups, members, count = [], [], 0
    for index, group in enumerate(saved[0]["optimizer"]["param_groups"]):
        names = {name for part in saved for name in part["groups"][index]}.intersection(own)
        present = live["groups"][index] if index < len(live["groups"]) else []
        members.append(present if set(present) == names else [name for name in own if name in names])
        groups.append(group | {"params": list(range(count, count := count + len(names)))})
        groups[-1].pop("param_names", None)  # The optimiser then keeps its own.
    state = _union([part["optimizer"]["state"] for part in saved])
    state = {name: state[name] for names in members for name in names if name in state}
    return {"optimizer": {"state": state, "param_groups": groups}, "groups": members}


def _settings(part: Tree) -> list[Tree]:
    """A rate that is a tensor has not been read, and is taken to be the same."""
    return [
        {
            name: value
            for name, value in group.items()
            if name not in _PER_PARAMETER and not trees.leaves(value, Unread)
        }
        for group in part["optimizer"]["param_groups"]
    ]


def _recut_registered(name: str, saved: list[Any], live: Any, model: Tree, own_model: Tree) -> Any:
    """What is kept under a layer's name goes with the layer. All else is the first stage's that has it."""
    shapes = {one.shape for one in model.values() if isinstance(one, Unread) and one.shape}

    def recut(values: list[Any], now: Any) -> Any:
        first = values[0]
        by_position = any(
            isinstance(value, list) or (isinstance(value, dict) and 0 in value) for value in values
        )
        if by_position and any(one.shape in shapes for one in trees.leaves(values, Unread).values()):
            raise RuntimeError(
                f"The registered {name!r} holds weights by position, so they cannot move between a "
                f"pipeline's stages. Keep them in a dict by the parameters' names. {_SAME_CUT}"
            )
        if not all(isinstance(value, dict) for value in values):
            return first
        now, kept = now if isinstance(now, dict) else {}, {}
        for key, value in _union(values).items():
            layer = trees.model_name_in(("", key), model)
            if layer is None:
                kept[key] = recut([one[key] for one in values if key in one], now.get(key))
            elif layer in own_model or key in now:
                kept[key] = value
        return type(first)({key: kept[key] for key in now if key in kept} | kept)

    return recut(saved, live)
