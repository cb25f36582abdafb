"""Rows as a table: a dict result is spread over columns, and no clash of names loses a value."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from numbers import Integral
from typing import Any

from hpcdispatch.client.extras import import_extra

OUTCOME_COLUMNS = ("result", "status", "error", "seconds", "peak_memory")

#: No more of a column are noted, as for dicts whose keys differ from row to row.
MAX_TYPES = 2000

Row = dict[str, Any]
#: By a column's name, its values in some rows.
ByColumn = dict[str, list[Any]]


def renamed(names: Collection[str], prefix: str, taken: Collection[str]) -> dict[str, str]:
    """A name for each that is not taken."""
    free: dict[str, str] = {}
    for original in names:
        name = original
        while name in taken or (name != original and (name in names or name in free.values())):
            name = prefix + name
        free[original] = name
    return free


def joined(params: list[Row], outcomes: ByColumn) -> list[Row]:
    """Whole rows, from each one's parameters and the columns that follow them."""
    rest = (dict(zip(outcomes, cells)) for cells in zip(*outcomes.values()))  # noqa: B905
    return list(map(operator.or_, _without_clashes(params, outcomes), rest))


def _without_clashes(params: list[Row], outcomes: ByColumn) -> list[Row]:
    if outcomes.keys().isdisjoint(itertools.chain(*params)):
        return params
    return [
        {new: row[old] for old, new in renamed(row, "param_", outcomes).items()} for row in params
    ]


class Block:
    """What `joined` gives, by column. A missing value is None."""

    def __init__(self, params: list[Row], outcomes: ByColumn, *, is_chosen: bool = False) -> None:
        """With `is_chosen`, the user has named the columns, which stay as they are."""
        self.length, self.own = len(params), _by_name(_without_clashes(params, outcomes)) | outcomes
        #: The columns that come last, in this order.
        self.added = [name for name in outcomes if name not in (*OUTCOME_COLUMNS, "replaced")]
        self.is_chosen, results = is_chosen, [] if is_chosen else self.own.get("result", [])
        records = [each if isinstance(each, dict) else {} for each in results]
        if not all(isinstance(name, str) for name in set(itertools.chain(*records))):
            records = [each if all(isinstance(n, str) for n in each) else {} for each in records]
        #: The members of those results that are dicts with text for keys.
        self.fields = _by_name(records)
        if self.fields:
            self.own["result"] = [
                None if r else each for r, each in zip(records, results, strict=True)
            ]

    def replace_values(self, by: Callable[[Any], Any]) -> None:
        for cells in (*self.own.values(), *self.fields.values()):
            cells[:] = map(by, cells)


def _by_name(rows: list[Row]) -> ByColumn:
    names = dict.fromkeys(itertools.chain(*rows))
    return {name: list(map(dict.get, rows, itertools.repeat(name))) for name in names}


class Columns:
    """The columns of some blocks, found in one pass that keeps none of them."""

    def __init__(
        self, blocks: Iterable[Block], types_of: Callable[[list[Any]], set[Any]] = lambda _: set()
    ) -> None:
        self._own: defaultdict[str, set[Any]] = defaultdict(set)
        self._fields: defaultdict[str, set[Any]] = defaultdict(set)
        self._types_of, self._is_chosen, self._has_other_results = types_of, False, False
        self._added: list[str] = []
        for block in blocks:
            self.add(block)

    def add(self, block: Block) -> None:
        self._is_chosen, self._added = block.is_chosen, block.added
        self._has_other_results |= any(each is not None for each in block.own.get("result", ()))
        for known, columns in ((self._own, block.own), (self._fields, block.fields)):
            for name, values in columns.items():
                if len(known[name]) <= MAX_TYPES:
                    known[name] |= self._types_of(values)

    def _layout(self) -> Iterator[tuple[str, str, bool]]:
        """Each column's name, its name in a block, and whether it is among the block's fields."""
        own = self._own
        if self._is_chosen:
            yield from ((name, name, False) for name in own)
            return
        last = [*OUTCOME_COLUMNS, *self._added]
        yield from ((name, name, False) for name in list(own) if name not in last)
        for field, name in renamed(self._fields, "result_", {*own, *OUTCOME_COLUMNS}).items():
            yield name, field, True
        is_all_spread = bool(self._fields) and not self._has_other_results
        yield from ((name, name, False) for name in last[is_all_spread:])

    @property
    def types(self) -> dict[str, set[Any]]:
        """Each column's name, and the types of its values."""
        return {
            name: (self._fields if is_field else self._own)[source]
            for name, source, is_field in self._layout()
        }

    def cells(self, block: Block) -> ByColumn:
        return {
            name: (block.fields if is_field else block.own).get(source) or [None] * block.length
            for name, source, is_field in self._layout()
        }


def by_column(rows: list[Row]) -> ByColumn:
    return gathered([Block(rows, {})])


def gathered(blocks: list[Block]) -> ByColumn:
    columns = Columns(blocks)
    found: ByColumn = {name: [] for name in columns.types}
    for block in blocks:
        for name, cells in columns.cells(block).items():
            found[name] += cells
    return found


class LongInteger:
    """Stands for the type of an int that a float cannot hold exactly."""


class HugeInteger:
    """Stands for the type of an int beyond 64 bits."""


def _type_of(value: object) -> type:
    if isinstance(value, Integral) and (size := abs(int(value))) > 2**53:
        return LongInteger if size < 2**63 else HugeInteger
    return type(value)


def types_of(values: list[Any]) -> set[type]:
    types = set(map(type, values))
    if types == {int} and -(2**53) <= min(values) <= max(values) <= 2**53:
        return types
    return set(map(_type_of, values)) if any(issubclass(t, Integral) for t in types) else types


def to_dataframe(blocks: Iterable[Block]) -> Any:
    pandas = import_extra("pandas", "to_dataframe")
    frame = gathered(list(blocks))
    for name, cells in frame.items():
        # Beside a missing value or a float, pandas would round a long id.
        is_exact = LongInteger in types_of(cells) and {*map(type, cells)} != {int}
        try:
            frame[name] = pandas.Series(cells, dtype=object if is_exact else None)
        except UnicodeEncodeError:  # A file's name that is not UTF-8.
            frame[name] = pandas.Series(cells, dtype=object)
    return pandas.DataFrame(frame)
