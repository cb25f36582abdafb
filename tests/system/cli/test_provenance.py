"""What made each row, and what to ask for next time."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import hpcdispatch as hd

import work
from helpers import cli, here, output_of, status, wait_for


def test_each_row_names_the_code_that_ran_with_its_line_and_commit(monkeypatch):
    source = "import numpy, os, time\ndef f(i):\n    while i == 2 and not os.path.exists('gate'):\n"
    source += "        time.sleep(0.05)\n    return int(numpy.add(i, 100))\n"
    Path("model.py").write_text(source)
    git = "git -c user.name=a -c user.email=a@example.org"
    subprocess.run(f"git init -q; git add model.py; {git} commit -qm a", shell=True, check=True)
    monkeypatch.setenv("API_TOKEN", "hunter2hunter2")
    env = "--env A=hunter2hunter2"
    line = "submit run model.py:f --scheduler local --cores 1 --detach --grid"
    cli(f"{line} i=1,2 {env}")
    wait_for(lambda: [task["params"] for task in status()["running"]] == [{"i": "2"}])
    assert "code" not in hd.Run("run").results()[0]
    Path("model.py").write_text(source.replace("100", "200"))
    cli(f"{line} i=1:3 --on-code-change keep {env}")
    work.open_gate()
    rows = hd.Run("run").wait() and hd.Run("run").results()
    (old, before), (new, after) = hd.Run("run").code().items()
    assert [(row["result"], row["code"]) for row in rows] == [(101, old), (102, old), (203, new)]
    commit = output_of("git", "rev-parse", "HEAD").strip()
    submits = [*before["submits"], *after["submits"]]
    assert [(each["commit"], each["has_changes"]) for each in submits] == [
        (commit, False),
        (commit, True),
    ]
    hidden = "--env 'A=***'"
    assert submits[0]["line"] == status()["started"]["line"] == f"hpcdispatch {line} i=1,2 {hidden}"
    assert (before["tasks"], "numpy" in before["versions"]) == (2, True)
    report = here("report run -o -").stdout
    assert all(words in report for words in (old, new, commit[:12], "numpy", "i=1:3"))


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("curl -H 'Authorization: Bearer SECRET' x", "curl -H 'Authorization: ***' x"),
        ("--on-end 'curl https://hooks/SECRET' a", "--on-end '***' a"),
        ("--db.token SECRET PASSWORD='SEC &RET'", "--db.token '***' 'PASSWORD=***'"),
        ("""'f({"api_key": "SECRET"}, n=1)'""", """'f({"api_key": ***}, n=1)'"""),
        ("'run --password a basic cnn'", "'run --password *** basic cnn'"),
        ("https://SECRET@host ftp://u:SEC@RET@host", "'https://***@host' 'ftp://***@host'"),
    ],
)
@pytest.mark.quick
def test_the_stored_line_has_no_secret(typed, stored, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python3", "x.py", *shlex.split(typed)])
    here("script run --scheduler slurm -- true")
    assert status()["started"]["line"] == f"python x.py {stored}"


def test_advice_follows_what_finished_tasks_took(slurm):
    def use(mebibytes, fails=False):
        held = b"x" * (mebibytes * 2**20)
        spin = "import time\nwhile time.process_time() < 0.6: pass"
        subprocess.run([sys.executable, "-c", spin])
        assert not fails
        return len(held)

    with hd.Dispatcher("run", slurm.scheduler(cores=4, memory="3G", walltime="1h")) as d:
        roomy = d.options(cores=4, memory="2G")
        roomy.submit(use, 100), roomy.submit(use, 101), roomy.submit(use, 500, fails=True)
        d.options(name="fitting", memory="200M").submit(use, 100)
    found = status()
    advice = {(each["name"], each["option"]): each["value"] for each in found["advice"]}
    assert advice.pop(("use", "task_memory")) in ("192M", "256M")
    assert advice == {("use", "task_cores"): "1", (None, "walltime"): "10m"}
    for view in ("status run", "report run -o -"):
        assert "--task-cores 1" in here(view).stdout
    rows = hd.Run("run").results(columns="cpu_seconds,seconds")
    assert all(0.6 <= row["cpu_seconds"] <= row["seconds"] + 0.1 for row in rows)
    used = (4 * sum(row["seconds"] for row in rows[:3]) + rows[3]["seconds"]) / 3600
    assert abs(found["core_hours"]["used"] - used) < 1e-9 < found["core_hours"]["idle"]
    assert (found["names"]["use"]["failed"], found["names"]["fitting"]["done"]) == (1, 1)
