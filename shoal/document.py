"""Reads JSON or YAML into plain values, within limits. Scalars follow YAML 1.2, so `1e-3` is a number.

The values are built here from PyYAML's events. A library's loader, even ruamel.yaml's for YAML 1.2, would
make dates and sets, read `{lr: 0,5}` as two keys, and forget that 11.1 was written `11.10`.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import yaml

from shoal.errors import Invalid, TooLarge
from shoal.text import decode, format_bytes

MAX_BYTES = 256_000
MAX_DEPTH = 20
MAX_VALUES = 10_000

Syntax = Literal["json", "yaml"]
Location = tuple[str | int, ...]

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_DIGITS = r"[0-9]+(_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_BASED_INTEGER = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(rf"[-+]?({_DIGITS}(\.({_DIGITS})?)?|\.{_DIGITS})([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_ODD_SPACE = "a non-breaking or other unusual space: use plain ones"
_TOO_DEEP = f"it nests more than {MAX_DEPTH} levels deep"
_TOO_MANY = (
    f"it holds more than {MAX_VALUES:,} values or {format_bytes(MAX_BYTES)}, counting each use of an alias"
)


@dataclass(frozen=True)
class Document:
    """The values that were read from JSON or YAML."""

    data: Any
    spellings: dict[Location, str] = field(default_factory=dict)
    """How each of YAML's numbers and booleans was written, for when it turns out to be meant as text."""


@dataclass(frozen=True)
class _Spelled:
    value: float
    spelling: str


def parse(raw: bytes, syntax: Syntax | None = None, what: str = "the spec") -> Document:
    """Reads either syntax, unless one is given. Raises `TooLarge`, or `Invalid` with the line and cause."""
    if len(raw) > MAX_BYTES:
        raise TooLarge(f"{what} is larger than {format_bytes(MAX_BYTES)}")
    text = decode(raw, what)
    try:
        copier = _CheckedCopier()
        return Document(copier.copy(_load(text, syntax), ()), copier.spellings)
    except ValueError as error:
        raise Invalid(f"{what} cannot be read: {error}") from error


def parse_file(path: Path, syntax: Syntax | None = None, what: str | None = None) -> Document:
    """Like `parse`. It reads no more of the file than it takes to find it too large."""
    with path.open("rb") as file:
        return parse(file.read(MAX_BYTES + 1), syntax, what or str(path))


def dotted(location: Location) -> str:
    """A location as users write it, such as `params.layers[2]`."""
    steps = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    return "".join(steps).removeprefix(".")


def _load(text: str, syntax: Syntax | None) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        if syntax == "json" and text.strip():
            raise ValueError(f"line {error.lineno}, column {error.colno} is not JSON: {error.msg}") from error
    try:
        return _YamlReader(text).document()
    except yaml.MarkedYAMLError as error:
        raise ValueError(_explain(error, text)) from error
    except yaml.YAMLError as error:
        found = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, found.start() if found else 0) + 1
        raise ValueError(f"line {line} holds a control character") from error


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key!r} is given twice")
        mapping[key] = value
    return mapping


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    index = error.problem_mark.line if error.problem_mark else 0
    lines = [*text.split("\n"), ""][: index + 1]
    if re.match(r" *\t", lines[-1]):
        return f"line {index + 1} is indented with a tab: use spaces"
    for number, line in enumerate(lines, 1):
        if re.match(r" *([\w-]+:)?[^\S \t]", line):
            return f"line {number} has {_ODD_SPACE}"
    if "flow" in (error.context or "") and re.search(r"[\[{,][^\"'\[{,]*\$\{params\.", lines[-1]):
        return (
            f'line {index + 1} has a placeholder within {{...}} or [...]: quote it, as in "${{params.NAME}}"'
        )
    cause = f"line {index + 1}, {lines[-1].strip()[:40]!r}, is not YAML: {error.problem}"
    if error.context_mark and error.context_mark.line != index:
        cause += f" ({error.context} from line {error.context_mark.line + 1})"
    return cause


class _YamlReader:
    """Builds values from the parser's events. An alias shares its anchor's value, so a bomb stays small."""

    def __init__(self, text: str) -> None:
        loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
        # YAML allows no tab before a comment or on a blank line, although there it can mean nothing.
        text = re.sub(r"^\t[ \t]*(?=#|$)", "", text, flags=re.MULTILINE)
        self._events: Iterator[yaml.Event] = yaml.parse(text, loader)
        self._anchors: dict[str | None, Any] = {}
        self._merged = 0

    def document(self) -> Any:
        value = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (found := self._value(event, 0)) is not None:
                if value is not None:
                    raise _at(event, "starts a second document; give one at a time")
                value = found
        return value

    def _value(self, event: yaml.NodeEvent, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _at(event, f"uses *{event.anchor}, which is not defined above it")
            return self._anchors[event.anchor]
        tag = getattr(event, "tag", None)
        if tag and not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|bool|null|map|seq)", tag):
            raise _at(event, f"has the tag {tag}; only plain values are read")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            is_text = tag.endswith(":str") if tag else event.style
            value = event.value if is_text else _scalar(event.value)
        elif isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(event, depth + 1)
        else:
            value = [self._value(item, depth + 1) for item in self._children()]
        self._anchors[event.anchor] = value
        return value

    def _children(self) -> Iterator[yaml.NodeEvent]:
        while isinstance(event := next(self._events), yaml.NodeEvent):
            yield event

    def _mapping(self, start: yaml.MappingStartEvent, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for key in (children := self._children()):
            if not isinstance(key, yaml.ScalarEvent):
                raise _at(key, "has a key that is not text")
            if not key.style and key.value != key.value.strip():
                raise _at(key, f"has {_ODD_SPACE}")
            if key.value in mapping:
                raise _at(key, f"gives {key.value!r} a second time")
            event = next(children)
            if start.flow_style and isinstance(event, yaml.ScalarEvent) and not (event.value or event.style):
                raise _at(key, f"gives {key.value!r} no value: write `key: value`, and 0.5 rather than 0,5")
            value = self._value(event, depth)
            if key.value == "<<" and not key.style:
                inherited = self._merge(key, value) | inherited
            else:
                mapping[key.value] = value
        return inherited | mapping

    def _merge(self, key: yaml.Event, sources: Any) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for source in reversed(sources if isinstance(sources, list) else [sources]):
            if not isinstance(source, dict):
                raise _at(key, "merges something that is not a mapping")
            self._merged += 1 + len(source)
            if self._merged > MAX_VALUES:
                raise ValueError(_TOO_MANY)
            merged |= source
        return merged


def _at(event: yaml.Event, cause: str) -> ValueError:
    return ValueError(f"line {event.start_mark.line + 1 if event.start_mark else 1} {cause}")


def _scalar(written: str) -> Any:
    # Text pasted from a page or a paper brings its own spaces and minus signs.
    text = written.strip().replace("\N{MINUS SIGN}", "-")
    if text.lower() in _WORDS:
        word = _WORDS[text.lower()]
        return None if word is None else _Spelled(word, written)
    if len(text) > 100:
        return written
    if _INTEGER.fullmatch(text):
        return _Spelled(int(text), written)
    if _BASED_INTEGER.fullmatch(text):
        return _Spelled(int(text, 0), written)
    if _FLOAT.fullmatch(text):
        return _Spelled(float(text), written)
    return _Spelled(math.nan, written) if _NOT_FINITE.fullmatch(text) else written


class _CheckedCopier:
    """Copies a value, and stops as soon as it is over a limit or holds what JSON or SQL cannot."""

    def __init__(self) -> None:
        self.spellings: dict[Location, str] = {}
        self._values = self._characters = 0

    def copy(self, value: Any, location: Location) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise ValueError(_TOO_MANY)
        if len(location) > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if isinstance(value, dict):
            return {
                self._text(key, location): self.copy(item, (*location, key)) for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.copy(item, (*location, index)) for index, item in enumerate(value)]
        if isinstance(value, _Spelled):
            self.spellings[location], value = value.spelling, value.value
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{dotted(location)} is not a finite number; quote it if it is text")
        return self._text(value, location) if isinstance(value, str) else value

    def _text(self, text: str, location: Location) -> str:
        self._characters += len(text)
        if self._characters > MAX_BYTES:
            raise ValueError(_TOO_MANY)
        if found := _UNSTORABLE.search(text):
            raise ValueError(f"{dotted(location) or 'it'} holds the character {found[0]!a}")
        return text
