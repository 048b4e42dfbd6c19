"""Finds what on a Ray cluster speaks another protocol: nodes by asking them, and actors by their names."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from shoal.protocol import version
from shoal.protocol.version import PROTOCOL, describe_mismatch
from shoal.service.runtime.on_ray.nodes import run_on

_ASK_AGAIN_S = 10
_ACTOR_NAME = re.compile(r"(?:v(\d+)/)?(block|coordinator)/(.*)", re.DOTALL)

# A node with another release, or with none, could not import the function that asks it.
ray.cloudpickle.register_pickle_by_value(version)  # type: ignore[no-untyped-call]


def actor_name(kind: str, name: str) -> str:
    return f"v{PROTOCOL}/{kind}/{name}"


def actors_of(kind: str, names: Iterable[str]) -> dict[str, tuple[int, str]]:
    """The protocol and the short name of each block or coordinator. The first release named no protocol."""
    found = filter(None, map(_ACTOR_NAME.fullmatch, names))
    return {one[0]: (int(one[1] or 1), one[3]) for one in found if one[2] == kind}


def foreign_coordinators(names: Iterable[str]) -> str | None:
    """What to tell an admin, if any of these actors is the coordinator of another release."""
    for protocol, _ in actors_of("coordinator", names).values():
        if protocol != PROTOCOL:
            return (
                f"{describe_mismatch('A coordinator on the cluster', protocol)} Its job trains on and saves "
                "checkpoints. Restart Ray with this release, and jobs go on from their latest checkpoints."
            )
    return None


class NodeProtocols:
    """Asks each node once. A node that differs is asked again, since it may be upgraded in place."""

    def __init__(self) -> None:
        # Each call has a process of its own, so that it imports what is installed now.
        self._task = ray.remote(max_calls=1)(version.installed_protocol)
        self._answers: dict[str, int] = {}
        self._questions: dict[str, Any] = {}
        self._asked_at_s: dict[str, float] = {}

    def of(self, nodes: list[str], patience_s: float = 0) -> dict[str, int]:
        """The protocols of those nodes that have answered so far."""
        now_s = time.monotonic()
        self._asked_at_s = {node: self._asked_at_s.get(node, -_ASK_AGAIN_S) for node in nodes}
        self._answers = {node: self._answers[node] for node in nodes if node in self._answers}
        for node, asked_at_s in self._asked_at_s.items():
            settled = node in self._questions or self._answers.get(node) == PROTOCOL
            if not settled and now_s - asked_at_s >= _ASK_AGAIN_S:
                self._questions[node] = run_on(node, self._task)
                self._asked_at_s[node] = now_s
        asked = {question: node for node, question in self._questions.items()}
        for question in ray.wait(list(asked), num_returns=len(asked), timeout=patience_s)[0]:
            del self._questions[asked[question]]
            with suppress(RayError):
                self._answers[asked[question]] = ray.get(question)
        return self._answers
