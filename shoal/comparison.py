"""Finds the settings that differ between job specs, and writes them so that the difference shows."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from shoal.spec import JobSpec

_CONTEXT = 40
"""How many characters are kept on each side of a difference."""
_WORD_OR_SIGN = re.compile(r"[\w.]+|.", re.DOTALL)


def differences(specs: Sequence[JobSpec]) -> dict[str, list[str | None]]:
    """Each setting that differs, with its value in each spec, or None where a spec lacks it."""
    settings = [dict(_flatten(spec.model_dump(exclude={"name"}, exclude_none=True))) for spec in specs]
    table = {}
    for path in sorted(set().union(*settings)):
        # Without quotes, "0.05" would look like 0.05, and "a " like "a".
        bare = all(_is_plain_text(own[path]) for own in settings if path in own)
        table[path] = [_written(own[path], bare) if path in own else None for own in settings]
    return {path: values for path, values in table.items() if len(set(values)) > 1}


class Excerpt(NamedTuple):
    """A text, split around the part in which it differs from others."""

    before: str
    differing: str
    after: str


def excerpts(texts: Sequence[str | None]) -> list[Excerpt | None]:
    """Splits each text around its difference from the one most like it.

    Only the start and the end that all of the texts share are shortened, so no difference is cut off.
    """
    words = {text: _WORD_OR_SIGN.findall(text) for text in texts if text is not None}
    if len(words) < 2:
        return [None if text is None else Excerpt("", text, "") for text in texts]
    head, tail = (max(0, length - _CONTEXT) for length in _shared_ends(list(words.values())))

    def excerpt(text: str) -> Excerpt:
        start, end = max(
            (_shared_ends([words[text], words[other]]) for other in words if other != text), key=sum
        )
        before, differing, after = text[:start], text[start : len(text) - end], text[len(text) - end :]
        if 0 < head <= start:
            before = f"…{before[head:]}"
        if 0 < tail <= end:
            after = f"{after[:-tail]}…"
        return Excerpt(before, differing, after)

    return [None if text is None else excerpt(text) for text in texts]


def _shared_ends(texts: Sequence[list[str]]) -> tuple[int, int]:
    """How many characters these lists of words share at their start, and after that at their end."""
    start = _shared_start(texts)
    end = _shared_start([words[len(start) :][::-1] for words in texts])
    return len("".join(start)), len("".join(end))


def _shared_start(lists: Sequence[list[str]]) -> list[str]:
    return [same[0] for same in takewhile(lambda items: len(set(items)) == 1, zip(*lists, strict=False))]


def _flatten(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        # The key "a.b" is another setting than b within a.
        path = prefix + _written(key, bare=_is_plain_text(key) and "." not in key)
        if isinstance(value, dict) and (value or not prefix):
            yield from _flatten(value, f"{path}.")
        else:
            yield path, value


def _is_plain_text(value: Any) -> bool:
    """Whether it is text that a table shows as it is. A dash alone stands for a missing value there."""
    if not isinstance(value, str):
        return False
    return value.isprintable() and value == " ".join(value.split()) and value not in ("", "-", "–")


def _written(value: Any, bare: bool) -> str:
    if bare:
        return str(value)
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)
