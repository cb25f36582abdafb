"""Parameters from ranges and from the names of files."""

from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcdispatch as hd
from hpcdispatch.tasks.params.axes import read_axes


@given(st.integers(-999, 999), st.integers(1, 99), st.integers(0, 50))
def test_steps_include_their_end_with_no_drift(start, step, count):
    expected = [float(Decimal(start + index * step) / 100) for index in range(count + 1)]
    assert hd.steps(start / 100, expected[-1], step / 100) == expected


def test_steps_of_ints_are_ints():
    assert repr(hd.steps(5, 0, -2)) == "[5, 3, 1]"
    assert repr(hd.steps(1, 2, 0.5)) == "[1.0, 1.5, 2.0]"


@pytest.mark.parametrize(
    ("values", "read"),
    [
        ("008:010", ["008", "009", "010"]),
        ("01:12:5", ["01", "06", "11"]),
        ("00:05:00,007", ["00:05:00", "007"]),
        ("6-31G(d,p),f([1,2],3),x", ["6-31G(d,p)", "f([1,2],3)", "x"]),
        ("(,b", ["(", "b"]),
    ],
)
def test_an_axis_as_it_is_typed(values, read):
    [(name, axis)] = read_axes([f"model.depth={values}"], verbatim=False, tell=print).items()
    assert (name, list(axis)) == ("model.depth", read)


@pytest.mark.parametrize(
    ("pattern", "rows"),
    [
        ("reads/{s}_R1.fq", [["007"], ["a b"], ["b_x"], ["c[1]"]]),
        (
            "./reads/{s}_R{end}.fq",
            [["007", "1"], ["007", "2"], ["a b", "1"], ["b_x", "1"], ["c[1]", "1"]],
        ),
        ("reads/{s}_R[2-9].*", [["007"]]),
        ("reads/0{s}_*.fq", [["07"]]),
        ("cases/{n}/{n}.in", [["x"]]),
        ("cases/{n}/", [["x"], ["y"]]),
        ("**/{n}.in", [["x"], ["z"]]),
    ],
)
def test_files_give_the_names_that_they_match_in_order(pattern, rows):
    reads = ["b_x_R1.fq", "007_R2.fq", "a b_R1.fq", "007_R1.fq", "c[1]_R1.fq", ".h_R1.fq", "_R1.fq"]
    for path in map(
        Path, [*(f"reads/{r}" for r in reads), "cases/x/x.in", "cases/y/z.in", "cases/f"]
    ):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert [[*row.values()] for row in hd.files(pattern)] == rows
    assert hd.files(f"{Path.cwd()}/{pattern}") == hd.files(pattern)
