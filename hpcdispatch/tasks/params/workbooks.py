"""An Excel workbook's table, as the lines of a CSV file."""

import csv
import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import openpyxl

from hpcdispatch.errors import UsageError
from hpcdispatch.tasks.params.layout import MAX_TITLE_LINES

#: A workbook is held in memory, at about fifty times the size of its XML.
_MAX_BYTES, _MAX_CELLS = 2**25, 2_000_000
_EXPORT = 'Export its table as "CSV UTF-8".'


def workbook_lines(
    source: str, path: Path, tell: Callable[[str], None], is_used: Callable[[str], bool]
) -> Iterator[str]:
    """A line for each row of the first sheet that has a column in use, or else has any cell."""
    values, formulas = _load(source, path, data_only=True), _load(source, path, data_only=False)
    for sheet in values:
        if sheet.max_row * sheet.max_column > _MAX_CELLS:
            raise UsageError(f"{source} has a sheet of over {_MAX_CELLS:,} cells. {_EXPORT}")
    filled = [s for s in formulas if s.sheet_state == "visible" and any(map(any, s.values))]
    if not filled:
        return
    filled.sort(key=lambda each: not any(map(is_used, _first_texts(each))))
    if others := ", ".join(repr(each.title) for each in filled[1:]):
        tell(f"{source}: only the sheet {filled[0].title!r} is read, and not {others}.")
    sheet = values[filled[0].title]
    # A cell that spans several rows holds for each of them.
    tops = {(row, r.min_col): r.min_row for r in sheet.merged_cells.ranges for row, _ in r.left}
    for row in filled[0].iter_rows():
        cells = [sheet.cell(tops.get((c.row, c.column), c.row), c.column) for c in row]
        for cell, written in zip(cells, row, strict=True):
            _check(source, cell, is_formula=written.data_type == "f")
        # The last, empty cell shows the delimiter even in a table of one column.
        csv.writer(line := io.StringIO(), lineterminator="\n").writerow([*map(_text, cells), ""])
        yield line.getvalue()


def _first_texts(sheet: Any) -> Iterator[str]:
    rows = itertools.islice(sheet.values, MAX_TITLE_LINES)
    return (cell.strip() for row in rows for cell in row if isinstance(cell, str))


def _load(source: str, path: Path, *, data_only: bool) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(each.file_size for each in archive.infolist()) > _MAX_BYTES:
                raise ValueError(f"it unpacks to over {_MAX_BYTES // 2**20} MiB")
        with warnings.catch_warnings():  # They are about styles and validation rules.
            warnings.simplefilter("ignore")
            return openpyxl.load_workbook(path, data_only=data_only)
    except OSError:
        raise
    except Exception as error:
        raise UsageError(f"{source} cannot be read as a workbook: {error}. {_EXPORT}") from None


def _check(source: str, cell: Any, *, is_formula: bool) -> None:
    if cell.data_type == "e":
        raise UsageError(f"{source}, cell {cell.coordinate} has the error {cell.value}. Fix it.")
    if is_formula and cell.value is None and cell.data_type == "n":
        raise UsageError(
            f"{source}, cell {cell.coordinate} is a formula that was never computed. Open the "
            "workbook in a spreadsheet, and save it."
        )


def _text(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() if re.fullmatch("0+", cell.number_format):  # An id that is shown as 007.
            return f"{value:0{len(cell.number_format)}}"
        case float():  # The digits that a spreadsheet keeps: 0.3, never 0.30000000000000004.
            return f"{value:.15g}"
        case datetime.datetime():
            return value.isoformat().removesuffix("T00:00:00")
        case datetime.timedelta():
            minutes, seconds = divmod(round(value.total_seconds()), 60)
            return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    return str(value).strip()
