"""Finding rows, tracing what made them, and how they look in a terminal."""

import dataclasses
import math
import os
import re
import shutil
import subprocess
from collections import namedtuple
from fractions import Fraction
from pathlib import Path

import numpy
import pandas
import psutil
import pyarrow.parquet
import pytest

import hpcdispatch as hd

from helpers import here, on_a_terminal, status

pytestmark = pytest.mark.quick


@dataclasses.dataclass
class Fit:
    loss: float
    curve: object


def train(L, host):
    if L == 13:
        raise ValueError(f"{L} is unlucky")
    return {
        "fit": Fit(math.nan if L == 0 else abs(L - 7.2), numpy.arange(500, dtype="f4") + L),
        "field": numpy.full((500, 500), L + 0.5),
        "code": L % 2,
        "tags": ["a", "b"][: L % 3],
        "steps": [L, 0.5],
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("queries") / "run"
    with hd.Dispatcher(path, hd.Local(cores=1)) as d:
        d.parameter_sweep(train, [{"L": L, "host": f"00{L % 2}"} for L in range(20)])
    return path


def column(run, name, **query):
    return [row[name] for row in hd.Run(run).results(columns=name, **query)]


def test_an_array_that_is_not_asked_for_is_not_read(run):
    column(run, "fit.curve", limit=1)  # For the imports.
    before = psutil.Process().io_counters().read_chars
    rows = hd.Run(run).results(columns=["L", "fit.loss", "fit.curve"], sort="fit.loss", limit=3)
    assert psutil.Process().io_counters().read_chars - before < 1_000_000
    assert [(row["L"], row["fit.curve"][1]) for row in rows] == [(7, 8), (8, 9), (6, 7)]
    for blob in (run / "blobs").iterdir():  # A large file would be mapped, and not counted.
        assert blob.stat().st_size < 2**24


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ({"where": "fit.loss<1"}, [7, 8]),
        ({"where": "L >= 17 and code = 1 or L==2"}, [2, 17, 19]),
        ({"where": ["L<4", "host=001"]}, [1, 3]),
        ({"where": {"status": "failed"}}, [13]),
        ({"where": "fit.loss=nan"}, [0]),
        ({"where": "field.3.4=2.5"}, [2]),
        ({"where": "error='ValueError: 13 is unlucky'"}, [13]),
        ({"sort": "-fit.loss", "where": "L<2 or L=13 or L=19"}, [19, 1, 0, 13]),
        ({"sort": "code,-L", "limit": 2}, [18, 16]),
        ({"task": ["L=3.0,host=001", {"L": 1}]}, [1, 3]),
        ({"status": ["failed", "waiting"]}, [13]),
        ({"task": []}, []),
        ({"status": []}, []),
        ({"where": "L=3,5, host=001"}, [3, 5]),
        ({"where": {"L": [4, 2]}}, [2, 4]),
        ({"task": "L!=1,2 and L<4"}, [0, 3]),
        ({"limit": 0}, []),
    ],
)
def test_rows_are_chosen_and_sorted(run, query, found):
    assert column(run, "L", **query) == found


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--columns fti", "Did you mean 'fit'"),
        ("--sort fit.los", "No row has a column 'fit.los'"),
        ("--where 1<L<5", "is not a condition"),
        ("--where L", "is not a condition"),
        ("--where field>1", "holds ndarray"),
        ("--where L<abc", "cannot be tested"),
        ("--sort field", "cannot be sorted by field"),
        ("--columns L,", "empty name"),
        ("--task l=3", "No task has a parameter 'l'"),
        ("--task 'L=1 or LL=2'", "No task has a parameter 'LL'"),
        ("--where 'L=1 or 2'", "is not a condition"),
        ("--where L!=one", "cannot be tested"),
        ("--where status=faild", "Did you mean 'failed'"),
        ("--task 3", "No task matches"),
    ],
)
def test_a_bad_query_is_refused(run, flags, said):
    assert said in here(f"results {run} {flags}", expect=2).stderr


def test_our_columns_come_on_request_and_never_in_place_of_the_users(run):
    assert [*hd.Run(run).results(limit=1)[0]][
        2:
    ] == "result status error seconds peak_memory".split()  # noqa: SIM905
    names = "host,code,task,task_host,job,started,attempts,cpu_seconds,dir,task_code"
    [row] = hd.Run(run).results(task="L=3", columns=names)
    assert (row["host"], row["code"], row["attempts"], row["dir"]) == ("001", 1, 1, None)
    assert (row["task_host"], row["job"]) == (os.uname().nodename, status(run)["jobs"][0]["id"])
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT.*\+00:00", row["started"])
    assert row["cpu_seconds"] > 0
    assert [row["task_code"]] == list(hd.Run(run).code())
    assert column(run, "L", task=row["task"][:6]) == [3]
    frame = hd.Run(run).to_dataframe(columns="+job,+fit.loss", status="done", limit=2)
    assert {"job", "fit.loss", "field", "seconds"} < {*frame}
    assert [*hd.Run(run).to_dataframe(columns="code,L", limit=0)] == ["code", "L"]


def test_parquet_keeps_arrays_lists_and_records(run):
    here(f"results {run} -o out.parquet --where L>11 --limit 3")
    table = pyarrow.parquet.read_table("out.parquet")
    types = {field.name: str(field.type).replace("element: ", "") for field in table.schema}
    assert [types[name] for name in ("fit", "field", "tags", "steps")] == [
        "struct<curve: list<float>, loss: double>",
        "list<list<double>>",
        "list<string>",
        "list<double>",
    ]
    first, failed, last = table.to_pylist()
    assert (first["field"][499][0], failed["field"], last["fit"]["curve"][2]) == (12.5, None, 16)


ODD = {
    "empty": ([numpy.array([]), numpy.arange(2)], [[], [0, 1]]),
    "mixed": ([numpy.arange(2), [0.5]], [[0, 1], [0.5]]),
    "long": ([numpy.array([2**60 + 1]), [0.5]], [[str(2**60 + 1)], ["0.5"]]),
    "dates": (
        [numpy.array(["2027-01-01"], "M8[ns]"), None],
        [["2027-01-01T00:00:00.000000000"], None],
    ),
    "masked": ([numpy.ma.masked, numpy.float32(0.5)], [None, 0.5]),
    "thirds": ([Fraction(10**400, 3), 1.0], [f"{10**400}/3", "1.0"]),
    "keys": ([{1: 2, "1": 3}, None], [{"'1'": 3, "1": 2}, None]),
    "series": (
        [pandas.Series([1.0, 2.0], [7, 7], name="y"), None],
        [{"index": [7, 7], "y": [1, 2]}, None],
    ),
}


def test_odd_values_are_exported_unchanged_and_a_rare_field_keeps_its_name():
    Pair = namedtuple("Pair", "array number")

    def odd(i, values):
        return {**values, "pair": Pair(numpy.zeros(20_000), i), **({"host": "mine"} if i else {})}

    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        for i in (0, 1):
            d.submit(odd, i, {name: given[i] for name, (given, _) in ODD.items()})
    here(f"results run -o out.parquet --columns {','.join(ODD)}")
    found = pyarrow.parquet.read_table("out.parquet").to_pydict()
    assert found == {name: expected for name, (_, expected) in ODD.items()}
    assert (column("run", "pair.1"), column("run", "host")) == ([0, 1], [None, "mine"])
    names = [*hd.Run("run").to_dataframe(columns="+host,+long")]
    assert names[-4:] == ["error", "seconds", "peak_memory", "task_host"]
    assert {"host", "long"} < {*names}


def test_the_status_of_some_tasks_has_the_runs_state(run):
    found = hd.Run(run).status(status="done")
    assert (found["state"], found["tasks"]["total"], found["failures"]) == ("failed", 19, [])


def test_many_rows_come_sorted():
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        d.map(lambda i: {"key": i * 7919 % 12_500}, range(12_500))
    rows = hd.Run("run").results(sort="key")
    assert [row["i"] * 7919 % 12_500 for row in rows] == [row["result"]["key"] for row in rows]
    assert column("run", "key", sort="key") == list(range(12_500))
    assert column("run", "key", sort="-key", limit=2) == [12_499, 12_498]


@pytest.mark.parametrize("verb", ["results", "status", "list", "results --columns +task,+started"])
def test_a_view_fits_the_window_and_has_no_colour_if_asked(run, verb):
    shutil.copytree(run, "run")  # A command for pasting is never wrapped, however long its path.
    plain = on_a_terminal(f"{verb} run", NO_COLOR="1")
    assert "\x1b" not in plain
    assert max(map(len, plain.splitlines())) <= 80
    assert "failed" in plain
    assert "\x1b[" in on_a_terminal(f"{verb} run")


def test_verbs_flags_and_names_complete(run):
    def completions(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        env = {**os.environ, **words, "_HPCDISPATCH_COMPLETE": "bash_complete"}
        return subprocess.check_output(["hpcdispatch"], env=env, text=True).split()

    assert completions("hpcdispatch f") == ["plain,forget"]
    assert completions("hpcdispatch submit run --wallt") == ["plain,--walltime"]
    assert completions(f"hpcdispatch cancel {run} --name t") == ["plain,train"]


def test_list_finds_runs_and_names_those_it_cannot_read(run):
    Path("old/monday").mkdir(parents=True)
    Path("old/monday/hpcdispatch-format").write_text("99")
    Path("today").symlink_to(run)
    listed = here("list")
    assert re.search(
        r"today +failed +19 of 20 +1 +\d+M +\d+[sm] ago\nold/monday +unread", listed.stdout
    )
    assert "format 99" in listed.stderr
    assert [each["run"] for each in hd.list_runs()] == ["today", "old/monday"]
