"""Finds the differences between a checkpoint and a script that no setting can bridge."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from shoal.protocol.progress import Budget, SiteOrder
from shoal.storage.checkpoints import Inherited, Manifest
from shoal.trainers.state.continuing.findings import some_of
from shoal.trainers.state.declared import Settings
from shoal.trainers.state.encoding import Tree, decode
from shoal.trainers.state.worker_state import WorkerState
from shoal.trainers.step.model_state import ModelWeights, plain_name


def in_budget(manifest: Manifest, earlier: Inherited, budget: Budget) -> Iterator[str]:
    """The place in the data, the steps and the schedules are all counted in these sizes."""
    if budget.batch_size != earlier.batch_size:
        yield (
            f"The global batch is {budget.batch_size:,}, and was {earlier.batch_size:,}. "
            "To save memory, keep it and accumulate gradients, as a Loop does with micro_batch"
        )
    elif isinstance(budget.order, SiteOrder):  # The ledger checks each site's size.
        return
    elif budget.dataset_size != (size := manifest.progress.dataset_size):
        yield f"The data set has {_samples(budget.dataset_size)}, and had {_samples(size)}"
    elif budget.epoch_size not in (0, earlier.epoch_size) and (budget.steps_per_epoch or not budget.order):
        yield f"An epoch has {budget.epoch_size:,} samples, and had {earlier.epoch_size:,}"


def in_state(state: WorkerState, tree: Tree) -> Iterator[str]:
    yield from _in_tensors("The model", state.weights.state_dict(), tree["model"])
    if new := state.unsaved_in(tree):
        yield f"The script registers {some_of(map(repr, new))}, which the checkpoint does not have"
    for name, target in state.registered.items():
        if isinstance(target, nn.Module) and name in tree["registered"]:
            saved = decode(tree["registered"][name], state.device, copy=False)
            yield from _in_tensors(f"The registered {name!r}", ModelWeights(target).state_dict(), saved)


def in_declarations(own: Settings, earlier: Settings) -> Iterator[str]:
    if own["source"] != earlier["source"]:
        yield f"The data is read as {own['source']}, and was read as {earlier['source']}"
    if frozen := sorted(set(own["frozen"]) - set(earlier["frozen"])):
        yield f"The script freezes {some_of(frozen)}, which it trained before"
    if thawed := sorted(set(earlier["frozen"]) - set(own["frozen"])):
        yield f"The script trains {some_of(thawed)}, which it froze before"
    if len(own["members"]) != len(earlier["members"]):
        yield f"The number of optimisers is {len(own['members'])}, and was {len(earlier['members'])}"
    elif not (frozen or thawed):
        for groups, before in zip(own["members"], earlier["members"], strict=True):
            yield from _in_groups(groups, before)
    for label, now in own["optimizers"].items():
        before = earlier["optimizers"].get(label, now)
        if now["kind"] != before["kind"]:
            yield f"The {label} is {now['kind']}, and was {before['kind']}"
        if _kinds(now) != _kinds(before):
            yield f"The {label}'s schedule is {_kinds(now)}, and was {_kinds(before)}"


def _in_tensors(owner: str, own: Mapping[str, Any], saved: Mapping[str, Any]) -> Iterator[str]:
    saved = {plain_name(name): value for name, value in saved.items()}
    if new := [name for name in own if name not in saved]:
        yield f"{owner} has {some_of(new)}, which the checkpoint does not have"
    if gone := [name for name in saved if name not in own]:
        yield f"{owner} lacks {some_of(gone)}, which the checkpoint has"
    sized = {name: one for name, one in own.items() if isinstance(one, Tensor) and not is_lazy(one)}
    if reshaped := [
        f"{name} is {list(one.shape)} and was {list(saved[name].shape)}"
        for name, one in sized.items()
        if isinstance(saved.get(name), Tensor) and saved[name].shape != one.shape
    ]:
        yield f"{owner} has other shapes: {some_of(reshaped, '; ')}"


def _in_groups(groups: list[list[str]], before: list[list[str]]) -> Iterator[str]:
    if len(groups) != len(before):
        yield f"The number of the optimiser's groups is {len(groups)}, and was {len(before)}"
    elif moved := {name for own, old in zip(groups, before, strict=True) for name in set(own) ^ set(old)}:
        yield f"The optimiser's groups differ in {some_of(sorted(moved))}"


def _kinds(optimizer: Settings) -> str:
    return " with ".join(sorted(one["kind"] for one in optimizer["schedules"])) or "none of torch's"


def _samples(size: int) -> str:
    return f"{size:,} samples" if size else "a stream's unknown length"
