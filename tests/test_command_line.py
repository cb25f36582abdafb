"""The verbs' output, and bad input in Python and on the command line."""

import json
import os
import subprocess
import threading
from pathlib import Path

import pytest

import hpcdispatch as hd

from helpers import cli, cli_argv, job_ids, refusal, results, squares, status

SQUARE = "submit run WORK:square --scheduler slurm"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (f"{SQUARE} --grid i=1 --waltime 1h", "--walltime"),
        (f"{SQUARE} --grid i=1 --walltime 30", "30s, 30m or 30h"),
        (f"{SQUARE} --grid i=1 --walltime 1:30", "1m30s or 1h30m"),
        (f"{SQUARE} --grid i=1 --cores 0", "1 or more"),
        (f"{SQUARE} --grid i=1 --memory 64", "like 500M or 64G"),
        (f"{SQUARE} --grid i=1 --project x", "SLURM has no option 'project'"),
        (f"{SQUARE} --grid i=1 --env NAME", "NAME=value"),
        (f"{SQUARE} --grid i=1 --template missing.j2", "cannot be read"),
        (f"{SQUARE} --grid i=1 --head-interface ib9", "It has: lo (127.0.0.1)"),
        (f"{SQUARE} --grid i=1 --grid second=1", "Did you mean 'seconds'?"),
        (f"{SQUARE} --grid seconds=1", "missing a required argument: 'i'"),
        (f"{SQUARE} --grid i", "L=16,32"),
        (f"{SQUARE} --grid i=1 --grid i=2", "twice"),
        (f"{SQUARE} --grid i=3:1:1", "is empty"),
        (f"{SQUARE} --grid i=1:3:0", "other than 0"),
        (f"{SQUARE} --grid i=1:x:2", "not a range"),
        (f"{SQUARE} --grid i=0:1e15:1", "the limit is"),
        ("submit run missing.py:f", "no file missing.py"),
        ("submit run missing:f", "No module named 'missing'"),
        ("submit run WORK:sqare", "Did you mean 'square'?"),
        ("submit run WORK", "work.py:simulate"),
        ("submit run broken.py:f", "broken.py, line 2): ZeroDivisionError"),
        ("submit . WORK:square --grid i=1", "not a run directory"),
        ("submit broken.py WORK:square --grid i=1", "is a file"),
        ("script run WORK:square --grid i=1 --scheduler local", "--scheduler slurm"),
        *((f"{verb} .", "not a run directory") for verb in ("status", "results", "logs")),
        *((f"{verb} run", "does not exist") for verb in ("resume", "cancel")),
    ],
)
def test_bad_input_is_named_and_nothing_is_made(line, complaint):
    Path("broken.py").write_text("\n1 / 0")
    assert complaint in refusal(line)


def test_bad_input_in_python_submits_nothing():
    with pytest.raises(TypeError, match="Did you mean 'walltime'"):
        hd.SLURM(waltime="1h")
    with pytest.raises(TypeError, match="Did you mean 'max_retries'"):
        hd.Dispatcher("run", hd.Local(), max_retry=1)
    with pytest.raises(ValueError, match="ambiguous"):
        hd.SLURM(walltime=30)
    with hd.Dispatcher("run", hd.Local()) as d:
        with pytest.raises(hd.DispatchError, match="the argument 'b' cannot be pickled"):
            d.map(lambda a, b: a, range(9), [1, 2, threading.Lock()])
        with pytest.raises(hd.DispatchError, match=r"not submit\(f\(x\)\)"):
            d.submit(3)
        with pytest.raises(hd.DispatchError, match="takes no keyword 'y'"):
            d.parameter_sweep(lambda x: x, {"y": [1]})
        with pytest.raises(hd.DispatchError, match="one task"):
            d.options(key="k").map(abs, [1, 2])
    assert (status()["tasks"]["total"], job_ids()) == (0, [])


@pytest.mark.parametrize(("scheduler", "command"), [("slurm", "sbatch"), ("pbs", "qsub")])
def test_a_missing_batch_system_is_named_but_a_preview_needs_none(monkeypatch, scheduler, command):
    monkeypatch.setenv("PATH", "")
    line = f"submit run WORK:square --grid i=0:9 --scheduler {scheduler} --account ab12"
    assert f"{command} is not on PATH" in cli(line, expect=2).stderr
    preview = cli(f"{line} --dry-run")
    assert preview.stdout.startswith("#!/bin/bash\n#")
    assert "ab12" in preview.stdout
    assert "10 tasks" in preview.stderr
    assert not Path("run").exists()


def test_a_refusal_is_shown_word_for_word_and_not_repeated(batch):
    said = cli(f"submit run WORK:square --grid i=0:9 {batch.flags(queue='nope')}", expect=1).stderr
    words = {
        "slurm": "sbatch: error: invalid partition specified: nope",
        "pbs": "qsub: Unknown queue",
    }
    assert said.count(words[batch.kind]) == 1
    assert len(list(Path("run/jobs").iterdir())) == 1
    assert status()["state"] == "stopped"
    if batch.kind == "slurm":
        cli("resume run --partition main --max-jobs 1")


def test_a_run_folder_may_have_any_printable_name(batch):
    name = 'it\'s a "run" $HOME 100%j é'
    with hd.Dispatcher(name, batch.scheduler(max_jobs=1)) as d:
        assert list(d.map(pow, range(3), [2] * 3)) == squares(3)
    with pytest.raises(hd.DispatchError, match="control character"):
        hd.Dispatcher("two\nlines", batch.scheduler())


def test_grid_values_status_and_results():
    Path("echo.py").write_text("def f(**kw): return {'seen': list(kw.values()), 'n': kw['n']}")
    grid = "--grid n=1,3:4 --grid T=0.1:0.3:0.1 --grid status=007 --grid e=1e-3 --grid on=False"
    assert cli(f"submit run echo:f {grid} --scheduler local --name echoes").stdout == ""
    assert results()[2]["seen"] == [1, 0.3, "007", 0.001, False]

    row = json.loads(cli("results run --format jsonl --name echoes").stdout.splitlines()[-1])
    assert row.pop("seconds") >= 0
    del row["peak_memory"]
    assert row == {
        "n": 4,
        "T": 0.3,
        "param_status": "007",
        "e": 0.001,
        "on": False,
        "status": "done",
        "error": None,
        "result": {"seen": [4, 0.3, "007", 0.001, False], "n": 4},
    }
    header, _, first, *_ = cli("results run").stdout.splitlines()
    assert header.split()[:8] == ["n", "T", "param_status", "e", "on", "seen", "result_n", "status"]
    assert first.split()[:3] == ["1", "0.1", "007"]

    report = json.loads(cli("status run --json").stdout)
    assert report["tasks"] == {
        "total": 9,
        "done": 9,
        "failed": 0,
        "running": 0,
        "waiting": 0,
        "cancelled": 0,
    }
    assert (report["state"], report["manager"]) == ("done", None)
    assert "9 done (of 9)" in cli("status run").stdout
    assert f"== job {job_ids()[0]}" in cli(f"logs run --job {job_ids()[0]}").stdout
    assert "Did you mean 'echoes'?" in cli("status run --name echos", expect=2).stderr

    Path("run/summary.json").unlink()
    assert json.loads(cli("status run --json").stdout) == report

    unread, unheard = os.pipe()
    os.close(unread)
    closed = subprocess.run(cli_argv("results run"), stdout=unheard, stderr=subprocess.PIPE)
    os.close(unheard)
    assert closed.stderr == b""


def test_results_are_data_only_and_of_any_size():
    Path("chatty.py").write_text(
        "import dataclasses\nprint('hello')\n"
        "@dataclasses.dataclass\nclass Big: n: int\ndef f(): return Big(10**5000)"
    )
    cli("submit run chatty.py:f --scheduler local")
    Path("chatty.py").unlink()
    assert cli("results run --format jsonl").stdout.startswith('{"result": {"n": 1' + "0" * 5000)
    assert "Big(n=100" in cli("results run").stdout
