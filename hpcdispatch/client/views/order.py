"""Sorting rows by some of their cells. With a limit, only about so many are held."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hpcdispatch.errors import UsageError

_SLACK = 10_000


class Order:
    """`keys` are columns, each with `-` for descending. Missing cells and NaN always come last."""

    def __init__(self, keys: list[str], limit: int | None) -> None:
        self._keys, self._limit = keys, limit
        self._numbers = array("I")
        self._columns: list[list[Any]] = [[] for _ in keys]

    def add(self, numbers: Iterable[int], columns: Sequence[Iterable[Any]]) -> bool:
        """Returns whether no further row could be among the first."""
        self._numbers.extend(numbers)
        for key, cells, new in zip(self._keys, self._columns, columns, strict=True):
            cells += (some := list(new))
            # A large array comes by itself, and must not fill the memory first.
            if len(some) == 1 and getattr(some[0], "ndim", False):
                raise _unsortable(key, some)
        if self._limit is None:
            return False
        if self._keys and len(self._numbers) > 2 * self._limit + _SLACK:
            kept = sorted(self._places()[: self._limit])
            self._numbers = array("I", map(self._numbers.__getitem__, kept))
            self._columns = [list(map(cells.__getitem__, kept)) for cells in self._columns]
        return not self._keys and len(self._numbers) >= self._limit

    def numbers(self) -> Iterable[int]:
        return map(self._numbers.__getitem__, self._places()) if self._keys else self._numbers

    def _places(self) -> Sequence[int]:
        places: Sequence[int] = range(len(self._numbers))
        for key, cells in reversed(list(zip(self._keys, self._columns, strict=True))):
            try:
                is_there = bytes(bool(cell is not None and cell == cell) for cell in cells)
                present = [place for place in places if is_there[place]]
                present.sort(key=_sort_key(cells), reverse=key.startswith("-"))
            except (TypeError, ValueError, RuntimeError):
                raise _unsortable(key, cells) from None
            present += [place for place in places if not is_there[place]]
            places = array("I", present)
        return places


def _sort_key(cells: list[Any]) -> Callable[[int], Any]:
    """Numbers come before text, as in a column of ids like 7 and 007."""
    if str in (kinds := set(map(type, cells))) and kinds - {str, type(None)}:
        return lambda place: (isinstance(cells[place], str), cells[place])
    return cells.__getitem__


def _unsortable(key: str, cells: list[Any]) -> UsageError:
    kinds, name = sorted({type(cell).__name__ for cell in cells} - {"NoneType"}), key.lstrip("-")
    return UsageError(
        f"Rows cannot be sorted by {name}, which holds {' and '.join(kinds)}. Choose a column of "
        "numbers or of text."
    )
