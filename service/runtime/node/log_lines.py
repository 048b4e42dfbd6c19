"""Turns what a command prints into lines fit to store, and finds its error among them."""

import codecs
import json
import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from shoal.access_wire import MIN_SECRET_CHARS

MAX_LINE_CHARS = 8192
BAR_INTERVAL_S = 10.0
MAX_ERROR_CHARS = 16_000
MASK = "[secret]"

_TERMINAL_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_RETURNS_AT_END = re.compile(r"(?<!\r)\r++$", re.MULTILINE)
_DRAWN_OVER = re.compile(r"^.*\r", re.MULTILINE)
_TRACEBACK = "Traceback (most recent call last):"
_IGNORED = "Exception ignored"
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")


class Mask:
    """Replaces secrets in a text."""

    def __init__(self, secrets: Iterable[str]) -> None:
        forms = {form for secret in secrets for form in _printed_forms(secret)}
        self._forms = sorted(forms, key=len, reverse=True)
        self.longest = max(map(len, forms), default=1)

    def __call__(self, text: str) -> str:
        for form in self._forms:
            text = text.replace(form, MASK)
        return text


class LineSplitter:
    """Splits a stream of bytes into lines, as a terminal would show them.

    A line that is too long is cut into several. A progress bar, which redraws itself after a carriage return,
    gives one line every `BAR_INTERVAL_S` and one when it ends. Secrets are masked.
    """

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._mask = Mask(secrets)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""
        self._bar_shown_s: float | None = None

    def feed(self, data: bytes, now_s: float) -> list[str]:
        *finished, rest = (self._unfinished + self._decoder.decode(data)).split("\n")
        lines = [_last_drawn(line) for line in finished]
        if finished:
            self._bar_shown_s = None
        # A carriage return at the very end may be the first half of a CRLF, so it does not count yet.
        if "\r" in rest[:-1]:
            if self._bar_shown_s is None:
                self._bar_shown_s = now_s
            elif now_s - self._bar_shown_s >= BAR_INTERVAL_S:
                self._bar_shown_s = now_s
                lines.append(_last_drawn(rest))
            rest = _last_drawn(rest) + "\r" * rest.endswith("\r")
        # No cut may fall within a secret, of which only the first part may have come.
        while len(rest := self._mask(rest)) > MAX_LINE_CHARS + self._mask.longest:
            lines.append(rest[:MAX_LINE_CHARS])
            rest = rest[MAX_LINE_CHARS:]
        self._unfinished = rest
        return [piece for line in lines for piece in self._storable(line)]

    def finish(self) -> list[str]:
        rest = _last_drawn(self._unfinished + self._decoder.decode(b"", final=True))
        self._unfinished = ""
        return self._storable(rest) if rest else []

    def _storable(self, line: str) -> list[str]:
        text = _cleaned(line, self._mask)
        return [text[start : start + MAX_LINE_CHARS] for start in range(0, len(text) or 1, MAX_LINE_CHARS)]


def as_shown(lines: bytes, mask: Mask) -> str:
    """Whole lines as a terminal would leave them, however long. It takes no Python step for each line."""
    text = lines.decode(errors="replace")
    if "\r" in text:
        text = _DRAWN_OVER.sub("", _RETURNS_AT_END.sub("", text))
    return _cleaned(text, mask)


def _cleaned(text: str, mask: Mask) -> str:
    # PostgreSQL refuses text with a NUL in it.
    return mask(_TERMINAL_CODE.sub("", text)).replace("\0", "\N{REPLACEMENT CHARACTER}")


def _printed_forms(secret: str) -> set[str]:
    """Line by line, and as it looks in a dict, in JSON and in a URL."""
    forms = {
        *map(str.strip, secret.splitlines()),
        repr(secret)[1:-1],
        json.dumps(secret)[1:-1],
        quote(secret, ""),
    }
    return {form for form in forms if len(form) >= MIN_SECRET_CHARS}


def _last_drawn(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]


def error_in(lines: Sequence[str], *, signalled: bool) -> str:
    """The last traceback in a failed command's output, with its causes; or else the very last lines."""
    starts = [index for index, line in enumerate(lines) if line.endswith(_TRACEBACK)]
    # Finalisers often fail after the script has, and their errors are not the cause.
    while len(starts) > 1 and _IGNORED in lines[starts[-1] - 1] and not signalled:
        lines = lines[: starts.pop() - 1]
    # A signal leaves no traceback, so one that was printed earlier is not the cause.
    if signalled or not starts:
        return "\n".join(lines[-20:]).strip()[-MAX_ERROR_CHARS:]
    start = starts.pop()
    while starts and any(link in lines[start - 2] for link in _CHAINED):
        start = starts.pop()
    text = "\n".join(lines[start:]).strip()
    half = MAX_ERROR_CHARS // 2
    return text if len(text) <= MAX_ERROR_CHARS else f"{text[:half]}\n[...]\n{text[-half:]}"
