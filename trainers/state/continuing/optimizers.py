"""Writes a script's new settings for an optimiser, and for its schedules, into a checkpoint's state.

A schedule keeps its first rates and its length in its state, or in a function. So the new script's own
schedule is stepped to where the old one stood, and its state takes the place of the saved one.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from shoal.trainers.state.continuing.findings import Findings
from shoal.trainers.state.declared import Settings, of_group, plain
from shoal.trainers.state.encoding import Tree, decode, encode

_RATES = ("lr", "initial_lr")
_DECIDE_WHAT_IS_KEPT = ("amsgrad", "centered")
"""An optimiser keeps other tensors when one of these changes."""


@dataclass
class SavedOptimizer:
    """One of the script's optimisers as it was made, and the parts of a checkpoint that belong to it."""

    label: str
    optimizer: Optimizer
    saved: Any
    schedules: list[tuple[LRScheduler, Tree]]

    def adopt(self, own: Settings, earlier: Settings | None, findings: Findings) -> bool:
        """Returns whether the script's schedule has given the optimiser another rate."""
        changed = earlier is not None and own != earlier
        if not (isinstance(self.saved, dict) and "param_groups" in self.saved):
            if changed:
                findings.misfits.append(f"The {self.label} has new settings, and its state is not torch's")
            return False
        before = [of_group(decode(group, self._device)) for group in self.saved["param_groups"]]
        rescheduled = earlier is None or _scheduling(own) != _scheduling(earlier)
        # No record shows what a schedule's function does, so it may always be another.
        has_function = any(isinstance(one, LambdaLR) for one, _ in self.schedules)
        steps = self._steps_to_replay(before)
        replays = steps is not None and (rescheduled or has_function)
        if replays:
            self._replay(steps or 0, findings, rescheduled=rescheduled)
        elif earlier and rescheduled:
            self._rescale(own, earlier, findings)
        if earlier:
            self._take_settings(own, earlier, findings)
        after = [of_group(decode(group, self._device)) for group in self.saved["param_groups"]]
        findings.changes += _describe(self.label, before, after)
        if earlier is None:
            findings.warnings += self._unknown(after)
        return replays and [group.get("lr") for group in before] != [group.get("lr") for group in after]

    @property
    def _device(self) -> Any:
        return next((p.device for group in self.optimizer.param_groups for p in group["params"]), None)

    @property
    def _outermost(self) -> list[tuple[LRScheduler, Tree]]:
        inner = {id(part) for one, _ in self.schedules for part in getattr(one, "_schedulers", ())}
        return [(one, saved) for one, saved in self.schedules if id(one) not in inner]

    def _rates(self) -> list[Any]:
        return [plain(group.get("lr")) for group in self.optimizer.param_groups]

    def _steps_to_replay(self, groups: list[Settings]) -> int | None:
        """None unless the saved rates are those that the schedules reach by counting steps together."""
        outermost = self._outermost
        if not outermost or any(isinstance(one, ReduceLROnPlateau) for one, _ in self.schedules):
            return None
        counts = {_count(decode(saved)) - _count(one.state_dict()) for one, saved in outermost}
        rates = [group.get("lr") for group in groups]
        set_them = any(plain(decode(saved, self._device).get("_last_lr")) == rates for _, saved in outermost)
        same_groups = len(groups) == len(self.optimizer.param_groups)
        return min(counts) if len(counts) == 1 and min(counts) >= 0 and set_them and same_groups else None

    def _replay(self, steps: int, findings: Findings, *, rescheduled: bool) -> None:
        schedules = [one for one, _ in self._outermost]
        first = [of_group(group) for group in self.optimizer.param_groups]
        first_rates, follows_steps = self._rates(), False
        try:
            with warnings.catch_warnings(action="ignore"):  # torch expects the optimiser to step first.
                for _ in range(steps):
                    for schedule in schedules:
                        schedule.step()
                    follows_steps = follows_steps or self._rates() != first_rates
        except ValueError as error:
            findings.misfits.append(f"The {self.label}'s schedule cannot reach its step {steps:,}: {error}")
            return
        if not (follows_steps or rescheduled):
            return  # Its function reads the script's state, which is not loaded yet.
        for schedule, saved in self.schedules:
            saved.update(encode(schedule.state_dict(), "schedule"))
        groups = zip(self.optimizer.param_groups, first, self.saved["param_groups"], strict=True)
        for group, made, saved in groups:
            scheduled = [name for name, value in of_group(group).items() if value != made.get(name)]
            saved.update({name: _copied(group[name]) for name in {*scheduled, *_RATES} & group.keys()})

    def _rescale(self, own: Settings, earlier: Settings, findings: Findings) -> None:
        """A rate that the script or a plateau has lowered stays lowered by the same factor."""
        counting = [one for one, _ in self.schedules if not isinstance(one, ReduceLROnPlateau)]
        if counting or len(own["groups"]) != len(self.saved["param_groups"]):
            findings.misfits.append(
                f"The {self.label} has another rate or schedule, which cannot be worked out from the "
                "checkpoint, because more than one thing sets the rate, or a group was added in training. "
                "Keep them as they were, or set the rate in the loop, from loop.global_step"
            )
            return
        for now, old, saved in zip(own["groups"], earlier["groups"], self.saved["param_groups"], strict=True):
            if now.get("lr") != old.get("lr"):
                rate = plain(decode(saved["lr"], self._device))
                # A function as the schedule records the groups' ratios, and takes them anew without this.
                follows_function = "lr_scale" not in now and saved.pop("lr_scale", None) is not None
                as_declared = follows_function or rate == old["lr"] or not old["lr"]
                saved["lr"] = now["lr"] if as_declared else rate * now["lr"] / old["lr"]
        for (schedule, saved), now, old in zip(
            self.schedules, own["schedules"], earlier["schedules"], strict=True
        ):
            for name, value in schedule.state_dict().items():
                if name != "_last_lr" and now["state"][name] != (was := old["state"].get(name)):
                    saved[name] = _copied(value)
                    findings.changes.append(f"{now['kind']}'s {name} goes from {was} to {plain(value)}")

    def _take_settings(self, own: Settings, earlier: Settings, findings: Findings) -> None:
        groups = self.optimizer.param_groups, own["groups"], earlier["groups"], self.saved["param_groups"]
        for group, now, old, saved in zip(*groups, strict=False):
            for name in [name for name in now if name != "lr" and now[name] != old.get(name, now[name])]:
                if name in _DECIDE_WHAT_IS_KEPT:
                    findings.misfits.append(f"The {self.label}'s {name} is {now[name]}, and was {old[name]}")
                saved[name] = _copied(group[name])

    def _unknown(self, groups: list[Settings]) -> Iterator[str]:
        for group, saved in zip(map(of_group, self.optimizer.param_groups), groups, strict=False):
            for name in [name for name in group if group[name] != saved.get(name, group[name])]:
                yield (
                    f"The {self.label}'s {name} stays at the checkpoint's {saved[name]}, and not at the "
                    f"script's {group[name]}, because Shoal cannot tell whether training had changed it"
                )


def _scheduling(declared: Settings) -> Any:
    return declared["schedules"], [[group.get(name) for name in _RATES] for group in declared["groups"]]


def _count(state: Tree) -> int:
    """How often a schedule has been stepped. A chain of them keeps no count of its own."""
    return int(state["last_epoch"]) if "last_epoch" in state else _count(state["_schedulers"][0])


def _copied(value: Any) -> Any:
    return encode(value, "setting", lambda _, tensor: tensor.clone())


def _describe(label: str, before: list[Settings], after: list[Settings]) -> Iterator[str]:
    for old, now in zip(before, after, strict=True):
        for name in [name for name in now if name != "initial_lr" and now[name] != old.get(name)]:
            values = [f"{one:.6g}" if isinstance(one, float) else one for one in (old.get(name), now[name])]
            yield f"The {label}'s {name} goes from {values[0]} to {values[1]}"
