"""Which of a folder's files are uploaded with a job, and why the others are not."""

import os
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from shoal.text import decode

_NOT_WORTH_MENTIONING = {".git", "__pycache__"}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_SUBMODULE_MODE = "160000"
_MOST_NAMED = 10

_Rules = list[tuple[Path, GitIgnoreSpec]]
"""The patterns of each folder on the way down to a path."""


class Selection:
    """The files to upload. As in git, `.gitignore` spares tracked files; `.shoalignore` does not."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tracked: set[Path] = set()
        """Files, submodules, and the folders that hold them."""
        self._submodules: set[Path] = set()
        self._left_out: dict[str, list[str]] = defaultdict(list)

    def paths(self) -> Iterator[Path]:
        """The files, links and folders to upload, in a fixed order."""
        return self._walk(self._folder, [], [], only_tracked=False)

    def omissions(self) -> list[str]:
        """A sentence for each reason for which `paths` has left something out."""
        sentences = []
        for reason, names in self._left_out.items():
            shown = sorted(names, key=lambda name: name.rstrip("/").count("/"))[:_MOST_NAMED]
            more = f" and {len(names) - len(shown):,} more" if len(names) > len(shown) else ""
            sentences.append(f"Not uploaded ({reason}): {', '.join(shown)}{more}")
        return sentences

    def _walk(self, folder: Path, rules: _Rules, own_rules: _Rules, *, only_tracked: bool) -> Iterator[Path]:
        """`rules` are those of both kinds of ignore file, and `own_rules` those of `.shoalignore` alone."""
        if folder == self._folder or (folder / ".git").exists():
            self._note_tracked(folder)
        own = _read_patterns(folder / ".shoalignore")
        rules = [*rules, (folder, _read_patterns(folder / ".gitignore") + own)]
        own_rules = [*own_rules, (folder, own)]
        for path in sorted(folder.iterdir()):
            if path.name in _NOT_WORTH_MENTIONING:
                continue
            ignored = only_tracked or _matches(path, rules)
            if reason := self._reason_to_omit(path, own_rules, ignored=ignored):
                self._left_out[reason].append(_name(path, self._folder))
            elif path.is_symlink() or path.is_file():
                yield path
            elif path.is_dir():
                yield path
                yield from self._walk(path, rules, own_rules, only_tracked=ignored)

    def _reason_to_omit(self, path: Path, own_rules: _Rules, *, ignored: bool) -> str | None:
        if any(os.path.exists(path / mark) for mark in _ENVIRONMENT_MARKS):
            return "a Python environment; use `requirements`"
        if path.name == ".env":
            return "may hold secrets; use `env` or `secrets`"
        if ignored and _matches(path, own_rules):
            return "in .shoalignore"
        if path not in self._tracked:
            return "in .gitignore, and not tracked" if ignored else None
        if ignored and not Path(os.path.realpath(path)).is_relative_to(self._folder):
            return "in .gitignore, and a link out of the folder"
        if path in self._submodules and path.is_dir() and not any(path.iterdir()):
            return "an empty submodule; run `git submodule update --init --recursive`"
        return None

    def _note_tracked(self, folder: Path) -> None:
        """Notes the files that git tracks. Outside a repository, or without git, there are none."""
        try:
            listing = subprocess.run(["git", "ls-files", "--stage", "-z"], cwd=folder, capture_output=True)
        except FileNotFoundError:
            return
        for entry in os.fsdecode(listing.stdout).split("\0")[:-1]:
            details, _, name = entry.partition("\t")
            path = folder / name
            if details.startswith(_SUBMODULE_MODE):
                self._submodules.add(path)
            while path != folder and path not in self._tracked:
                self._tracked.add(path)
                path = path.parent


def _read_patterns(path: Path) -> GitIgnoreSpec:
    patterns = GitIgnoreSpec([])
    for line in decode(path.read_bytes(), str(path)).splitlines() if path.is_file() else ():
        try:
            patterns += GitIgnoreSpec.from_lines([line])
        except ValueError:
            continue  # As in git, a malformed pattern matches nothing.
    return patterns


def _matches(path: Path, rules: _Rules) -> bool:
    for folder, patterns in reversed(rules):  # The nearest file with a matching line decides.
        verdict = patterns.check_file(_name(path, folder)).include
        if verdict is not None:
            return verdict
    return False


def _name(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix() + ("/" if path.is_dir() else "")
