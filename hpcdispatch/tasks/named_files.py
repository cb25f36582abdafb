"""The files and variables that a command names, as far as reading it can tell.

It errs towards too many words: one counts only if it turns out to be a file.
"""

from __future__ import annotations

import functools
import glob
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from hpcdispatch.tasks.reads import MAX_SCRIPT_BYTES, is_data, status_of

_SHELL = re.compile(r"(ba|z|k|da)?sh")
_INTERPRETER = re.compile(r"(ba|z|k|da)?sh|source|\.|python[\d.]*|Rscript|julia|perl|ruby|node")
#: Programs and keywords after which another program follows.
_PREFIXES = {"env", "time", "exec", "nohup", "nice", "timeout", "stdbuf", "xargs", "command", "!"}
_PREFIXES |= {
    "srun",
    "mpirun",
    "mpiexec",
    "if",
    "then",
    "else",
    "elif",
    "while",
    "until",
    "do",
    "{",
}
_SCRIPT_SUFFIXES = (".sh", ".bash", ".py", ".R", ".r", ".jl", ".pl", ".pm", ".rb", ".m", ".tcl")
_TOKEN = re.compile(
    r"""(?<![^\s;&|(])\#.*|\\\n|\$\(|[\n;()`]|&>>?|\d*>[>&|]?|<<?<?|[&|]+"""
    r"""|(?:"(?:\$\([^()]*\)|[^"\\]|\\.)*"|'[^']*'|\\.|\$\{[^}]*\}|\$(?!\()|[^\s;&|()<>`'"\\$])+"""
)
_REFERENCE = re.compile(r"\$(?:\{(\w+)(?::?[-=]([^}]*)|[^}]*)\}|([A-Za-z_]\w*|\d))")
_OWN_FOLDER = re.compile(
    r"""\$\(cd\s+"?\$\(dirname[^()]*\)"?[^()]*\)|\$\(dirname\s[^()]*(\([^()]*\)[^()]*)?\)"""
    r"|\$\{(0|BASH_SOURCE(\[0\])?)%/\*\}"
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_QUOTED = re.compile(r""""([^"\n]{1,300})"|'([^'\n]{1,300})'""")
_LOOKUP = re.compile(r"""(?:environ(?:\.get)?|getenv|ENV)\s*[\[({]\s*["']?(\w+)""")
_IMPORT = re.compile(r"^\s*(?:from\s+([\w.]+)\s+)?import\s+(\([^)]*\)|.*)", re.MULTILINE)
#: A file that changes while a command runs is taken for its output, unless it is named like this.
_INPUT = re.compile(
    r"(^| )-(i|-in(put)?|-?conf(ig)?|-?param(eter)?s?)([-_]?file)?[ =]\S+$"
    r"|^(?!.*(-o |out|result)).*(\.(ya?ml|toml|ini|cfg|conf|inp?|mdp|nml|par)"
    r"|(conf|param|input)\w*\.\w+)$"
)
_READERS = {"cat", "zcat", "head", "tail", "cut", "grep", "wc", "paste"}
_MAX_WORDS = 20_000


class Named:
    """All paths are absolute."""

    def __init__(self, environ: Mapping[str, str], directory: str) -> None:
        #: Programs and scripts, and the names of those that are looked up on PATH.
        self.code: set[str] = set()
        self.programs: set[str] = set()
        #: What it reads or writes for certain, and words that may be either.
        self.read: set[str] = set()
        self.written: set[str] = set()
        self.words: set[str] = set()
        self.patterns: set[str] = set()
        self.variables: set[str] = set()
        self._environ = environ
        self._directories = [directory]
        self._scanned: set[str] = set()

    def command(self, argv: Sequence[str]) -> Named:
        program, *rest = argv
        name = program.rpartition("/")[2]
        if "/" in program:
            self._script(program, rest)
        elif name not in ("source", "."):
            self.programs.add(program)
        if name in _PREFIXES:
            self._after_prefix(rest)
        elif _INTERPRETER.fullmatch(name):
            self._interpreted(name, rest)
        else:
            self._arguments(rest, are_read=name in _READERS)
        return self

    def _after_prefix(self, words: Sequence[str]) -> None:
        for place, word in enumerate(words):
            if not re.match(r"-|\d|\w+=", word):
                self.command(words[place:])
                return

    def _interpreted(self, interpreter: str, words: Sequence[str]) -> None:
        is_shell = bool(_SHELL.fullmatch(interpreter)) or interpreter in ("source", ".")
        for place, word in enumerate(words):
            following, rest = "".join(words[place + 1 : place + 2]), words[place + 2 :]
            if re.fullmatch(r"-[a-z]*c", word) and is_shell:
                self.line(following, rest)
                return
            if word in ("-c", "-e") and not is_shell:
                self._source_text(following, self._directories[-1])
            elif word == "-m":
                self._module(following, self._directories[-1])
            elif word.startswith("-") or not self._script(word, words[place + 1 :], is_shell):
                continue
            break
        self._arguments(words)

    def _arguments(self, words: Sequence[str], are_read: bool = False) -> None:
        for before, word in pairwise(["", *words[:_MAX_WORDS]]):
            value = word.partition("=")[2]
            is_input = are_read or _INPUT.search(f"{before * before.startswith('-')} {word[-200:]}")
            for part in {word, value, word.lstrip("@"), *re.split("[,:]", value or word)}:
                if part and len(part) < 1000:
                    (self.read if is_input else self.words).update(self._paths(part))

    def _paths(self, word: str) -> list[str]:
        return [os.path.normpath(os.path.join(each, word)) for each in self._directories]

    def _script(self, word: str, arguments: Sequence[str], is_shell: bool = False) -> bool:
        """Returns whether there is such a file."""
        found = {path: status for path in self._paths(word) if (status := status_of(path))}
        for path, status in found.items():
            if path not in self._scanned and is_data(path):
                self._scanned.add(path)
                self.code.add(path)
                if status[0] <= MAX_SCRIPT_BYTES and (text := _text_of(path, status)):
                    self._scan_script(path, text, arguments, is_shell)
        return bool(found)

    def _scan_script(self, path: str, text: str, arguments: Sequence[str], is_shell: bool) -> None:
        folder = path.rpartition("/")[0]
        if is_shell or re.match(r"#!.*sh\b", text) or path.endswith((".sh", ".bash")):
            self.line(_OWN_FOLDER.sub(lambda _: folder, text), [path, *arguments])
        else:
            self._source_text(text, folder)

    def script_on_path(self, path: str) -> None:
        self._script(path, ())

    def _source_text(self, text: str, folder: str) -> None:
        """Of any language but the shell's."""
        text = re.sub(r"(?m)^\s*#.*", "", text)
        self.variables.update(_LOOKUP.findall(text))
        for word in {"".join(found) for found in _QUOTED.findall(text)}:
            for path in {*self._paths(word), os.path.normpath(f"{folder}/{word}")}:
                if word.endswith(_SCRIPT_SUFFIXES):
                    self._script(path, ())
                elif status_of(path):
                    (self.read if _INPUT.search(word) else self.words).add(path)
        for package, names in _IMPORT.findall(text):
            base = str(Path(folder, *[".."] * (len(package) - len(package.lstrip(".")) - 1)))
            for name in re.findall(r"[\w.]+|\*", names):
                self._module(f"{package}.{name}", base)

    def module(self, name: str) -> None:
        """A Python module, with those that it imports."""
        self._module(name, self._directories[0])

    def _module(self, name: str, folder: str) -> None:
        roots = [folder, *self._directories, *self._environ.get("PYTHONPATH", "").split(":")]
        roots += [path.rpartition("/")[0] for path in self.code if path.endswith(".py")]
        for path in dict.fromkeys(filter(None, roots)):
            for part in filter(None, name.split(".")):
                self._script(f"{path}/{part}.py", ())
                if not Path(path := f"{path}/{part}").is_dir():
                    break
                self._script(f"{path}/__init__.py", ())
            else:
                self._script(f"{path}/__main__.py", ())

    def line(self, text: str, arguments: Sequence[str] = ()) -> Named:
        """Shell code. `arguments` begin with its `$0`."""
        assigned = {str(place): word for place, word in enumerate(arguments)}
        words: list[str] = []
        operator = ""
        for token in _tokens(text):
            if token[0] in "\n;()`|" or token in ("$(", "&", "&&"):
                self._simple_command(words, assigned)
                words = []
            elif re.fullmatch(r"[&\d]*[<>]+[&|]?", token):
                operator = token
            elif operator:
                if operator == "<" or ">" in operator:
                    target = self.read if operator == "<" else self.written
                    target.update(self._paths("".join(self._expand(token, assigned)[:1])))
                operator = ""
            elif token in ('"$@"', "$@", "$*"):
                words += arguments[1:]
            else:
                words += self._expand(token, assigned)
        self._simple_command(words, assigned)
        self.variables.update(_LOOKUP.findall(text))
        return self

    def _simple_command(self, words: list[str], assigned: dict[str, str]) -> None:
        if words[:1] in (["export"], ["local"], ["readonly"], ["declare"]):
            words = words[1:]
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            assigned[assignment[1]] = assignment[2]
            self._arguments([assignment[2]])
            words = words[1:]
        if words[:1] in (["cd"], ["pushd"]) and len(self._directories) < 10:
            # It may hold only for a subshell, so the earlier ones stay.
            self._directories += self._paths("".join(words[1:2]))[-1:]
        elif words and words[0]:
            self.command(words)

    def _expand(self, token: str, assigned: Mapping[str, str]) -> list[str]:
        def value_of(reference: re.Match[str]) -> str:
            name = reference[1] or reference[3]
            if name not in assigned and not name.isdigit():
                self.variables.add(name)
            return assigned.get(name, self._environ.get(name)) or reference[2] or ""

        for inner in re.findall(r"\$\(([^()]*)\)", token):
            self.line(inner)
        word = os.path.expanduser(_REFERENCE.sub(value_of, _unquoted(token)))
        if glob.has_magic(re.sub(r"""'[^']*'|"[^"]*"|\$\{[^}]*\}|^\[+$|\$.""", "", token)):
            patterns = self._paths(word)
            matches = [path for each in patterns for path in sorted(glob.glob(each))]
            if matches:
                self.patterns.update(patterns)
                return matches
        return [word]


@functools.lru_cache(maxsize=64)
def _tokens(text: str) -> list[str]:
    return [token for token in _TOKEN.findall(text) if token[0] != "#" and token != "\\\n"]


@functools.lru_cache(maxsize=4096)
def _unquoted(token: str) -> str:
    try:
        return " ".join(shlex.split(token))
    except ValueError:
        return token


@functools.lru_cache(maxsize=64)
def _text_of(path: str, status: object) -> str:
    """Nothing for a binary."""
    try:
        data = Path(path).read_bytes()
    except OSError:
        return ""
    return "" if b"\0" in data else os.fsdecode(data)
