"""Files of parameters as people save them."""

import csv
import datetime
import tracemalloc
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcdispatch.tasks.params.files import read_parameters

from helpers import here, refusal

CLEAN = "id,T,note\n007,1.5,a b\n12,2,\n"
ROWS = [{"id": "007", "T": 1.5, "note": "a b"}, {"id": "12", "T": 2, "note": None}]


def read(content, name="params.csv", verbatim=False):
    Path(name).write_bytes(content.encode())
    return read_parameters(name, verbatim=verbatim, tell=print).rows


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
        f"[Header],,\nDate,1/2/26,\n\n[Reads]\n151\n[Data],,\n{CLEAN}[Settings]\na,b\n",
        f"[Header]\nV,2\n[BCLConvert_Data]\n{CLEAN}\n[Cloud_Data]\nid\n1",
        "#id\tT\tnote\n#q2:types\tnumeric\tcategorical\n007\t1.5\ta b\n# no\n12\t2\t\n",
        '"id","T","note"\n"#q2:types","numeric",""\n"007","1.5","a b"\n"12","2",""\n',
        f"sep=,\n[Header],note\nV,2\n[Data]\n{CLEAN}",
        CLEAN.replace("12,", "#11,3,x\n12,"),
        '"","id","T","note"\n"1","007",1.5,"a b"\n"2","12",2,\n',
        ",id,T,note\nliver,007,1.5,a b\nlung,12,2,\n",
        '"id" "T" "note"\n"1" "007" 1.5 "a b"\n"2" "12" 2 ""\n',
        '# id   T    note\n  007  1.5  "a b" \n  12   2    ""\n',
        "id,T,note\n 007 ,1.5 ,a b  \n12, 2, \n",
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
        csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows([["x", "y"], *rows])
    table = read_parameters("p.csv", verbatim=True, tell=print)
    assert [[*row.values()] for row in table.rows] == rows


@pytest.mark.parametrize(
    ("content", "word", "said"),
    [
        ("c,n\n#f00,1\n# a note\n#0f0,2\n", "{c}", ["2 tasks", "echo '#f00'", "skipped 1 row"]),
        (
            'c,n\n"#f00",1\nred,2\n#B,3\n',
            "{c}",
            ["2 tasks", "line 2 is not a comment", "with #, from line 4"],
        ),
        (",c\nliver,1\n", "{c}", ["echo 1", "'liver' and the rest of it are left out"]),
        ("Sample Name\nliver A\nlung B\n", "'{Sample Name}'", ["2 tasks", "echo 'liver A'"]),
        ("name\nAda King\nAl Po\n", "{name}", ["2 tasks", "echo 'Ada King'"]),
        ("m b\nhf 6-31G(d,p)\n", "{b}", ["1 task", "echo '6-31G(d,p)'"]),
        ("liver\nlung\n", "hello", ["1 task", "'liver', is taken for the header"]),
    ],
)
def test_what_a_table_leaves_open_is_settled_or_told(content, word, said):
    Path("p").write_text(content)
    told = here(f"submit run --scheduler slurm --dry-run --params p -- echo {word}").stderr
    assert [words for words in said if words not in told] == []


@pytest.mark.parametrize(
    ("content", "word"),
    [
        ("a.fq\nb.fq", "{f}"),
        ("SRR01\nSRR02", "{id}"),
        ("liver\nlung", "{}"),
        ("s1,a\ns2,b", "{id}"),
    ],
)
def test_a_list_with_no_header_is_refused_with_the_way_out(content, word):
    Path("p").write_text(content)
    assert "(echo name; cat list.txt)" in refusal(f"submit run --params p -- echo {word}")


def save_workbook(*rows, change=lambda sheet: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    change(book.active)
    book.save("p.xlsx")


def test_a_workbook_gives_its_cells_as_they_are_shown(capsys):
    def change(sheet):
        sheet["A4"].number_format = "000"
        sheet.merge_cells("D4:D5")
        notes = sheet.parent.create_sheet("Notes")
        notes["A1"], notes["A2"] = "x", 5

    day = datetime.date(2026, 3, 1)
    rows = (
        ["My samples"],
        [],
        ["id", "T", "a, b", "day"],
        [7, 0.1 + 0.2, " x\ny ", day],
        ["A", 2.0, True],
    )
    save_workbook(*rows, change=change)
    assert read_parameters("p.xlsx", verbatim=True, tell=print).rows == [
        {"id": "007", "T": "0.3", "a, b": "x\ny", "day": "2026-03-01"},
        {"id": "A", "T": "2", "a, b": "TRUE", "day": "2026-03-01"},
    ]
    assert "and not 'Notes'" in capsys.readouterr().out
    line = "submit run --scheduler slurm --dry-run --params p.xlsx -- echo {x}"
    assert "would run: echo 5" in here(line).stderr


@pytest.mark.parametrize(
    ("cell", "complaint"),
    [("=1+1", "A2 is a formula that was never computed"), ("#N/A", "A2 has the error #N/A")],
)
def test_a_workbook_with_no_value_in_a_cell_is_refused(cell, complaint):
    save_workbook(["i"], [cell])
    assert complaint in refusal("submit run WORK:square --params p.xlsx")
    Path("p.xlsx").write_text("i\n1")
    assert "cannot be read as a workbook" in refusal("submit run WORK:square --params p.xlsx")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"i,i\n1,2", "line 1: the header has 'i' 2 times"),
        (b"i,,seconds\n1,2,3", "line 1: column 2 has an empty header"),
        (b"i,seconds\n1,2\n\n3", "line 4: it has 1 cells"),
        (b"i,seconds\n1,2,3", "line 2: it has 3 cells"),
        (b"i\tseconds\na\t1\t2", "begins with a row name"),
        (b"i,seconds\n,(s)\na,1\nb,2", "line 2: it looks like a row of units"),
        (b"i,j,seconds\na,x,2\n#b,x,3\nc,x,1\nTotal,,6", "line 5: it is a row of totals"),
        (b"i seconds\n1 2\n3", "line 3: it has 1 cells"),
        (b"[Header]\ni,1\n[Reads]\n151", "not exactly one that is [Data]"),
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
        (b'{"i": 1}\n3', "line 2: 3 is not a row"),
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
