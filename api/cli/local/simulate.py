"""`shoal simulate`: compares scheduling policies on a workload, with no server."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from shoal.api.cli.inputs import AsJson
from shoal.api.cli.output import format_table, note, print_json, say

if TYPE_CHECKING:
    from shoal.schedulers.simulator.measures import Summary


def simulate(
    workload: Annotated[
        Path | None, Option(metavar="CSV", help="Jobs in the Pollux or Philly format. Default: generated.")
    ] = None,
    profiles: Annotated[
        Path | None, Option(metavar="DIR", help="A Pollux workload's applications, a folder each.")
    ] = None,
    policy: Annotated[
        list[str] | None, Option(metavar="NAME", help="Repeat it to compare, or say `all`. Default: shoal.")
    ] = None,
    adaptive_batch: Annotated[bool, Option("--adaptive-batch", help="Let jobs change batch.")] = False,
    block_costs: Annotated[
        bool, Option("--block-costs", help="Resize by blocks at Shoal's costs, not by a 30 s restart.")
    ] = False,
    time_limits: Annotated[
        bool, Option("--time-limits", help="Jobs in the Philly format declare a time limit.")
    ] = False,
    resumable: Annotated[
        bool, Option("--resumable", help="Jobs in the Philly format keep their work when stopped.")
    ] = False,
    nodes: Annotated[int, Option(min=1, max=10_000, help="On-demand nodes.")] = 16,
    gpus_per_node: Annotated[int, Option(min=1, max=64)] = 4,
    spot_trace: Annotated[
        Path | None, Option(metavar="CSV", help="Spot nodes that come and go, in Bamboo's format.")
    ] = None,
    days: Annotated[
        tuple[float, float] | None, Option(metavar="FROM TO", help="Only the jobs submitted in these days.")
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the comparison: .png, .svg or .pdf.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Replay a workload under scheduling policies."""
    from shoal.schedulers import MoveCosts
    from shoal.schedulers.simulator import engine, measures, workloads

    policies = engine.policies_named(policy or ["shoal"])
    if plot:
        from shoal.schedulers.simulator import plot as pictures

        pictures.check_destination(plot)
    jobs = workloads.read_workload(workload, profiles) if workload else workloads.generated()
    if days:
        jobs = workloads.within_days(jobs, *days)
    if (time_limits or resumable) and not any(job.rigid for job in jobs):
        note("--time-limits and --resumable change nothing here: they apply to jobs in the Philly format.")
    setup = engine.Setup(
        nodes,
        gpus_per_node,
        adaptive_batch,
        costs=MoveCosts() if block_costs else engine.BENCHMARK_COSTS,
        spot_trace=workloads.read_spot_trace(spot_trace) if spot_trace else (),
        time_limits=time_limits,
        resumable=resumable,
    )

    replays = {name: engine.replay(jobs, name, setup) for name in policies}
    summaries = {name: measures.summarise(replay) for name, replay in replays.items()}
    if as_json:
        for name, summary in summaries.items():
            print_json({"policy": name, **asdict(summary)}, one_line=True)
    else:
        note(f"Simulated: {len(jobs):,} jobs on {nodes:,} nodes of {gpus_per_node} GPUs.")
        say(format_table(_HEADERS, [_row(name, summary) for name, summary in summaries.items()]))
    if plot:
        pictures.plot({name: measures.completion_times_s(replay) for name, replay in replays.items()}, plot)


_HEADERS = (
    "POLICY",
    "MEAN JCT",
    "P99 JCT",
    "MAKESPAN",
    "TO 90% LOSS",
    "FAIR",
    "BELOW GUARANTEE",
    "RESIZES",
    "LARGEST WAIT",
)


def _row(policy: str, summary: "Summary") -> list[str]:
    times_s = (summary.mean_jct_s, summary.p99_jct_s, summary.makespan_s, summary.mean_time_to_90_s)
    fractions = (summary.fair_fraction, summary.below_guarantee_fraction)
    return [
        policy,
        *("-" if time_s is None else f"{time_s:,.0f} s" for time_s in times_s),
        *("-" if fraction is None else f"{fraction:.1%}" for fraction in fractions),
        f"{summary.resizes_per_job:.1f}",
        f"{summary.largest_jobs_wait_s:,.0f} s",
    ]
