"""How the command line and the web pages both write workers' use and stacks."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from shoal.inside_wire import Thread, WorkerUse

_MOST_NAMED = 8


def in_order(points: Iterable[WorkerUse]) -> list[WorkerUse]:
    """By block and rank, with `b9` before `b10`."""
    return sorted(points, key=lambda point: (len(point.block), point.block, point.rank))


def format_gpu_busy(point: WorkerUse) -> str:
    if point.gpu_busy is None:
        return ""
    return f"{point.gpu_busy:.0%}" + " (with other jobs)" * point.gpu_with_others


def format_workers(workers: Sequence[str]) -> str:
    more = f" and {len(workers) - _MOST_NAMED:,} more" * (len(workers) > _MOST_NAMED)
    return ", ".join(workers[:_MOST_NAMED]) + more


def format_threads(threads: Sequence[Thread]) -> list[str]:
    """A line for each kind, such as `MainThread of python, waiting: b3/0 (gpu-7, pid 412)`."""
    kinds: dict[str, dict[tuple[str, str | None], list[int]]] = defaultdict(lambda: defaultdict(list))
    for one in threads:
        # The threads of a pool differ only in the numbers in their names.
        name = one.name.rstrip("0123456789").rstrip("_-") or one.name
        kind = f"{name} of {one.process}, {'running' if one.active else 'waiting'}"
        kinds[kind][one.worker, one.host].append(one.pid)
    return [
        f"{kind}: {format_workers([_format_place(*place, pids) for place, pids in places.items()])}"
        for kind, places in kinds.items()
    ]


def _format_place(worker: str, host: str | None, pids: list[int]) -> str:
    processes = f"pid {pids[0]}" if len(set(pids)) == 1 else f"{len(set(pids))} processes"
    threads = f"{len(pids)} threads" if len(pids) > len(set(pids)) else None
    return f"{worker} ({', '.join(filter(None, [host, processes, threads]))})"
