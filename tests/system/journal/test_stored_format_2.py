"""A run directory of format 2 opens whole, and goes on."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hpcdispatch as hd

from helpers import TESTS, cli, here, status

pytestmark = pytest.mark.quick

STORED = TESTS / "stored_runs" / "format-2"
STORED_RESULTS = {
    "field": [{"mean": 0.5, "values": np.zeros(600_000)}],
    "echo": [{"returncode": 0, "stdout": "sample 007\n", "stderr": ""}],
    "total": [2],
    "square": [0, 2],
}
FINISHED = STORED_RESULTS | {
    "solve": [{"energy": energy} for energy in (-16.0, -32.0, -24.0)],
    "count_to": [["first", "first", "later", "later"]],
    "count_items": [[2, 4]],
}


def check_results(wanted):
    found = {name: [row["result"] for row in hd.Run("run").results(name)] for name in wanted}
    np.testing.assert_equal(found, wanted)


@pytest.fixture(autouse=True)
def stored_run(folder, monkeypatch):
    subprocess.run(["tar", "-xf", STORED / "run.tar.gz"], check=True)
    Path("run").chmod(0o700)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.mark.parametrize("caches", [[], ["summary.json", "snapshot"]])
def test_it_opens_whole(caches):
    for name in caches:
        Path("run", name).unlink(missing_ok=True)
    found, run = status(), hd.Run("run")
    assert (found["state"], found["damage"]) == ("paused", [])
    counts = {"total": 10, "done": 7, "failed": 1, "running": 0, "waiting": 2, "cancelled": 0}
    assert found["tasks"] == counts
    assert "campaign.py" in found["started"]["line"]
    check_results(STORED_RESULTS | {"solve": [{"energy": -16.0}, None, {"energy": -24.0}]})
    assert run.results("field", columns="mean,host") == [{"mean": 0.5, "host": "login"}]
    assert run.results(status="replaced", columns="T") == [{"T": 1.5}]
    assert run.results("count_to", columns="progress") == [{"progress": {"step": 2}}]
    assert run.checkpoint(name="count_to") == ["first", "first"]
    assert "Diverged: at L=16" in here("logs run --failed").stdout


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="stored code needs its own Python")
def test_it_resumes():
    cli("resume run")
    check_results(FINISHED)


def test_its_script_finds_the_same_tasks():
    argv = [sys.executable, "-B", STORED / "campaign.py", Path("run").absolute()]
    said = subprocess.run(argv, cwd="/", check=True, capture_output=True, text=True).stderr
    assert "5 finished tasks reused" in said
    check_results(FINISHED)
