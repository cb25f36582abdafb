"""Bad input is refused before anything is made."""

import threading
from pathlib import Path

import pytest

import hpcdispatch as hd

from helpers import cli, job_ids, refusal, status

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
