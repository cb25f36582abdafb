"""The files and variables that a command names, as far as reading it can tell.

It errs towards too many words: one counts only if it turns out to be a file.
"""

from __future__ import annotations

import functools
import glob
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, dropwhile, pairwise
from pathlib import Path

from hpcdispatch.tasks.reads import MAX_SCRIPT_BYTES, SHELL_SHEBANG, is_data, status_of
from hpcdispatch.tasks.shell import computed_words, lexer

_SHELL = re.compile(r"(ba|z|k|da)?sh")
_SOURCE = {"source", "."}
_INTERPRETER = re.compile(rf"{_SHELL.pattern}|python[\d.]*|Rscript|julia|perl|ruby|node")
#: Programs and keywords after which another program follows.
_PREFIX = re.compile(
    r"env|time|exec|nohup|nice|timeout|stdbuf|xargs|command|srun|mpirun|mpiexec"
    r"|if|then|else|elif|while|until|do|[!{]"
)
_SCRIPT_SUFFIXES = (".sh", ".bash", ".py", ".R", ".r", ".jl", ".pl", ".pm", ".rb", ".m", ".tcl")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_QUOTED = re.compile(r""""([^"\n]{1,300})"|'([^'\n]{1,300})'""")
#: What stands between the parts of a path, as in `"conf" / "a.yaml"` or `join("conf", "a.yaml")`.
_JOINT = re.compile(r"""["']\s*[/,]\s*f?["']""")
#: What stands for a value in `"in_" + n + ".txt"`, and in `f"in_{n:03d}.txt"` or `"in_%d.txt"`.
_ADDED = re.compile(r"""["']\s*\+[^"'+\n]+\+\s*["']""")
_FIELD = re.compile(r"\{[^{}]*\}|%\d*[sd]")
_LOOKUP = re.compile(r"""(?:environ(?:\.get)?|getenv|ENV)\s*[\[({]\s*["']?(\w+)""")
_IMPORT = re.compile(r"^\s*(?:from\s+([\w.]+)\s+)?import\s+(\([^)]*\)|.*)", re.MULTILINE)
#: A file that changes while a command runs is taken for its output, unless it is named like this.
_INPUT = re.compile(
    r"(^| )-(i|-in(put)?|-?conf(ig)?|-?param(eter)?s?)([-_]?file)?[ =]\S+$"
    r"|^(?!.*(-o |out|result|used|dump)).*(\.(ya?ml|toml|ini|cfg|conf|inp?|mdp|nml|par)"
    r"|(conf|param|input)\w*\.\w+)$"
)
_DECLARATIONS = {"export", "local", "readonly", "declare", "typeset"}
_READERS = {"cat", "zcat", "head", "tail", "cut", "grep", "wc", "paste"}
_WRITERS = {"mkdir", "rmdir", "rm", "touch", "tee"}
_MAX_WORDS = 20_000
#: A script is read again for other arguments, up to so many times.
_MAX_SCANS = 20
_MAX_GUESSED = 30


class NamedFiles:
    """The files, programs and variables that a command names. All paths are absolute."""

    def __init__(self, environ: Mapping[str, str], directory: str) -> None:
        #: Programs and scripts, and the names of those that are looked up on PATH.
        self.code: set[str] = set()
        self.programs: set[str] = set()
        #: The file of each module that is found through PYTHONPATH, by its path from there.
        self.on_python_path: dict[str, str] = {}
        #: What it reads or writes for certain, and words that may be either.
        self.read: set[str] = set()
        self.written: set[str] = set()
        self.words: set[str] = set()
        #: What it only looks for, as `[ -f x ]` does.
        self.tested: set[str] = set()
        self.patterns: set[str] = set()
        self.variables: set[str] = set()
        self._environ = environ
        self._directories = [directory]
        self._scanned: defaultdict[str, set[tuple[str, ...]]] = defaultdict(set)
        #: The values that each shell variable may have, and the words given to each program.
        self._assigned: dict[str, list[str]] = {}
        self._given: defaultdict[str, list[str]] = defaultdict(list)
        self._import_path: list[str] = []

    def command(self, argv: Sequence[str]) -> NamedFiles:
        program, *rest = argv
        name = program.rpartition("/")[2]
        self._given[program] += rest
        outer = self._assigned
        if name not in _SOURCE:
            self._assigned = dict(outer)
        if "/" in program:
            self._script(program, rest)
        elif name not in _SOURCE:
            self.programs.add(program)
        if _PREFIX.fullmatch(name):
            self._after_prefix(rest)
        elif name in _SOURCE or _INTERPRETER.fullmatch(name):
            self._interpreted(name, rest)
        else:
            self._program(name, rest)
        self._assigned = outer
        return self

    def _program(self, name: str, words: Sequence[str]) -> None:
        written = words if name in _WRITERS else ()
        if name in ("cp", "mv"):
            written = words[words.index("-t") + 1 :][:1] if "-t" in words else words[-1:]
        self.written.update(path for word in written for path in self._paths(word))
        for flag, word in pairwise(words) if name in ("[", "[[", "test") else ():
            self.tested.update(self._paths(word) if re.fullmatch("-[defrs]", flag) else ())
        if name == "make":
            self._script("Makefile", (), is_shell=True)
        # As in `taskset -c 0 python x.py`, or `conda run python x.py`.
        starts = (n for n, word in enumerate(words) if _INTERPRETER.fullmatch(Path(word).name))
        if (start := next(starts, None)) is not None and words[start + 1 :]:
            self.command(words[start:])
        self._arguments(words, are_read=name in _READERS)

    def _after_prefix(self, words: Sequence[str]) -> None:
        for place, word in enumerate(words):
            if not re.match(r"-|\d|\w+=", word):
                self.command(words[place:])
                return

    def _interpreted(self, interpreter: str, words: Sequence[str]) -> None:
        is_shell = bool(_SHELL.fullmatch(interpreter)) or interpreter in _SOURCE
        for place, word in enumerate(words):
            following, rest = "".join(words[place + 1 : place + 2]), words[place + 2 :]
            if re.fullmatch(r"-[a-z]*c", word) and is_shell:
                self.line(following, rest)
                return
            if re.fullmatch(r"-[A-Za-z]{0,3}[ce]", word) and not is_shell:
                self._source_text(following, self._directories[-1], rest)
            elif word == "-m":
                self.module(following)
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
            scans = self._scanned[path]
            if tuple(arguments) not in scans and len(scans) < _MAX_SCANS and is_data(path):
                scans.add(tuple(arguments))
                self.code.add(path)
                if status[0] <= MAX_SCRIPT_BYTES and (text := _text_of(path, status)):
                    self._scan_script(path, text, arguments, is_shell)
        return bool(found)

    def _scan_script(self, path: str, text: str, arguments: Sequence[str], is_shell: bool) -> None:
        folder = path.rpartition("/")[0]
        if is_shell or SHELL_SHEBANG.match(text) or path.endswith((".sh", ".bash")):
            self.line(text, [path, *arguments])
        else:
            self._import_path.append(folder)
            self._source_text(text, folder, arguments)

    def script_on_path(self, path: str) -> None:
        self._script(path, ())

    def _source_text(self, text: str, folder: str, arguments: Sequence[str]) -> None:
        """Scan source code of any language but the shell's."""
        text = re.sub(r"(?m)^\s*#.*", "", text)
        self.variables.update(_LOOKUP.findall(text))
        words = _quoted(text, arguments)
        named = {path: word for word in words for path in self._paths_beside(word, folder)}
        # As in `DATA / "in.txt"`.
        folders = [path for path, word in named.items() if word.strip("./") and os.path.isdir(path)]
        names = {word.rpartition("/")[2] for word in words if re.search(r"\w\.\w+$", word)}
        named |= {f"{each}/{name}": name for each in sorted(folders)[:10] for name in names}
        for path, word in named.items():
            if word.endswith(_SCRIPT_SUFFIXES):
                self._script(path, ())
            elif status_of(path):
                (self.read if _INPUT.search(word) else self.words).add(path)
        for line in re.findall(r"sys\.path\b.*", text):
            for word in ("..", *_quoted(line, ())):
                self._import_path += self._paths_beside(word, folder)
                self._import_path.append(os.path.normpath(f"{folder}/../{word}"))
        for package, names in _IMPORT.findall(text):
            base = str(Path(folder, *[".."] * (len(package) - len(package.lstrip(".")) - 1)))
            for name in re.findall(r"[\w.]+|\*", names):
                self.module(f"{package}.{name}", [base])

    def _paths_beside(self, word: str, folder: str) -> set[str]:
        return {*self._paths(word), os.path.normpath(f"{folder}/{word}")}

    def module(self, name: str, folders: Iterable[str] = ()) -> None:
        """Scan a Python module, and those that it imports."""
        searched = [*filter(None, self._environ.get("PYTHONPATH", "").split(":"))]
        installed = [folder for folder in sys.path if folder.endswith("-packages")]
        roots = [*folders, *self._directories, *self._import_path, *searched, *installed]
        for root in dict.fromkeys(roots):
            for file in _files_of_module(name, root):
                if self._script(path := f"{root}/{file}", ()) and root in searched:
                    self.on_python_path.setdefault(file, os.path.realpath(path))

    def line(self, text: str, arguments: Sequence[str] = ()) -> NamedFiles:
        """Scan shell code. `arguments` begin with its `$0`."""
        before = dict(self._assigned)
        self._scan_shell(text, arguments)
        if (guessed := computed_words.with_guesses(text)) != text:
            self._guess(text, guessed, arguments, before)
        return self

    def _guess(
        self, text: str, guessed: str, arguments: Sequence[str], assigned: dict[str, list[str]]
    ) -> None:
        """Scan with guesses for computed text. A guess is never certain to be read or written."""
        given = (self._given[name] for name in computed_words.functions_in(text))
        # As an array's index, which picks a line of a list.
        named = (self._environ.get(name, "") for name in dict.fromkeys(lexer.names_in(text)))
        numbers = filter(str.isdecimal, named)
        words = [*dict.fromkeys(chain(arguments[1:], numbers, *given))][:_MAX_GUESSED]
        is_listed = "_LINE" in guessed or "_FIELD" in guessed
        files = {path: status_of(path) for path in (self.read | self.words if is_listed else ())}
        lists = (_text_of(p, s) for p, s in sorted(files.items()) if s and s[0] <= MAX_SCRIPT_BYTES)
        other = NamedFiles(self._environ, self._directories[0])
        other._directories, other._scanned = [*self._directories], self._scanned
        other._assigned = assigned | computed_words.values(text, words, lists)
        other._scan_shell(guessed, arguments)
        self.words |= other.words | other.read | other.written
        self.code |= other.code

    def _scan_shell(self, text: str, arguments: Sequence[str]) -> None:
        assigned = self._assigned
        outer = {name: assigned[name] for name in assigned if name.isdigit()}
        if arguments:
            assigned |= {str(place): [*arguments[place : place + 1]] for place in range(10)}
        words: list[str] = []
        operator = end_of_document = ""
        for token in lexer.tokens(text):
            end_of_document = "" if token == end_of_document else end_of_document
            if token[0] in "\n;()`|" or token in ("$(", "&", "&&"):
                self._simple_command(words)
                words = []
            elif re.fullmatch(r"[&\d]*[<>]+[&|]?", token):
                operator = token
            elif operator:
                if operator == "<" or ">" in operator:
                    for word in self._expand(token):
                        (self.read if operator == "<" else self.written).update(self._paths(word))
                        self.words.update(self._paths(word) if operator in (">", "1>") else ())
                elif operator == "<<":
                    end_of_document = token.strip("-'\"\\")
                operator = ""
            elif token in ('"$@"', "$@", "$*"):
                words += arguments[1:]
            else:
                # A `*` means something else in a here-document, a `case` or a test.
                may_match = words and not end_of_document and not {"case", "[["} & {*words[:2]}
                expanded = self._expand(token)
                is_pattern = may_match and lexer.is_pattern(token)
                words += self._matches(expanded) if is_pattern else expanded
        self._simple_command(words)
        in_arithmetic = lexer.names_in_arithmetic(text)
        self.variables.update(_LOOKUP.findall(text), in_arithmetic - assigned.keys())
        assigned |= outer

    def _simple_command(self, words: list[str]) -> None:
        while words and words[0] in ("{", "do", "then", "else"):
            words = words[1:]
        if words and words[0] in _DECLARATIONS:
            words = [*dropwhile(lambda word: word.startswith("-"), words[1:])]
        values: dict[str, list[str]] = {}
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            values.setdefault(assignment[1], []).append(assignment[2])
            self._arguments([assignment[2]] if status_of(self._paths(assignment[2])[-1]) else [])
            words = words[1:]
        self._assigned |= values
        match words:
            case ["for", name, "in", *members]:
                self._assigned[name] = members
                self._arguments(members)
            case ["cd" | "pushd", folder, *_] if len(self._directories) < 10:
                # It may hold only for a subshell, so the earlier ones stay.
                self._directories += self._paths(folder)[-1:]
            case [program, *_] if program:
                self.command(words)

    def _expand(self, token: str) -> list[str]:
        values = {}
        for name in lexer.names_in(token):
            values[name] = self._assigned.get(name) or [self._environ.get(name, "")]
            if name not in self._assigned and not name.isdigit():
                self.variables.add(name)
        for inner in re.findall(r"\$\(([^()]*)\)", token):
            self.line(inner)
        return lexer.expansions(token, values)

    def _matches(self, words: list[str]) -> list[str]:
        patterns = [path for word in words for path in self._paths(word)]
        matches = [path for each in patterns for path in sorted(glob.glob(each))]
        self.patterns.update(patterns if matches else ())
        return matches or words


def _quoted(text: str, arguments: Sequence[str]) -> set[str]:
    """The texts in some code. Any of its arguments may fill in one like `f"in_{i}.txt"`."""
    joined = _JOINT.sub("/", _ADDED.sub("{}", text))
    words = {"".join(found) for found in _QUOTED.findall(f"{text}\n{joined}")}
    values = {word.rpartition("=")[2] for word in arguments[:20]}
    sizes = {int(size) for size in re.findall(r"[%:]0(\d)", text)}
    values |= {value.zfill(size) for value in values if value.isdigit() for size in sizes}
    ends = {word.rpartition("/")[2] for word in words}
    templates = [parts for word in words | ends if len(parts := _FIELD.split(word)) > 1]
    return words | {value.join(t) for t in templates if "." in t[-1] for value in values}


def _files_of_module(name: str, root: str) -> Iterable[str]:
    """The files that its import may run, relative to a folder of the import path."""
    folder = ""
    for part in filter(None, name.split(".")):
        yield f"{folder}{part}.py"
        if not Path(root, folder := f"{folder}{part}/").is_dir():
            return
        yield f"{folder}__init__.py"
    yield f"{folder}__main__.py"


@functools.lru_cache(maxsize=64)
def _text_of(path: str, status: object) -> str:
    """A file's text, or nothing for a binary."""
    try:
        data = Path(path).read_bytes()
    except OSError:
        return ""
    return "" if b"\0" in data else os.fsdecode(data)
