"""A job's requirements, and the files that they name. pip reads those itself, in the upload."""

import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from shoal.text import decode

_INCLUSION = re.compile(r"(-r|-c|--requirement|--constraint)[\s=]*(?!.*://)(\S.*)")
_EDITABLE = re.compile(r"^[ \t]*(-e[ \t=]*|--editable[ \t=]+)", re.MULTILINE)
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")


@dataclass
class Requirements:
    code: Path
    env: dict[str, str]
    lines: list[str] = field(default_factory=list)
    """All that pip will read, without comments, so that the same packages give the same lines."""
    names_own_code: bool = False
    """Whether anything is installed from the job's folder, and so may differ with any change to it."""

    def prepare(self, spec_lines: list[str]) -> str:
        """Reads the files, and returns the spec's lines as a listing that pip can read from any folder."""
        listing = self._listing("\n".join(spec_lines), self.code, ())
        for name, value in sorted(self.env.items()):
            if name.startswith("PIP_"):
                self.lines.append(f"{name}={value}")
                self.names_own_code |= not os.path.isabs(value) and _names_a_file(value, self.code)
        return listing

    def _listing(self, text: str, folder: Path, within: tuple[Path, ...]) -> str:
        listing = []
        # An editable install would point into a folder that ends with this job.
        for line in _logical_lines(_EDITABLE.sub("", text)):
            included = self._note(line, folder, within)
            option = "-c" if line.startswith(("-c", "--c")) else "-r"
            listing.append(f"{option} {shlex.quote(str(included))}" if included else line)
        return "\n".join(listing)

    def _note(self, written: str, folder: Path, within: tuple[Path, ...]) -> Path | None:
        """Notes one line of a file in `folder`, and returns what pip should read if it includes a file."""
        variables = self.env | {"PWD": "${PWD}"}  # Each worker has another.
        line = _VARIABLE.sub(lambda found: variables.get(found[1]) or found[0], written)
        self.lines.append(line)
        if not (inclusion := _INCLUSION.fullmatch(line.replace("${PWD}", str(self.code)))):
            # pip looks for a package from the working folder, and for `--find-links` from the file's too.
            self.names_own_code |= "${PWD}" in line or _names_a_file(line, self.code, folder)
            return None
        path = folder / " ".join(shlex.split(inclusion[2]))
        name = os.path.relpath(path, self.code)
        if not path.is_file():
            source = f", which {os.path.relpath(within[-1], self.code)} names" if within else ""
            raise FileNotFoundError(f"requirements: the uploaded folder has no file {name}{source}")
        if any(path.samefile(outer) for outer in within):
            raise ValueError(f"requirements: {name} includes itself")
        raw = path.read_bytes()
        text = decode(raw, name)
        listing = self._listing(text, path.parent, (*within, path))
        self.lines.append(f"# end of {name}")
        is_plain = raw.isascii() and listing == "\n".join(_logical_lines(raw.decode()))
        if is_plain or not path.parent.resolve().is_relative_to(self.code.resolve()):
            return path
        return _write_beside(path, listing)


def _write_beside(path: Path, listing: str) -> Path:
    """The file stays as it is, since a `setup.py` may read it. Paths in it start from its folder."""
    sibling = path.with_name(f".{path.name}.for-pip")
    # Without a mark, pip would read it in the encoding of the node's locale.
    content = listing.encode("utf-8-sig")
    if not sibling.exists() or sibling.read_bytes() != content:  # Another worker's pip may be reading it.
        sibling.write_bytes(content)
    return sibling


def _logical_lines(text: str) -> list[str]:
    # As in pip, a comment that ends in a backslash does not swallow the next line.
    joined = re.sub(r"(?m)^[ \t]*#.*", "", text).replace("\\\n", "")
    return list(filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in joined.splitlines())))


def _names_a_file(line: str, *folders: Path) -> bool:
    words = [re.split(r"[\[#]", word)[0] for word in re.split(r"""[\s=;"']+|file:|^-f""", line)]
    words += [line, *re.findall(r"""["'](.+?)["']""", line)]  # A path may have spaces in it.
    return any(os.path.exists(folder / word) for word in filter(None, words) for folder in folders)
