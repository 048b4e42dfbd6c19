"""Decides whether a job can go on from an earlier job's checkpoint, and what of its script then counts.

What training has made comes from the checkpoint. A setting that the script has changed comes from the script.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Protocol, runtime_checkable

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shoal.protocol.ledger import ledger_for
from shoal.protocol.ledger.extending import extended
from shoal.protocol.progress import BatchOrder, Budget, Progress, ShardOrder, SiteOrder
from shoal.storage.checkpoints import Inherited, Manifest
from shoal.trainers.state import declared
from shoal.trainers.state.continuing import misfits, modules
from shoal.trainers.state.continuing.findings import Findings, some_of
from shoal.trainers.state.continuing.optimizers import SavedOptimizer
from shoal.trainers.state.declared import Settings, read_declared
from shoal.trainers.state.encoding import Tree, decode
from shoal.trainers.state.sharded.trees import optimizers_in
from shoal.trainers.state.worker_state import WorkerState

_SOURCES = {ShardOrder: "a stream", BatchOrder: "a batch sampler's batches", SiteOrder: "each site's own"}
_RESUMED_BY_ITSELF = (
    "The script has resumed from a file of its own, which hides any new settings of its optimiser and "
    "schedule. The checkpoint's hold. To change them, leave out resume_from_checkpoint or ckpt_path"
)
_LEFT_ITS_LOOP = (
    "The checkpoint was saved after the script had left its loop, and there is none from before. If the "
    "code after the loop changed the model, as by loading the best weights, training goes on from those"
)


@runtime_checkable
class HoldsStop(Protocol):
    """A framework's state, which remembers that a callback has asked training to stop."""

    def without_stop(self, state: Any, /) -> Any: ...


def declare(state: WorkerState, budget: Budget) -> None:
    """Records the script's settings. Call it before the state is restored or trained."""
    # Only torch's schedules can be worked out again. Any other is restored as a registered object is.
    given = [one for one in state.stepper.schedules.stepped if not isinstance(one, LRScheduler)]
    contents = {type(one).__name__: one.state_dict() for one in given} | state.own_contents()
    state.declared.record(
        {
            "source": _SOURCES.get(type(budget.order), "a data set by index"),
            "frozen": [
                name for name, trained in state.attributes.state_dict()["trained"].items() if not trained
            ],
            "members": state.stepper.optimizers.members(),
            "optimizers": {
                label: declared.of_optimizer(one, _schedules_of(state, one))
                for label, one in _optimizers(state).items()
            },
            "modules": declared.plain(state.attributes.numbers()),
            "buffers": declared.of_buffers(state.weights),
            "registered": {name: declared.numbers_in(one) for name, one in contents.items()},
        }
    )


@dataclass
class Fitting:
    """`tree` is changed in place. `progress` is where the job stands, once `run` has found no misfit."""

    state: WorkerState
    budget: Budget
    manifest: Manifest
    earlier: Inherited
    tree: Tree
    resumed_by_itself: bool
    findings: Findings = field(default_factory=Findings)

    def run(self) -> Findings:
        findings, tree = self.findings, self.tree
        own = read_declared(self.state.declared.state_dict())
        before = read_declared(tree.get("declared", {}))
        assert own is not None
        findings.misfits += misfits.in_state(self.state, tree)
        if not findings.misfits:
            findings.misfits += misfits.in_declarations(own, before) if before else self._guessed_misfits()
        findings.misfits += misfits.in_budget(self.manifest, self.earlier, self.budget)
        if not findings.misfits:
            findings.misfits += self._refusals_to_load()
        if findings.misfits:
            return findings
        self._check_place()
        if self.resumed_by_itself:
            findings.warnings.append(_RESUMED_BY_ITSELF)
        else:
            if before:
                self._scale_first_rates(own["optimizers"], before["optimizers"])
                findings.warnings += modules.overwritten_buffers(
                    own["buffers"], before["buffers"], tree["model"]
                )
            self._adopt_optimizers(own, before)
            tree["declared"] = self.state.declared.state_dict()
        if before:
            modules.adopt(own["modules"], before["modules"], tree["model_settings"]["modules"], findings)
            findings.warnings += self._overwritten(own["registered"], before["registered"])
        if "seeds" in tree and decode(tree["seeds"]) != self.state.part("seeds").state_dict():
            findings.warnings.append("The script has another seed, which has no effect: the first one holds")
        if self.manifest.resume_from is not None:
            findings.warnings.append(_LEFT_ITS_LOOP)
        for name, target in self.state.registered.items():
            if self.earlier.finished and isinstance(target, HoldsStop):
                tree["registered"][name] = target.without_stop(tree["registered"][name])
        return findings

    @property
    def progress(self) -> Progress:
        return extended(self.manifest.progress, self.earlier.total_samples, self.budget)

    def _guessed_misfits(self) -> Iterator[str]:
        """For a checkpoint that has no record of its script: each kind of optimiser has its own settings."""
        each, saved = self.state.stepper.optimizers.each, optimizers_in(self.tree["stepper"])
        if len(each) != len(saved):
            yield f"The number of optimisers is {len(each)}, and was {len(saved)}"
        for optimizer, part in zip(each, saved, strict=False):
            names = {name for group in part["optimizer"].get("param_groups", ()) for name in group}
            if names and (new := sorted(optimizer.defaults.keys() - names)):
                kind = type(optimizer).__name__
                yield f"The optimiser is {kind}, and was one without its {some_of(new)}"

    def _refusals_to_load(self) -> Iterator[str]:
        """These parts compare as they load. The modules keep the script's numbers, which may be new."""
        parts = {name: self.tree[name] for name in ("model_settings", "data") if name in self.tree}
        if "model_settings" in parts:
            parts["model_settings"] = parts["model_settings"] | {"modules": {}}
        for name, part in parts.items():
            try:
                self.state.load({name: part, "registered": {}}, whole=False)
            except RuntimeError as error:
                yield str(error).partition(". ")[0]

    def _check_place(self) -> None:
        findings, saved, budget = self.findings, self.manifest.progress, self.budget
        ledger = ledger_for(budget, progress := self.progress)
        is_exact = budget.samples and not isinstance(budget.order, BatchOrder | SiteOrder)
        if (self.earlier.finished and ledger.done) or (is_exact and budget.samples < saved.samples):
            findings.misfits.append(
                f"The script's budget of {budget.length:,} {budget.unit} leaves nothing to train, since the "
                f"checkpoint is at {saved.samples:,} samples. The budget counts from the first job's start"
            )
        in_epoch = self.tree.get("place", {}).get("in_epoch", True)
        was_begun = progress.samples > progress.epoch_start[0] and progress.steps is not None
        if was_begun and not (in_epoch or ledger.done) and not self.manifest.verdicts.stop_reason:
            findings.warnings.append(
                f"Job {self.earlier.job} ended within epoch {progress.epoch}, which now goes on. The code "
                "before and after its batches runs a second time"
            )

    def _adopt_optimizers(self, own: Settings, before: Settings | None) -> None:
        state, tree = self.state, self.tree
        stepper, registered = tree["stepper"], tree["registered"]
        saved = {id(one): registered[name] for name, one in state.registered.items() if name in registered}
        schedules = [stepper["schedule"], *stepper.get("other_schedules", [])]
        saved |= zip(map(id, state.stepper.schedules.stepped), schedules, strict=False)
        parts = [part["optimizer"] for part in optimizers_in(stepper)]
        saved |= zip(map(id, state.stepper.optimizers.each), parts, strict=True)
        for label, optimizer in _optimizers(state).items():
            known = [(one, saved[id(one)]) for one in _schedules_of(state, optimizer) if saved.get(id(one))]
            fitted = SavedOptimizer(label, optimizer, saved[id(optimizer)], known)
            earlier = before["optimizers"].get(label) if before else None
            moved = fitted.adopt(own["optimizers"][label], earlier, self.findings)
            if moved:  # A new schedule may pass through the rates with which the old one began.
                tree["rates"] = self.state.part("rates").state_dict()
            if moved and ledger_for(self.budget, self.progress).total != self.earlier.total_samples:
                self.findings.warnings.append(
                    f"The {label}'s rate jumps to where the new schedule has it. The steps so far followed "
                    "the old one, so the result is not that of one run with the new budget"
                )

    def _scale_first_rates(self, own: Settings, before: Settings) -> None:
        """A worker notices a hand-made schedule that starts again by these, so they follow a new rate."""
        new, old = (
            [group.get("lr") for one in each.values() for group in one["groups"]] for each in (own, before)
        )
        for rates in chain(*self.tree.get("rates", {}).values()):
            for index, (rate, now, was) in enumerate(zip(rates, new, old, strict=False)):
                rates[index] = now * (rate / was) if was and now and now != was else rate

    def _overwritten(self, own: Settings, before: Settings) -> Iterator[str]:
        if dropped := sorted(before.keys() - own.keys() - self.state.registered.keys()):
            yield f"The script no longer registers {some_of(map(repr, dropped))}, whose state is dropped"
        for name, numbers in own.items():
            if changed := [key for key, now in numbers.items() if now != before.get(name, {}).get(key, now)]:
                yield f"The checkpoint overwrites the new {some_of(changed)} of {name!r}"


def _optimizers(state: WorkerState) -> dict[str, Optimizer]:
    """The loop's optimisers and the registered ones, by what messages call them."""
    each = state.stepper.optimizers.each
    own = {f"optimiser {number}" if len(each) > 1 else "optimiser": one for number, one in enumerate(each)}
    others = {name: one for name, one in state.registered.items() if isinstance(one, Optimizer)}
    return own | {f"registered {name!r}": one for name, one in others.items() if one not in each}


def _schedules_of(state: WorkerState, optimizer: Optimizer) -> list[LRScheduler]:
    """A framework may have wrapped the optimiser that a schedule knows. The wrapper shares its groups."""
    found = {id(one): one for one in (*state.stepper.schedules.stepped, *state.registered.values())}
    return [
        one
        for one in found.values()
        if isinstance(one, LRScheduler)
        and getattr(getattr(one, "optimizer", None), "param_groups", None) is optimizer.param_groups
    ]
