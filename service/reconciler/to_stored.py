"""Converts what coordinators and the cluster report into the types that are stored."""

from dataclasses import fields
from typing import Any

from shoal.protocol.version import PROTOCOL, describe_mismatch
from shoal.service.coordinator import control, supervision
from shoal.service.db import stored
from shoal.service.runtime import interface as runtime


def node(offer: runtime.Node) -> stored.Node:
    mismatch = None if offer.protocol == PROTOCOL else describe_mismatch("It", offer.protocol)
    return stored.Node(**_fields_for(stored.Node, offer), mismatch=mismatch)


def training(report: control.TrainingStatus, previous: stored.TrainingStatus | None) -> stored.TrainingStatus:
    """A coordinator counts from the start of its attempt, so a report that is repeated adds nothing."""
    earlier_s = previous.earlier_time_s if previous else {}
    earlier_bytes = previous.earlier_sent_bytes if previous else 0
    time_s = earlier_s | {name: earlier_s.get(name, 0) + spent_s for name, spent_s in report.time_s.items()}
    totals: dict[str, Any] = {"time_s": time_s, "sent_bytes": earlier_bytes + report.sent_bytes}
    values = _fields_for(stored.TrainingStatus, report) | totals
    return stored.TrainingStatus(**values, earlier_time_s=earlier_s, earlier_sent_bytes=earlier_bytes)


def answer(answered: supervision.Answered) -> stored.Answer:
    stacks = [
        stored.Stack(
            stack.frames, [stored.Thread(**_fields_for(stored.Thread, one)) for one in stack.threads]
        )
        for stack in answered.stacks
    ]
    return stored.Answer(answered.stdout, answered.stderr, stacks, answered.exit_status, answered.problem)


def _fields_for(kind: type[Any], message: object) -> dict[str, Any]:
    """Only the fields that the stored type has, so one that a message gains is not stored by accident."""
    return {one.name: getattr(message, one.name) for one in fields(kind) if hasattr(message, one.name)}
