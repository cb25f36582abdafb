"""A run directory of format 1 opens whole, and goes on."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hpcdispatch as hd

from helpers import TESTS, cli, here, results, status

pytestmark = pytest.mark.quick

STORED = TESTS / "stored_runs" / "format-1"
FINISHED = [
    *({"energy": energy, "cores": 1} for energy in (-16.0, -24.0, -32.0)),
    np.zeros(600_000),
    {"returncode": 0, "stdout": "sample 007\n", "stderr": ""},
    {"returncode": 0, "stdout": "as it is\n", "stderr": ""},
    ["first", "first", "later", "later"],
    9,
    9,
    [600_000, 4],
    [3],
]


@pytest.fixture(autouse=True)
def stored_run(folder, monkeypatch):
    subprocess.run(["tar", "-xf", STORED / "run.tar.gz"], check=True)
    Path("run").chmod(0o700)
    monkeypatch.setenv("TAKEN_UP", "later")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def test_it_opens_whole():
    found = status()
    released = "state reason tasks rate time_left failures jobs manager damage"
    assert " ".join(found).startswith(released)
    assert (found["state"], found["damage"]) == ("stopped", [])
    counts = {"total": 11, "done": 5, "failed": 2, "running": 0, "waiting": 4, "cancelled": 0}
    assert found["tasks"] == counts
    assert {*found["jobs"][0]} == {"id", "state", "reason", "seconds"}
    assert {*found["failures"][0]} == {"name", "count", "error", "task"}
    Path("run/summary.json").unlink()
    assert status()["tasks"] == counts

    row = hd.Run("run").results()[2]
    assert " ".join(row) == "T L task_name result status error seconds peak_memory"
    assert (row["T"], row["status"], row["error"]) == (2.0, "failed", "Diverged: at L=16")
    np.testing.assert_equal(results(), [*FINISHED[:2], None, *FINISHED[3:6], *[None] * 5])
    assert "in solve" in here("logs run --failed").stdout
    assert "half way" in here("logs run").stdout
    here("report run -o report.html")
    assert "Diverged: at L=16" in Path("report.html").read_text()


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="stored code needs its own Python")
def test_it_resumes():
    run = hd.Run("run")
    run.clean()
    assert "It has returned {'energy': -16.0" in cli("debug run --task T=1.0,L=16").stderr
    assert run.results(columns="T,attempts", sort="energy", limit=1) == [{"T": 1.5, "attempts": 1}]
    cli("resume run")
    np.testing.assert_equal(results(), FINISHED)
    cli("resume run --task T=1.0,L=16 --force")
    assert run.forget(status="replaced") == 2, "it has a dependant"
    np.testing.assert_equal(results(), [*FINISHED[1:-1], FINISHED[0], FINISHED[-1]])


def test_its_script_finds_the_same_tasks():
    argv = [sys.executable, "-B", STORED / "campaign.py", Path("run").absolute()]
    subprocess.run(argv, cwd="/", check=True)
    np.testing.assert_equal(results(), FINISHED)
