"""`${params.NAME}` in a job's `command` and `env`.

A spec is stored with its placeholders, and they are filled in each time that its command is started.
"""

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from pydantic import JsonValue

from shoal.document import dotted
from shoal.errors import Invalid
from shoal.placeholders.shell import PLACEHOLDER, fill_command
from shoal.spec import JobSpec

MAX_FILLED_BYTES = 100_000
"""Linux starts no program with an argument or a variable of over 128 KiB."""

UNREAD = "The script never got"
"""Begins the warning by which a trial's worker tells its search that parameters went unread."""

_WITH_DEFAULT = "If it may be missing, write ${params.NAME:-DEFAULT}"
_AS_TEXT = "To leave it to the script, as for Hydra, begin it with $$"
_NAME_AND_DEFAULT = re.compile(r"""\$\{(params\.[^\s{}:$'"`\\]+)(?::-([^{}$'"`\\]*))?\}""")


def check(spec: JobSpec) -> None:
    """Raises `Invalid` if a placeholder cannot be filled in."""
    _Filler(spec).fill()


def unpassed(spec: JobSpec, names: Iterable[str] | None = None) -> list[str]:
    """The names, by default of all the parameters, of which no placeholder passes any part."""
    filler = _Filler(spec)
    with suppress(Invalid):
        filler.fill()
    if names is None:
        by_name = _by_name(spec.params, ("params",)) if spec.params else ()
        names = [name for name, value in by_name if not (value and isinstance(value, dict | list))]
    return [name for name in names if not any(_overlap(name, used) for used in filler.used)]


def filled(spec: JobSpec) -> JobSpec:
    """The spec as a worker runs it."""
    # A spec that fails the check was stored by release 0.1.0, in which such text had no meaning of its own.
    with suppress(Invalid):
        return _Filler(spec).fill()
    return spec


class _Filler:
    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self._values: dict[str, JsonValue] = {}
        self._bytes = 0
        self.used: set[str] = set()

    def fill(self) -> JobSpec:
        command, env = self._spec.command, self._spec.env
        if not any(PLACEHOLDER.search(text) for text in (command or "", *env.values())):
            return self._spec
        self._values = dict(_by_name(self._spec.params, ("params",)))
        env = {name: self._fill_field(f"env.{name}", text) for name, text in env.items()}
        command = command and self._fill_field("command", command.replace("\r\n", "\n"))
        return self._spec.model_copy(update={"command": command, "env": env})

    def _fill_field(self, field: str, text: str) -> str:
        try:
            if field == "command":
                text = fill_command(text, self._text_for)
            else:
                text = PLACEHOLDER.sub(lambda found: self._text_for(found[0]), text)
            _limit(len(text.encode()))
        except Invalid as error:
            raise Invalid(f"{field}: {error}") from None
        return text

    def _text_for(self, placeholder: str) -> str:
        if placeholder.startswith("$$"):
            return placeholder[1:]
        if not (parts := _NAME_AND_DEFAULT.fullmatch(placeholder)):
            raise Invalid(f"{placeholder[:60]} should be ${{params.NAME}} or ${{params.NAME:-DEFAULT}}")
        name, default = parts.groups()
        if name not in self._values and default is None:
            advice = f"{self._advice(name)} {_WITH_DEFAULT}. {_AS_TEXT}"
            raise Invalid(f"{placeholder[:100]} has no value; {advice}")
        self.used.add(name)
        value = self._values.get(name)
        if value is None and default is not None:
            value = default
        if not isinstance(value, str):
            value = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        self._bytes += len(value)
        _limit(self._bytes)
        return value

    def _advice(self, name: str) -> str:
        short = {known.removeprefix("params.").lower(): known for known in self._values if known != "params"}
        near = difflib.get_close_matches(name.removeprefix("params.")[:100].lower(), short)
        if near:
            return f"did you mean {' or '.join(short[one] for one in near)}?"
        known = [one for one in short.values() if "[" not in one]
        return "set it under `params`" + (f", which has {', '.join(known[:10])}" if known else "") + "."


def _by_name(value: JsonValue, at: tuple[str | int, ...]) -> Iterator[tuple[str, JsonValue]]:
    yield dotted(at), value
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _by_name(item, (*at, key))


def _overlap(one: str, other: str) -> bool:
    shorter, longer = sorted((one, other), key=len)
    return f"{longer}.".startswith((f"{shorter}.", f"{shorter}["))


def _limit(size: int) -> None:
    if size > MAX_FILLED_BYTES:
        raise Invalid(
            f"with its parameters filled in, it is longer than {MAX_FILLED_BYTES:,} bytes. "
            "Put large values in a file in the job's folder"
        )
