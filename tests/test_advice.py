"""Every command, option and field that a message, a help text or a page names exists, as it is written."""

import ast
import re
import shlex
from functools import cache
from pathlib import Path

import pytest
import typer.main

from shoal.api.cli.commands import app
from shoal.document import parse
from shoal.errors import Invalid
from shoal.search_spec import SearchSpec
from shoal.spec import JobSpec
from shoal.specfile import json_schema, validate

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
FILLED_IN = "X"
OTHER_PROGRAMS = re.compile(r"curl|`(ray|git|pip) ")


def strings_in(source):
    """A module's strings, without its docstrings. What an f-string fills in becomes `FILLED_IN`."""
    nodes = list(ast.walk(ast.parse(source)))
    skipped = {node.value for node in nodes if isinstance(node, ast.Expr)}
    skipped |= {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else FILLED_IN for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in skipped:
            yield node.value


@cache
def messages():
    folders = ("api", "schedulers", "service", "shoal", "trainers")
    files = {file.resolve() for folder in folders for file in (ROOT / folder).rglob("*.py")}
    found = {text for file in files for text in strings_in(file.read_text()) if " " in text}
    for page in (ROOT / "api/web/templates").rglob("*.html"):
        codes = re.findall("<code>(.*?)</code>", re.sub("{{.*?}}", FILLED_IN, page.read_text()))
        found |= {f"`{code}`" for code in codes}
    return sorted(found)


def quoted(pattern):
    spans = {span for text in messages() for span in re.findall("`([^`]+)`", text)}
    return sorted(span for span in spans if re.fullmatch(pattern, span))


def fault_in_command(line):
    """Parses a command without running it."""
    words = ["1" if word.isupper() else word for word in shlex.split(line)[1:]]
    command = typer.main.get_command(app)
    while words and words[0] in getattr(command, "commands", {}):
        command = command.commands[words.pop(0)]
    if hasattr(command, "commands") and words and not words[0].startswith("-"):
        return f"no command {words[0]}"
    if command.name == "run" or (command.name == "submit" and not words):
        words.append("1")  # Messages name these two without the user's own script or spec.
    try:
        command.make_context("shoal", words)
    except Exception as error:
        return repr(error)
    return None


def options_of(command):
    own = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
    return own.union(*map(options_of, getattr(command, "commands", {}).values()))


def fault_in_snippet(snippet):
    try:
        validate(JobSpec, parse(f"command: x\n{snippet.replace(f' {FILLED_IN}', ' 2')}".encode()))
    except Invalid as error:
        return str(error)
    return None


def has_field(name):
    schema = json_schema()
    sections = [schema]
    for part in name.split("."):
        sections += [one for section in sections for one in section.get("anyOf", ())]
        sections = [schema["$defs"][one["$ref"].split("/")[-1]] if "$ref" in one else one for one in sections]
        if any(section.get("additionalProperties") for section in sections):
            return True
        sections = [one["properties"][part] for one in sections if part in one.get("properties", {})]
    return bool(sections)


def test_the_checks_tell_wrong_advice_from_right():
    wrong = ["shoal upload .", "shoal secrets set", "shoal scale JOB --to 2", "shoal models regster a b"]
    assert [line for line in wrong if not fault_in_command(line)] == []
    assert fault_in_snippet("elastic: never")
    assert (has_field("checkpoints.best.mode"), has_field("workers.count")) == (True, False)


def test_every_command_parses():
    lines = quoted("shoal .*")
    assert "shoal login URL" in lines
    assert {line: fault for line in lines if (fault := fault_in_command(line))} == {}


def test_every_option_exists():
    sentences = [text for text in messages() if not OTHER_PROGRAMS.search(text) and text[0] != "^"]
    named = {option for text in sentences for option in re.findall(r"(?<=[ `])--[a-z][a-z-]*", text)}
    assert "--elastic" in named
    assert named - options_of(typer.main.get_command(app)) == {"--help"}


def test_every_line_of_a_spec_is_accepted():
    snippets = quoted(rf"({'|'.join(JobSpec.model_fields.keys() - {'command'})}): .*")
    assert "elastic: false" in snippets
    assert {snippet: fault for snippet in snippets if (fault := fault_in_snippet(snippet))} == {}


def test_every_field_exists():
    names = quoted(rf"({'|'.join(SearchSpec.model_fields)})(\.[a-z_]+)+")
    assert "workers.max" in names
    assert [name for name in names if not has_field(name)] == []
