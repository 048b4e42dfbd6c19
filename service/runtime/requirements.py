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
        listing = []
        for line in _logical_lines(_not_editable("\n".join(spec_lines))):
            included = self._note(line, self.code, ())
            option = "-c" if line.startswith(("-c", "--c")) else "-r"
            listing.append(f"{option} {shlex.quote(str(included))}" if included else line)
        for name, value in sorted(self.env.items()):
            if name.startswith("PIP_"):
                self.lines.append(f"{name}={value}")
                self.names_own_code |= not os.path.isabs(value) and _names_a_file(value, self.code)
        return "\n".join(listing)

    def _note(self, written: str, folder: Path, within: tuple[Path, ...]) -> Path | None:
        """Notes one line of a file in `folder`, and returns the file that it includes, if any."""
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
        for inner in _logical_lines(self._mended(path, name)):
            self._note(inner, path.parent, (*within, path))
        self.lines.append(f"# end of {name}")
        return path

    def _mended(self, path: Path, name: str) -> str:
        """The file's text, which is also written back to the worker's copy for pip to read."""
        raw = path.read_bytes()
        text = _not_editable(decode(raw, name))
        # Without a mark, pip would read it in the encoding of the node's locale.
        mended = text.encode("ascii" if text.isascii() else "utf-8-sig")
        if mended != raw and path.resolve().is_relative_to(self.code.resolve()):
            path.write_bytes(mended)
        return text


def _not_editable(text: str) -> str:
    """An editable install would point into a folder that ends with this job."""
    return _EDITABLE.sub("", text)


def _logical_lines(text: str) -> list[str]:
    # As in pip, a comment that ends in a backslash does not swallow the next line.
    joined = re.sub(r"(?m)^[ \t]*#.*", "", text).replace("\\\n", "")
    return list(filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in joined.splitlines())))


def _names_a_file(line: str, *folders: Path) -> bool:
    words = [re.split(r"[\[#]", word)[0] for word in re.split(r"""[\s=;"']+|file:|^-f""", line)]
    words += [line, *re.findall(r"""["'](.+?)["']""", line)]  # A path may have spaces in it.
    return any(os.path.exists(folder / word) for word in filter(None, words) for folder in folders)
