"""A simulated cloud and its autoscaler: nodes are ordered, boot, are paid for, and are given back or lost."""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from shoal.schedulers.pools.supply import HOUR_S, Supply
from shoal.schedulers.simulator.workloads import NodeChange
from shoal.schedulers.snapshot import Node, Pool

IDLE_S = 300  # As in the chart.


@dataclass
class _Rented:
    pool: Pool
    machine: str | None  # Its name in the trace, if it is a spot node.
    ready_at_s: float
    used_at_s: float


class Cloud:
    """Spot pools share the machines that the trace has at the time. Other pools never run out."""

    def __init__(self, pools: Sequence[Pool], trace: Sequence[NodeChange], seed: int = 0) -> None:
        self.cost = 0.0
        self.node_hours: dict[str, float] = defaultdict(float)
        self.nodes: dict[str, Node] = {}
        self._pools = pools
        self._supply = {pool.name: Supply(pool.name, 0) for pool in pools}
        self._changes = _repeated(trace)
        self._next = next(self._changes, None)
        self._machines: set[str] = set()
        self._rented: dict[str, _Rented] = {}
        self._wanted: Mapping[str, int] = {}
        self._now_s, self._ids, self._random = 0.0, itertools.count(), random.Random(seed)

    def pools(self) -> tuple[Pool, ...]:
        """The pools with what has been seen of them so far, as the service would show them to a policy."""
        return tuple(self._supply[pool.name].applied_to(pool, self._now_s) for pool in self._pools)

    def order(self, wanted: Mapping[str, int]) -> None:
        """Replaces the demand. Nodes that are booting count towards it."""
        self._wanted = wanted
        booting = Counter(one.pool.name for name, one in self._rented.items() if name not in self.nodes)
        for pool in self._pools:
            count = max(0, wanted.get(pool.name, 0) - booting[pool.name])
            free = sorted(self._machines - {one.machine for one in self._rented.values()})
            machines = self._random.sample(free, min(count, len(free))) if pool.spot else [None] * count
            for machine in machines:
                at_s = self._now_s + pool.boot_s
                self._rented[f"{pool.name}-{next(self._ids)}"] = _Rented(pool, machine, at_s, at_s)

    def advance(self, now_s: float, in_use: Collection[str]) -> list[str]:
        """Pays for the time since the last call, and changes `nodes`. Returns those that were preempted."""
        hours, self._now_s = (now_s - self._now_s) / HOUR_S, now_s
        removed, before, lost = self._follow_trace(), self.nodes.copy(), []
        for name, rented in list(self._rented.items()):
            pool = rented.pool
            self.node_hours[pool.name] += hours
            self.cost += hours * (pool.price or 0)
            if name in in_use:
                rented.used_at_s = now_s
            if rented.machine in removed or now_s - rented.used_at_s >= IDLE_S:
                del self._rented[name]
                self.nodes.pop(name, None)
                if rented.machine in removed and name in before:
                    lost.append(name)
            elif name not in before and rented.ready_at_s <= now_s:
                self.nodes[name] = Node(name, pool.capacity, spot=pool.spot, pool=pool.name)
        self._record(before, lost)
        return lost

    def _follow_trace(self) -> set[str]:
        """Returns the machines that have been taken away."""
        removed = set()
        while (change := self._next) and change.time_s <= self._now_s:
            self._next = next(self._changes, None)
            if change.added:
                self._machines.add(change.node)
            else:
                self._machines.discard(change.node)
                removed.add(change.node)
        return removed

    def _record(self, before: Mapping[str, Node], lost: Collection[str]) -> None:
        had = Counter(node.pool for node in before.values())
        losses = Counter(before[name].pool for name in lost)
        came = {node.pool for name, node in self.nodes.items() if name not in before}
        for name, supply in self._supply.items():
            measured = supply.measured(self._now_s, had[name], losses[name])
            self._supply[name] = measured.awaited(
                self._now_s, asked=name in self._wanted, delivered=name in came
            )


def _repeated(trace: Sequence[NodeChange]) -> Iterator[NodeChange]:
    """The trace, again and again. A lap's survivors stand in for the next one's first additions."""
    survivors: list[str] = []
    repeats = any(change.time_s and not change.added for change in trace)
    for lap in itertools.count() if repeats else [0]:
        names: dict[str, str] = {}
        for time_s, added, node in trace:
            if added and survivors:
                names[node] = survivors.pop()
            else:
                name = names.setdefault(node, f"{node}/{lap}") if added else names.pop(node, node)
                yield NodeChange(time_s + lap * trace[-1].time_s, added, name)
        survivors = list(names.values())
