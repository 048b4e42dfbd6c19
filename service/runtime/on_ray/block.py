"""A block on Ray: an actor that holds one Ray Train run, whose workers are supervisors."""

import asyncio
import hashlib
import itertools
import logging
import secrets
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from shoal.service import ray_internals
from shoal.service.runtime.interface import Assignment, BlockOrder, BlockView
from shoal.service.runtime.node.environment import WorkerPlacement, base_environment, reserve_port
from shoal.service.runtime.node.fork_server import ForkServer
from shoal.service.runtime.node.gpu_memory import with_memory_limit
from shoal.service.runtime.node.notices import Notice, NoticeSource, watch
from shoal.service.runtime.node.supervisor import Supervisor
from shoal.service.runtime.on_ray.devices import ask_for_gpu_ids
from shoal.service.runtime.on_ray.nodes import NODE_LABEL, bundle

BLOCK_LABEL = "shoal/block"
"""No node has this label. Asking for any value of it but its own name marks a block's placement group."""

_DRAIN_POLL_S = 0.5
_UNSTATED_NOTICE_S = 30

_log = logging.getLogger(__name__)


@dataclass(frozen=True, order=True)
class _Arrival:
    """A Ray Train worker, before it has a rank."""

    node: str
    gpus: list[str]
    address: str


class BlockActor:
    """The actor. Its workers all read one list of orders, in which None means to stop."""

    async def __init__(  # type: ignore[misc]
        self, order: BlockOrder, notices: NoticeSource | None, device: PlacementGroup | None
    ) -> None:
        self._order = order
        self._shared_gpu = ask_for_gpu_ids(device) if device else None
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Condition()
        self._arrivals: list[_Arrival] = []
        self._orders: list[Assignment | Notice | None] = []
        self._assignments: list[str] = []
        self._finished: dict[int, str] = {}
        self._error: str | None = None
        self._run_over = asyncio.Event()
        self._token = secrets.token_hex(6)
        # torch is imported while Ray Train starts. Each command is told of its own GPUs later.
        env = with_memory_limit(base_environment(order.worker.cpus), order.worker.gpus)
        env.pop("CUDA_VISIBLE_DEVICES", None)
        self._fork_server = ForkServer(env)
        work = partial(_work, ray.get_runtime_context().current_actor, notices)
        threading.Thread(target=self._fit, args=[work], name="fit", daemon=True).start()
        threading.Thread(target=self._watch_nodes, name="drains", daemon=True).start()

    async def view(self) -> BlockView:
        latest = self._assignments[-1] if self._assignments else None
        if self._error:
            return BlockView("dead", latest, self._error)
        if not self._all_arrived():
            return BlockView("starting", latest)
        idle = all(self._finished.get(rank) == latest for rank in range(len(self._arrivals)))
        return BlockView("idle" if idle else "busy", latest)

    async def assign(self, assignment: Assignment) -> None:
        if assignment.id not in self._assignments:
            self._assignments.append(assignment.id)
            await self._announce(assignment)

    async def stop(self) -> None:
        """Ends the run in good order if it has started, so that it withdraws its claim on the autoscaler."""
        if self._all_arrived():
            await self._announce(None)
            await self._run_over.wait()

    async def placement(self, arrival: _Arrival) -> WorkerPlacement:
        if self._shared_gpu:
            arrival = replace(arrival, gpus=await self._shared_gpu)
        async with self._changed:
            if arrival not in self._arrivals:
                self._arrivals.append(arrival)
            self._changed.notify_all()
            await self._changed.wait_for(self._all_arrived)
        nodes = self._order.nodes
        queues = {node: iter(sorted(each for each in self._arrivals if each.node == node)) for node in nodes}
        ranked = [next(queues[node]) for node in nodes]
        return WorkerPlacement(
            rank=ranked.index(arrival),
            nodes=nodes,
            cpus=self._order.worker.cpus,
            gpus=[each.gpus for each in ranked],
            master=ranked[0].address,
            folder=Path(tempfile.gettempdir(), f"shoal-{self._token}-{nodes.index(arrival.node)}"),
            fork_server=self._fork_server.path if arrival.node == nodes[0] else None,
        )

    async def order(self, number: int) -> Assignment | Notice | None:
        async with self._changed:
            await self._changed.wait_for(lambda: number < len(self._orders))
        return self._orders[number]

    async def finished(self, rank: int, assignment: str, error: str | None) -> None:
        self._finished[rank] = assignment
        self._error = self._error or error

    def _all_arrived(self) -> bool:
        return len(self._arrivals) == len(self._order.nodes)

    async def _announce(self, order: Assignment | Notice | None) -> None:
        async with self._changed:
            self._orders.append(order)
            self._changed.notify_all()

    def _fit(self, work: Callable[[], None]) -> None:
        order, tag = self._order, block_tag(self._order.name)
        worker = replace(order.worker, gpus=0) if order.device else order.worker
        try:
            ray_internals.trainer(
                work,
                name=tag,
                scratch=self._fork_server.path.parent,
                num_workers=len(order.nodes),
                use_gpu=worker.gpus > 0,
                resources_per_worker=bundle(worker),
                label_selector=[{NODE_LABEL: node, BLOCK_LABEL: f"!{tag}"} for node in order.nodes],
            ).fit()
            self._error = self._error or "it was stopped"
        except Exception as error:
            _log.exception("block %s failed", order.name)
            self._error = self._error or f"Ray Train ended it: {' '.join(str(error).split())[:500]}"
        self._loop.call_soon_threadsafe(self._run_over.set)

    def _watch_nodes(self) -> None:
        """Passes drains on to the workers, who tell the coordinator even while the control plane is away."""
        known: dict[str, float | None] = {}
        while True:
            try:
                drains = {
                    node: at
                    for node, at in ray_internals.draining_nodes().items()
                    if node in self._order.nodes
                }
            except Exception:
                _log.exception("cannot ask Ray which nodes are draining")
            else:
                for _, deadline in drains.items() - known.items():
                    notice = Notice("Ray is draining the node", deadline or time.time() + _UNSTATED_NOTICE_S)
                    asyncio.run_coroutine_threadsafe(self._announce(notice), self._loop)
                known = drains
            time.sleep(_DRAIN_POLL_S)


def block_tag(name: str) -> str:
    """A block's name, in a form that a label's value can always take."""
    return hashlib.sha256(name.encode()).hexdigest()[:24]


def _work(block: Any, notices: NoticeSource | None) -> None:
    """What each Ray Train worker runs."""
    ray_internals.limit_exit()
    node = ray.get_runtime_context().get_node_id()
    host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
    with reserve_port(host) as port:
        placement = ray.get(block.placement.remote(_Arrival(node, gpus, f"{host}:{port.getsockname()[1]}")))
        supervisor = Supervisor(placement)

        def serve(assignment: Assignment) -> None:
            error = None
            try:
                supervisor.serve(assignment)
            except Exception as failure:
                _log.exception("the supervisor failed")
                error = f"its supervisor failed: {failure!r}"
            block.finished.remote(placement.rank, assignment.id, error)

        def heard(notice: Notice) -> None:
            supervisor.notice(notice)
            # That tells the scheduler, the autoscaler and the node's other blocks.
            ray_internals.drain_node(node, notice.reason, notice.deadline)

        if notices and placement.rank == placement.local_ranks[0]:
            watch(notices, heard)
        one_at_a_time = ThreadPoolExecutor(1)
        for number in itertools.count():
            match ray.get(block.order.remote(number)):
                case Assignment() as assignment:
                    one_at_a_time.submit(serve, assignment)
                case Notice() as notice:
                    supervisor.notice(notice)
                case None:
                    one_at_a_time.shutdown(wait=False, cancel_futures=True)
                    supervisor.abandon()
                    return
