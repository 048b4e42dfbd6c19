"""How long the survivors pause, and how much is done again, when one of three workers comes or goes."""

import argparse
import math
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.elasticity.contenders import Contender, PinnedShoal, RayTrain, Shoal, StaleShoal, Torchft
from benchmarks.elasticity.steps import (
    ROUND,
    Step,
    extra_memory_mb,
    nodes_with,
    pause_s,
    repeated_samples,
    round_s,
)
from benchmarks.harness import note, print_table, running, wait_for

WORKERS = 3
MODELS = {"small": {"step_s": 0.025}, "100 MB": {"step_s": 0.1, "ballast_mb": 100}}
MODELS["1 GB"] = {"step_s": 0.1, "ballast_mb": 500, "ballast_momentum": True}
EVENTS = ["join", "retire", "drain", "kill", "busy", "freeze"]
RESIZES = {"join", "retire"}
SKIPPED = {
    # torchft takes no notices, and Ray Train cannot be asked to shrink.
    (Torchft.name, "small"): {"drain", "busy"},
    (Torchft.name, "100 MB"): {"drain", "busy"},
    (RayTrain.name, "small"): {"retire", "busy"},
    # A drain or a freeze takes Ray Train minutes, whatever the model.
    (RayTrain.name, "100 MB"): {"retire", "busy", "drain", "freeze"},
    # At 1 GB, Shoal's size is pinned, so it would wait for a lost worker's replacement.
    **{(name, "1 GB"): set(EVENTS) - RESIZES for name in (Shoal.name, Torchft.name)},
    **{(name, "1 GB"): set(EVENTS) for name in (RayTrain.name, StaleShoal.name)},
}
SETTLED_ROUNDS = 4
"""An event is over after this many rounds, which then serve as the baseline for the next event."""
NOTICE_S = 10
BUSY_S = 20
FROZEN_S = 5
"""Survivors that go on at once are still watched until the frozen node has been given up."""
GIVE_UP_S = 90


@dataclass(frozen=True)
class Outcome:
    pause_s: float
    repeated_samples: int
    round_s: float
    """A normal round, before the event."""
    extra_memory_mb: float


def measure(contender: Contender, events: list[str]) -> Iterator[tuple[str, Outcome]]:
    """Puts a job through the events. Whenever it is a worker short, another joins, which is measured too."""
    contender.start(WORKERS - 1)
    wait_for(lambda: len(nodes_with(contender.log.read(), 2 * SETTLED_ROUNDS)) == WORKERS - 1, "the start")
    for event in events:
        if len(workers_now(contender)) < WORKERS:
            yield "join", observe(contender, partial(join, contender))
        if event == "busy":
            yield event, observe(contender, partial(hog_the_cores, contender))
        elif event != "join":
            yield event, observe(contender, partial(leave, contender, event))


def observe(contender: Contender, event: Callable[[dict[str, int]], set[str]]) -> Outcome:
    """Measures one event. `event` takes the workers' pids by node, and returns the surviving nodes."""
    workers = workers_now(contender)
    repeated_before = repeated_samples(contender.log.read())
    event_at = time.time()
    survivors = event(workers)
    steps = contender.log.read()
    pause = pause_s(steps, survivors, event_at) if survivors else math.inf
    normal_s = round_s(steps, next(iter(workers)), event_at)
    return Outcome(
        pause, repeated_samples(steps) - repeated_before, normal_s, extra_memory_mb(steps, event_at)
    )


def workers_now(contender: Contender) -> dict[str, int]:
    """The pid on each node that took part in the last two rounds, the longest-serving first."""
    steps = contender.log.read()
    recent = {step.pid for step in steps[-2 * ROUND * WORKERS :]}
    return {step.node: step.pid for step in steps if step.pid in recent}


def join(contender: Contender, workers: dict[str, int]) -> set[str]:
    began = time.time()
    contender.grow()

    def settled() -> bool:
        newcomers = [step for step in contender.log.read(began) if step.pid not in workers.values()]
        return bool(newcomers) and len(training_since(contender, newcomers[0])) == WORKERS

    wait_for(settled, "a worker to join")
    return set(workers)


def leave(contender: Contender, event: str, workers: dict[str, int]) -> set[str]:
    node, pid = next(iter(workers.items()))
    match event:
        case "retire":
            contender.retire(node)
        case "kill":
            contender.kill_worker(node, pid)
        case "freeze":
            contender.freeze_node(node)
            time.sleep(FROZEN_S)
        case "drain":
            contender.drain_node(node, NOTICE_S)
            time.sleep(NOTICE_S)
            contender.remove_node(node)

    def survivors() -> set[str]:
        """The nodes that have gone on since some worker's last step, once there are enough of them."""
        latest = {step.pid: step for step in contender.log.read()}
        found = max((training_since(contender, latest[pid]) for pid in workers.values()), key=len)
        return found if len(found) >= WORKERS - 1 else set()

    try:
        return wait_for(survivors, "the survivors to go on", GIVE_UP_S)
    except TimeoutError:
        return set()
    finally:
        if event == "freeze":
            contender.remove_node(node)


def hog_the_cores(contender: Contender, workers: dict[str, int]) -> set[str]:
    with ExitStack() as hogs:
        for _ in range(2 * (os.cpu_count() or 1)):
            hogs.enter_context(running([sys.executable, "-c", "while True: pass"], Path(os.devnull)))
        time.sleep(BUSY_S)
    last = contender.log.read()[-1]
    wait_for(lambda: len(training_since(contender, last)) >= WORKERS - 1, "training to go on")
    if workers_now(contender) != workers:
        raise RuntimeError(f"a false alarm: {contender.name} gave up on a worker that was only slow")
    return set(workers)


def training_since(contender: Contender, since: Step) -> set[str]:
    """The nodes that have trained for `SETTLED_ROUNDS` since that step."""
    return nodes_with(contender.log.read(since.at), SETTLED_ROUNDS)


def describe(outcomes: list[Outcome]) -> str:
    """Such as `0.080 s (worst of 5: 0.110); 96`: the median pause, and the median of samples done again."""
    if not outcomes:
        return "–"
    pauses = [outcome.pause_s for outcome in outcomes]
    if math.isinf(median(pauses)):
        return f"over {GIVE_UP_S} s"
    worst = f" (worst of {len(pauses)}: {max(pauses):.3f})" if len(pauses) > 1 else ""
    return f"{median(pauses):.3f} s{worst}; {median(o.repeated_samples for o in outcomes):.0f}"


def describe_joins(joins: list[Outcome]) -> list[str]:
    """The median round, the median pause in such rounds, and the most extra memory."""
    rounds = median(join.pause_s / join.round_s for join in joins)
    memory_mb = max(join.extra_memory_mb for join in joins)
    return [f"{median(join.round_s for join in joins):.2f} s", f"{rounds:.2f}", f"{memory_mb:.0f} MB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torchft-python", type=Path, help="the Python of an environment that has torchft")
    parser.add_argument("--kills", type=int, default=5, help="how many workers are killed on the small model")
    parser.add_argument("--retires", type=int, default=1, help="how many retire; one joins before each")
    parser.add_argument("--freezes", type=int, default=1, help="how many nodes freeze")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["small", "100 MB"])
    parser.add_argument("--events", nargs="+", choices=EVENTS, default=EVENTS)
    parser.add_argument(
        "--only", nargs="+", choices=[one.name for one in (Shoal, StaleShoal, Torchft, RayTrain)]
    )
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the logs")
    args = parser.parse_args()

    contenders: dict[str, Callable[..., Contender]] = {one.name: one for one in (Shoal, StaleShoal, RayTrain)}
    if args.torchft_python:
        contenders[Torchft.name] = partial(Torchft, python=args.torchft_python)
    if args.only:
        if not contenders.keys() >= set(args.only):
            parser.error("torchft needs --torchft-python")
        contenders = {name: contenders[name] for name in args.only}

    rows = [["model", "event", *contenders]]
    joins = [
        ["model", "contender", "a normal round", "pause at a join, in rounds", "a worker's extra memory"]
    ]
    with tempfile.TemporaryDirectory() as scratch:
        for model in args.models:
            repeats = {
                "retire": args.retires,
                "freeze": args.freezes,
                "kill": args.kills if model == "small" else 1,
            }
            events = [event for event in EVENTS if event in args.events for _ in range(repeats.get(event, 1))]
            outcomes: dict[tuple[str, str], list[Outcome]] = defaultdict(list)
            for name, make in contenders.items():
                its_events = [event for event in events if event not in SKIPPED.get((name, model), ())]
                if not its_events:
                    continue
                maker = PinnedShoal if make is Shoal and RESIZES.issuperset(its_events) else make
                with maker(Path(args.keep or scratch, model, name).absolute(), MODELS[model], WORKERS) as job:
                    for event, outcome in measure(job, its_events):
                        note(f"{model}, {name}, {event}: {describe([outcome])}")
                        outcomes[event, name].append(outcome)
                if outcomes["join", name]:
                    joins.append([model, name, *describe_joins(outcomes["join", name])])
            for event in dict.fromkeys(events):
                rows.append([model, event, *(describe(outcomes[event, name]) for name in contenders)])
    print_table(rows)
    print_table(joins)


if __name__ == "__main__":
    main()
