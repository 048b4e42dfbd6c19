"""What the installed Shoal offers to programs: Python names, routes, commands, spec fields and settings.

Each thing maps its parts, such as arguments, to what a caller may rely on about them.
"""

import importlib
import inspect
import json
from enum import Enum
from typing import Literal, get_args, get_origin

import typer.main
from pydantic import BaseModel

from shoal.api.cli.commands import app

REQUIRED = "required"
_WHOLE_MODULES = ["wire", "access_wire", "model_wire", "search_wire", "spec", "search_spec", "errors"]
_PARTS = {"shoal.spec": ["shoal.spec_fields", "shoal.sync_spec"]}
_NAMES = {
    "client": ["Client", "Update"],
    "specfile": ["read_spec_file"],
    "recipes": ["ImageClassification"],
    "service.settings": ["Settings"],
    "trainers": ["Loop", "job_params", "cached", "LARS", "LAMB"],
}


def describe(openapi):
    found = dict(_routes(openapi)) | dict(_commands("shoal", typer.main.get_command(app)))
    for short in [*_WHOLE_MODULES, *_NAMES]:
        module = importlib.import_module(f"shoal.{short}")
        own = [name for name, one in vars(module).items() if _is_class_of(module, one)]
        for name in _NAMES.get(short, own):
            found |= _python(f"shoal.{short}.{name}", getattr(module, name))
    return found


def breaks(earlier, present):
    """All that would stop a program that was written against the earlier surface."""
    found = [f"{thing} is gone" for thing in earlier.keys() - present.keys()]
    for thing in earlier.keys() & present.keys():
        before, now = earlier[thing], present[thing]
        for part, facts in before.items():
            if part not in now:
                found.append(f"{thing}: {part} is gone")
            elif lost := set(facts) - set(now[part]) - {REQUIRED}:
                found.append(f"{thing}: {part} no longer has {', '.join(sorted(lost))}")
        for part, facts in now.items():
            if REQUIRED in facts and REQUIRED not in before.get(part, []):
                found.append(f"{thing}: {part} is now required")
    return sorted(found)


def to_text(surface):
    """JSON with a line for each thing."""
    lines = [f"{json.dumps(thing)}: {json.dumps(parts)}" for thing, parts in sorted(surface.items())]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _is_class_of(module, value):
    homes = [module.__name__, *_PARTS.get(module.__name__, [])]
    return inspect.isclass(value) and value.__module__ in homes and value.__name__.isidentifier()


def _routes(openapi):
    for path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            parts = {
                f"{one['in']} {one['name']}": [REQUIRED] * one.get("required", False)
                for one in operation.get("parameters", [])
            }
            parts["answer"] = [status for status in operation["responses"] if status.startswith("2")]
            yield f"{method.upper()} {path}", parts


def _commands(name, command):
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    parts = {f"argument {place}": [REQUIRED] * one.required for place, one in enumerate(arguments, 1)}
    for option in (one for one in command.params if one not in arguments):
        facts = ["no value" if option.is_flag else "a value"] + [REQUIRED] * option.required
        parts |= dict.fromkeys([*option.opts, *option.secondary_opts], facts)
    yield name, parts
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", inner)


def _python(name, value):
    if not inspect.isclass(value):
        return {name: _arguments(value)}
    if issubclass(value, Enum):
        return {name: {member.name: [member.value] for member in value}}
    if issubclass(value, Exception):
        return {name: {"bases": [base.__name__ for base in value.__mro__]}}
    if issubclass(value, BaseModel):
        # Programs only read replies, so there a new field may be required.
        is_input = value.model_config.get("extra") == "forbid"
        return {name: {key: _field(field) if is_input else [] for key, field in value.model_fields.items()}}
    found = {name: _arguments(value)}
    for key, member in inspect.getmembers(value):
        if key.startswith("_"):
            continue
        if isinstance(member, property):
            found[f"{name}.{key}"] = {}
        elif inspect.isfunction(member) and member.__module__.startswith("shoal."):
            found[f"{name}.{key}"] = _arguments(member)
    return found


def _arguments(function):
    parts = {}
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            parts["*" if one.kind == one.VAR_POSITIONAL else "**"] = []
            continue
        parts[one.name] = [REQUIRED if one.default is one.empty else f"default {one.default!r}"]
        if one.kind != one.KEYWORD_ONLY:
            parts[one.name].append(f"place {place}")
    return parts


def _field(field):
    facts = [f"choice {one}" for one in _choices(field.annotation)]
    if field.is_required():
        return [*facts, REQUIRED]
    if isinstance(field.default, str | int | float):
        facts.append(f"default {field.default!r}")
    return facts


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]
