"""Splitting shell code into words and expanding them, as far as that takes no running."""

import functools
import glob
import itertools
import os
import re
import shlex
from collections.abc import Mapping
from fnmatch import fnmatchcase

_TOKEN = re.compile(
    r"""(?<![^\s;&|(])\#.*|\\\n|\$\(|[\n;()`]|&>>?|\d*>[>&|]?|<<?<?|[&|]+"""
    r"""|(?:"(?:\$\([^()]*\)|[^"\\]|\\.)*"|'[^']*'|\\.|\$\{[^}]*\}|\$(?!\()|[^\s;&|()<>`'"\\$])+"""
)
_REFERENCE = re.compile(r"\$(?:\{(\w+)(?:(:?[-=]|%%?|##?)([^}]*)|[^}]*)\}|([A-Za-z_]\w*|\d))")
_ARITHMETIC = re.compile(r"\$?\(\(((?:[^()]|\([^()]*\))*)\)\)")
_BRACES = re.compile(r"(?<!\$)\{([^{}\s'\"]*,[^{}\s'\"]*)\}")
#: The steps by which a script finds its own folder.
_PATH_COMMAND = re.compile(
    r"\$\(\s*(cd|dirname|realpath|readlink|pwd)\b(?:\s+-[\w-]*)*\s*([^\s;&()]*)[^()]*\)"
)
_MAX_EXPANSIONS = 1000


@functools.lru_cache(maxsize=64)
def tokens(text: str) -> list[str]:
    text = _ARITHMETIC.sub("0", text)
    text = re.sub(r"`([^`\n]*)`", r"$(\1)", text)
    text = re.sub(r"\$\{BASH_SOURCE(\[0\])?|\$BASH_SOURCE\b(?=[\"\s)])", _as_own_name, text)
    text = re.sub(r"\$PWD\b|\$\{PWD\}", ".", text)
    count = 1
    while count:
        text, count = _PATH_COMMAND.subn(_as_path, text)
    return [token for token in _TOKEN.findall(text) if token[0] != "#" and token != "\\\n"]


def _as_own_name(found: re.Match[str]) -> str:
    return "${0" if "{" in found[0] else "$0"


def _as_path(found: re.Match[str]) -> str:
    path = found[2].replace('"', "") or "."
    return f"{path}/.." if found[1] == "dirname" else path


def names_in(token: str) -> list[str]:
    """The variables to which a word refers."""
    return [found[1] or found[4] for found in _REFERENCE.finditer(token)]


def names_in_arithmetic(text: str) -> set[str]:
    return {*re.findall(r"[A-Za-z_]\w*", " ".join(_ARITHMETIC.findall(text)))}


def expansions(token: str, values: Mapping[str, list[str]]) -> list[str]:
    """All that a word may become, given the values that each variable may have."""
    choices = itertools.islice(itertools.product(*values.values()), _MAX_EXPANSIONS)
    words = [_substituted(token, dict(zip(values, each, strict=True))) for each in choices]
    for word in words:
        if len(words) < _MAX_EXPANSIONS and (found := _BRACES.search(word)):
            words += (word.replace(found[0], each, 1) for each in found[1].split(","))
    return words


def _substituted(token: str, values: Mapping[str, str]) -> str:
    def value_of(found: re.Match[str]) -> str:
        value, operator = values.get(found[1] or found[4], ""), found[2] or ""
        if operator[:1] in ("%", "#"):
            return _trimmed(value, operator, found[3])
        return value or found[3] or ""

    return os.path.expanduser(_REFERENCE.sub(value_of, _unquoted(token)))


def _trimmed(value: str, operator: str, pattern: str) -> str:
    """The value trimmed by a pattern, as in `${name%.txt}`."""
    sizes = range(len(value) + 1)
    for size in reversed(sizes) if operator[1:] else sizes:
        cut = len(value) - size if operator[0] == "%" else size
        kept, dropped = (value[:cut], value[cut:])[:: 1 if operator[0] == "%" else -1]
        if fnmatchcase(dropped, pattern):
            return kept
    return value


def is_pattern(token: str) -> bool:
    return glob.has_magic(re.sub(r"""'[^']*'|"[^"]*"|\$\{[^}]*\}|^\[+$|[$\\].""", "", token))


@functools.lru_cache(maxsize=4096)
def _unquoted(token: str) -> str:
    try:
        return " ".join(shlex.split(token))
    except ValueError:
        return token
