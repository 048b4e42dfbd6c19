"""How much of the workers' time becomes progress while spot nodes come and go, without notice."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.elasticity.contenders import (
    WORKLOAD,
    Contender,
    OverlappedShoal,
    RayTrain,
    Shoal,
    StaleShoal,
    Torchft,
)
from benchmarks.elasticity.spot_trace import Stretch, first_stretch, read_changes, regular_kills
from benchmarks.elasticity.steps import (
    ROUND,
    Step,
    distinct_samples,
    nodes_with,
    repeated_samples,
    usual_gap_s,
)
from benchmarks.harness import note, print_table, wait_for

SAMPLE_S = 0.003
"""A worker sleeps this long for each sample, which sets the most samples that it could do."""
ON_RAY = (Shoal, StaleShoal, OverlappedShoal, RayTrain)


def start_plain_loop(folder: Path, until: float) -> subprocess.Popen[bytes]:
    """It runs beside the contender, because the machine's speed drifts from minute to minute."""
    folder.mkdir()
    params = json.dumps({"sample_s": SAMPLE_S, "log_dir": str(folder)})
    command = [sys.executable, str(WORKLOAD / "alone.py"), params, str(until)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"BENCHMARK_NODE": "alone"})


def without_last_rounds(steps: list[Step], nodes: set[str]) -> list[Step]:
    """Leaves out what these nodes trained after their last average, which torchft drops."""
    dropped = set()
    for node in nodes:
        own = [step.at for step in steps if step.node == node]
        dropped |= {(node, at) for at in own[len(own) // ROUND * ROUND :]}
    return [step for step in steps if (step.node, step.at) not in dropped]


def replay(contender: Contender, stretch: Stretch) -> list[str]:
    contender.start(contender.workers)
    wait_for(lambda: len(nodes_with(contender.log.read(), rounds=4)) == contender.workers, "the start")
    began = time.time()
    plain_loop = start_plain_loop(contender.folder / "alone", began + stretch.duration_s)
    places = dict(enumerate(contender.nodes))
    added_at, removed_at = dict.fromkeys(contender.nodes, began), {}
    for change in stretch.changes:
        time.sleep(max(0, began + change.at_s - time.time()))
        note(f"{contender.name}: {'adding' if change.added else 'removing'} the node in place {change.place}")
        now = time.time()
        if change.added:
            places[change.place] = contender.add_node()
            added_at[places[change.place]] = now
        else:
            contender.remove_node(places[change.place])
            removed_at[places[change.place]] = now
    time.sleep(max(0, began + stretch.duration_s - time.time()))
    ended = time.time()
    step_s = float(plain_loop.communicate()[0])

    steps = [step for step in contender.log.read() if step.at < ended]
    first_step_at = {step.node: max(step.at, began) for step in reversed(steps)}
    if isinstance(contender, Torchft):
        steps = without_last_rounds(steps, set(removed_at))
    before = [step for step in steps if step.at < began]
    done = distinct_samples(steps) - distinct_samples(before)
    done_steps = done / fmean(len(step.samples) for step in steps[len(before) :])
    up_s, present_s = (
        sum(removed_at.get(node, ended) - at for node, at in up_from.items())
        for up_from in (first_step_at, added_at)
    )
    shares = [
        done * SAMPLE_S / up_s,
        done * SAMPLE_S / present_s,
        (done * SAMPLE_S + done_steps * step_s) / up_s,
    ]
    lost_s = {
        "the workload's arithmetic": done_steps * step_s,
        "the contender's work in each step": done_steps * (usual_gap_s(steps, SAMPLE_S) - step_s),
        "samples done again": repeated_samples(steps) * SAMPLE_S,
    }
    lost_s["averages, pauses and the rest"] = up_s - done * SAMPLE_S - sum(lost_s.values())
    losses = ", ".join(f"{seconds / up_s:.1%} to {cause}" for cause, seconds in lost_s.items())
    print(f"In a plain loop, a step took {1000 * step_s:.2f} ms beyond its sleep.")
    print(f"Of its workers' time up, {contender.name} lost {losses}.", end="\n\n")
    if isinstance(contender, Shoal):
        # A sample in the log has been trained on. This shows that it has been committed, too.
        committed, trained = contender.pause().samples, distinct_samples(contender.log.read())
        if committed != trained:
            raise RuntimeError(f"{trained} samples were trained on, but {committed} committed")
    return [
        contender.name,
        f"{done:,}",
        f"{repeated_samples(steps):,}",
        *(f"{share:.1%}" for share in shares),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="?", help="Bamboo's folder; without it, kills are regular")
    parser.add_argument("--trace", default="p3-trace.csv")
    parser.add_argument("--nodes", type=int, default=3)
    parser.add_argument("--removals", type=int, default=3)
    parser.add_argument("--every-s", type=float, default=60, help="the mean time between removals")
    names = [one.name for one in (*ON_RAY, Torchft)]
    parser.add_argument("--only", nargs="+", choices=names, default=[Shoal.name, RayTrain.name])
    parser.add_argument("--torchft-python", type=Path, help="the Python of an environment that has torchft")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the logs")
    args = parser.parse_args()
    if Torchft.name in args.only and not args.torchft_python:
        parser.error("torchft needs --torchft-python")
    contenders: dict[str, Callable[..., Contender]] = {one.name: one for one in ON_RAY}
    contenders[Torchft.name] = partial(Torchft, python=args.torchft_python)
    if args.traces:
        try:
            changes = read_changes(args.traces / args.trace, args.nodes)
            stretch = first_stretch(changes, args.nodes, args.removals, args.every_s)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        print(
            f"{stretch.duration_s:.0f} s, at {stretch.speed_up:.0f} times the speed of {args.trace}:", end=" "
        )
    else:
        stretch = regular_kills(args.nodes, args.removals, args.every_s)
    print(*(f"{'+' if change.added else '-'}{change.at_s:.0f}" for change in stretch.changes), end="\n\n")

    shares = ["of the workers' time up", "with start-up counted", "of a plain loop's work in the time up"]
    rows = [["", "samples committed", "done again", *shares]]
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.only:
            folder = Path(args.keep or scratch, name).absolute()
            with contenders[name](folder, {"sample_s": SAMPLE_S}, args.nodes) as contender:
                rows.append(replay(contender, stretch))
            note(" ".join(rows[-1]))
    print_table(rows)


if __name__ == "__main__":
    main()
