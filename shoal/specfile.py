"""Reads and checks specs and other requests, for the server and the command line alike."""

import difflib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, JsonValue, ValidationError
from pydantic_core import ErrorDetails

from shoal import overrides
from shoal.document import Document, Location, Syntax, dotted, parse, parse_file
from shoal.errors import Invalid
from shoal.recipes import RECIPES
from shoal.search_spec import SearchSpec
from shoal.spec import JobSpec, exactly

Model = TypeVar("Model", bound=BaseModel)

_MOST_FAULTS_SHOWN = 10
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
_KINDS = {
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "bool_type": "true or false",
    "list_type": "a list",
    "dict_type": "a mapping",
    "model_type": "a mapping",
}


def read_spec(raw: bytes, syntax: Syntax | None = None) -> JobSpec:
    """Reads a spec, and checks a recipe's name and parameters. Raises `Invalid` or `TooLarge`.

    A spec with a `search` section is a `SearchSpec`.
    """
    return spec_in(parse(raw, syntax))


def spec_in(document: Document) -> JobSpec:
    """`read_spec`, for a document that is parsed already."""
    if document.data is None:
        raise Invalid("the spec is empty: give a command or a recipe")
    is_search = isinstance(document.data, dict) and "search" in document.data
    spec = validate(SearchSpec if is_search else JobSpec, document)
    if spec.recipe is not None:
        if spec.recipe not in RECIPES:
            raise Invalid(f"recipe: there is no recipe {spec.recipe!r}; {_suggest(spec.recipe, RECIPES)}")
        params = document.data.setdefault("params", {})
        validate(RECIPES[spec.recipe], document, ("params",))
        spec = spec.model_copy(update={"params": params})
    if isinstance(spec, SearchSpec):
        _coerce_listed_values(spec, document)
        return validate(SearchSpec, document)
    return spec


def _coerce_listed_values(spec: SearchSpec, document: Document) -> None:
    """Reads each value that a space lists as its field would: `11.10` is text for a variable."""
    for name, dimension in spec.search.space.items():
        path = overrides.path_of(name, document.data)
        listed_at = ("search", "space", name, "grid" if dimension.grid else "choice")
        for index, value in enumerate(dimension.values or ()):
            alone = Document({}, _moved(document.spellings, (*listed_at, index), path))
            # What is wrong with a name or a value is told when the whole space is checked.
            with suppress(Invalid):
                overrides.put(alone.data, path, value)
                validate(JobSpec, alone)
            if spec.recipe and path[0] == "params" and alone.data.get("params"):
                with suppress(Invalid):
                    validate(RECIPES[spec.recipe], alone, ("params",))
            with suppress(KeyError):  # A null section is dropped, and then stays null in the list.
                value_at(document.data, listed_at)[index] = value_at(alone.data, path)


def _moved(spellings: Mapping[Location, str], source: Location, target: Location) -> dict[Location, str]:
    depth = len(source)
    return {(*target, *at[depth:]): text for at, text in spellings.items() if at[:depth] == source}


def read_spec_file(path: Path) -> JobSpec:
    """Reads the spec in a file: JSON if its name says so, and otherwise JSON or YAML."""
    return spec_in(parse_file(path, "json" if path.suffix.lower() == ".json" else None, "the spec"))


def revised(spec: JobSpec, settings: Mapping[str, JsonValue | Document]) -> JobSpec:
    """The spec as if these values had been written in its file, by dotted field such as `params.lr`."""
    given = {name: one if isinstance(one, Document) else Document(one) for name, one in settings.items()}
    data = overrides.as_written(spec, {name: value.data for name, value in given.items()})
    spellings: dict[Location, str] = {}
    for name, value in given.items():
        path = overrides.path_of(name, data)
        if path == ("workers",) and (bounds := exactly(value.data)):
            for bound, count in bounds.items():  # What each worker needs stays as it is.
                overrides.put(data, (*path, bound), count)
            continue
        overrides.put(data, path, value.data)
        spellings |= _moved(value.spellings, (), path)
    return spec_in(Document(parse(json.dumps(data).encode(), "json").data, spellings))


def parsed_settings(settings: Iterable[str] | None) -> dict[str, Document]:
    """The values of `--set`, by field. Each is read as YAML, just as it would be in a file."""
    given: dict[str, Document] = {}
    for setting in settings or ():
        name, has_value, value = setting.partition("=")
        if not has_value:
            raise Invalid(f"--set takes FIELD=VALUE, such as params.lr=0.1, not {setting!r}")
        read = parse(os.fsencode(value), what=f"the value of {name}") if value else Document("")
        given.pop(name.strip(), None)  # Settings apply in order, so one that is repeated moves to the end.
        given[name.strip()] = Document(read.data, read.spellings | {(): value.strip()})
    return given


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a job's or a search's spec, for editors."""
    schema = SearchSpec.model_json_schema()
    del schema["required"]
    about = {"title": "Shoal spec", "description": "A job; with a `search` section, a search."}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, **about}


def validate(model: type[Model], document: Document, at: Location = ()) -> Model:
    """Checks a document, or its part `at` a location, strictly: `true` is not a count, nor `"2"` a number.

    A value that can mean only one thing for its field, such as 2.0 for a count, is converted in the document.
    """
    while True:
        try:
            return model.model_validate_json(json.dumps(value_at(document.data, at)), strict=True)
        except ValidationError as error:
            faults = error.errors()
        coerced = [fault for fault in faults if _coerce(fault, document, at)]
        if not coerced:
            messages = [_explain(fault, model, at) for fault in faults[:_MOST_FAULTS_SHOWN]]
            raise Invalid(". ".join(messages).replace("?.", "?"))


def value_at(data: Any, location: Location) -> Any:
    for part in location:
        data = data[part]
    return data


def _coerce(fault: ErrorDetails, document: Document, at: Location) -> bool:
    location = (*at, *fault["loc"])
    try:
        parent, key = value_at(document.data, location[:-1]), location[-1]
        value = parent[key]
    except (LookupError, TypeError):
        return False
    match fault["type"], value:
        case "int_type", float() if value.is_integer():
            parent[key] = int(value)
        case "string_type", int() | float() if location in document.spellings:
            parent[key] = document.spellings[location]
        case "bool_type", str() if value.lower() in _SWITCHES:
            parent[key] = _SWITCHES[value.lower()]
        case "dict_type" | "model_type" | "list_type", None if isinstance(parent, dict):
            del parent[key]  # A section whose lines are all commented out.
        case _:
            return False
    return True


def _explain(fault: ErrorDetails, model: type[BaseModel], at: Location) -> str:
    location, kind, given = fault["loc"], fault["type"], fault["input"]
    if kind == "extra_forbidden":
        cause = f"unknown field; {_suggest_field(location, model, at, given)}"
    elif kind == "value_error":
        cause = str(fault["ctx"]["error"])
    elif kind == "missing":
        cause = "is required"
    elif kind in _KINDS:
        cause = f"should be {_KINDS[kind]}, not {_show(given)}"
        if kind == "model_type":
            cause += f"; its fields are {', '.join(_fields_at(location, model))}"
    else:
        cause = f"{fault['msg'].removeprefix('Input ').removeprefix('String ')}, not {_show(given)}"
    name = dotted((*at, *location))[:100]
    return f"{name}: {cause}" if name else f"the document {cause}" if kind in _KINDS else cause


def _show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _suggest(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word[:100].lower(), list(choices), n=1)
    return f"did you mean {close[0]!r}?" if close else f"the choices are {', '.join(choices)}"


def _suggest_field(location: Location, model: type[BaseModel], at: Location, given: Any) -> str:
    """Suggests a field of exactly this name in another section, or else the most alike in this one."""
    word, siblings = str(location[-1]), _fields_at(location[:-1], model)
    section, *inner = word.split(".")
    if inner and section in siblings and len(word) <= 100:  # As `--set` and messages name a field.
        return f"write it within its section, as in {_nested((section, *inner), given)}"
    elsewhere = [(*at, *path) for path in _all_fields(model) if path[-1] == word]
    if elsewhere and not difflib.get_close_matches(word, siblings, cutoff=0.8):
        in_a_file = f" In a file, that is {_nested(elsewhere[0], given)}" if len(elsewhere[0]) > 1 else ""
        return f"did you mean {dotted(elsewhere[0])!r}?{in_a_file}"
    return _suggest(word, siblings)


def _nested(path: Location, value: Any) -> str:
    """A field as a file gives it, such as `workers: {gpus: 1}`."""
    opening, closing = ": {".join(map(str, path)), "}" * (len(path) - 1)
    return f"`{opening}: {_show(value)}{closing}`"


def _fields_at(location: Location, model: type[BaseModel]) -> list[str]:
    paths, section = list(_all_fields(model)), tuple[str, ...]()
    for part in location:
        if (*section, part) in paths:  # Any other part is a list's index, or a mapping's key.
            section = (*section, str(part))
    return [path[-1] for path in paths if path[:-1] == section]


def _all_fields(annotation: Any) -> Iterator[tuple[str, ...]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield (name,)
            yield from ((name, *path) for path in _all_fields(field.annotation))
    for argument in get_args(annotation):
        yield from _all_fields(argument)
