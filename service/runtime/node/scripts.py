"""The scripts in an uploaded folder that a command may run, found by reading them.

A name stands for every file that has it, in any subfolder, since a script may change its folder or its path.
"""

import ast
import codecs
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile
from pathlib import Path

from shoal.errors import Invalid
from shoal.text import decode

_MOST_BYTES = 2 << 20
"""A larger file is data, or an installer with an archive at its end."""
_COMMENT = re.compile(r"(^|\s)#.*")
_QUOTED_OR_BARE = r"""(?:"([^"\n]+)"|'([^'\n]+)'|([^\s"'=;&|<>()]+))"""
_COMMAND_START = r"(?:^|[;&|({]|(?<!\\)(?<!\\\r)\n)[ \t]*(?:(?:if|then|else|do)[ \t]+)?"
_GIVEN_TO_A_SHELL = re.compile(
    rf"(?:(?:^|[\s;&|(/])(?:ba|da|z)?sh|{_COMMAND_START}(?:source|\.))[ \t]+(?:-\w+[ \t]+)*{_QUOTED_OR_BARE}"
)
_WORD_OR_SEPARATOR = re.compile(r"""((?:"[^"]*"|'[^']*'|\$\([^()]*\)|[<>]&|&>|[^\s"';&|()])+)|[;&|()\n]""")
_BEFORE_A_PROGRAM = re.compile(r"\w+=.*|if|then|elif|else|while|until|do|!|\{|time|exec|env|nohup", re.DOTALL)
_WORD = re.compile(r"""[^\s"'=;&|<>()]+""")
_MODULE = re.compile(r"\s(?:-m|--module)\s+([\w.]+)")


@dataclass(frozen=True)
class Script:
    path: Path | None
    """None for the command itself."""
    text: str
    is_python: bool = False

    @cached_property
    def code(self) -> str:
        """A shell script's text without its comments."""
        return _COMMENT.sub(r"\1", self.text)

    @cached_property
    def commands(self) -> list[list[str]]:
        """The words of each command of a shell script, from the program's name on, without quotes."""
        commands: list[list[str]] = [[]]
        for word in [] if self.is_python else _WORD_OR_SEPARATOR.findall(re.sub(r"\\\r?\n", " ", self.code)):
            if word:
                commands[-1].append(re.sub("[\"']", "", word))
            else:
                commands.append([])
        return list(filter(None, (list(dropwhile(_BEFORE_A_PROGRAM.fullmatch, one)) for one in commands)))

    @cached_property
    def calls(self) -> list[str]:
        """What a Python script calls, such as `dist.barrier`. Only the last two names are given."""
        functions = (node.func for node in self.nodes if isinstance(node, ast.Call))
        return [
            f"{getattr(one.value, 'id', '')}.{one.attr}" if isinstance(one, ast.Attribute) else one.id
            for one in functions
            if isinstance(one, ast.Attribute | ast.Name)
        ]

    @cached_property
    def nodes(self) -> list[ast.AST]:
        try:
            return list(ast.walk(ast.parse(self.text))) if self.is_python else []
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return []  # Python will say what is wrong with it.

    @cached_property
    def imports(self) -> list[str]:
        """Dotted names, such as `torch.nn.Linear`. A relative one begins with a dot."""
        names = [] if self.is_python else _MODULE.findall(self.code)
        for node in self.nodes:
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                package = "." * bool(node.level) + (f"{node.module}." if node.module else "")
                names += [package + alias.name for alias in node.names]
        return names


class UploadedCode:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        self._folders: set[str] = set()
        for parent, folders, names in os.walk(folder):
            self._folders.update(folders)
            for name in names:
                self._by_name[name].append(Path(parent, name))

    def files_ending_in(self, *suffixes: str) -> list[Path]:
        return [path for name, paths in self._by_name.items() if name.endswith(suffixes) for path in paths]

    def has_file(self, name: str) -> bool:
        """A word may be only the end of a name that has spaces in it."""
        return any(one == name or one.endswith(f" {name}") for one in self._by_name)

    def has_module(self, name: str) -> bool:
        return name in self._folders or f"{name}.py" in self._by_name

    def scripts(self, command: str, *, through_python: bool, likeliest: bool = False) -> Iterator[Script]:
        """The command, the scripts that it names, those that they name or import, and so on.

        With `likeliest`, a name stands for the nearest file that has it, and Python's strings name nothing.
        """
        queue, seen = deque([Script(None, command)]), set()
        while queue:
            yield (script := queue.popleft())
            if through_python or not script.is_python:
                for found in self._likeliest(script) if likeliest else self._named_by(script):
                    if found not in seen:
                        seen.add(found)
                        queue.extend(filter(None, [_read_script(*found)]))

    def _named_by(self, script: Script) -> Iterator[tuple[Path, bool]]:
        """Each file, and whether it is given to a shell to run."""
        yield from self._files_named_by(script)
        for module in script.imports:
            yield from ((path, False) for path in self._imported_files(module))

    def _likeliest(self, script: Script) -> Iterator[tuple[Path, bool]]:
        near = [script.path.parent, self._folder] if script.path else [self._folder]
        if not script.is_python:
            words = [word for command in script.commands for word in command]
            exact = {Path(os.path.normpath(folder / word)) for folder in near for word in words}
            named = list(self._files_named_by(script))
            settled = {path.name for path, _ in named if path in exact}
            yield from (one for one in named if one[0] in exact or one[0].name not in settled)
        for module in script.imports:
            files, first = self._imported_files(module), module.lstrip(".").partition(".")[0]
            beside = (
                [one for one in files if one == folder / f"{first}.py" or one.is_relative_to(folder / first)]
                for folder in near
            )
            yield from ((path, False) for path in next(filter(None, beside), files))

    def _files_named_by(self, script: Script) -> Iterator[tuple[Path, bool]]:
        strings = [node.value for node in script.nodes if isinstance(node, ast.Constant)]
        text = "\n".join(one for one in strings if isinstance(one, str)) if script.is_python else script.code
        for_shell = {"".join(groups) for groups in _GIVEN_TO_A_SHELL.findall(text)}
        words = {*_WORD.findall(text), *map("".join, re.findall(_QUOTED_OR_BARE, text)), *for_shell}
        for word in sorted(words):
            for path in self._by_name.get(word.rpartition("/")[2], ()):
                yield path, word in for_shell

    def _imported_files(self, module: str) -> list[Path]:
        parts = module.split(".")
        is_own = not parts[0] or self.has_module(parts[0])
        return [path for part in parts for path in self._module_files(part)] if is_own else []

    def _module_files(self, name: str) -> list[Path]:
        in_packages = [*self._by_name.get("__init__.py", ()), *self._by_name.get("__main__.py", ())]
        return [
            *self._by_name.get(f"{name}.py", ()),
            *(one for one in in_packages if one.parent.name == name),
        ]


def mend_line_ends(command: str, folder: Path) -> None:
    """Rewrites the scripts that were saved on Windows, in a worker's own copy of the upload.

    A shell takes a carriage return or a byte order mark for part of a word, and so does the kernel in a `#!`
    line. Such a script mostly runs on, with the wrong arguments and without its `set -e`.
    """
    for script in UploadedCode(folder).scripts(command, through_python=False):
        if script.path and (not script.is_python or script.text.startswith("#!")):
            raw = script.path.read_bytes()
            if (plain := _as_on_unix(raw)) != raw:
                script.path.write_bytes(plain)


def _read_script(path: Path, for_shell: bool) -> Script | None:
    """None if the file is not a script."""
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        return None
    text = _as_on_unix(path.read_bytes()).decode(errors="replace")
    interpreter = text.partition("\n")[0] if text.startswith("#!") else ""
    if path.suffix == ".py" or "python" in interpreter:
        return Script(path, text, is_python=True)
    is_script = for_shell or interpreter or path.suffix in (".sh", ".bash")
    return Script(path, text) if is_script and "\0" not in text else None


def _as_on_unix(raw: bytes) -> bytes:
    # Without a mark the bytes stay as they are, since a shell runs any encoding that extends ASCII.
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        with suppress(Invalid):
            return decode(raw, "a script").encode()
    return re.sub(rb"\r+(\n|\Z)", rb"\1", raw.removeprefix(codecs.BOM_UTF8))
