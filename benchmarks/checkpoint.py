"""How long training stands still for a checkpoint of 100 MB, against a blocking `torch.save` with fsync."""

import argparse
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.elasticity.contenders import Shoal
from benchmarks.elasticity.steps import nodes_with, pause_s
from benchmarks.harness import print_table, wait_for

WORKLOAD = {"step_s": 0.025, "ballast_mb": 100}
EVERY_S = 4
NEVER_S = 1e6


def pauses(folder: Path, saves: int, *, shoal_every_s: float, blocking_every_s: float) -> list[float]:
    """The longest pause of a job of one worker in each `EVERY_S`."""
    with Shoal(folder, WORKLOAD | {"save_every_s": blocking_every_s}, workers=1) as job:
        job.start(1, checkpoints={"every_s": shoal_every_s, "keep": 2 * saves + 2})
        [node] = wait_for(lambda: nodes_with(job.log.read(), rounds=4), "the start")
        # Each interval is a little longer than the time between saves, so it is sure to hold one.
        bounds = [time.time() + n * 1.25 * EVERY_S for n in range(saves + 1)]
        time.sleep(bounds[-1] - time.time())
        written = len([*job.client.checkpoints(job.job_id), *folder.glob("blocking-*")])
        if written < saves:
            raise RuntimeError(f"only {written} of {saves} checkpoints were written")
        steps = job.log.read()
    return [pause_s([s for s in steps if s.at < end], {node}, start) for start, end in pairwise(bounds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--saves", type=int, default=5)
    args = parser.parse_args()

    ways = {"Shoal's checkpoint": (EVERY_S, NEVER_S), "blocking `torch.save` with fsync": (NEVER_S, EVERY_S)}
    rows = [["100 MB", "median pause", f"worst of {args.saves}"]]
    for way, (shoal_s, blocking_s) in ways.items():
        with tempfile.TemporaryDirectory() as scratch:
            found = pauses(
                Path(scratch, "job"), args.saves, shoal_every_s=shoal_s, blocking_every_s=blocking_s
            )
        rows.append([way, f"{median(found):.3f} s", f"{max(found):.3f} s"])
    print_table(rows)


if __name__ == "__main__":
    main()
