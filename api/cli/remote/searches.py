"""The commands that watch and steer searches. `shoal submit` starts one."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated

import typer

from shoal.api.cli.inputs import AsJson, Limit, OnlyMine, OnlyOwner, OnlyTenant, chosen_owner
from shoal.api.cli.lists import first_of
from shoal.api.cli.output import EXIT_STATUS, INTERRUPTED, format_table, note, print_json, print_result
from shoal.api.formats import format_number
from shoal.api.leaderboard import Leaderboard
from shoal.client import Client
from shoal.document import parse
from shoal.errors import Invalid, NotFound
from shoal.search_spec import MAX_TRIALS, SEED
from shoal.search_wire import Search, SearchPatch, SearchSummary, Trial
from shoal.specfile import validate

_MOST_REASONS = 10

SearchId = Annotated[str, typer.Argument(metavar="SEARCH", help="The search's id.")]

app = typer.Typer(help="Watch and steer searches.", no_args_is_help=True)


@app.command("list")
def list_searches(
    tenant: OnlyTenant = None,
    owner: OnlyOwner = None,
    mine: OnlyMine = False,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """List searches, newest first."""
    client = Client()
    found = first_of(
        client.searches(tenant=tenant, owner=chosen_owner(client, owner, mine)), limit, "searches"
    )
    rows = [
        (one.id, one.name, one.tenant, one.owner or "-", one.state, _format_trials(one), one.reason)
        for one in found
    ]
    headers = ["ID", "NAME", "TENANT", "OWNER", "STATE", "TRIALS", "REASON"]
    print_result(found, format_table(headers, rows), as_json)


@app.command()
def show(
    search_id: SearchId,
    live: Annotated[bool, typer.Option("--follow", "-f", help="Go on until it is over.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a search's leaderboard."""
    client = Client()
    search = client.search(search_id)
    if live:
        follow(client, search, as_json)
    else:
        _print_whole(search, as_json)


@app.command()
def best(search_id: SearchId) -> None:
    """Print the best trial's spec, which `shoal submit` takes."""
    search = Client().search(search_id)
    if search.spec.search.metric is None:
        raise NotFound(f"search {search_id} is a job array: it has no metric, and so no best trial")
    if search.best is None:
        raise NotFound(f"no trial of search {search_id} has a value yet")
    print_json(search.best.spec)


@app.command()
def export(search_id: SearchId) -> None:
    """Print the leaderboard as CSV."""
    sys.stdout.buffer.write(Client().export_search(search_id))


@app.command()
def cancel(search_id: SearchId, as_json: AsJson = False) -> None:
    """End a search and its open trials."""
    print_summary(Client().cancel_search(search_id), as_json)


@app.command()
def pause(search_id: SearchId, as_json: AsJson = False) -> None:
    """Pause a search and its open trials."""
    print_summary(Client().pause_search(search_id), as_json)


@app.command()
def resume(search_id: SearchId, as_json: AsJson = False) -> None:
    """Resume a paused search."""
    print_summary(Client().resume_search(search_id), as_json)


@app.command()
def extend(
    search_id: SearchId,
    trials: Annotated[int | None, typer.Option(min=1, max=MAX_TRIALS, help="Settings in all.")] = None,
    worker_hours: Annotated[float | None, typer.Option(help="In all.")] = None,
    time_s: Annotated[float | None, typer.Option(help="In all.")] = None,
    target: Annotated[float | None, typer.Option(help="The value that is good enough.")] = None,
    as_json: AsJson = False,
) -> None:
    """Change a search's budgets. A search that has already succeeded runs on."""
    budgets = {"trials": trials, "worker_hours": worker_hours, "time_s": time_s, "target": target}
    if not (given := {name: value for name, value in budgets.items() if value is not None}):
        raise Invalid("give --trials, --worker-hours, --time-s or --target")
    patch = validate(SearchPatch, parse(json.dumps(given).encode()))
    print_summary(Client().extend_search(search_id, patch), as_json)


def follow(client: Client, search: Search, as_json: bool) -> None:
    """Follows a search with a live table, or off a terminal a line for each trial. Exits with its status."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    note(f"Following {search.id}. Ctrl-C detaches and leaves it running.")
    console, ended = Console(stderr=True), set()
    with suppress(KeyboardInterrupt), Live(console=console, transient=True, auto_refresh=False) as live:
        for search in client.follow_search(search.id):  # noqa: B020
            if console.is_interactive:
                # On a short screen the open trials matter more than the tail of the leaderboard.
                shown = sorted(search.leaderboard, key=lambda trial: trial.state.final and trial.rank != 1)
                kept = {trial.number for trial in shown[: max(1, console.height - 4)]}
                table = _leaderboard(search, [one for one in search.leaderboard if one.number in kept])
                live.update(Text(table, no_wrap=True, overflow="ellipsis"), refresh=True)
                continue
            for trial in search.trials:
                if trial.state.final and trial.number not in ended:
                    ended.add(trial.number)
                    note(f"Trial {trial.number} ({trial.id}) {trial.state}: {trial.reason}")
    _print_whole(search, as_json)
    raise typer.Exit(EXIT_STATUS.get(search.state, INTERRUPTED))


def print_summary(search: SearchSummary, as_json: bool) -> None:
    print_result(search, f"{search.id} {search.state}: {search.reason}", as_json)


def _print_whole(search: Search, as_json: bool) -> None:
    text = _leaderboard(search, search.leaderboard)
    if reasons := _reasons_without_rank(search):
        text += f"\n\n{reasons}"
    if search.best and search.best_checkpoint:
        text += f"\n\nThe best weights: shoal download {search.best.id} --checkpoint {search.best_checkpoint}"
    elif search.best and search.best.state.final:
        text += f"\n\nThe best trial's files: shoal download {search.best.id}"
    if search.best and search.state == "succeeded":
        text += f"\nTo keep it as a model: shoal models register NAME {search.id}"
    print_result(search, text, as_json)


def _reasons_without_rank(search: Search) -> str:
    """Why the first few trials that ended without a value have none."""
    if search.spec.search.metric is None:
        return ""
    unranked = [trial for trial in search.trials if trial.state.final and trial.value is None]
    lines = [(f"Trial {trial.number}:", trial.reason) for trial in unranked[:_MOST_REASONS]]
    more = f"\n{len(unranked) - len(lines)} more have no rank." if len(unranked) > len(lines) else ""
    return format_table(["", ""], lines) + more


def _leaderboard(search: Search, trials: list[Trial]) -> str:
    goal, board = search.spec.search, Leaderboard(search)
    columns: list[tuple[str, Callable[[Trial], object]]] = [
        ("TRIAL", lambda trial: trial.number),
        ("JOB", lambda trial: trial.id),
        ("STATE", board.status),
        ("WORKERS", lambda trial: len(trial.workers)),
        ("DONE", _format_progress),
    ]
    if goal.metric:
        columns.insert(0, ("RANK", lambda trial: trial.rank))
        columns.append(
            (goal.metric, lambda one: None if one.value is None else board.format_value(one.value))
        )
    if goal.metric and goal.repeats > 1:
        columns.append(("MEAN", lambda one: None if one.mean is None else board.format_mean(one.mean)))
        columns.append(("SPREAD", lambda one: None if one.spread is None else format_number(one.spread)))
    if goal.repeats > 1:
        columns.append((SEED, lambda trial: trial.spec.params.get("seed")))
    columns += [(name, partial(board.setting, column=name)) for name in board.space.columns]
    rows = [["-" if (cell := of(trial)) is None else cell for _, of in columns] for trial in trials]
    summary = format_table([f"{search.id} {search.state}: {search.reason}"], [])
    return f"{summary}\n\n{format_table([title for title, _ in columns], rows)}"


def _format_trials(search: SearchSummary) -> str:
    return f"{search.trials_ended}/{search.trials_wanted}"


def _format_progress(trial: Trial) -> str | None:
    if trial.total_samples:
        return f"{trial.samples / trial.total_samples:.0%}"
    return f"step {trial.samples:,}" if trial.unit == "steps" else None
