"""Stopping a name whose tasks fail. The simulation has the finer points."""

from pathlib import Path

import pytest

import hpcdispatch as hd

import work
from helpers import cli, here, refusal, results, status, wait_for

TYPO = "submit run task.py:f --grid i=0:4999 --scheduler local --cores 2"


@pytest.mark.quick
def test_a_typo_costs_a_few_dozen_tasks_and_the_same_line_goes_on_once_it_is_fixed():
    Path("task.py").write_text("def f(i): return i + ofset")
    said = cli(TYPO, expect=1).stderr
    assert "f was stopped, since" in said
    assert "name 'ofset' is not defined" in said
    tasks = status()["tasks"]
    assert 24 <= tasks["failed"] < 72
    assert (status()["state"], tasks["waiting"]) == ("stopped", 5000 - tasks["failed"])
    assert "ofset" in status()["stopped_names"]["f"]
    Path("task.py").write_text("def f(i): return i + 1")
    cli(TYPO)
    assert (results(), status()["stopped_names"]) == (list(range(1, 5001)), {})


def test_a_sweep_with_a_corner_that_fails_goes_on():
    Path("task.py").write_text("def f(i): return 1 / (i // 200)")
    cli(TYPO, expect=1)
    assert (status()["tasks"]["failed"], status()["tasks"]["done"]) == (200, 4800)


def test_other_names_finish_before_the_run_stops():
    with hd.Dispatcher("run", hd.Local(cores=2)) as d:
        broken = [d.submit(work.fail_on, i, range(500)) for i in range(500)]
        assert list(d.map(abs, range(100))) == list(range(100))
        with pytest.raises(hd.TooManyFailuresError, match="fail_on was stopped"):
            broken[250].result()


def test_new_code_under_a_stopped_name_runs_in_the_same_dispatcher():
    with hd.Dispatcher("run", hd.Local(cores=2)) as d:
        d.submit(work.gated, 0)
        named = d.options(name="f")
        named.map(lambda i: 1 / 0, range(200))
        wait_for(lambda: status()["stopped_names"])
        assert named.submit(lambda: 42).result(timeout=120) == 42
        work.open_gate()


@pytest.mark.parametrize(("limit", "is_stopped"), [("never", False), ("3", True), ("2%", True)])
def test_max_failures_takes_the_place_of_that_rule(limit, is_stopped):
    Path("task.py").write_text("import time\ndef f(i): time.sleep(0.02); raise ValueError(i)")
    cli(f"submit run task.py:f --grid i=0:199 --scheduler local --max-failures {limit}", expect=1)
    assert (status()["tasks"]["waiting"] > 0) == is_stopped
    assert (f"max_failures is {limit}" in here("status run").stdout) == is_stopped


@pytest.mark.parametrize("limit", ["-1", "120%", "some", "1.5"])
def test_a_limit_that_is_none_of_those_is_refused(limit):
    said = refusal(f"submit run WORK:square --grid i=1 --scheduler local --max-failures={limit}")
    assert "a count like 20, a percentage like 5%, or never" in said
