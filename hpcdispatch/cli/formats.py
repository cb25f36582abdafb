"""Writing results. No format holds more than a page of rows at once."""

import csv
import dataclasses
import functools
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral, Real
from typing import Any, BinaryIO

from hpcdispatch.cli.output import table
from hpcdispatch.client.views.columns import Columns, LongInteger, Row, import_extra
from hpcdispatch.tasks.params.literals import read_value

_PAGE = 1000
_MAX_DEPTH = 100


def write_table(rows: Iterable[Row], output: BinaryIO) -> None:
    columns = Columns(rows)
    for number, page in enumerate(_pages(columns, rows)):
        page["seconds"] = [value and round(value, 3) for value in page["seconds"]]
        page["peak_memory"] = [value and f"{value / 2**20:,.0f}M" for value in page["peak_memory"]]
        output.write(_encoded(("\n" if number else "") + table(page) + "\n"))


def write_jsonl(rows: Iterable[Row], output: BinaryIO) -> None:
    output.writelines(json.dumps(_plain(row)).encode() + b"\n" for row in rows)


def write_csv(rows: Iterable[Row], output: BinaryIO, delimiter: str = ",") -> None:
    columns = Columns(rows)
    text = io.TextIOWrapper(output, "utf-8", "backslashreplace", newline="")
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(map(_spreadsheet_cell, columns.types))
    writer.writerows(map(_spreadsheet_cell, columns.cells(row)) for row in rows)
    text.detach()


def write_parquet(rows: Iterable[Row], output: BinaryIO) -> None:
    arrow, parquet = (import_extra(name, "Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    columns = Columns(rows)
    kinds = {name: _common_type(types) for name, types in columns.types.items()}
    types = {bool: arrow.bool_(), int: arrow.int64(), float: arrow.float64(), _text: arrow.string()}
    schema = arrow.schema([(_text(name), types[kind]) for name, kind in kinds.items()])
    with parquet.ParquetWriter(output, schema) as writer:
        for page in _pages(columns, rows, 10 * _PAGE):
            arrays = [[None if v is None else kinds[name](v) for v in page[name]] for name in page]
            writer.write_table(arrow.table(arrays, schema=schema))


WRITERS: dict[str, Callable[[Iterable[Row], BinaryIO], None]] = {
    "table": write_table,
    "csv": write_csv,
    "tsv": functools.partial(write_csv, delimiter="\t"),
    "jsonl": write_jsonl,
    "parquet": write_parquet,
}


def _pages(
    columns: Columns, rows: Iterable[Row], size: int = _PAGE
) -> Iterator[dict[str, list[Any]]]:
    """The rows in pages: at least one, so that an empty run still has its header."""
    cells = map(columns.cells, rows)
    page = list(itertools.islice(cells, size))
    while True:
        yield {name: [row[place] for row in page] for place, name in enumerate(columns.types)}
        if not (page := list(itertools.islice(cells, size))):
            return


def _common_type(types: set[type]) -> Callable[[Any], Any]:
    """What can hold every value of a column unchanged."""
    types = types - {type(None)}
    if not types:
        return _text
    if all(kind.__name__ in ("bool", "bool_") for kind in types):
        return bool
    if any(kind.__name__ in ("bool", "bool_") for kind in types):
        return _text
    if all(kind is LongInteger or issubclass(kind, Integral) for kind in types):
        return int
    return float if all(issubclass(kind, Real) for kind in types) else _text


def _spreadsheet_cell(value: object) -> object:
    """A cell for CSV. Text that a spreadsheet would run as a formula gets an apostrophe first."""
    if value is None or type(value) in (bool, int, float):
        return value
    text = _text(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    is_sign_or_number = text in ("+", "-") or not isinstance(read_value(text.rstrip("\n")), str)
    return f"'{text}" if is_formula and not is_sign_or_number else text


def _text(value: object) -> str:
    plain = _plain(value)
    text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    return _encoded(text).decode().replace("\0", "\\x00")


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _plain(value: Any, within: tuple[int, ...] = ()) -> Any:
    """What JSON can hold. Anything else, and whatever contains itself, becomes its text."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if len(within) < _MAX_DEPTH and id(value) not in within:
        within += (id(value),)
        if isinstance(value, Mapping):
            return {str(key): _plain(item, within) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return [_plain(item, within) for item in value]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return _plain(
                {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, within
            )
        for method in ("to_dict", "tolist"):
            if hasattr(type(value), method):
                return _plain(getattr(value, method)(), within)
    return str(value)
