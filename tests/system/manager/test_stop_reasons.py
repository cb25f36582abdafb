"""Someone who comes later learns why a run has stopped."""

import shlex
import subprocess
from pathlib import Path

import pytest

from helpers import cli_argv, results


def test_a_detached_run_whose_disk_another_user_fills(isolated):
    Path("task.py").write_text(
        "import os, time\n"
        "def f(i):\n"
        "    open('started', 'w')\n"
        "    while not os.path.exists('full'): time.sleep(0.05)\n"
        "    return i"
    )
    program = shlex.join(cli_argv(""))
    steps = f"""
        mkdir small && mount -t tmpfs -o size=3m tmpfs small || exit
        {program} submit small/run task.py:f --grid i=0:999 --scheduler local --detach
        until [ -e started ]; do sleep 0.1; done
        head -c 4M /dev/zero >small/other; touch full
        until {program} status small/run >said; grep -q stopped said; do sleep 0.5; done
        rm small/other
        {program} resume small/run && cp -a small/run run
    """
    done = subprocess.run(
        ["unshare", "--mount", "bash", "-c", steps], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "No space left on device" in Path("said").read_text()
    assert results() == list(range(1000))


@pytest.mark.parametrize("limit", ["-n 12", "-n 20", "-v 150000", "-f 1"])
def test_a_low_ulimit_is_named(limit):
    line = "submit run WORK:square --grid i=0:99 --scheduler local --max-failed-jobs 0"
    if limit.startswith("-v"):  # Python may get stuck when it has no memory, until it is replaced.
        line += " --takeover-after 6s"
    argv = ["bash", "-c", f"ulimit {limit}; {shlex.join(cli_argv(line))}"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"`ulimit {limit.split()[0]}`" in done.stderr
