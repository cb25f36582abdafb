"""CSV and TSV as people save them."""

import csv
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from hpcdispatch.errors import UsageError
from hpcdispatch.tasks.grid import check_size
from hpcdispatch.tasks.params.layout import MAX_CELL, MAX_TITLE_LINES, find_header, sample_section
from hpcdispatch.tasks.params.literals import is_local_number, read_value
from hpcdispatch.units import count_of

ADD_A_HEADER = (
    "The first row must name the parameters. Put a header above the values, as in "
    "`(echo name; cat list.txt) | hpcdispatch submit RUN --params - ...`, and write {name}."
)
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_TOTAL = re.compile(r"\s*(grand )?(totals?|sum)\b", re.IGNORECASE)


class _Record(NamedTuple):
    line: int
    cells: list[str]
    begins_with_quote: bool


class CsvTable:
    """A parsed CSV file. `tell` hears of anything skipped, or read in a way that may surprise."""

    def __init__(
        self,
        source: str,
        lines: Iterable[str],
        tell: Callable[[str], None],
        is_used: Callable[[str], bool],
    ) -> None:
        self._source, self._tell = source, tell
        numbered = enumerate(sample_section(source, lines), 1)
        numbered_from_text = itertools.dropwhile(lambda each: not each[1].strip(), numbered)
        opening = list(itertools.islice(numbered_from_text, MAX_TITLE_LINES))
        header, self._delimiter = find_header(source, [e for e in opening if e[1].strip()], is_used)
        above = (text.strip(f"{self._delimiter} \n") for n, text in opening if n < header.number)
        if title := next(filter(None, above), None):
            tell(f"{source}: {title!r:.60} is taken for a title above the header.")
        rest = (text for n, text in itertools.chain(opening, numbered) if n > header.number)
        first = re.sub("^ *#+ *(?=[^,\t;|\n])", "", header.text)
        self._line_numbers: list[int] = []
        self._columns = self._read(self._records(itertools.chain([first], rest), header.number))

    def rows(self, *, verbatim: bool) -> list[dict[str, Any]]:
        columns = [
            cells if verbatim else self._values(name, cells)
            for name, cells in self._columns.items()
        ]
        return [dict(zip(self._columns, row, strict=True)) for row in zip(*columns, strict=True)]

    def _error(self, line: int, problem: str) -> UsageError:
        return UsageError(f"{self._source}, line {line}: {problem}")

    def _records(self, lines: Iterable[str], line: int) -> Iterator[_Record]:
        """The records that are not empty. The first of the lines has this number."""
        taken: list[str] = []

        def noted() -> Iterator[str]:
            for text in lines:
                taken.append(text)
                yield text.rstrip(" \n") + "\n" if self._delimiter == " " else text

        reader = csv.reader(noted(), delimiter=self._delimiter, strict=True, skipinitialspace=True)
        try:
            for cells in reader:
                if max(map(len, cells), default=0) > MAX_CELL:
                    raise csv.Error("field larger")
                if any(map(str.strip, cells)):
                    written = "".join(taken)
                    cells = [_unpadded(cell, written) for cell in cells]
                    yield _Record(line, cells, written.lstrip(" ").startswith('"'))
                line += len(taken)
                taken.clear()
        except csv.Error as error:
            if "field larger" in str(error):
                problem = (
                    f"a cell is longer than {MAX_CELL:,} characters. Pass a file's name instead."
                )
            else:
                problem = 'a quote is left open or stray. Within quotes, write a quote as "".'
            raise self._error(line, problem) from None

    def _read(self, records: Iterator[_Record]) -> dict[str, list[str]]:
        header = next(records, _Record(1, [], False))
        names = [name.strip() for name in header.cells]
        self._check_header(header.line, names)
        rows = self._without_comments(records, len(names))
        first = list(itertools.islice(rows, 1))
        # R's write.table quotes all names, and has none for the column of row names.
        is_wider = first and len(first[0].cells) == len(names) + 1 and first[0].cells[-1]
        if is_wider and header.begins_with_quote and first[0].begins_with_quote:
            names.insert(0, "")
        if first and not names[0] and not re.fullmatch("[0-9]*", example := first[0].cells[0]):
            self._tell(
                f"{self._source}: the first column has no name, so {example!r:.60} and the rest of "
                "it are left out as row names. To use them, name the column."
            )
        columns: dict[str, list[str]] = {name: [] for name in names if name}
        for record in itertools.chain(first, rows):
            self._check_row(record, header, names)
            for name, cell in zip(names, record.cells, strict=False):
                if name:
                    columns[name].append(cell)
            self._line_numbers.append(record.line)
            check_size(len(self._line_numbers), self._source)
        self._check_for_units(columns)
        self._check_for_totals(columns)
        return columns

    def _without_comments(self, records: Iterator[_Record], width: int) -> Iterator[_Record]:
        """Skip the rows that begin with #, unless all do. Then they hold values, like colours."""
        skipped, quoted, has_plain_row = [], list[int](), False
        for record in records:
            if "#q2:types" in record.cells:  # QIIME 2's row of column types.
                continue
            has_mark = record.cells[0].startswith("#")
            if has_mark and not record.begins_with_quote:
                skipped.append(record)
            else:
                quoted += [record.line] * (has_mark and not quoted)
                has_plain_row |= not has_mark
                yield record
        if has_plain_row and quoted:
            self._tell(
                f"{self._source}: line {quoted[0]} is not a comment, since its # is in quotes."
            )
        if not (has_plain_row or quoted):
            is_row = [len(r.cells) >= width and not r.cells[0].startswith("# ") for r in skipped]
            yield from itertools.compress(skipped, is_row)
            skipped = [record for record, kept in zip(skipped, is_row, strict=True) if not kept]
        if skipped:
            self._tell(
                f"{self._source}: skipped {count_of(len(skipped), 'row')} commented out with #, "
                f"from line {skipped[0].line}. Put quotes around a value that begins with #."
            )

    def _check_row(self, record: _Record, header: _Record, names: list[str]) -> None:
        cells = record.cells
        if any(names[len(cells) :]) or any(map(str.strip, cells[len(names) :])):
            has_one_more = len(cells) == len(names) + 1
            raise self._error(
                record.line,
                f"it has {len(cells)} cells, but the header in line {header.line} has "
                f"{len(names)}. Quote any cell that holds {self._delimiter!r}, and delete lines "
                "that are titles, notes or totals."
                + " If each row begins with a row name, give that column a name too."
                * has_one_more,
            )
        if cells == header.cells and sum(map(bool, names)) > 1:
            raise self._error(record.line, "it repeats the header. Delete it.")
        for place, (name, cell) in enumerate(zip(names[1:], cells[1:], strict=False), 2):
            if not name and cell.strip():
                problem = f"column {place} has an empty header. Name it, or delete the column."
                raise self._error(header.line, problem)

    def _check_for_units(self, columns: dict[str, list[str]]) -> None:
        """Refuse a first row that has text above columns of numbers, and nothing else."""
        filled = [cells for cells in columns.values() if cells and cells[0]]
        if len(columns) > 1 and filled and all(map(_is_text_over_numbers, filled)):
            problem = "it looks like a row of units. Delete it or, if it is a task, move it down."
            raise self._error(self._line_numbers[0], problem)

    def _check_for_totals(self, columns: dict[str, list[str]]) -> None:
        if not any(_TOTAL.match(cell) for cells in columns.values() for cell in cells[-1:]):
            return
        for cells in columns.values():
            *numbers, last = (read_value(cell.strip() or "0") for cell in cells)
            is_numeric = all(type(n) in (int, float) and abs(n) < 1e300 for n in (*numbers, last))
            may_be_sum = is_numeric and len(numbers) > 1 and last
            has_gaps = not all(each[-1] for each in columns.values())
            if may_be_sum and (has_gaps or math.isclose(sum(numbers), last, rel_tol=1e-3)):
                raise self._error(self._line_numbers[-1], "it is a row of totals. Delete it.")

    def _check_header(self, line: int, names: list[str]) -> None:
        for name, count in Counter(filter(None, names)).items():
            if count > 1:
                raise self._error(line, f"the header has {name!r} {count} times. Rename a column.")
            if not name.isidentifier() and type(read_value(name)) in (int, float):
                raise self._error(line, f"{name} is not a name. {ADD_A_HEADER}")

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


def _is_text_over_numbers(cells: list[str]) -> bool:
    first, *below = (type(read_value(cell)) in (int, float) for cell in cells[:100] if cell)
    return not first and len(below) > 1 and all(below)


def _unpadded(cell: str, record: str) -> str:
    """The cell without the spaces around it, unless the record has it in quotes."""
    bare = cell.strip()
    return cell if bare != cell and '"' + cell.replace('"', '""') + '"' in record else bare
