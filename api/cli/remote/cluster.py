"""The commands that show the cluster and change its settings."""

from pathlib import Path
from typing import Annotated

import typer

from shoal import wire
from shoal.api.cli.inputs import AsJson, validated
from shoal.api.cli.output import format_fields, format_table, print_result
from shoal.api.formats import short_id
from shoal.client import Client
from shoal.document import parse, parse_file
from shoal.errors import Invalid

app = typer.Typer(help="Show the nodes and who holds them, or change the cluster's settings.")


@app.callback(invoke_without_command=True)
def _show_cluster(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        _print_cluster(Client().cluster(), as_json)


@app.command("set")
def set_cluster(
    policy: Annotated[str | None, typer.Option(help="The scheduling policy.")] = None,
    max_nodes: Annotated[
        str | None, typer.Option(metavar="N", help="The autoscaler's cap; null lifts it.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option(help="YAML or JSON with any of these, pools and prices.")
    ] = None,
    reopen: Annotated[
        list[str] | None, typer.Option(metavar="NODE", help="Reopen a node that failures have closed.")
    ] = None,
    allow_webhook_host: Annotated[
        list[str] | None, typer.Option(metavar="HOST[:PORT]", help="Let tenants' webhooks go to this host.")
    ] = None,
    forbid_webhook_host: Annotated[
        list[str] | None, typer.Option(metavar="HOST[:PORT]", help="Take a host off that list.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Change the policy, the autoscaler's pools and cap, prices or webhooks' hosts, or reopen nodes."""
    fields = parse_file(file).data if file else {}
    if not isinstance(fields, dict):
        raise Invalid(f"{file} should hold a mapping")
    if policy is not None:
        fields["policy"] = policy
    if reopen:
        fields["reopen"] = reopen
    if max_nodes is not None:
        fields["max_nodes"] = parse(max_nodes.encode(), what="--max-nodes").data
    if allow_webhook_host or forbid_webhook_host:
        if "webhook_hosts" in fields:
            raise Invalid(f"give the webhooks' hosts either in {file} or as options")
        fields["webhook_hosts"] = _webhook_hosts(allow_webhook_host or [], forbid_webhook_host or [])
    _print_cluster(Client().update_cluster(validated(wire.ClusterPatch, **fields)), as_json)


def _webhook_hosts(allowed: list[str], forbidden: list[str]) -> list[str]:
    present = Client().cluster().webhook_hosts
    for host in forbidden:
        if host not in present:
            raise Invalid(
                f"{host} is not among the webhooks' hosts: {', '.join(present) or 'there are none'}"
            )
    return [host for host in present if host not in forbidden] + allowed


def _print_cluster(view: wire.Cluster, as_json: bool) -> None:
    fields = {
        "warning": "" if view.reachable else "the cluster does not answer; this is how it was last seen",
        "policy": view.policy,
        "in use": _format_held(view.in_use, view.capacity),
        "max nodes": view.max_nodes,
        "webhook hosts": ", ".join(view.webhook_hosts),
        "autoscaler": "not at work; run `shoal doctor`" if view.autoscaler_up is False else "",
    }
    headers = ["POOL", "NODES", "WANTED", "PRICE/H", "PREEMPTIONS/NODE-H", "SOLD OUT"]
    pools = format_table(headers, [_pool_row(pool, view) for pool in view.pools]) if view.pools else ""
    nodes = format_table(["NODE", "HOST", "KIND", "IN USE", "BLOCKS", "CLOSED"], map(_node_row, view.nodes))
    print_result(view, "\n\n".join(filter(None, [format_fields(fields), pools, nodes])), as_json)


def _pool_row(pool: wire.Pool, view: wire.Cluster) -> tuple[object, ...]:
    wanted = view.nodes_wanted.get(pool.name, 0)
    if not (supply := next((one for one in view.supply if one.pool == pool.name), None)):
        return pool.name, f"up to {pool.max_nodes}", wanted, "-", "-", "-"  # A server of release 0.1.0.
    price = "-" if supply.price is None else f"{supply.price:g}"
    nodes, rate = f"{supply.nodes} of {pool.max_nodes}", f"{supply.preemption_rate:.3f}"
    return pool.name, nodes, wanted, price, rate, "yes" if supply.sold_out else "no"


def _node_row(node: wire.Node) -> tuple[str, ...]:
    kind = f"{'spot' if node.spot else 'on-demand'} {node.gpu_type or ''}"
    held = _format_held(node.in_use, node.capacity)
    blocks = ", ".join(f"{part.job or part.tenant} x{part.workers} {part.state}" for part in node.blocks)
    return short_id(node.id), node.host or "-", kind, held, blocks or "-", node.closed or "-"


def _format_held(held: wire.Resources, capacity: wire.Resources) -> str:
    return ", ".join(f"{getattr(held, name):g}/{whole:.4g} {name}" for name, whole in capacity if whole)
