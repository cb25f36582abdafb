"""The command line on real runs."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import hpcdispatch as hd

from helpers import cli, cli_argv, job_ids, results, squares, status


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


@pytest.mark.quick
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
    replayed = json.loads(cli("status run --json").stdout)
    assert replayed == {**report, "size": replayed["size"]}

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
