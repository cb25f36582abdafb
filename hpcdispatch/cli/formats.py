"""Writing results. No format holds more than a page of rows at once."""

import csv
import functools
import io
import itertools
import json
import os
import re
import stat
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from typing import Any, BinaryIO, TypeVar

from hpcdispatch.cli.parquet import arrow_type, converted, shapes_of
from hpcdispatch.cli.plain import as_plain, as_text, encoded, for_each_text
from hpcdispatch.cli.tables import fitted_table, plain_table
from hpcdispatch.client.extras import import_extra
from hpcdispatch.client.views.columns import Block, ByColumn, Columns, gathered
from hpcdispatch.client.views.console import say
from hpcdispatch.client.views.rows import Rows
from hpcdispatch.tasks.params.literals import read_value

H = TypeVar("H")

_PAGE = 1000
_ID = re.compile("[0-9a-f]{32}")
#: More than any cell of a table shows.
_LONG = 1000
_ROW_GROUP_BYTES = 2**23


def write_table(rows: Rows, output: BinaryIO) -> None:
    """Each page has the columns of its own rows, so that the first need not wait for the last."""
    left_out: dict[str, None] = {}
    for number, page in enumerate(_table_pages(rows)):
        if "seconds" in page:
            page["seconds"] = [value and round(value, 3) for value in page["seconds"]]
        if "peak_memory" in page:
            page["peak_memory"] = [v and f"{v / 2**20:,.0f}M" for v in page["peak_memory"]]
        if output.isatty():
            text, more = _for_terminal(page, rows)
            left_out |= dict.fromkeys(more)
        else:
            text = plain_table(page)
        output.write(encoded("\n" * bool(number) + f"{text}\n"))
    if left_out:
        output.flush()
        names = textwrap.shorten(", ".join(left_out), 54, placeholder=" ...")
        say(f"No room for {names}.\nChoose with --columns, or pipe into `less -S`.")


def _table_pages(rows: Rows) -> Iterator[ByColumn]:
    page, length, is_first = list[Block](), 0, True
    for block in rows.blocks():
        if block.length == 1:  # It may hold large arrays, which need not wait for the page.
            block.replace_values(_shortened)
        page.append(block)
        if (length := length + block.length) >= _PAGE:
            yield gathered(page)
            page, length, is_first = [], 0, False
    if page or is_first:
        yield gathered(page)


def _shortened(value: object) -> object:
    if not isinstance(value, Sized) or (isinstance(value, dict) and len(str(value)) < _LONG):
        return value
    return " ".join(str(value).split())[:_LONG]


def _for_terminal(page: ByColumn, rows: Rows) -> tuple[str, list[str]]:
    wanted = rows.columns
    page = {
        n: cells
        for n, cells in page.items()
        if (rows.is_chosen and n in wanted) or any(map(_is_filled, cells))
    } or page
    if "task" in wanted and all(_ID.fullmatch(str(cell)) for cell in page["task"]):
        page["task"] = [cell[:10] for cell in page["task"]]
    if rows.is_chosen:
        return fitted_table(page)
    # A column that is the same in every row says least.
    varying = [name for name, cells in page.items() if len(set(map(str, cells))) > 1]
    telling = [name for name in varying if name not in ("seconds", "peak_memory")]
    return fitted_table(page, first=[*telling[:2], *wanted, "status", "error", *telling])


def _is_filled(cell: object) -> bool:
    return bool(cell) if isinstance(cell, str) else cell is not None


def write_jsonl(rows: Rows, output: BinaryIO) -> None:
    output.writelines(json.dumps(as_plain(row)).encode() + b"\n" for row in rows)


def write_csv(rows: Rows, output: BinaryIO, delimiter: str = ",") -> None:
    def write(names: list[str], pages: Iterable[ByColumn]) -> None:
        header = {name: [name] for name in names}
        for page in itertools.chain([header], pages):
            columns = map(_spreadsheet_cells, page.values())
            csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(
                zip(*columns, strict=True)
            )
            output.write(encoded(text.getvalue()))

    _write_pages(rows, output, Columns, lambda columns: list(columns.types), write)


def write_parquet(rows: Rows, output: BinaryIO) -> None:
    arrow, parquet = (import_extra(name, "Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    type_for = functools.lru_cache(10_000)(arrow_type)

    def types_in(columns: Columns) -> list[tuple[str, Any]]:
        return [(name, type_for(frozenset(shapes))) for name, shapes in columns.types.items()]

    def write(types: list[tuple[str, Any]], pages: Iterable[ByColumn]) -> None:
        schema = arrow.schema([(as_text(name), kind) for name, kind in types])
        with parquet.ParquetWriter(output, schema) as writer:
            group, size = [], 0
            for page in pages:
                arrays = [converted(page[name], kind) for name, kind in types]
                group.append(arrow.table(arrays, schema=schema))
                if (size := size + group[-1].nbytes + 5000) > _ROW_GROUP_BYTES:
                    writer.write_table(arrow.concat_tables(group))
                    group, size = [], 0
            writer.write_table(arrow.concat_tables([*group, schema.empty_table()]))

    _write_pages(rows, output, functools.partial(Columns, types_of=shapes_of), types_in, write)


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
    columns_of: Callable[[Iterable[Block]], Columns],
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
            columns = columns_of(itertools.islice(rows.blocks(), 4))
            return write(header := header_of(columns), pages(columns, header))
        output.seek(0)
        output.truncate()
    columns = columns_of(rows.blocks())
    return write(header_of(columns), map(columns.cells, rows.blocks()))


def _spreadsheet_cells(values: list[Any]) -> Iterable[object]:
    if {*map(type, values)} <= {type(None), bool, int, float}:
        return values
    return map(for_each_text(_spreadsheet_cell, values), values)


def _spreadsheet_cell(value: object) -> object:
    """A cell for CSV. Text that a spreadsheet would run as a formula gets an apostrophe first."""
    if value is None or type(value) in (bool, int, float):
        return value
    text = as_text(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    is_sign_or_number = text in ("+", "-") or not isinstance(read_value(text.rstrip("\n")), str)
    return f"'{text}" if is_formula and not is_sign_or_number else text
