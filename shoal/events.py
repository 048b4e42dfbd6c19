"""Tells a job's routine events, which come every few seconds, from those that a person wants to see."""

from shoal.wire import Event

SAVED = "Saved checkpoint"
"""How the message of a routine save begins. Other events of the kind `checkpoint` tell of damaged ones."""


def is_routine(event: Event) -> bool:
    return event.kind == "checkpoint" and event.message.startswith(SAVED)
