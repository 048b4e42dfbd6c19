"""Writes values into a shell command, each quoted to suit the place where its placeholder stands.

This follows bash's quoting, and no more of its grammar. In some places no quoting keeps a value as it is,
such as in a here-document or between backticks. There a value must be plain: free of all that a shell reads.
"""

import re
import shlex
from collections.abc import Callable

from shoal.errors import Invalid

PLACEHOLDER = re.compile(r"\$?\$\{params\.[^{}\n]*\}?")
"""Also matches one that is written wrongly, so that it can be refused, and one escaped by a second `$`."""

_PLAIN = re.compile(r"[\w@%+=:,./-]+", re.ASCII)
_ENDS_A_WORD = " \t\n;&|()<>"
_HERE_DOCUMENT = re.compile(r"""<<(-?)[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|()<>'"\\])+)""")
_BETWEEN_WORDS = re.compile(r"[ \t]|\\\n|<<<|[<>]&|&>|[<>]")
_LITERAL_WORD = re.compile(rf"""(?:'[^']*+'|"(?:{PLACEHOLDER.pattern}|[^"$`\\])*+")++(?=[\s;&|)<>]|\Z)""")
_BEFORE_A_PROGRAM = re.compile(r"\w+=.*|if|then|elif|else|while|until|do|!|\{|time|exec|env|nohup", re.DOTALL)
_READS_ITS_ARGUMENTS_AGAIN = ("eval", "ssh", "trap", "watch")
_SHELL_WITH_A_STRING = re.compile(r"(?:^|[ /])(?:ba|da|k|z)?sh(?: [-+]\w*o \w+| [-+][\w-]+)*+$")
_CLOSERS = {"${": "}", "$((": "))", "((": "))", "$[": "]"}
_MOST_DEPTH = 30


def fill_command(command: str, text_for: Callable[[str], str]) -> str:
    """Replaces each placeholder with its `text_for`. Raises `Invalid` if a shell could change that text."""
    return _Scanner(command, text_for, depth=0).fill()


class _Scanner:
    """Each method that takes `unsafe` copies one construct. That names the place, if values must be plain."""

    def __init__(self, command: str, text_for: Callable[[str], str], depth: int) -> None:
        self._source, self._at = command, 0
        self._text_for = text_for
        self._depth = depth
        self._written: list[str] = []
        self._here_documents: list[re.Pattern[str]] = []
        """The line that ends each of those that begin on the next line."""
        self._lost: str | None = None
        """Set once the scanner cannot tell which quotes are open."""

    def fill(self) -> str:
        self._commands(None, nested=False)
        return "".join(self._written)

    def _commands(self, unsafe: str | None, *, nested: bool) -> None:
        """Copies commands up to the end, or if they are `nested` up to their closing parenthesis."""
        words: list[str] = []
        while self._has_more():
            if here := _HERE_DOCUMENT.match(self._source, self._at):
                indent, end = "\t*" if here[1] else "", re.escape("".join(_unquoted(here[2])))
                self._here_documents.append(re.compile(f"^{indent}{end}$", re.MULTILINE))
                self._copy(len(here[0]))
            elif between := _BETWEEN_WORDS.match(self._source, self._at):
                self._copy(len(between[0]))
            elif self._sees("#"):
                self._copy(len(self._source[self._at :].partition("\n")[0]))
            elif self._sees("(("):
                self._expansion(unsafe)
            elif (char := self._source[self._at]) in _ENDS_A_WORD:
                self._copy(1)
                words = []
                if char == ")" and nested:
                    return
                if char == "(":
                    self._nested(lambda: self._commands(unsafe, nested=True))
                while char == "\n" and self._here_documents:
                    self._here_document(self._here_documents.pop(0))
            else:
                word = self._argument(words, unsafe)
                if words or not _BEFORE_A_PROGRAM.fullmatch(word):
                    words.append(word)
                if nested and words == ["case"]:  # Its patterns close parentheses that were never opened.
                    self._lost = "after a `case` in parentheses"

    def _argument(self, earlier: list[str], unsafe: str | None) -> str:
        """Copies the word that follows a command's `earlier` ones, and returns it as it was written."""
        start = self._at
        if earlier and earlier[0] in _READS_ITS_ARGUMENTS_AGAIN:
            self._word(f"in an argument of `{earlier[0]}`")
        elif not _wants_a_command_string(earlier):
            self._word(unsafe)
        elif not (unsafe or self._lost) and (literal := _LITERAL_WORD.match(self._source, start)):
            (inner,), self._at = _unquoted(literal[0]), literal.end()
            self._nested(
                lambda: self._written.append(_quoted(_Scanner(inner, self._text_for, self._depth).fill()))
            )
        else:
            self._word("in a string that the shell expands and then runs")
        return self._source[start : self._at]

    def _word(self, unsafe: str | None) -> None:
        start = self._at
        while self._has_more() and self._source[self._at] not in _ENDS_A_WORD:
            if found := PLACEHOLDER.match(self._source, self._at):
                # Without quotes, a value could lengthen a `$NAME` before it, or be the number in `2>`.
                follows_plain = start == self._at or _PLAIN.fullmatch(self._source, start, self._at)
                redirects = self._source.startswith(("<", ">"), found.end())
                self._value(found, unsafe, keep_plain=bool(follows_plain) and not redirects)
            else:
                self._part_of_word(unsafe)

    def _part_of_word(self, unsafe: str | None) -> None:
        if opening := next(filter(self._sees, ("'", "$'", '"')), None):
            self._quotes(opening, unsafe)
        else:
            self._character_or_expansion(unsafe)

    def _quotes(self, opening: str, unsafe: str | None) -> None:
        self._copy(len(opening))
        while self._has_more() and not self._sees(opening[-1]):
            if found := PLACEHOLDER.match(self._source, self._at):
                self._value(found, unsafe, within=opening)
            elif opening == '"':
                self._character_or_expansion(unsafe)
            else:
                self._copy(2 if opening == "$'" and self._sees("\\") else 1)
        self._copy(1)

    def _character_or_expansion(self, unsafe: str | None) -> None:
        if self._sees("`"):
            self._copy(1)
            while self._has_more() and not self._sees("`"):
                self._plain_character("between backticks")
            self._copy(1)
        elif self._sees("$(") and not self._sees("$(("):
            self._copy(2)
            self._nested(lambda: self._commands(unsafe, nested=True))
        elif self._sees(("${", "$((", "$[")):
            self._expansion(unsafe)
        else:
            self._copy(2 if self._sees(("\\", "$$")) else 1)

    def _expansion(self, unsafe: str | None, closers: dict[str, str] = _CLOSERS) -> None:
        """Copies a `${...}`, or arithmetic, or brackets within arithmetic."""
        opening = next(filter(self._sees, closers))
        inside = unsafe or ("inside the shell's own ${...}" if opening == "${" else "in arithmetic")
        closing = closers[opening]
        self._copy(len(opening))
        while self._has_more() and not self._sees(closing):
            if found := PLACEHOLDER.match(self._source, self._at):
                self._value(found, inside)
            elif opening != "${" and self._sees(("(", "[")):
                self._nested(lambda: self._expansion(inside, {"(": ")", "[": "]"}))
            else:
                if self._sees(("'", ")")):  # What bash makes of these depends on what surrounds them.
                    self._lost = f"after a {self._source[self._at]} inside {opening}...{closing}"
                self._nested(lambda: self._part_of_word(inside))
        self._copy(len(closing))

    def _here_document(self, last_line: re.Pattern[str]) -> None:
        found = last_line.search(self._source, self._at)
        while self._at < (found.start() if found else len(self._source)):
            self._plain_character("in a here-document", escapes=False)
        self._copy(len(found[0]) + 1 if found else 0)

    def _plain_character(self, unsafe: str, *, escapes: bool = True) -> None:
        if found := PLACEHOLDER.match(self._source, self._at):
            self._value(found, unsafe)
        else:
            self._copy(2 if self._sees("\\" if escapes else "\\$") else 1)

    def _value(
        self, placeholder: re.Match[str], unsafe: str | None, *, within: str = "", keep_plain: bool = False
    ) -> None:
        text, unsafe = self._text_for(placeholder[0]), unsafe or self._lost
        self._at = placeholder.end()
        if _PLAIN.fullmatch(text) and (unsafe or keep_plain or within == "'"):
            self._written.append(text)
        elif unsafe:
            raise Invalid(
                f"{placeholder[0][:100]} stands {unsafe}, where the shell could change its value "
                f"{text[:40]!r}. Only letters, digits and @%+=:,./-_ are safe there. "
                "Pass the value in a variable under `env`"
            )
        else:
            self._written.append(f"{within[-1:]}{_quoted(text)}{within}")

    def _nested(self, scan: Callable[[], None]) -> None:
        self._depth += 1
        if self._depth > _MOST_DEPTH:
            raise Invalid(f"it nests more than {_MOST_DEPTH} levels deep")
        scan()
        self._depth -= 1

    def _has_more(self) -> bool:
        return self._at < len(self._source)

    def _sees(self, text: str | tuple[str, ...]) -> bool:
        return self._source.startswith(text, self._at)

    def _copy(self, length: int) -> None:
        self._written.append(self._source[self._at : self._at + length])
        self._at += length


def _wants_a_command_string(words: list[str]) -> bool:
    """Whether these are a shell and its options, among them `-c`."""
    shell = _SHELL_WITH_A_STRING.search(" ".join(words[-8:]))
    return bool(shell and re.search(r" -\w*c", shell[0]))


def _unquoted(word: str) -> list[str]:
    try:
        return shlex.split(word)
    except ValueError as error:
        raise Invalid(f"{word[:60]} cannot be read: {error}") from None


def _quoted(text: str) -> str:
    # A worker takes CRLF in a command for a Windows line end, so an empty pair of quotes keeps the two apart.
    return "'" + text.replace("'", "'\"'\"'").replace("\r\n", "\r''\n") + "'"
