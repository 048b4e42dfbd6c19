"""The version of all that Shoal's processes send each other, and how to learn a node's."""

PROTOCOL = 2
"""Raise it in a release that changes a message, or moves a class that Ray sends by its module's name."""

NOT_INSTALLED = 0
"""Stands for the protocol of a node that has no Shoal."""


class ProtocolMismatch(ConnectionError):
    """Another process runs a release of Shoal that this one cannot talk to. The message says which."""


def describe_mismatch(subject: str, protocol: int) -> str:
    """A sentence about `subject`, a node or a process, which speaks another protocol than this process."""
    if protocol == NOT_INSTALLED:
        return f"{subject} has no Shoal installed."
    release = "an earlier" if protocol < PROTOCOL else "a later"
    return f"{subject} runs {release} release of Shoal, which speaks protocol {protocol}, not {PROTOCOL}."


def installed_protocol() -> int:
    """The protocol of the Shoal that can be imported here. Ray sends this function to nodes by value."""
    try:
        from shoal.protocol.version import PROTOCOL
    except ModuleNotFoundError as error:
        return NOT_INSTALLED if error.name == "shoal" else 1  # The first release has no such module.
    return PROTOCOL
