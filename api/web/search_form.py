"""The part of the form that makes a job a search. Each variable has a row, such as `variable.2`."""

import json
import re
from collections.abc import Mapping
from typing import Any

from shoal.api.web import forms
from shoal.document import Document, parse
from shoal.errors import Invalid, TooLarge
from shoal.search_space import has_nested_distribution
from shoal.search_spec import KINDS, SearchSpec

SPACE = "search.space"
TEXTS = tuple(f"search.{name}" for name in ("metric", "mode", "rank_by", "searcher", "early_stopping"))
SCALARS = tuple(
    f"search.{name}"
    for name in (
        *("trials", "worker_hours", "time_s", "target"),
        *("repeats", "parallel", "grace_epochs", "reduction_factor"),
    )
)

_ROW_FIELD = re.compile(r"(variable\.[0-9]{1,6})\.(field|values|when)")
_RULES_BY_WORD = {
    "give a metric": "search.metric",
    "needs a metric": "search.metric",
    "tpe": "search.searcher",
    "target": "search.target",
    "repeats": "search.repeats",
    "trials": "search.trials",
}
"""A rule between several fields has no path of its own, and is shown beside the first that it mentions."""


def is_chosen(form: Mapping[str, str]) -> bool:
    return form.get("kind") == "search"


def rows_to_show(form: Mapping[str, str]) -> list[str]:
    return _rows(form) or ["variable.0"]


def space(form: Mapping[str, str]) -> Document:
    """The variables, as `search.space`. Raises `Invalid` with a sentence for each field at fault."""
    whole, faults = Document({}), []
    for row in _rows(form):
        name, kind, at = _name(form, row), form.get(f"{row}.kind"), f"{row}.field"
        try:
            if kind not in KINDS:
                raise Invalid(f"choose one of {', '.join(KINDS)} for it")
            if not name or name in whole.data:
                raise Invalid("this field is varied twice" if name else "name a field, such as params.lr")
            at = f"{row}.values"
            whole = forms.joined(whole, (name,), _values(kind, form.get(at, "")))
            at = f"{row}.when"
            if when := form.get(at, "").strip():
                whole = forms.joined(whole, (name, "when"), _conditions(when))
        except (Invalid, TooLarge) as error:
            faults.append(f"{at}: {error}.")
    if not _rows(form):
        faults.append(f"{SPACE}: give at least one variable.")
    if faults:
        raise Invalid(" ".join(faults))
    return whole


def require_mode(form: Mapping[str, str], spec: SearchSpec) -> None:
    """A spec's default is `min`. Unnoticed in a form, it would have a search find the worst accuracy."""
    if is_chosen(form) and spec.search.metric and "mode" not in spec.search.model_fields_set:
        raise Invalid(f"search.mode: say whether a lower or a higher {spec.search.metric} is better.")


def take_space(spec: SearchSpec, rest: dict[str, Any]) -> dict[str, str]:
    """Moves the space out of `rest`, a stored search's document, and returns it as the rows of the form."""
    if spec.search.metric:
        rest["search"]["mode"] = spec.search.mode
    # A stored search has its defaults resolved. Submission must not resolve these two afresh.
    if spec.search.nested is None and has_nested_distribution(spec.search):
        rest["search"]["nested"] = False
    if any(name.startswith("sync.") for name in spec.search.space):
        rest["sync"] = spec.sync.model_dump()
    typed = {"kind": "search"}
    for index, (name, dimension) in enumerate(rest["search"].pop("space").items()):
        when = dimension.pop("when", None)
        ((kind, values),) = dimension.items()
        is_one_list = len(values) == 1 and isinstance(values[0], list)
        row = {"field": name, "kind": kind, "when": _as_json(when)[1:-1] if when else ""}
        row["values"] = _as_json(values) if is_one_list else _as_json(values)[1:-1]
        typed |= {f"variable.{index}.{part}": text for part, text in row.items()}
    return typed


def place(form: Mapping[str, str], fault: str) -> tuple[str, str] | None:
    """The field of this part that a sentence of an error is about, if any, and what to say beside it."""
    if not is_chosen(form):
        return None
    path, _, cause = fault.partition(": ")
    if _ROW_FIELD.fullmatch(path):
        return path, forms.as_sentence(cause)
    if path == "search":
        mentioned = (field for word, field in _RULES_BY_WORD.items() if word in cause)
        return next(mentioned, SPACE), forms.as_sentence(cause)
    if not path.startswith(SPACE):
        return None
    rows = {_name(form, row): row for row in _rows(form)}
    names = "|".join(map(re.escape, sorted(filter(None, rows), key=len, reverse=True)))
    if names and (within := re.match(rf"{re.escape(SPACE)}\.({names})(\.when)?", path)):
        return f"{rows[within[1]]}.{'when' if within[2] else 'values'}", forms.as_sentence(cause)
    # The space as a whole is checked by trying it, and such a fault mentions its variable.
    if names and (named := re.search(rf"(?<![\w.])({names})(?!\w)", cause)):
        is_about_name = re.search("unknown field|no field|cannot vary|lies within", cause)
        part = "when" if re.search("`when`|conditions", cause) else "field" if is_about_name else "values"
        return f"{rows[named[1]]}.{part}", cause
    return SPACE, forms.as_sentence(cause)


def _rows(form: Mapping[str, str]) -> list[str]:
    """Those in which something is typed."""
    found = (_ROW_FIELD.fullmatch(field) for field, typed in form.items() if typed.strip())
    return list(dict.fromkeys(match[1] for match in found if match))


def _name(form: Mapping[str, str], row: str) -> str:
    return form.get(f"{row}.field", "").strip()


def _values(kind: str, typed: str) -> Document:
    """Values with commas between them, read as a file's line would be. Its brackets may be typed too."""
    if not typed.strip():
        raise Invalid("give its values or its two bounds, such as 0.001, 0.1")
    read = parse(f"{kind}: [{typed}]".encode(), what="this")
    match read.data[kind]:
        case [list()]:
            return parse(f"{kind}: {typed.rstrip(', ')}".encode(), what="this")
    return read


def _conditions(typed: str) -> Document:
    return parse((typed if typed.startswith("{") else f"{{{typed}}}").encode(), what="this")


def _as_json(value: Any) -> str:
    """The reader of specs takes JSON as it is, so that `"1"` stays text."""
    return json.dumps(value, ensure_ascii=False)
