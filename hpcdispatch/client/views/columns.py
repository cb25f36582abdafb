"""Rows as a table: a dict result is spread over columns, and no clash of names loses a value."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from importlib import import_module
from numbers import Integral
from typing import Any

from hpcdispatch.errors import UsageError

OUTCOME_COLUMNS = ("result", "status", "error", "seconds", "peak_memory")

Row = Mapping[str, Any]


def renamed(names: Collection[str], prefix: str, taken: Collection[str]) -> dict[str, str]:
    """A name for each that is not taken."""
    free: dict[str, str] = {}
    for original in names:
        name = original
        while name in taken or (name != original and (name in names or name in free.values())):
            name = prefix + name
        free[original] = name
    return free


class Columns:
    """The columns of some rows, found in one pass that keeps no row."""

    def __init__(self, rows: Iterable[Row]) -> None:
        own: defaultdict[str, set[type]] = defaultdict(set)
        fields: defaultdict[str, set[type]] = defaultdict(set)
        for row in rows:
            for name, value in row.items():
                if name == "result" and _is_record(value):
                    for field, member in value.items():
                        fields[field].add(_type_of(member))
                else:
                    own[name].add(_type_of(value))
        self._params = [name for name in own if name not in OUTCOME_COLUMNS]
        self._fields = renamed(fields, "result_", {*own, *OUTCOME_COLUMNS})
        is_all_spread = fields and own["result"] <= {type(None)}
        self._outcome = OUTCOME_COLUMNS[1:] if is_all_spread else OUTCOME_COLUMNS
        #: Each column's name, and the types of its values.
        self.types = {
            **{name: own[name] for name in self._params},
            **{name: fields[field] for field, name in self._fields.items()},
            **{name: own[name] for name in self._outcome},
        }

    def cells(self, row: Row) -> list[Any]:
        record = row["result"] if _is_record(row["result"]) else {}
        return [
            *map(row.get, self._params),
            *map(record.get, self._fields),
            *(None if record and name == "result" else row[name] for name in self._outcome),
        ]


class LongInteger:
    """Stands for the type of an int that a float cannot hold exactly."""


class HugeInteger:
    """Stands for the type of an int beyond 64 bits."""


def _type_of(value: object) -> type:
    if isinstance(value, Integral) and (size := abs(int(value))) > 2**53:
        return LongInteger if size < 2**63 else HugeInteger
    return type(value)


def _is_record(result: object) -> bool:
    return isinstance(result, dict) and bool(result) and all(isinstance(key, str) for key in result)


def import_extra(module: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise UsageError(
            f"{purpose} needs {module.partition('.')[0]}, which is not installed. "
            "Run: pip install 'hpcdispatch[pandas]'"
        ) from None


def to_dataframe(rows: Iterable[Row]) -> Any:
    pandas, rows = import_extra("pandas", "to_dataframe"), list(rows)
    columns = Columns(rows)
    values = zip(*map(columns.cells, rows), strict=True) if rows else [()] * len(columns.types)
    frame = dict(zip(columns.types, map(list, values), strict=True))
    for name, cells in frame.items():
        # Beside a missing value or a float, pandas would round a long id.
        if LongInteger in columns.types[name] and {*map(type, cells)} != {int}:
            frame[name] = pandas.Series(cells, dtype=object)
    return pandas.DataFrame(frame)
