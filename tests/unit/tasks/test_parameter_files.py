"""Files of parameters as people save them."""

import csv
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcdispatch.tasks.params.files import read_parameters

from helpers import here, refusal

CLEAN = "id,T,note\n007,1.5,a b\n12,2,\n"
ROWS = [{"id": "007", "T": 1.5, "note": "a b"}, {"id": "12", "T": 2, "note": None}]


def read(content, name="params.csv", verbatim=False):
    Path(name).write_bytes(content.encode())
    return read_parameters(name, verbatim=verbatim, tell=print)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",,\n,,,,\n\n"),
        f"\n\nMy runs\n{CLEAN}",
        f"Samples,,\n,,\n{CLEAN}",
        f"Samples\n\n{CLEAN}",
        f"Samples\n{CLEAN}",
        f"Ising sweep, March\n\n{CLEAN}",
        f"# {CLEAN}",
        f"# made by hand, in May\n{CLEAN}",
        "sep=;\n" + CLEAN.replace(",", ";"),
        '"id","T","note"\n"007","1.5","a b"\n"12","2",""\n',
        '[{"id": "007", "T": 1.5, "note": "a b"},\n {"id": "12", "T": 2, "note": null}]',
        '{"id": "007", "T": 1.5, "note": "a b"}\r\n\r\n{"id": "12", "T": 2, "note": null}',
    ],
)
def test_a_file_as_it_was_saved_gives_the_rows_of_a_clean_one(content):
    assert repr(read(content)) == repr(ROWS)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "-2.50", "1e3", "12345678901234567890"], [1, -2.5, 1000.0, 12345678901234567890]),
        (["12", "1e5", "A7"], ["12", "1e5", "A7"]),
        (["TRUE", "false"], [True, False]),
        (["1e999", "1e-999", "1_000", "NA"], ["1e999", "1e-999", "1_000", "NA"]),
        (["a; b", "c|d"], ["a; b", "c|d"]),
    ],
)
def test_no_id_or_number_is_changed(cells, values):
    content = "\n".join(["x", *cells])
    assert repr([row["x"] for row in read(content)]) == repr(values)
    assert [row["x"] for row in read(content, verbatim=True)] == cells


def test_json_gives_a_command_its_values_as_written_and_an_object_is_a_grid():
    rows = read('{"a": [1.50, true], "b": [[1e3, "x"]], "c": null}', "p.json", verbatim=True)
    assert rows == [{"a": a, "b": '[1e3, "x"]', "c": ""} for a in ("1.50", "true")]


@given(
    st.lists(st.lists(st.text("a0 ,;\t\"'#\né"), min_size=2, max_size=2), min_size=1),
    st.sampled_from(",;\t"),
)
def test_whatever_the_csv_module_writes_is_read_back(rows, delimiter):
    rows = [["first", "row"], *(row for row in rows if "".join(row).strip())]
    with Path("p.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([["x", "y"], *rows])
    assert [[*row.values()] for row in read_parameters("p.csv", verbatim=True, tell=print)] == rows


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"i,i\n1,2", "line 1: the header has 'i' 2 times"),
        (b"i,,seconds\n1,2,3", "line 1: column 2 has an empty header"),
        (b"i,seconds\n1,2\n\n3", "line 4: it has 1 cells"),
        (b"i,seconds\n1,2,3", "line 2: it has 3 cells"),
        (b"i,seconds\n1,2\ni,seconds", "line 3: it repeats the header"),
        (b"i,seconds\na,2\nb,3\nTotal,5", "line 4: it is a row of totals"),
        (b"1,2\n3,4", "must name the parameters"),
        (b"i;seconds\n1;0\n2;1,5", "line 3: seconds is '1,5'"),
        (b'i,seconds\n"1,2\n3,4', "line 2: a quote is left open"),
        (b'i, seconds\n1, "2\n3, 4', "line 2: a quote is left open"),
        (b"Samples\n\ni\na", "line 1: this could be a title or the header"),
        (b"i\n1.10\n1.1", "line 3: i has both 1.10 and 1.1"),
        (b"i;seconds\n1.000;1", "line 2: i is 1.000"),
        (b"i\n\xe9", "line 2 is not UTF-8"),
        ("i\n1".encode("utf-16"), "line 1 is not UTF-8"),
        (b"i\n" + b"x" * 200_000, "line 2: a cell is longer than 100,000"),
        (b"i,seconds\n", "has no rows"),
        (b"", "has no rows"),
        (b"j\n1", "takes no keyword 'j'"),
        (b'{"i": 1}\n{"i": 2,}', "line 2: this is not JSON"),
        (b'{"i": 1, "i": 2}', "has 'i' twice"),
        (b'{"i": 1}\n3', "line 2: 3 is no row"),
        (b'{"i": ' + b"[" * 100_000, "nested more than 100"),
        (b'{"i": ' + b"[" * 200 + b"]" * 200 + b"}", "nested more than 100"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_an_ambiguous_file_is_refused_by_cause_and_line(content, complaint):
    Path("p").write_bytes(content)
    assert complaint in refusal("submit run WORK:square --scheduler slurm --params p")


def test_a_file_combines_with_a_grid_within_the_limit():
    Path("p.csv").write_text("i\n1\n2\n3")
    line = "submit run WORK:square --scheduler slurm --params p.csv --dry-run"
    assert "6 tasks" in here(f"{line} --grid seconds=0,1").stderr
    assert "Both --grid and --params give 'i'" in refusal(f"{line} --grid i=1")
    tracemalloc.start()
    assert "30,000,000 points" in refusal(f"{line} --grid seconds=1:10000000")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6
