"""Parquet's types for a column's values. Arrays, lists, dicts and dataclasses keep their shape."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from hpcdispatch.cli.plain import as_text, for_each_text
from hpcdispatch.client.views.columns import LongInteger, import_extra, types_of
from hpcdispatch.tasks.outline import members_of

#: The steps from a cell to a value within it: None into a list, and a name into a record.
_Path = tuple[str | None, ...]
#: A path, and the type of some value there or the dtype of an array's items.
Shape = tuple[_Path, Any]
_MAX_DEPTH, _MAX_FIELDS = 20, 200
_SCALARS = {type(None), bool, int, float, str}


def shapes_of(
    values: list[Any], path: _Path = (), within: frozenset[int] = frozenset()
) -> set[Shape]:
    """`within` has the containers that hold these values. One that holds itself becomes text."""
    if _SCALARS.issuperset(map(type, values)):
        return {(path, kind) for kind in types_of(values)}
    shapes, others = set[Shape](), list[Any]()
    for original in values:
        value, inner = _unwrapped(original), within | {id(original)}
        if len(path) >= _MAX_DEPTH or id(original) in within:
            shapes.add((path, object))
        elif _is_array(value):
            shapes |= {((*path, *[None] * depth), list) for depth in range(value.ndim)}
            shapes.add(((*path, *[None] * value.ndim), value.dtype))
        elif type(value) is list:
            shapes |= {(path, list), *shapes_of(value, (*path, None), inner)}
        elif type(value) is dict:
            shapes.add((path, dict))
            for name, member in value.items():
                shapes |= shapes_of([member], (*path, name), inner)
        else:
            others.append(value)
    return shapes | {(path, kind) for kind in types_of(others)}


def _is_array(value: Any) -> bool:
    """Whether it is one of NumPy's, of numbers that Parquet has."""
    is_numpy = type(value).__name__ == "ndarray" and value.ndim
    return bool(is_numpy and value.dtype.kind in "biuf" and value.dtype.itemsize <= 8)


def _unwrapped(value: Any) -> Any:
    """As an array, a list or a dict with names, if it is like one of those."""
    if type(value) in _SCALARS or _is_array(value):
        return value
    if isinstance(value, dict) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        has_names = not isinstance(value, dict) or all(isinstance(name, str) for name in value)
        return (
            dict(members)
            if has_names and len(members := members_of(value)) <= _MAX_FIELDS
            else object()
        )
    if isinstance(value, list | tuple):
        return list(value)
    has_items = hasattr(type(value), "tolist") and not hasattr(type(value), "to_dict")
    return value.tolist() if has_items else value


def arrow_type(shapes: Iterable[Shape]) -> Any:
    """What can hold every value unchanged. Where nothing can, they become text."""
    arrow = import_extra("pyarrow", "Parquet")
    kinds, inner = set(), defaultdict[str | None, set[Shape]](set)
    for path, kind in shapes:
        if path:
            inner[path[0]].add((path[1:], kind))
        elif kind is not type(None):
            kinds.add(kind)
    if kinds == {list}:
        return arrow.list_(arrow_type(inner[None]))
    if kinds == {dict} and 0 < len(inner) <= _MAX_FIELDS:
        return arrow.struct(
            [(as_text(name), arrow_type(inner[name])) for name in sorted(map(str, inner))]
        )
    if len(kinds) == 1 and not isinstance(dtype := next(iter(kinds)), type):
        return (
            arrow.float32()
            if dtype.kind == "f" and dtype.itemsize < 4
            else arrow.from_numpy_dtype(dtype.newbyteorder("="))
        )
    kinds = {kind if isinstance(kind, type) else _python_type(kind) for kind in kinds}
    if not kinds or bool in kinds:
        return arrow.bool_() if kinds == {bool} else arrow.string()
    if all(kind is LongInteger or issubclass(kind, Integral) for kind in kinds):
        return arrow.int64()
    return arrow.float64() if all(issubclass(kind, Real) for kind in kinds) else arrow.string()


def _python_type(dtype: Any) -> type:
    if dtype.kind in "iu" and dtype.itemsize == 8:
        return LongInteger if dtype.kind == "i" else object
    return {"b": bool, "f": float}.get(dtype.kind, int)


def converted(values: list[Any], kind: Any) -> list[Any]:
    """The values as pyarrow takes them for that type."""
    types = import_extra("pyarrow", "Parquet").types
    if types.is_list(kind):
        return [
            None if each is None else _items(_unwrapped(each), kind.value_type) for each in values
        ]
    if types.is_struct(kind):
        records = [
            None if each is None else {as_text(k): v for k, v in _unwrapped(each).items()}
            for each in values
        ]
        fields = {f.name: converted([(r or {}).get(f.name) for r in records], f.type) for f in kind}
        return [
            None if r is None else {name: cells[place] for name, cells in fields.items()}
            for place, r in enumerate(records)
        ]
    convert: Any = (
        as_text
        if types.is_string(kind)
        else float
        if types.is_floating(kind)
        else bool
        if types.is_boolean(kind)
        else int
    )
    if {*map(type, values)} <= {convert, type(None)}:
        return values
    convert = for_each_text(convert, values)
    return [None if each is None else convert(each) for each in values]


def _items(value: Any, kind: Any) -> Any:
    if _is_array(value) and value.ndim == 1 and str(kind) != "string":
        return value.astype(kind.to_pandas_dtype(), order="C", copy=False)
    return converted(list(value), kind)
