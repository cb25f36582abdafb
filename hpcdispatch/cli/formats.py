"""Writing results. No format holds more than a page of rows at once."""

import csv
import dataclasses
import functools
import io
import itertools
import json
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, BinaryIO, TypeVar

from hpcdispatch.cli.output import table
from hpcdispatch.client.views.columns import ByColumn, Columns, LongInteger, by_column, import_extra
from hpcdispatch.client.views.rows import Rows
from hpcdispatch.tasks.params.literals import read_value

H = TypeVar("H")

_PAGE = 1000
_ROW_GROUP_BYTES = 2**23
_MAX_DEPTH = 100


def write_table(rows: Rows, output: BinaryIO) -> None:
    """Each page has the columns of its own rows, so that the first need not wait for the last."""
    remaining, separator = iter(rows), ""
    while (some := list(itertools.islice(remaining, _PAGE))) or not separator:
        page = by_column(some)
        page["seconds"] = [value and round(value, 3) for value in page["seconds"]]
        page["peak_memory"] = [value and f"{value / 2**20:,.0f}M" for value in page["peak_memory"]]
        output.write(_encoded(f"{separator}{table(page)}\n"))
        separator = "\n"


def write_jsonl(rows: Rows, output: BinaryIO) -> None:
    output.writelines(json.dumps(_plain(row)).encode() + b"\n" for row in rows)


def write_csv(rows: Rows, output: BinaryIO, delimiter: str = ",") -> None:
    def write(names: list[str], pages: Iterable[ByColumn]) -> None:
        header = {name: [name] for name in names}
        for page in itertools.chain([header], pages):
            columns = map(_spreadsheet_cells, page.values())
            csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(
                zip(*columns, strict=True)
            )
            output.write(_encoded(text.getvalue()))

    _write_pages(rows, output, lambda columns: list(columns.types), write)


def write_parquet(rows: Rows, output: BinaryIO) -> None:
    arrow, parquet = (import_extra(name, "Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    types = {bool: arrow.bool_(), int: arrow.int64(), float: arrow.float64(), _text: arrow.string()}

    def kinds_of(columns: Columns) -> list[tuple[str, Callable[[Any], Any]]]:
        return [(name, _common_type(found)) for name, found in columns.types.items()]

    def write(kinds: list[tuple[str, Callable[[Any], Any]]], pages: Iterable[ByColumn]) -> None:
        schema = arrow.schema([(_text(name), types[kind]) for name, kind in kinds])
        with parquet.ParquetWriter(output, schema) as writer:
            group, size = [], 0
            for page in pages:
                arrays = [_converted(page[name], kind) for name, kind in kinds]
                group.append(arrow.table(arrays, schema=schema))
                if (size := size + group[-1].nbytes + 5000) > _ROW_GROUP_BYTES:
                    writer.write_table(arrow.concat_tables(group))
                    group, size = [], 0
            writer.write_table(arrow.concat_tables([*group, schema.empty_table()]))

    _write_pages(rows, output, kinds_of, write)


WRITERS: dict[str, Callable[[Rows, BinaryIO], None]] = {
    "table": write_table,
    "csv": write_csv,
    "tsv": functools.partial(write_csv, delimiter="\t"),
    "jsonl": write_jsonl,
    "parquet": write_parquet,
}


class _HeaderChanged(Exception):
    """A row does not fit the header that has been written."""


def _write_pages(
    rows: Rows,
    output: BinaryIO,
    header_of: Callable[[Columns], H],
    write: Callable[[H, Iterable[ByColumn]], None],
) -> None:
    """A header must suit all rows. That of the first rows mostly does, which saves a pass over
    them, so it is tried on a file that can be started over."""

    def pages(columns: Columns, header: H) -> Iterator[ByColumn]:
        for block in rows.blocks():
            columns.add(block)
            if header_of(columns) != header:
                raise _HeaderChanged
            yield columns.cells(block)

    if output is not sys.stdout.buffer and stat.S_ISREG(os.fstat(output.fileno()).st_mode):
        with suppress(_HeaderChanged):
            columns = Columns(itertools.islice(rows.blocks(), 4))
            return write(header := header_of(columns), pages(columns, header))
        output.seek(0)
        output.truncate()
    columns = Columns(rows.blocks())
    return write(header_of(columns), map(columns.cells, rows.blocks()))


def _converted(values: list[Any], kind: Callable[[Any], Any]) -> list[Any]:
    if {*map(type, values)} <= {kind, type(None)}:
        return values
    convert = _for_each_text(kind, values)
    return [None if value is None else convert(value) for value in values]


def _spreadsheet_cells(values: list[Any]) -> Iterable[object]:
    if {*map(type, values)} <= {type(None), bool, int, float}:
        return values
    return map(_for_each_text(_spreadsheet_cell, values), values)


def _for_each_text(convert: Callable[[Any], Any], values: list[Any]) -> Callable[[Any], Any]:
    """Convert each text only once, since a column mostly has few."""
    return functools.cache(convert) if {*map(type, values)} <= {str, type(None)} else convert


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
