"""Finding a table in a file's lines: its section, its header and its delimiter."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from hpcdispatch.errors import UsageError

MAX_CELL = 100_000
MAX_TITLE_LINES = 50
_DELIMITERS = ",\t;|"
_SECTION = re.compile(r'\s*"?\[(\w+)\]"?\s*([,;\t].*)?\s*')
_SAMPLE_SECTIONS = ("data", "bclconvert_data")
_ENCLOSED = re.compile(r'"[^"]*"|\([^()]*\)|\[[^][]*\]')


def sample_section(source: str, lines: Iterable[str]) -> Iterator[str]:
    """The lines, with all but the samples of an Illumina sample sheet made empty."""
    lines = iter(lines)
    opening = list(itertools.islice(lines, MAX_TITLE_LINES))
    lines = itertools.chain(opening, lines)
    titles = (title[1].lower() for title in map(_SECTION.fullmatch, opening) if title)
    if {"header", *_SAMPLE_SECTIONS}.isdisjoint(titles):
        yield from lines
        return
    sections: list[str] = []
    for line in lines:
        if title := _SECTION.fullmatch(line):
            sections.append(title[1].lower())
        yield line if not title and sections and sections[-1] in _SAMPLE_SECTIONS else "\n"
    if sum(section in _SAMPLE_SECTIONS for section in sections) != 1:
        raise UsageError(
            f"{source} has sections like a sample sheet, but not exactly one that is [Data] or "
            "[BCLConvert_Data]. Put the samples under one of those."
        )


class Line(NamedTuple):
    """A line that is not empty."""

    number: int
    text: str
    #: Its filled cells, by the delimiter that gives the most.
    cells: list[str]

    @property
    def is_named(self) -> bool:
        return _are_names([self.cells[0].lstrip("#"), *self.cells[1:]])


def find_header(
    source: str, numbered: list[tuple[int, str]], is_used: Callable[[str], bool]
) -> tuple[Line, str]:
    """The header among the first lines, and its delimiter. `is_used` knows some columns' names.

    A line is a title only if a line below it makes a better header.
    """
    delimiters = (
        " " if _has_spaces_between([text for _, text in numbered], is_used) else _DELIMITERS
    )
    filled = [Line(n, text, cells) for n, text in numbered if (cells := _cells(text, delimiters))]
    header = filled[-1] if filled else Line(1, "", [])
    for count, line in enumerate(filled[:-1], start=1):
        if not (_is_comment(line, filled[count]) or _is_title(source, line, filled[count:])):
            header = line
            break
    if source.lower().endswith(".tsv") and "\t" in header.text:
        return header, "\t"
    return header, max(delimiters, key=lambda delimiter: len(_split(header.text, delimiter)))


def _has_spaces_between(lines: list[str], is_used: Callable[[str], bool]) -> bool:
    """Whether spaces separate the columns, rather than the words in a single column."""
    bare = [_ENCLOSED.sub("x", line.strip(" \n")) for line in lines if not line.startswith("#")]
    if not bare or any(d in line for line in bare[-2:] for d in _DELIMITERS):
        return False
    return " " in bare[0] and not any(is_used(line.strip("# \n")) for line in lines)


def _split(line: str, delimiter: str) -> list[str]:
    text = re.sub("[\0\r\n]", "", line[:MAX_CELL])
    return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])


def _cells(line: str, delimiters: str) -> list[str]:
    text = re.sub("^# +", "#", line)
    cells = max((_split(text, delimiter) for delimiter in delimiters), key=len)
    return [cell.strip() for cell in cells if cell.strip()]


def _is_comment(line: Line, below: Line) -> bool:
    """Whether it is a comment like `# made in May`, and not a header like NumPy's `# T,L`."""
    could_head = line.is_named and len(line.cells) == len(below.cells)
    return line.text.startswith("# ") and not could_head


def _is_title(source: str, line: Line, later: list[Line]) -> bool:
    below = later[0]
    stands_apart_above_names = below.number > line.number + 1 and _are_names(below.cells)
    if len(line.cells) > 1:
        return stands_apart_above_names and not line.is_named
    if any(len(each.cells) > 1 for each in later):
        is_one_name = line.is_named and line.text.strip() == line.cells[0]
        is_beside_row_names = bool(re.match(r'("")?[,\t;]', line.text)) and len(below.cells) == 2
        is_title = not (is_one_name or is_beside_row_names)
        return is_title or (is_one_name and any(map(_heads_a_table, later[:3], later[1:])))
    rows_follow = later[1:2] and later[1].number == below.number + 1
    if stands_apart_above_names and line.is_named and rows_follow:
        raise UsageError(
            f"{source}, line {line.number}: this could be a title or the header. Delete the "
            "title, or else the empty line below."
        )
    return stands_apart_above_names and not line.is_named


def _heads_a_table(line: Line, below: Line) -> bool:
    return _are_names(line.cells) and any(d in line.text and d in below.text for d in _DELIMITERS)


def _are_names(cells: list[str]) -> bool:
    return all(map(str.isidentifier, cells))
