"""Finds objects that the script has made and has not handed over."""

import gc
from typing import TypeVar

Kind = TypeVar("Kind")


def instances_of(kind: type[Kind]) -> list[Kind]:
    """Each refers to its class. `gc.get_objects` would break a tuple that another thread is building."""
    kinds: list[type] = [kind]
    for one in kinds:
        kinds += type.__subclasses__(one)
    # `isinstance` would wake other libraries' lazy objects.
    return [one for one in gc.get_referrers(*kinds) if issubclass(type(one), kind)]
