"""Writes a script's new settings for its modules, such as dropout's `p`, into a checkpoint's state."""

from collections.abc import Iterator

from shoal.trainers.state.continuing.findings import Findings, some_of
from shoal.trainers.state.declared import Settings
from shoal.trainers.state.encoding import Tree


def adopt(own: Settings, earlier: Settings, saved: Tree, findings: Findings) -> None:
    """`saved` has each module's mode and fractional numbers, which are set when it is loaded."""
    other_mode = []
    for module in sorted(own.keys() & earlier.keys() & saved.keys()):
        numbers, before, kept = own[module], earlier[module], saved[module]
        # Many scripts set the mode in their loops, and then the checkpoint's is the one that they mean.
        if numbers["training"] not in (before["training"], kept["training"]):
            other_mode.append(module or "the model")
        for name in sorted(before.keys() - {"training"}):
            now, was = numbers.get(name), before[name]
            if now == was:
                continue
            # With nothing to load, the script's own value stays, whatever its type.
            if kept.pop(name, None) is not None or isinstance(now, float):
                path = f"{module}.{name}".lstrip(".")
                findings.changes.append(f"The model's {path} goes from {was} to {now}")
    if other_mode:
        findings.warnings.append(
            f"The checkpoint overwrites the new train() or eval() of {some_of(other_mode)}. "
            "For it to take effect, call it in the loop"
        )


def overwritten_buffers(own: Settings, earlier: Settings, weights: Tree) -> Iterator[str]:
    if changed := [name for name in own if name in weights and own[name] != earlier.get(name, own[name])]:
        yield f"The checkpoint overwrites the new values of the model's {some_of(changed)}"
