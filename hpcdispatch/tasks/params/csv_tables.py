"""CSV and TSV as people save them."""

import csv
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hpcdispatch.errors import UsageError
from hpcdispatch.tasks.grid import check_size
from hpcdispatch.tasks.params.literals import is_local_number, read_value

MAX_CELL = 100_000
_DELIMITERS = ",\t;|"
_MAX_TITLE_LINES = 50
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_TOTAL = re.compile(r"\s*(grand )?(totals?|sum)\b", re.IGNORECASE)


class CsvTable:
    """A parsed CSV file. `tell` hears of anything skipped, or read in a way that may surprise."""

    def __init__(self, source: str, lines: Iterator[str], tell: Callable[[str], None]) -> None:
        self._source, self._tell = source, tell
        opening = list(itertools.islice(lines, _MAX_TITLE_LINES))
        self._skipped = _find_header(source, opening)
        if title := next(filter(_cells, opening[: self._skipped]), None):
            tell(f"{source}: {title.strip()!r:.60} is taken for a title above the header.")
        header = "".join(opening[self._skipped : self._skipped + 1])
        self._delimiter = max(_DELIMITERS, key=lambda delimiter: len(_split(header, delimiter)))
        if source.lower().endswith(".tsv") and "\t" in header:
            self._delimiter = "\t"
        # Only the header can show that spaces are there to line the columns up.
        self._is_padded = self._delimiter != "\t" and any(
            name != name.strip() for name in _split(header, self._delimiter)[1:]
        )
        self._line_numbers: list[int] = []
        self._columns = self._read(itertools.chain(opening[self._skipped :], lines))

    def rows(self, *, verbatim: bool) -> list[dict[str, Any]]:
        columns = [
            cells if verbatim else self._values(name, cells)
            for name, cells in self._columns.items()
        ]
        return [dict(zip(self._columns, row, strict=True)) for row in zip(*columns, strict=True)]

    def _error(self, line: int, problem: str) -> UsageError:
        return UsageError(f"{self._source}, line {line}: {problem}")

    def _records(self, lines: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
        padded = self._is_padded
        reader = csv.reader(lines, delimiter=self._delimiter, strict=True, skipinitialspace=padded)
        line = self._skipped + 1
        try:
            for cells in reader:
                if max(map(len, cells), default=0) > MAX_CELL:
                    raise csv.Error("field larger")
                if any(map(str.strip, cells)):
                    yield line, [cell.strip() for cell in cells] if self._is_padded else cells
                line = self._skipped + reader.line_num + 1
        except csv.Error as error:
            if "field larger" in str(error):
                problem = (
                    f"a cell is longer than {MAX_CELL:,} characters. Pass a file's name instead."
                )
            else:
                problem = 'a quote is left open or stray. Within quotes, write a quote as "".'
            raise self._error(line, problem) from None

    def _read(self, lines: Iterator[str]) -> dict[str, list[str]]:
        records = self._records(lines)
        header_line, header = next(records, (1, []))
        names = [name.strip() for name in header]
        names[:1] = [name.removeprefix("#").strip() or name for name in names[:1]]
        self._check_header(header_line, names)
        needed = max((index + 1 for index, name in enumerate(names) if name), default=0)
        columns: dict[str, list[str]] = {name: [] for name in names if name}
        for line, cells in records:
            if len(cells) < needed or any(map(str.strip, cells[len(names) :])):
                raise self._error(
                    line,
                    f"it has {len(cells)} cells, but the header in line {header_line} has "
                    f"{len(names)}. Quote any cell that holds {self._delimiter!r}, and delete "
                    f"lines that are titles, notes or totals.",
                )
            if cells == header and len(columns) > 1:
                raise self._error(line, "it repeats the header. Delete it.")
            for place, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
                if name:
                    columns[name].append(cell)
                elif cell.strip():
                    problem = f"column {place} has an empty header. Name it, or delete the column."
                    raise self._error(header_line, problem)
            self._line_numbers.append(line)
            check_size(len(self._line_numbers), self._source)
        self._check_for_totals(columns)
        return columns

    def _check_for_totals(self, columns: dict[str, list[str]]) -> None:
        if not any(_TOTAL.match(cell) for cells in columns.values() for cell in cells[-1:]):
            return
        for cells in columns.values():
            *numbers, last = (read_value(cell.strip() or "0") for cell in cells)
            is_numeric = all(type(n) in (int, float) and abs(n) < 1e300 for n in (*numbers, last))
            may_be_sum = is_numeric and len(numbers) > 1 and last
            if may_be_sum and math.isclose(sum(numbers), last, rel_tol=1e-3):
                raise self._error(self._line_numbers[-1], "it is a row of totals. Delete it.")

    def _check_header(self, line: int, names: list[str]) -> None:
        for name, count in Counter(filter(None, names)).items():
            if count > 1:
                raise self._error(line, f"the header has {name!r} {count} times. Rename a column.")
            if not name.isidentifier() and type(read_value(name)) in (int, float):
                problem = f"{name} is no name. The first row must name the parameters."
                raise self._error(line, problem)

    def _values(self, name: str, cells: list[str]) -> list[Any]:
        """A column's values. One cell of text keeps it all text, so 007, 12 and 1e5 stay ids."""
        values = [read_value(cell.strip()) if cell.strip() else None for cell in cells]
        texts = [index for index, value in enumerate(values) if isinstance(value, str)]
        if not texts:
            self._check_numbers(name, cells, values)
            return values
        line, example = self._line_numbers[texts[0]], cells[texts[0]]
        if all(is_local_number(cells[index].strip()) for index in texts):
            raise self._error(
                line,
                f"{name} is {example!r}, which has more than one reading. Write a number plainly, "
                "like 1234.5; or, if it is text, use a JSON file.",
            )
        if 2 * sum(type(value) in (int, float) for value in values) >= len(values):
            self._tell(f"{self._source}: {name} stays text, since line {line} has {example!r:.60}.")
        return [cell or None for cell in cells]

    def _check_numbers(self, name: str, cells: list[str], values: list[Any]) -> None:
        dotted = {cell.strip(): index for index, cell in enumerate(cells) if "." in cell}
        spellings: dict[float, str] = {}
        for cell, index in dotted.items():
            if "e" not in cell.lower() and spellings.setdefault(values[index], cell) != cell:
                raise self._error(
                    self._line_numbers[index],
                    f"{name} has both {spellings[values[index]]} and {cell}, which are one number. "
                    "Spell them alike; or, if they are ids, use a JSON file.",
                )
        if self._delimiter == ";" and dotted and all(map(_THOUSANDS.fullmatch, dotted)):
            cell, index = next(iter(dotted.items()))
            raise self._error(
                self._line_numbers[index],
                f"{name} is {cell}, and with semicolons that point may separate thousands. Drop it "
                "if it does; if not, save the file with commas.",
            )


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:MAX_CELL].replace("\0", "")], delimiter=delimiter), [])


def _cells(line: str) -> list[str]:
    """The line's filled cells, by the delimiter that gives the most."""
    cells = max((_split(line, delimiter) for delimiter in _DELIMITERS), key=len)
    return [cell.strip() for cell in cells if cell.strip()]


class _Line(NamedTuple):
    place: int
    text: str
    cells: list[str]

    @property
    def is_named(self) -> bool:
        return _are_names([self.cells[0].lstrip("# "), *self.cells[1:]])


def _find_header(source: str, lines: list[str]) -> int:
    """The header's index. A line is a title only if a line below it makes a better header."""
    filled = [_Line(at, line, cells) for at, line in enumerate(lines) if (cells := _cells(line))]
    for count, line in enumerate(filled[:-1], start=1):
        if not (_is_comment(line, filled[count]) or _is_title(source, line, filled[count:])):
            return line.place
    return filled[-1].place if filled else 0


def _is_comment(line: _Line, below: _Line) -> bool:
    """Whether it is a comment like `# made in May`, and not a header like NumPy's `# T,L`."""
    could_head = line.is_named and len(line.cells) == len(below.cells)
    return line.text.startswith("# ") and not could_head


def _is_title(source: str, line: _Line, later: list[_Line]) -> bool:
    below = later[0]
    stands_apart_above_names = below.place > line.place + 1 and _are_names(below.cells)
    if len(line.cells) > 1:
        return stands_apart_above_names and not line.is_named
    if any(len(each.cells) > 1 for each in later):
        is_one_name = line.is_named and line.text.strip() == line.cells[0]
        return not is_one_name or any(map(_heads_a_table, later[:3], later[1:]))
    rows_follow = later[1:2] and later[1].place == below.place + 1
    if stands_apart_above_names and line.is_named and rows_follow:
        raise UsageError(
            f"{source}, line {line.place + 1}: this could be a title or the header. Delete the "
            "title, or else the empty line below."
        )
    return stands_apart_above_names and not line.is_named


def _heads_a_table(line: _Line, below: _Line) -> bool:
    return _are_names(line.cells) and any(d in line.text and d in below.text for d in _DELIMITERS)


def _are_names(cells: list[str]) -> bool:
    return all(map(str.isidentifier, cells))
