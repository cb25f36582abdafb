"""CSV and TSV as people save them."""

from __future__ import annotations

import csv
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from hpcdispatch.errors import UsageError
from hpcdispatch.tasks.cells import is_local_number, read_value
from hpcdispatch.tasks.grid import check_size

MAX_CELL = 100_000
_DELIMITERS = ",\t;|"
_MAX_TITLE_LINES = 50
_TOTAL = re.compile(r"\s*(grand )?(totals?|sum)\b", re.IGNORECASE)


class Table:
    """`tell` hears of anything that was skipped, or read in a way that may surprise."""

    def __init__(self, source: str, lines: Iterator[str], tell: Callable[[str], None]) -> None:
        self._source, self._tell = source, tell
        opening = list(itertools.islice(lines, _MAX_TITLE_LINES))
        self._skipped = _find_header(opening)
        if title := next(filter(_cells, opening[: self._skipped]), None):
            tell(f"{source}: {title.strip()!r:.60} is taken for a title above the header.")
        header = "".join(opening[self._skipped : self._skipped + 1])
        self._delimiter = max(_DELIMITERS, key=lambda delimiter: len(_split(header, delimiter)))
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
        reader = csv.reader(
            lines,
            delimiter=self._delimiter,
            strict=not self._is_padded,
            skipinitialspace=self._is_padded,
        )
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
            is_numeric = {*map(type, [*numbers, last])} <= {int, float}
            if is_numeric and last and math.isclose(sum(numbers), last, rel_tol=1e-3):
                raise self._error(self._line_numbers[-1], "it is a row of totals. Delete it.")

    def _check_header(self, line: int, names: list[str]) -> None:
        for name, count in Counter(filter(None, names)).items():
            if count > 1:
                raise self._error(line, f"the header has {name!r} {count} times. Rename a column.")
            if not name.isidentifier() and type(read_value(name)) in (int, float):
                problem = f"{name} is no name. The first row must name the parameters."
                raise self._error(line, problem)

    def _values(self, name: str, cells: list[str]) -> list[Any]:
        """One cell of text keeps its whole column text, so ids like 007, 12 and 1e5 stay ids."""
        values = [read_value(cell.strip()) if cell.strip() else None for cell in cells]
        texts = [index for index, value in enumerate(values) if isinstance(value, str)]
        if not texts:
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


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:MAX_CELL].replace("\0", "")], delimiter=delimiter), [])


def _cells(line: str) -> list[str]:
    """The filled ones, by the delimiter that gives the most."""
    cells = max((_split(line, delimiter) for delimiter in _DELIMITERS), key=len)
    return [cell.strip() for cell in cells if cell.strip()]


def _find_header(lines: list[str]) -> int:
    """Its index. A line of one cell is a title, unless it could name a table's only column."""
    filled = [(index, cells) for index, line in enumerate(lines) if (cells := _cells(line))]
    for (index, cells), (next_index, _) in itertools.pairwise(filled):
        if lines[index].startswith("# "):
            continue
        is_bare_name = lines[index].strip().strip('"').isidentifier()
        is_set_apart = next_index > index + 1 and any(
            len(later) > 1 and all(map(str.isidentifier, later))
            for at, later in filled
            if at > index
        )
        if len(cells) > 1 or (is_bare_name and not is_set_apart):
            return index
    for index, cells in filled[-1:]:
        if len(cells) > 1:
            return index
    return filled[0][0] if filled else 0
