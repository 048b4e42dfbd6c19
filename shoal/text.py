"""Decodes users' text files, and formats quantities for people to read."""

import json
import re

from shoal.errors import Invalid


def decode(raw: bytes, what: str) -> str:
    """Reads UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and ends each line with `\\n`."""
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line, encoding = error.object.count(b"\n", 0, error.start) + 1, error.encoding.upper()
        raise Invalid(f"line {line} of {what} is not {encoding} text: save it as UTF-8") from error
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff"))


def counted(count: float, noun: str) -> str:
    """For example `1 worker` or `2 workers`."""
    return f"{count:g} {noun}" + ("" if count == 1 or " of " in noun else "s")


def shortened(text: str, most: int) -> str:
    """Cuts out of the middle, and keeps more of the end, where a traceback has its cause."""
    if len(text) <= most:
        return text
    start = most // 4
    return f"{text[:start]}…{text[start + 1 - most :]}"


def node_name(node_id: str, host: str | None) -> str:
    """For example `3f9c2a7b41de (gpu-7)`. Several nodes may have one host, so the id stays."""
    return f"{node_id[:12]} ({host})" if host else node_id


def format_bytes(count: float) -> str:
    """For example `12.3 MB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def format_duration(seconds: float) -> str:
    """For example `42s`, `3m 05s` or `2d 01h`."""
    minutes, rest_s = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {rest_s:02}s" if minutes else f"{rest_s}s"


def time_shares(seconds: dict[str, float]) -> list[tuple[str, float]]:
    """Each activity, in words, with its share of the time. The largest comes first."""
    total = sum(seconds.values())
    shares = [(name.replace("_", " "), own / total) for name, own in seconds.items() if own]
    return sorted(shares, key=lambda share: -share[1])


def pasted_secret(text: str) -> str:
    """The newline after one line is no part of a secret. A file of several, such as a key, needs its last."""
    return text if "\n" in text.strip() else text.strip()
