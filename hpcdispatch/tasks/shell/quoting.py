"""Filling the placeholders of a shell line.

A value is never written into the line. The line gets a reference to a variable, quoted to suit its
place, and bash is handed the value as an argument.
"""

import functools
import re
from typing import NamedTuple

from hpcdispatch.errors import UsageError
from hpcdispatch.tasks.placeholders import CORES, Placeholders

_BASH = ("bash", "-e", "-o", "pipefail", "-c")


def fill_line(line: str, placeholders: Placeholders) -> list[str]:
    """The arguments that run the line under bash."""
    script, fields = _compile_line(line, placeholders)
    values = [placeholders.value(field) for field in fields]
    for field, value in zip(fields, values, strict=True):
        if _SUBSCRIPT.search(value) and _MAY_EVALUATE.search(line):
            raise UsageError(
                f"{field}={value!r:.100} would be run as code if it reached arithmetic or a "
                "variable's name, and this line has such places. Move them into a script."
            )
    return [*_BASH, script, *(["bash", *values] if values else ())]


def _compile_line(line: str, placeholders: Placeholders) -> tuple[str, list[str]]:
    """A script that takes the values as its arguments, and the placeholders of those in order."""
    if placeholders.has_own_cores and CORES in line:  # A number of ours is safe anywhere.
        line = placeholders.pattern.sub(
            lambda m: placeholders.value(CORES) if m["field"] == CORES else m[0], line
        )
    return _compile(line, placeholders.pattern)


class _Context(NamedTuple):
    """A stretch of a line with quoting rules of its own."""

    closer: str
    #: How to refer to a variable here, or None if bash would evaluate its value.
    reference: str | None
    description: str = ""
    #: The openers that mean something here, or None for all.
    inner: tuple[str, ...] | None = None


_EXPANSIONS = ("$((", "$(", "$[", "${", "`")
_BARE = '"${%s}"'
_CONTEXTS = {
    "$((": _Context("))", None, "arithmetic"),
    "((": _Context("))", None, "arithmetic"),
    "$[": _Context("]", None, "arithmetic"),
    "${": _Context("}", None, "${...}", (*_EXPANSIONS, '"')),
    "`": _Context("`", None, "backticks", ()),
    "$(": _Context(")", _BARE),
    "(": _Context(")", _BARE),
    "$'": _Context("'", "'\"${%s}\"$'", inner=()),
    "'": _Context("'", "'\"${%s}\"'", inner=()),
    '"': _Context('"', "${%s}", inner=_EXPANSIONS),
}
_TOP = _Context("\0", _BARE)
#: Its patterns end with a bracket that closes nothing.
_CASE = _Context("\0", _BARE)
_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*((?:[^\s;&|<>()'"]|'[^']*'|"[^"]*")+)""")
#: Where bash reads even a quoted word as arithmetic, which can run a command.
_IMPLIED_ARITHMETIC = re.compile(
    r"\[\[(?:(?!\]\]).)*?(?P<comparison>\S+\s+-(?:eq|ne|lt|le|gt|ge)\s+\S+)"
    r"(?:(?:(?!\]\]).)*\s-(?:eq|ne|lt|le|gt|ge)\s+\S+)?"
    r"|(?:^|[;&|({]|\b(?:then|do|else))\s*(?:let|(?:declare|local|typeset)\s+-\w*i\w*)\s[^;&|\n]*"
    r"|(?<![^\s;&|(])\w*\[[^\]\s]*\]\+?=",
    re.MULTILINE,
)
#: A value can also get there by way of a variable. To run, a command must be in a subscript.
_MAY_EVALUATE = re.compile(
    r"\[\[|\(\(|\$\[|\$\{[^}]*[:\[!]|\]\+?=|\s-v\s|\b(let|read|declare|local|typeset|unset|export)\s"
)
_SUBSCRIPT = re.compile(r"[\[\]].*(\$\(|`)", re.DOTALL)
_KEYWORD = re.compile(r"(?<![^\s;&|(])(case(?=\s.*?\sin\s)|esac\b)", re.DOTALL)


@functools.lru_cache(maxsize=64)
def _compile(line: str, braces: re.Pattern[str]) -> tuple[str, list[str]]:
    if not braces.search(line):
        return line, []
    compiler = _Compiler(line, braces)
    script, names = compiler.run(), compiler.names
    if not names:
        return script, names
    assignments = " ".join(f"hd_value_{index}=${{{index + 1}}}" for index in range(len(names)))
    return f"{assignments}; set --; {script}", names


class _Compiler:
    def __init__(self, line: str, braces: re.Pattern[str]) -> None:
        self.names: list[str] = []
        self._line, self._braces = line, braces
        self._contexts = [_TOP]
        self._document_ends: list[str] = []
        self._arithmetic = [
            range(found.start("comparison") if found["comparison"] else found.start(), found.end())
            for found in _IMPLIED_ARITHMETIC.finditer(line)
        ]

    def run(self) -> str:
        parts, position = [], 0
        while position < len(self._line):
            read, written = self._next(position)
            parts.append(written)
            position += len(read)
        return "".join(parts)

    def _next(self, at: int) -> tuple[str, str]:
        """The next piece of the line, and what stands for it in the script."""
        line, context = self._line, self._contexts[-1]
        if found := self._braces.match(line, at):
            return found[0], found["literal"] or self._refer(found)
        if line[at] == "\\" and context is not _CONTEXTS["'"]:
            if not (found := self._braces.match(line, at + 1)):
                return line[at : at + 2], line[at : at + 2]
            if found["field"] and context.inner is None:
                raise _unsafe(found["field"], "after a backslash")
            return "\\", "\\\\" if found["field"] else "\\"
        if context.inner is None and (keyword := _KEYWORD.match(line, at)):
            if keyword[0] == "case":
                self._contexts.append(_CASE)
            elif context is _CASE:
                self._contexts.pop()
            return keyword[0], keyword[0]
        if line.startswith(context.closer, at):
            self._contexts.pop()
            return context.closer, context.closer
        if context.inner is None and context.reference and (passage := self._passage(at)):
            return passage, self._braces.sub(lambda m: m["literal"] or m[0], passage)
        for opener in _CONTEXTS if context.inner is None else context.inner:
            if line.startswith(opener, at):
                self._contexts.append(_CONTEXTS[opener])
                return opener, opener
        return line[at], line[at]

    def _passage(self, at: int) -> str | None:
        """A comment or a part of a here-document, in which quotes are plain characters."""
        line = self._line
        if line[at] == "#" and re.search(r"(^|(?<!\\)[\s;&|(])\Z", line[max(0, at - 2) : at]):
            return line[at:].partition("\n")[0]
        if line.startswith("<<<", at):
            return "<<<"
        if found := _HERE_DOCUMENT.match(line, at):
            self._document_ends.append(re.sub(r"""['"\\]""", "", found[1]))
            passage = found[0]
        elif line[at] == "\n" and self._document_ends:
            end = re.compile(rf"^\t*{re.escape(self._document_ends.pop(0))}$|\Z", re.MULTILINE)
            passage = line[at : next(end.finditer(line, at + 1)).end()]
        else:
            return None
        if fields := [m["field"] for m in self._braces.finditer(passage) if m["field"]]:
            raise _unsafe(fields[0], "in a here-document")
        return passage

    def _refer(self, found: re.Match[str]) -> str:
        name, reference = found["field"], self._contexts[-1].reference
        for context in self._contexts:
            if context.reference is None:
                raise _unsafe(name, f"in {context.description}")
        if any(found.start() in span for span in self._arithmetic):
            raise _unsafe(name, "in arithmetic")
        if re.search(r">&\s*[^\s;&|]*\Z", self._line[: found.start()]):
            raise UsageError(
                f"Bash expands the name after >& twice, {{{name}}} too. Write &> instead."
            )
        if name not in self.names:
            self.names.append(name)
        return (reference or "") % f"hd_value_{self.names.index(name)}"


def _unsafe(name: str, where: str) -> UsageError:
    return UsageError(
        f"{{{name}}} stands {where}, where bash could take its value for code. Pass it to a script "
        f"as an argument instead, or write {{{{{name}}}}} for the braces themselves."
    )
