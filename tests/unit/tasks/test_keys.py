"""Equal calls have equal keys in every process and release, and other calls have other keys."""

import collections
import dataclasses
import datetime
import enum
import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcdispatch.tasks.keys import Encoder, digest

plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner),
)


@dataclasses.dataclass
class Point:
    x: int


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


def encode(value):
    return Encoder().encode(value)


def adder(amount):
    return lambda x: x + amount


@given(plain, plain)
def test_plain_values_are_encoded_alike_only_if_they_are_alike(one, other):
    assert (encode(one) == encode(other)) == (repr(one) == repr(other))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ([np.float64(0.5), np.int32(3), np.bool_(True), np.str_("a")], [0.5, 3, True, "a"]),
        (np.arange(6)[::2], np.array([0, 2, 4])),
        (np.asfortranarray(np.eye(2, 3)), np.eye(2, 3)),
        ([Point(1)] * 2, [Point(1), Point(1)]),
        (adder(1), adder(1)),
        (collections.defaultdict(int, a=1, b=2), collections.defaultdict(int, b=2, a=1)),
        (pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"a": [1]}).assign(b=2)),
    ],
)
def test_equal_values(one, other):
    assert encode(one) == encode(other)


def test_different_values():
    values = [
        *(1, 1.0, True, "1", b"1", (1,), [1], {1}, {1: None}, Point(1), Point(2), Path("1")),
        *(Colour.RED, Colour.BLUE, datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)),
        *(np.zeros(2), np.zeros((2, 1)), np.zeros(2, int), np.array([1, "a"], object)),
        *(adder(1), adder(2), lambda x: x, lambda x: -x, lambda x, y=1: x, lambda x, y=2: x),
        *(functools.partial(pow, 1), functools.partial(pow, 2), [1].copy, [2].copy, abs, len),
        *(np.ma.array([1], mask=[0]), np.ma.array([1], mask=[1]), np.sin, np.cos),
        *(functools.cache(adder(1)), functools.cache(adder(2))),
        *(pd.DataFrame({"a": [1]}), pd.DataFrame({"a": [2]}), pd.DataFrame({"b": [1]})),
        *(pd.DataFrame({"a": [1]}, index=[7]), pd.DataFrame({"a": [1.0]})),
    ]
    assert len({encode(value) for value in values}) == len(values)


def test_a_value_that_holds_itself():
    loop = [1]
    loop.append(loop)
    assert encode(loop) != encode([1, [1]])
    outer = [1]
    outer.append([1, outer])
    assert encode(outer) != encode([1, loop])
    assert encode({"a": loop, "b": outer}) == encode({"b": outer, "a": loop})


def test_printing_a_table_does_not_change_it():
    table = pd.DataFrame({"a": [1, 2]}, index=pd.date_range("2020", periods=2))
    before = encode(table)
    print(table)
    assert encode(table) == before


def test_the_encoding_is_fixed():
    value = (None, True, -255, 0.5, "é", b"x", [1], {"a": {2}})
    expected = "(NTi-ff;f0x1.0000000000000p-1;s1:éb1:x[i1;]{(s1:a<i2;>)})"
    assert encode(value) == expected.encode()
    moment = datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc)
    counts = collections.defaultdict(int, a=1)
    objects = [np.arange(3.0), Path("a"), moment, functools.partial(pow, 2), counts]
    assert digest(encode(objects)).hex() == "411d56bfec11177f91026afa3d6ff583"


def test_neither_the_process_nor_the_layout_of_the_source_matters():
    source = """
import dataclasses, pandas
from hpcdispatch.tasks.keys import Encoder
@dataclasses.dataclass
class P: x: frozenset
class Q: pass
q = Q(); q.names = {"a", "b", "c"}
f = lambda x: x in {"a", "b", "c"}
print(Encoder().encode([P(frozenset("abcd")), q, f, pandas.DataFrame({"a": [1], "b": ["x"]})]))
"""
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", "\n" * seed + source],
            env={**os.environ, "PYTHONHASHSEED": str(seed)},
        )
        for seed in (1, 2, 3)
    }
    assert len(outputs) == 1
