"""The child process that is connected to Ray, and makes the calls that the server sends it."""

import logging
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shoal.protocol.version import PROTOCOL, describe_mismatch
from shoal.service import ray_internals
from shoal.service.coordinator.control import AttemptSettings
from shoal.service.runtime.interface import (
    Assignment,
    BlockOrder,
    BlockView,
    ClusterIncompatible,
    ClusterUnreachable,
    ClusterView,
    Node,
    NodeDemand,
)
from shoal.service.runtime.node.notices import NoticeSource
from shoal.service.runtime.on_ray import versions
from shoal.service.runtime.on_ray.block import BLOCK_LABEL, BlockActor, block_tag
from shoal.service.runtime.on_ray.coordinator import CoordinatorActor
from shoal.service.runtime.on_ray.devices import HeldDevices
from shoal.service.runtime.on_ray.nodes import AutoscalerRequests, AutoscalerWatch, living_nodes, lost_nodes

_BLOCK = versions.actor_name("block", "")
_COORDINATOR = versions.actor_name("coordinator", "")
_STOP_GRACE_S = 4
_PROTOCOLS_PATIENCE_S = 20
_SWEEP_INTERVAL_S = 2

_log = logging.getLogger(__name__)


@dataclass
class _Actor:
    """An actor, and its latest answer to `view`. A slow or frozen actor delays no other."""

    handle: Any
    view: Any = None
    question: Any = None
    death: str | None = None
    assignment: str | None = None
    stopping: bool = False

    def take_answer(self) -> None:
        question, self.question = self.question, None
        try:
            self.view = ray.get(question)
        except ActorUnavailableError:
            pass
        except RayError as error:
            self.death = str(error).strip().splitlines()[-1][:500]


class RayConnection:
    """A `Runtime`, for a process that is connected to Ray. Its actors are named, and outlive it."""

    def __init__(self, notices: NoticeSource | None, own_cluster: bool) -> None:
        self._notices = notices
        # The service's own cluster runs the service's own code, so its nodes need not be asked.
        self._protocols = None if own_cluster else versions.NodeProtocols()
        self._namespace = ray.get_runtime_context().namespace
        self._actors: dict[str, _Actor] = {}
        self._demand = AutoscalerRequests()
        self._autoscaler = AutoscalerWatch()
        self._devices = HeldDevices(self._namespace)
        self._block_class: Any = ray.remote(BlockActor)
        self._coordinator_class: Any = ray.remote(CoordinatorActor)
        self._adopt(ray.util.list_named_actors())
        self._refresh(patience_s=3)
        self._nodes(_PROTOCOLS_PATIENCE_S)  # The first `observe` should already know the nodes' protocols.
        threading.Thread(target=self._keep_sweeping, name="sweeper", daemon=True).start()

    def observe(self) -> ClusterView:
        nodes, names = self._nodes(), ray.util.list_named_actors()
        _refuse_other_releases(nodes[0], names)
        _end_blocks_of_other_releases(names)
        self._demand.withdraw_if_nodes_came(nodes)
        self._adopt(names)
        self._refresh(patience_s=0.05)
        blocks, coordinators = {}, {}
        for name, actor in list(self._actors.items()):
            if name.startswith(_BLOCK):
                blocks[name.removeprefix(_BLOCK)] = _block_view(actor)
            elif actor.death:
                _log.warning("%s died: %s", name, actor.death)
                self._end(name, actor)
            else:
                coordinators[name.removeprefix(_COORDINATOR)] = actor.view
        workers = [node for node in nodes if node.cpus]
        return ClusterView(
            workers, blocks, coordinators, lost_nodes(), self._autoscaler.is_up(), self._devices.names
        )

    def start_coordinator(self, name: str, settings: AttemptSettings) -> None:
        # The head is the best place, since its loss ends every job's attempt anyway.
        node = min(self._nodes(), key=lambda node: (node.protocol != PROTOCOL, node.draining, node.spot))
        self._start(_COORDINATOR + name, self._coordinator_class, node.id, settings)

    def stop_coordinator(self, name: str) -> None:
        if actor := self._actors.get(_COORDINATOR + name):
            self._end(_COORDINATOR + name, actor)

    def start_block(self, order: BlockOrder) -> None:
        device = self._devices.hold(order.device, order.nodes[0]) if order.device else None
        self._start(_BLOCK + order.name, self._block_class, order.nodes[0], order, self._notices, device)

    def assign(self, block: str, assignment: Assignment) -> None:
        actor = self._actors.get(_BLOCK + block)
        if actor and not actor.stopping:
            actor.handle.assign.remote(assignment)
            actor.assignment = assignment.id

    def stop_block(self, name: str) -> None:
        actor = self._actors.get(_BLOCK + name)
        if actor and not actor.stopping:
            actor.stopping = True
            threading.Thread(target=self._stop_block, args=[_BLOCK + name, actor], daemon=True).start()

    def release_device(self, name: str) -> None:
        self._devices.release(name)

    def demand(self, wanted: list[NodeDemand]) -> None:
        self._demand.replace(wanted, living_nodes())

    def _nodes(self, patience_s: float = 0) -> list[Node]:
        """The head, and then the nodes that take workers."""
        head, *others = living_nodes()
        nodes = [head, *(node for node in others if node.cpus)]
        known = self._protocols.of([node.id for node in nodes], patience_s) if self._protocols else {}
        return [replace(node, protocol=known.get(node.id, PROTOCOL)) for node in nodes]

    def _start(self, name: str, actor_class: Any, node: str, *arguments: object) -> None:
        if name not in self._actors:
            options = actor_class.options(
                name=name,
                lifetime="detached",
                get_if_exists=True,
                num_cpus=0,
                # Every call is safe to repeat, so a hiccup of the network need not end a block.
                max_task_retries=5,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            )
            self._actors[name] = _Actor(options.remote(*arguments))

    def _adopt(self, names: list[str]) -> None:
        for name in set(names) - self._actors.keys():
            if name.startswith((_BLOCK, _COORDINATOR)):
                # It may have died since it was listed.
                with suppress(ValueError):
                    self._actors[name] = _Actor(ray.get_actor(name))

    def _refresh(self, patience_s: float) -> None:
        actors = [actor for actor in list(self._actors.values()) if not actor.death]
        for actor in actors:
            actor.question = actor.question or actor.handle.view.remote()
        asked = {actor.question: actor for actor in actors}
        for answered in ray.wait(list(asked), num_returns=len(asked), timeout=patience_s)[0]:
            asked[answered].take_answer()

    def _stop_block(self, name: str, actor: _Actor) -> None:
        try:
            if actor.view and actor.view.state != "starting":
                with suppress(RayError):
                    ray.get(actor.handle.stop.remote(), timeout=_STOP_GRACE_S)
            self._end(name, actor)
        except Exception:
            _log.exception("cannot stop %s", name)
            actor.death, actor.stopping = "it was stopped", False

    def _end(self, name: str, actor: _Actor) -> None:
        ray.kill(actor.handle)
        # Until Ray has dropped the name, the actor would be adopted again.
        while name in ray.util.list_named_actors():
            time.sleep(0.02)
        self._sweep()
        del self._actors[name]

    def _keep_sweeping(self) -> None:
        """Removes the placement groups of blocks that are gone, which Ray would keep for ever.

        A run that is being killed may still make its group, and a lost node takes its blocks with it.
        """
        while True:
            try:
                self._sweep()
                self._devices.refresh()
            except Exception:
                _log.exception("cannot sweep placement groups")
            time.sleep(_SWEEP_INTERVAL_S)

    def _sweep(self) -> None:
        # Groups are listed first, since a block is always older than its group.
        groups = ray_internals.placement_groups(self._namespace, BLOCK_LABEL)
        blocks = versions.actors_of("block", ray.util.list_named_actors())
        living = {f"!{block_tag(name)}" for _, name in blocks.values()}
        for tag, group in groups:
            if tag not in living:
                ray.util.remove_placement_group(group)


def _refuse_other_releases(head: Node, actor_names: list[str]) -> None:
    if message := versions.foreign_coordinators(actor_names):
        raise ClusterIncompatible(message)
    if head.protocol != PROTOCOL:
        mismatch = describe_mismatch("Ray's head", head.protocol)
        raise ClusterIncompatible(f"{mismatch} Restart Ray with this release, and jobs go on.")


def _end_blocks_of_other_releases(actor_names: list[str]) -> None:
    """With no coordinator of their own release, these blocks are idle, and only hold resources."""
    for name, (protocol, _) in versions.actors_of("block", actor_names).items():
        if protocol != PROTOCOL:
            with suppress(ValueError):
                ray.kill(ray.get_actor(name))


def _block_view(actor: _Actor) -> BlockView:
    view: BlockView = actor.view or BlockView("starting")
    if actor.assignment not in (None, view.assignment):
        view = replace(
            view, state="busy" if view.state == "idle" else view.state, assignment=actor.assignment
        )
    if actor.death or actor.stopping:
        view = replace(view, state="dead", error=view.error or actor.death or "it was stopped")
    return view


def _serve(server: Connection) -> None:
    """Replies to each call with its result, or with the exception that the server is to raise."""
    address, namespace, notices, own_cluster = server.recv()
    ray.init(address, namespace=namespace, log_to_driver=False, logging_level=logging.WARNING)
    connection = RayConnection(notices, own_cluster)
    server.send(None)
    while True:
        method, arguments = server.recv()
        try:
            reply = getattr(connection, method)(*arguments)
        except ClusterIncompatible as error:
            reply = error
        except Exception as error:
            _log.exception("%s failed", method)
            message = f"Ray refused {method}: {type(error).__name__}: {error}"
            # A driver that cannot observe may be talking to a new head, which will never accept it.
            reply = ConnectionError(message) if method == "observe" else ClusterUnreachable(message)
        server.send(reply)


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    with suppress(EOFError, BrokenPipeError):
        _serve(Connection(int(sys.argv[1])))
