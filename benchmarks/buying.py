"""Three ways to buy nodes, on Bamboo's traces of spot instances. Every figure is simulated.

    python -m benchmarks.buying DATA [--trace p3] [--spot-price 3.6]

DATA holds the folders pollux/ and bamboo/.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from benchmarks.harness import note, print_table
from shoal.schedulers import MoveCosts, Pool, Resources
from shoal.schedulers.simulator.cloud import Cloud
from shoal.schedulers.simulator.engine import Setup
from shoal.schedulers.simulator.market import replay_buying
from shoal.schedulers.simulator.workloads import DAY_S, as_rigid, read_spot_trace, read_workload

WORKLOADS = range(5, 9)
UNTIL_S = 3 * DAY_S
SETUP = Setup(costs=MoveCosts())
ON_DEMAND = Pool("on-demand", Resources(gpus=SETUP.gpus_per_node), SETUP.nodes, price=12)
KINDS = {
    "elastic": SETUP,
    "fixed-size, `resumable`": replace(SETUP, resumable=True),
    "fixed-size, with a time limit": replace(SETUP, time_limits=True),
    "fixed-size, nothing declared": SETUP,
}


class BlindCloud(Cloud):
    """Hides its preemptions from the policy, which then buys the lowest price until that is sold out."""

    def pools(self) -> tuple[Pool, ...]:
        return tuple(replace(pool, preemption_rate=0) for pool in super().pools())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--trace", choices=["p3", "g4dn"], default="p3")
    parser.add_argument("--spot-price", type=float, default=3.6, help="of a node-hour; on demand it is 12")
    arguments = parser.parse_args()
    if not 0 < arguments.spot_price < (ON_DEMAND.price or 0):
        parser.error("--spot-price must lie between 0 and 12")

    trace = read_spot_trace(arguments.data / "bamboo" / f"{arguments.trace}-trace.csv")
    folder = arguments.data / "pollux"
    elastic = [
        read_workload(folder / "workloads" / f"workload-{n}.csv", folder / "traces") for n in WORKLOADS
    ]
    rigid = [[as_rigid(job, SETUP.gpus_per_node) for job in jobs] for jobs in elastic]
    spot = replace(ON_DEMAND, name="spot", spot=True, price=arguments.spot_price)
    ways = {
        "on-demand only": (Cloud, [ON_DEMAND]),
        "spot first": (BlindCloud, [spot, ON_DEMAND]),
        "by price": (Cloud, [spot, ON_DEMAND]),
    }

    rows = [["jobs", "buying", "cost", "mean completion time (s)", "node-hours on spot", "unfinished"]]
    for kind, setup in KINDS.items():
        for way, (cloud_class, pools) in ways.items():
            note(f"{kind}: {way}")
            clouds = [cloud_class(pools, trace, seed) for seed in WORKLOADS]
            bills = [
                replay_buying(jobs, "shoal", setup, cloud, UNTIL_S)
                for jobs, cloud in zip(elastic if kind == "elastic" else rigid, clouds, strict=True)
            ]
            on_spot = sum(cloud.node_hours["spot"] for cloud in clouds)
            unfinished = sum(bill.unfinished for bill in bills)
            over = "over " if unfinished else ""
            rows.append(
                [
                    kind,
                    way,
                    f"{over}{fmean(bill.cost for bill in bills):,.0f}",
                    f"{over}{fmean(bill.mean_jct_s for bill in bills):,.0f}",
                    f"{on_spot / sum(sum(cloud.node_hours.values()) for cloud in clouds):.0%}",
                    str(unfinished),
                ]
            )
    print_table(rows)


if __name__ == "__main__":
    main()
