"""All that a worker must have to carry on a job, in parts that can be saved, sent and compared."""

from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop
from torch.optim.lr_scheduler import LRScheduler

from shoal.protocol.messages import Comparison
from shoal.trainers.state.average import WeightAverage
from shoal.trainers.state.declared import Declared
from shoal.trainers.state.digests import digests
from shoal.trainers.state.encoding import TensorMapper, Tree, as_it_is, decode, encode, noting_devices
from shoal.trainers.state.in_place import InPlaceLoader
from shoal.trainers.step.model_state import ModelAttributes, ModelWeights, plain_name
from shoal.trainers.step.optimizer_state import load_optimizer
from shoal.trainers.step.stepper import Stepper

_COMPARED = {"the model": "model", "the optimiser's settings": "stepper"}
"""The loop's own parts that workers compare, by the names that a job's events give them."""
_STEPPED = ("model", "model_settings", "stepper", "averager", "seeds")


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class WorkerState:
    """The loop's own parts, and whatever the script has registered."""

    def __init__(
        self, model: nn.Module, stepper: Stepper, device: torch.device, parts: dict[str, Stateful]
    ) -> None:
        self._model = model
        self.stepper = stepper
        self.device = device
        self.weights = ModelWeights(model)
        self.attributes = ModelAttributes(model)
        self._parts: dict[str, Stateful] = {"model": self.weights, "model_settings": self.attributes}
        self.declared = Declared()
        self._parts |= {"stepper": stepper, "declared": self.declared, **parts}
        self.registered: dict[str, Stateful | dict[Any, Any]] = {}
        self._optional: set[str] = set()
        self.following: list[str] = []
        """The registered parts in which workers may rightly differ, as `digests` names them."""
        self.average: WeightAverage | None = None
        """What is downloaded in the model's place."""

    def register(self, name: str, target: Stateful | dict[Any, Any], *, as_model: bool = False) -> None:
        if name in self.registered:
            raise ValueError(f"{name!r} is already registered")
        if not isinstance(target, dict | Stateful):
            raise TypeError(f"{name!r} must be a dict, or have state_dict() and load_state_dict()")
        encode(_contents(target), name)
        if as_model:
            if self.average:
                raise ValueError(f"{self.average.name!r} is already registered as the model")
            self._parts["average"] = self.average = WeightAverage(name, target, self.weights)
        self.registered[name] = target

    def part(self, name: str) -> Stateful:
        return self._parts[name]

    def own_contents(self) -> dict[str, Any]:
        """The state of what the script itself has registered, apart from optimisers and schedules."""
        return {
            name: _contents(target)
            for name, target in self.registered.items()
            if not (isinstance(target, Optimizer | LRScheduler) or _label(name) in self.following)
        }

    def unsaved_in(self, tree: Tree) -> list[str]:
        """The names of the registered parts that a whole state must have, and this one lacks."""
        return sorted(self.registered.keys() - self._optional - tree["registered"].keys())

    def let_differ(self, name: str) -> None:
        self.following.append(_label(name))

    def frozen(self) -> dict[str, Tensor]:
        """The model's parameters that are not trained, and the average's copies of them."""
        trained = set(map(id, self.stepper.trained()))
        named = self._model.named_parameters()
        frozen = {plain_name(name): one.detach() for name, one in named if id(one) not in trained}
        averaged = self.average.tensors() if self.average else {}
        return frozen | {f"average of {name}": averaged[name] for name in frozen if name in averaged}

    def register_schedules(self) -> None:
        """Registers the schedulers that the script steps itself, which would restart on a new worker."""
        known, found = set(map(id, self.registered.values())), []
        for schedule in self.stepper.hand_stepped_schedules():
            with suppress(TypeError):
                if id(schedule) not in known:
                    found.append((type(schedule).__name__, repr(encode(schedule.state_dict(), "")), schedule))
        numbers: Counter[str] = Counter()
        for kind, _, schedule in sorted(found, key=lambda one: one[:2]):  # Every worker must name them alike.
            numbers[kind] += 1
            self.registered[name := f"{kind} {numbers[kind]}"] = schedule
            self._optional.add(name)

    def check(self) -> None:
        """Raises `TypeError` if the script has put something in its state that cannot be saved."""
        for name, target in self.registered.items():
            encode(_contents(target), name)

    def capture(self, keep: TensorMapper = as_it_is, only: Collection[str] | None = None) -> Tree:
        """`only` selects parts, by the names that `digests` gives them."""
        parts = (
            self._parts.keys() if only is None else [_COMPARED[name] for name in only if name in _COMPARED]
        )
        tree = {name: encode(self._parts[name].state_dict(), name, keep) for name in parts}
        tree["registered"] = {
            name: encode(_contents(target), f"registered[{name!r}]", noting_devices(keep))
            for name, target in self.registered.items()
            if only is None or _label(name) in only
        }
        return tree

    def capture_stepped(self) -> Tree:
        """The parts that a commit reads or changes."""
        return {name: encode(self._parts[name].state_dict(), name) for name in _STEPPED} | {"registered": {}}

    def trained(self) -> list[list[Tensor]]:
        """Each parameter that is trained, followed by the tensors that its optimiser keeps for it."""
        states = [getattr(optimizer, "state", {}) for optimizer in self.stepper.optimizers.each]
        return [
            [parameter, *(one for state in states for one in _tensors_in(state.get(parameter, {})))]
            for parameter in self.stepper.trained()
        ]

    def moments(self) -> list[Tensor]:
        """The state of the optimisers that are known to keep only averages of gradients, and counts."""
        known = [one for one in self.stepper.optimizers.each if type(one) in (SGD, Adam, AdamW, RMSprop)]
        return [one for optimizer in known for own in optimizer.state.values() for one in _tensors_in(own)]

    def undo_point(self) -> Callable[[], None]:
        """Returns a way to bring the registered state, and the optimiser's settings, back to the present."""
        names = [_label(name) for name in self.registered]
        tree = self.capture(lambda _, tensor: tensor.to("cpu", copy=True), only=names)
        groups = [(group, dict(group)) for group in self.stepper.optimizers.groups]

        def undo() -> None:
            self.load(tree, whole=False)
            for group, settings in groups:
                group.update(settings)

        return undo

    def digests(self, compare: Comparison) -> dict[str, str]:
        if compare == "nothing":
            return {}
        parts = dict(zip(_COMPARED, [self.weights.state_dict(), self.stepper.settings()], strict=True))
        for name, target in self.registered.items():
            if compare == "everything" or self._is_network(target):
                parts[_label(name)] = _contents(target)
        return digests(parts, self.device)

    def networks(self) -> list[str]:
        """The registered parts that hold weights, by the names that `digests` gives them."""
        return [
            _label(name)
            for name, target in self.registered.items()
            if self._is_network(target) and not isinstance(target, LRScheduler)
        ]

    def unaveraged_optimizers(self) -> list[str]:
        """The names of registered optimisers that have parameters which workers do not average."""
        averaged = set(map(id, self.stepper.trained()))
        return [
            name
            for name, target in self.registered.items()
            if isinstance(target, Optimizer)
            and any(
                p.requires_grad and id(p) not in averaged for g in target.param_groups for p in g["params"]
            )
        ]

    def _is_network(self, target: Stateful | dict[Any, Any]) -> bool:
        """True for a critic, an average of the weights or a schedule, and false for a running metric."""
        if isinstance(target, LRScheduler):
            return True
        if isinstance(target, nn.Module):
            return any(True for _ in target.parameters())
        largest = max(self._model.parameters(), key=Tensor.numel, default=torch.empty(0))
        return any(tensor.shape == largest.shape for tensor in _tensors_in(target))

    def loads_in_place(self, name: str) -> bool:
        """Whether a registered part's tensors may be overwritten. A script's own class may replace them."""
        return isinstance(self.registered[name], dict | nn.Module | Optimizer)

    def load(self, tree: Tree, *, whole: bool = True, adopt: bool = False) -> None:
        """A part that the tree lacks stays as it is: an earlier release saved fewer.

        With `adopt`, the tree's tensors may become the state's own, which saves a copy of each.
        """
        if whole and (missing := self.unsaved_in(tree)):
            raise RuntimeError(
                f"{min(missing)!r} is registered on this worker, but is not part of the job's state"
            )
        for name, part in self._parts.items():
            if name in tree:
                part.load_state_dict(decode(tree[name]))
        owners = [self._model, *(one for one in self.registered.values() if not isinstance(one, dict))]
        in_place = InPlaceLoader(tensor for owner in owners for tensor in _tensors_in(owner))
        for name, target in self.registered.items():
            if name not in tree["registered"]:
                continue
            contents = decode(
                tree["registered"][name], self.device, copy=not (adopt and self.loads_in_place(name))
            )
            if isinstance(target, dict):
                in_place.fill(target, contents)
            elif isinstance(target, Optimizer):
                load_optimizer(target, contents)
            elif isinstance(target, nn.Module):
                ModelWeights(target).load_state_dict(contents)
            else:
                target.load_state_dict(contents)


def _contents(target: Stateful | dict[Any, Any]) -> Any:
    return target if isinstance(target, dict) else target.state_dict()


def _tensors_in(target: Stateful | dict[Any, Any]) -> list[Tensor]:
    tensors: list[Tensor] = []
    encode(_contents(target), "", lambda _, tensor: tensors.append(tensor))
    return tensors


def _label(name: str) -> str:
    return f"the registered {name!r}"
