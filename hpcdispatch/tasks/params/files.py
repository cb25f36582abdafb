"""Reading a file of parameters, or of commands. The name - stands for standard input."""

import itertools
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hpcdispatch.errors import UsageError
from hpcdispatch.options import user_path
from hpcdispatch.tasks.grid import check_size, points
from hpcdispatch.tasks.params.csv_tables import ADD_A_HEADER, CsvTable
from hpcdispatch.tasks.params.layout import MAX_CELL

MAX_NESTING = 100
_MAX_LINE = 50_000_000
_UNDECODABLE = re.compile("[\0\udc80-\udcff]")
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_SPACE = re.compile(r"\s*")


class Table(NamedTuple):
    source: str
    rows: list[dict[str, Any]]
    #: Whether the names come from its first row.
    has_header: bool

    def check_unused_header(self, tell: Callable[[str], None], *, is_list: bool) -> None:
        """For when nothing names a column, so that its first row may be data. With `is_list`, the
        work shows that it expects a list with no header."""
        first = self.rows[0]
        what = f"{self.source}: the first row, {', '.join(first)!r:.100}, is taken for the header"
        if is_list or any(_are_alike(name, str(value)) for name, value in first.items()):
            raise UsageError(f"{what}, but it looks like a value. {ADD_A_HEADER}")
        if len(first) == 1:
            tell(f"{what}, though nothing uses it. If it is a task too, put a name above it.")


def read_parameters(
    path: str,
    *,
    verbatim: bool,
    tell: Callable[[str], None],
    is_used: Callable[[str], bool] = lambda name: False,
) -> Table:
    """If `verbatim`, every value is the text that the file has for it.

    `is_used` tells the names that the work asks for, which settles what a table leaves open.
    """
    source, suffix = _source(path), Path(path).suffix.lower()
    try:
        lines = _workbook(path, tell, is_used) if suffix in (".xlsx", ".xlsm") else _lines(path)
        opening = list(itertools.islice(lines, 10))
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    lines = itertools.chain(opening, lines)
    is_json = suffix in (".json", ".jsonl", ".ndjson") or _JSON.match("".join(opening))
    if is_json:
        rows = _JsonFile(source, "".join(lines), verbatim).rows(may_be_grid=suffix == ".json")
    else:
        rows = CsvTable(source, lines, tell, is_used).rows(verbatim=verbatim)
    if not rows:
        raise UsageError(f"{source} has no rows. Give a header, and a row for each task.")
    return Table(source, rows, has_header=not is_json)


def _workbook(
    path: str, tell: Callable[[str], None], is_used: Callable[[str], bool]
) -> Iterator[str]:
    from hpcdispatch.tasks.params.workbooks import workbook_lines  # Its library is slow to load.

    return workbook_lines(path, user_path(path), tell, is_used)


def _are_alike(name: str, value: str) -> bool:
    """Whether both are paths or files of one type, or differ only in their digits."""
    suffix, letters = Path(name).suffix, [re.sub("[0-9]+", "0", each) for each in (name, value)]
    is_file = (suffix and value.endswith(suffix)) or ("/" in name and "/" in value)
    return bool(is_file) or letters[0] == letters[1]


def read_commands(path: str) -> list[str]:
    """The commands in a file: one on each line, apart from empty lines and comments."""
    commands = []
    for number, line in enumerate(_lines(path), 1):
        if (command := line.lstrip().rstrip("\n")) and not command.startswith("#"):
            if len(command) > MAX_CELL:
                raise UsageError(
                    f"{_source(path)}, line {number} is longer than {MAX_CELL:,} characters. "
                    "Put that command into a script."
                )
            if (len(command) - len(command.rstrip("\\"))) % 2:
                raise UsageError(
                    f"{_source(path)}, line {number} ends with a backslash, but each line is a "
                    "command by itself. Join the lines."
                )
            commands.append(command)
            check_size(len(commands), _source(path))
    if not commands:
        raise UsageError(f"{_source(path)} has no commands. Write one on each line.")
    return commands


def _source(path: str) -> str:
    return "Standard input" if path == "-" else path


def _lines(path: str) -> Iterator[str]:
    target = sys.stdin.fileno() if path == "-" else user_path(path)
    try:
        with open(
            target, encoding="utf-8-sig", errors="surrogateescape", closefd=path != "-"
        ) as file:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE), ""), 1):
                if _UNDECODABLE.search(line):
                    raise UsageError(
                        f"{_source(path)}, line {number} is not UTF-8 text. Save the file as "
                        'UTF-8. Save a spreadsheet as "CSV UTF-8", or with a name ending in .xlsx.'
                    )
                if len(line) == _MAX_LINE:
                    raise UsageError(
                        f"{_source(path)}, line {number} is longer than {_MAX_LINE:,} characters. "
                        "Give each task a line, and keep large values in files of their own."
                    )
                yield line
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Check the path.") from None


class _Number(str):
    """A number as it was written."""


class _JsonFile:
    """One value, or several in a row as in JSON Lines."""

    def __init__(self, source: str, text: str, verbatim: bool) -> None:
        self._source, self._text, self._verbatim = source, text, verbatim
        self._position = 0
        number = _Number if verbatim else None
        self._decoder = json.JSONDecoder(
            object_pairs_hook=self._object, parse_float=number, parse_int=number
        )

    def rows(self, *, may_be_grid: bool) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        while start := self._skip_space():
            value, end = self._decode(start.end())
            is_only_object = isinstance(value, dict) and not rows and not self._text[end:].strip()
            if may_be_grid and is_only_object:
                value = list(points(value))
            for row in value if isinstance(value, list) else [value]:
                if not isinstance(row, dict):
                    raise self._error(
                        f'{row!r:.40} is not a row. Write each like {{"T": 1, "L": 16}}.'
                    )
                if not row:
                    raise self._error("a row is empty. Delete it.")
                self._check(row, 0)
                rows.append({k: _as_cell(v) for k, v in row.items()} if self._verbatim else row)
            check_size(len(rows), self._source)
            self._position = end
        return rows

    def _skip_space(self) -> re.Match[str] | None:
        space = _SPACE.match(self._text, self._position)
        assert space
        self._position = space.end()
        return space if self._position < len(self._text) else None

    def _decode(self, start: int) -> tuple[Any, int]:
        try:
            return self._decoder.raw_decode(self._text, start)
        except json.JSONDecodeError as error:
            self._position = error.pos
            raise self._error(
                f"this is not JSON ({error.msg}, at column {error.colno}). JSON takes double "
                f"quotes only, and neither comments nor a comma after the last item."
            ) from None
        except RecursionError:
            raise self._too_deep() from None

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
            raise self._error(f"from here on, an object has {name!r} twice. Delete one.")
        return members

    def _check(self, value: object, depth: int) -> None:
        if isinstance(value, str) and len(value) > MAX_CELL:
            raise self._error(
                f"a value is longer than {MAX_CELL:,} characters. Put it into a file."
            )
        if isinstance(value, dict | list):
            if depth > MAX_NESTING:
                raise self._too_deep()
            for member in value.values() if isinstance(value, dict) else value:
                self._check(member, depth + 1)

    def _too_deep(self) -> UsageError:
        return self._error(f"a value is nested more than {MAX_NESTING} deep. Flatten it.")

    def _error(self, problem: str) -> UsageError:
        line = self._text.count("\n", 0, self._position) + 1
        return UsageError(f"{self._source}, line {line}: {problem}")


def _as_cell(value: object) -> str:
    return "" if value is None else str(value) if isinstance(value, str) else _as_json(value)


def _as_json(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_as_json(k)}: {_as_json(v)}' for k, v in value.items())}}}"
    return str(value) if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)
