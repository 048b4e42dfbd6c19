"""A picture of several policies on one workload."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from shoal.errors import Invalid
from shoal.schedulers.estimates.speed import Floats


def check_destination(path: Path) -> None:
    """Refuses before the replay what would fail after it."""
    if path.suffix.lower().removeprefix(".") not in FigureCanvasBase.get_supported_filetypes():
        raise Invalid(f"Cannot tell a picture format from {path.name!r}: end it in .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise Invalid(f"There is no folder {path.parent}.")


def plot(completion_times_s: Mapping[str, Floats], path: Path) -> None:
    """Draws each policy's mean completion time, and the distribution behind it."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    means, spread = figure.subplots(1, 2)
    for index, (policy, times_s) in enumerate(completion_times_s.items()):
        means.bar_label(means.barh(policy, times_s.mean(), color=f"C{index}"), fmt="{:,.0f}", padding=3)
        spread.ecdf(times_s, label=policy, color=f"C{index}")
    means.invert_yaxis()
    means.margins(x=0.15)
    means.set(xlabel="mean completion time (s)")
    spread.set(xscale="log", xlabel="completion time (s)", ylabel="fraction of jobs")
    spread.legend()
    figure.suptitle("Simulated")
    figure.savefig(path)
