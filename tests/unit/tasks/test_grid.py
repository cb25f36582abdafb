"""Ranges of parameters."""

from decimal import Decimal

from hypothesis import given
from hypothesis import strategies as st

import hpcdispatch as hd


@given(st.integers(-999, 999), st.integers(1, 99), st.integers(0, 50))
def test_steps_include_their_end_with_no_drift(start, step, count):
    expected = [float(Decimal(start + index * step) / 100) for index in range(count + 1)]
    assert hd.steps(start / 100, expected[-1], step / 100) == expected


def test_steps_of_ints_are_ints():
    assert repr(hd.steps(5, 0, -2)) == "[5, 3, 1]"
    assert repr(hd.steps(1, 2, 0.5)) == "[1.0, 1.5, 2.0]"
