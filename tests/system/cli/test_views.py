"""Results in each format, status, logs and the report."""

import csv
import html
import json
import re
from pathlib import Path

import pandas
import pytest

import hpcdispatch as hd

import work
from headless import chromium
from helpers import cli, finished, here, needs, refusal, start_cli, status

SCRIPT = "<script>document.title='hacked'</script>"
NASTY = ["=1+1", SCRIPT, "\x1b[2J", "-5", 'a,\n"b"']


def measure(i, text):
    print("working on", i)
    if i >= 5:
        raise (KeyError if i == 7 else ValueError)(f"sample {i} is bad: {text!r}")
    return {"i": i / 2, "id": 2**60 + i, "@text": text, "curve": [i, 1.5]}


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("finished") / "run"
    with hd.Dispatcher(run, hd.Local(cores=1, walltime="2h")) as d:
        d.parameter_sweep(measure, [{"i": i, "text": NASTY[i % 5]} for i in range(8)])
    return run


@pytest.mark.quick
def test_csv_keeps_text_text_and_loses_no_column(finished_run):
    here(f"results {finished_run} -o out.csv")
    with Path("out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["text"] for row in rows[:5]] == ["'=1+1", *NASTY[1:]]
    assert [*rows[3].values()][:7] == ["3", "-5", "1.5", str(2**60 + 3), "-5", "[3, 1.5]", "done"]
    assert [*rows[0]][:6] == ["i", "text", "result_i", "id", "'@text", "curve"]
    assert here(f"results {finished_run} --format csv").stdout_bytes == Path("out.csv").read_bytes()


def test_parquet_and_data_frames_keep_types_and_long_ids(finished_run):
    here(f"results {finished_run} -o out.parquet")
    stored = pandas.read_parquet("out.parquet", dtype_backend="pyarrow")
    for frame in (stored, hd.Run(finished_run).to_dataframe()):
        assert list(frame["id"][:2]) == [2**60, 2**60 + 1]
        assert list(frame["text"][:5]) == NASTY
        assert list(frame["i"]) == list(range(8))


def test_a_bad_output_name_is_refused(finished_run):
    assert "shows no format" in refusal(f"results {finished_run} -o out.xlsx")
    assert "cannot be written" in refusal(f"results {finished_run} -o missing/out.csv")


@pytest.mark.quick
def test_status_groups_failures_and_says_what_to_type(finished_run):
    groups = status(finished_run)["failures"]
    assert [(g["count"], g["error"].split(":")[0]) for g in groups] == [
        (2, "ValueError"),
        (1, "KeyError"),
    ]
    shown = here(f"status {finished_run}").stdout
    assert f"2 failures of measure, such as task {groups[0]['task'][:10]}" in shown
    assert f"Next: hpcdispatch logs {finished_run} --failed" in shown


@pytest.mark.quick
def test_logs_show_what_one_task_printed(finished_run):
    failed = here(f"logs {finished_run} --task {status(finished_run)['failures'][1]['task'][:10]}")
    assert re.findall(r"working on \d", failed.stdout) == ["working on 7"]
    assert "KeyError" in failed.stdout
    assert here(f"logs {finished_run} --task i=3").stdout.endswith("\nworking on 3\n")


@pytest.mark.quick
def test_logs_show_one_task_for_each_error_unless_asked_for_all(finished_run):
    shown = here(f"logs {finished_run} --failed").stdout
    assert re.findall(r"working on \d|1 more task", shown) == [
        "working on 5",
        "1 more task",
        "working on 7",
    ]
    assert here(f"logs {finished_run} --failed --all").stdout.count("working on") == 3


def test_no_task_can_steer_the_terminal():
    def set_title(text):
        raise ValueError(text)

    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        d.submit(set_title, "\x1b]0;title\x07")
        d.submit(abs, -1)
    for verb in ("status", "results", "logs --failed"):
        shown = here(f"{verb} run").stdout
        assert "\x1b" not in shown
        assert "\\x1b]0;title" in shown
    assert [row["task_name"] for row in hd.Run("run").results()] == ["set_title", "abs"]


def report_in_browser(run, script):
    """The page after our script has run in it, which takes lifting its ban on scripts."""
    needs("chromium")
    here(f"report {run} -o report.html")
    page = re.sub("<meta http-equiv.*", "", Path("report.html").read_text())
    Path("probed.html").write_text(f"{page}<script>{script}</script>")
    return chromium("--dump-dom", Path("probed.html").absolute().as_uri())


def test_the_report_draws_in_a_browser(finished_run):
    measure_chart = """const b = document.querySelector("svg path.done").getBoundingClientRect();
    document.body.append(`drawn ${b.width > 0 && b.height > 0}`)"""
    seen = report_in_browser(finished_run, measure_chart)
    assert not re.search(r"(src|href)=|url\(", Path("report.html").read_text())
    for words in (
        "drawn true",
        "5 of 8",
        "Walltime: 2h",
        "core-hours used",
        "2 failures of measure",
    ):
        assert words in seen


def test_markup_in_a_tasks_name_or_error_stays_text_in_the_report():
    def fail():
        raise ValueError(SCRIPT)

    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        d.options(name=SCRIPT).submit(fail)
    seen = report_in_browser("run", "document.body.append(`scripts: ${document.scripts.length}`)")
    assert "scripts: 1" in seen, "only our own may be there"
    assert f"1 failure of {html.escape(SCRIPT, quote=False)}" in seen
    assert f"ValueError: {html.escape(SCRIPT, quote=False)}" in seen


def test_watching_and_following_go_on_until_the_run_ends():
    line = "echo start {i}; [ {i} = 1 ] || until [ -e gate ]; do sleep 0.1; done; echo end {i}"
    cli(f"submit run --scheduler local --cores 1 --grid i=1,2 --shell '{line}' --detach")
    watcher, follower = start_cli("status run --watch --json"), start_cli("logs run --follow")
    assert any(line == "start 2\n" for line in follower.stdout)
    assert any(json.loads(line)["rate"] for line in watcher.stdout)
    assert re.search(r"Rate: .* tasks an? \w+\n", here("status run").stdout)
    work.open_gate()
    assert "end 2" in follower.stdout.read()
    assert json.loads(watcher.stdout.readlines()[-1])["state"] == "done"
    finished(follower), finished(watcher)
