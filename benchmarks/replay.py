"""How much of the workers' time becomes progress while spot nodes come and go, without notice."""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.elasticity.contenders import Contender, RayTrain, Shoal
from benchmarks.elasticity.spot_trace import Stretch, first_stretch, read_changes
from benchmarks.elasticity.steps import distinct_samples, nodes_with, repeated_samples
from benchmarks.harness import note, print_table, wait_for

SAMPLE_S = 0.003
"""A worker sleeps this long for each sample, which sets the most samples that it could do."""


def replay(contender: Contender, stretch: Stretch) -> list[str]:
    contender.start(contender.workers)
    wait_for(lambda: len(nodes_with(contender.log.read(), rounds=4)) == contender.workers, "the start")
    began = time.time()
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

    steps = [step for step in contender.log.read() if step.at < ended]
    before = [step for step in steps if step.at < began]
    done = distinct_samples(steps) - distinct_samples(before)
    first_step_at = {step.node: max(step.at, began) for step in reversed(steps)}
    shares = [
        done * SAMPLE_S / sum(removed_at.get(node, ended) - at for node, at in up_from.items())
        for up_from in (first_step_at, added_at)
    ]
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
    parser.add_argument("traces", type=Path, help="the folder of Bamboo's traces")
    parser.add_argument("--trace", default="p3-trace.csv")
    parser.add_argument("--nodes", type=int, default=3)
    parser.add_argument("--removals", type=int, default=3)
    parser.add_argument("--every-s", type=float, default=60, help="the mean time between removals")
    parser.add_argument("--only", choices=[Shoal.name, RayTrain.name])
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the logs")
    args = parser.parse_args()
    try:
        changes = read_changes(args.traces / args.trace, args.nodes)
        stretch = first_stretch(changes, args.nodes, args.removals, args.every_s)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"{stretch.duration_s:.0f} s, at {stretch.speed_up:.0f} times the speed of {args.trace}:", end=" ")
    print(*(f"{'+' if change.added else '-'}{change.at_s:.0f}" for change in stretch.changes), end="\n\n")

    rows = [["", "samples committed", "done again", "of the workers' time up", "with start-up counted"]]
    with tempfile.TemporaryDirectory() as scratch:
        for make in (Shoal, RayTrain):
            if args.only in (None, make.name):
                folder = Path(args.keep or scratch, make.name).absolute()
                with make(folder, {"sample_s": SAMPLE_S}, args.nodes) as contender:
                    rows.append(replay(contender, stretch))
                note(" ".join(rows[-1]))
    print_table(rows)


if __name__ == "__main__":
    main()
