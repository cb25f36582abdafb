"""Parquet's types for a column's values. Arrays, lists, dicts and dataclasses keep their shape."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple

from hpcdispatch.cli.plain import as_text, for_each_text, is_record, items_of
from hpcdispatch.client.extras import import_extra
from hpcdispatch.client.views.columns import MAX_TYPES, LongInteger, types_of
from hpcdispatch.tasks.outline import members_of

#: The steps from a cell to a value within it: None into a list, and a name into a record.
_Path = tuple[str | None, ...]
#: A path, and the type of some value there or an array's `_Items`.
Shape = tuple[_Path, Any]
_MAX_DEPTH, _MAX_FIELDS = 20, 200
_CONVERTERS: dict[str, Any] = {"string": as_text, "bool": bool, "double": float, "float": float}
_SCALARS = {type(None), bool, int, float, str}


class _Items(NamedTuple):
    """Those of an array."""

    dtype: Any
    #: As what they count beside values of another type.
    kind: type

    @classmethod
    def of(cls, array: Any) -> "_Items":
        dtype = array.dtype.newbyteorder("=")
        if not array.size:
            return cls(dtype, type(None))
        if dtype.kind in "iu":
            return cls(dtype, types_of([max(-int(array.min()), int(array.max()))]).pop())
        return cls(dtype, bool if dtype.kind == "b" else float)


def shapes_of(
    values: list[Any], path: _Path = (), within: frozenset[int] = frozenset()
) -> set[Shape]:
    """`within` has the containers that hold these values. One that holds itself becomes text."""
    if _SCALARS.issuperset(map(type, values)):
        return {(path, kind) for kind in types_of(values)}
    shapes, others = set[Shape](), list[Any]()
    for original in values:
        value, inner = _unwrapped(original), within | {id(original)}
        is_too_wide = type(value) is dict and len(value) > _MAX_FIELDS
        if is_too_wide or len(path) >= _MAX_DEPTH or id(original) in within:
            shapes.add((path, object))
        elif _is_array(value):
            shapes |= {((*path, *[None] * depth), list) for depth in range(value.ndim)}
            shapes.add(((*path, *[None] * value.ndim), _Items.of(value)))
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
    if is_record(value):
        return dict(members_of(value))
    if isinstance(value, list | tuple):
        return list(value)
    if hasattr(type(value), "reset_index"):  # A Series or a data frame of pandas.
        with suppress(ValueError):
            return {str(name): cells.to_numpy() for name, cells in value.reset_index().items()}
    has_items = hasattr(type(value), "tolist") and not hasattr(type(value), "to_dict")
    return items_of(value) if has_items else value


def arrow_type(shapes: Collection[Shape]) -> Any:
    """What can hold every value unchanged. Where nothing can, they become text."""
    arrow = import_extra("pyarrow", "Parquet")
    kinds, inner = set(), defaultdict[str | None, set[Shape]](set)
    for path, kind in shapes if len(shapes) <= MAX_TYPES else ():
        if path:
            inner[path[0]].add((path[1:], kind))
        elif kind is not type(None):
            kinds.add(kind)
    if kinds == {list}:
        return arrow.list_(arrow_type(inner[None]))
    if kinds == {dict} and 0 < len(inner) <= _MAX_FIELDS:
        names = sorted(map(str, inner))
        return arrow.struct([(as_text(name), arrow_type(inner[name])) for name in names])
    return _type_of_leaves(arrow, kinds)


def _type_of_leaves(arrow: Any, found: set[Any]) -> Any:
    filled = {each for each in found if getattr(each, "kind", None) is not type(None)} or found
    dtypes = {each.dtype if isinstance(each, _Items) else None for each in filled}
    if len(dtypes) == 1 and (dtype := dtypes.pop()) is not None:
        return arrow.float32() if dtype.name == "float16" else arrow.from_numpy_dtype(dtype)
    kinds = {each.kind if isinstance(each, _Items) else each for each in filled}
    if not kinds or bool in kinds:
        return arrow.bool_() if kinds == {bool} else arrow.string()
    if all(kind is LongInteger or issubclass(kind, Integral) for kind in kinds):
        return arrow.int64()
    are_floats = all(issubclass(kind, float | Integral) for kind in kinds)
    return arrow.float64() if are_floats else arrow.string()


def converted(values: list[Any], kind: Any) -> list[Any]:
    """The values as pyarrow takes them for that type."""
    types = import_extra("pyarrow", "Parquet").types
    if not _SCALARS.issuperset(map(type, values)) and not types.is_string(kind):
        values = list(map(_unwrapped, values))
    if types.is_list(kind):
        return [None if each is None else _items(each, kind.value_type) for each in values]
    if types.is_struct(kind):
        records = [each and {as_text(name): v for name, v in each.items()} for each in values]
        fields = {f.name: converted([(r or {}).get(f.name) for r in records], f.type) for f in kind}
        return [
            None if record is None else {name: cells[place] for name, cells in fields.items()}
            for place, record in enumerate(records)
        ]
    convert = _CONVERTERS.get(str(kind), int)
    if {*map(type, values)} <= {convert, type(None)}:
        return values
    convert = for_each_text(convert, values)
    return [None if each is None else convert(each) for each in values]


def _items(value: Any, kind: Any) -> Any:
    if _is_array(value) and value.ndim == 1 and str(kind) != "string":
        return value.astype(kind.to_pandas_dtype(), order="C", copy=False)
    return converted(list(value), kind)
