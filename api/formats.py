"""How the command line and the web pages both write a node's id and a line of a log."""

from shoal.wire import LogLine


def short_id(node: str) -> str:
    """The start of a node's id. Ray's ids have 56 digits, and the first 12 tell nodes apart."""
    return node[:12]


def format_log(line: LogLine) -> str:
    return f"[{line.block}/{line.rank}] {line.text}"
