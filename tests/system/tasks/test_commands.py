"""Commands as the tasks of a run."""

import subprocess
import sys
from pathlib import Path

import pytest

import hpcdispatch as hd

from helpers import (
    cli,
    cli_argv,
    finished,
    here,
    job_ids,
    results,
    start_cli,
    status,
    wait_for,
    warn_jobs,
)


def test_ten_thousand_commands_make_few_files_and_keep_their_output():
    lines = "".join(f"echo {i}\r\n" for i in range(10_000)) + "\n# a note\nfalse | true\n"
    argv = cli_argv("submit run --scheduler local --commands -")
    assert subprocess.run(argv, input=lines.encode(), capture_output=True).returncode == 1
    assert [result.stdout for result in results()[:-1]] == [f"{i}\n" for i in range(10_000)]
    assert status()["tasks"]["failed"] == 1
    assert sum(path.is_file() for path in Path("run").rglob("*")) < 30
    assert here("logs run --task 'command=echo 9999'").stdout.endswith("\n9999\n")


@pytest.mark.quick
def test_python_and_the_command_line_make_the_same_tasks():
    Path("cells.csv").write_text('x\n007\n"a, b"\n')
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        sweep = d.parameter_sweep(hd.Command(["echo", "{x}"]), {"x": ["007", "a, b"], "y": 1})
        assert [result.stdout for result in sweep] == ["007\n", "a, b\n"]
        hog = [sys.executable, "-c", "import time; b = b'x' * 2**28; time.sleep(0.2)"]
        assert d.submit(hd.Command("echo $PWD")).result().stdout == f"{Path.cwd()}\n"
        assert d.submit(hd.Command(hog)).result().returncode == 0
        assert d.submit(hd.Command("echo no >&2; exit 4")).exception().returncode == 4
    assert hd.Run("run").results()[3]["peak_memory"] > 2**28
    rerun = "submit run --scheduler local"
    assert "2 finished" in here(f"{rerun} --params cells.csv --grid y=1 -- echo {{x}}").stderr
    assert "1 finished" in here(f"{rerun} --shell 'echo $PWD'").stderr


COUNTER = """#!/bin/bash
trap 'echo "warned $HPCDISPATCH_JOB_ID" >> log; exit 0' USR2
for earlier in $(cat jobs); do
    squeue -h -j $earlier 2>/dev/null | grep . && echo overlap >> log
done
echo $HPCDISPATCH_JOB_ID >> jobs
count=$(cat count)
while (( count < $1 )); do
    count=$((count + 1))
    echo $count | tee count
    while (( count % 2 == 0 && count < $1 )); do sleep 0.1; done
done
"""


def write_counter():
    """It counts, and after each second number waits for its warning."""
    Path("counter").write_text(COUNTER)
    Path("counter").chmod(0o755)
    Path("count").write_text("0")
    Path("jobs").touch()


def warn_at(count, slurm):
    wait_for(lambda: Path("count").read_text() == f"{count}\n")
    slurm.command("scancel", "--batch", "--signal=USR1", Path("jobs").read_text().split()[-1])


def test_a_resumable_command_is_warned_once_and_goes_on_when_its_job_has_gone(own_slurm):
    write_counter()
    with hd.Dispatcher("run", own_slurm.scheduler(max_jobs=2)) as d:
        command = hd.Command(
            "trap 'echo >> tidied' EXIT; ./counter 5 | cat && echo whole", stdout="counted"
        )
        future = d.options(resumable=True, signal="USR2").submit(command)
        warn_at(2, own_slurm)
        warn_at(4, own_slurm)
        assert future.result().returncode == 0
    first, second, _ = job_ids()
    assert Path("log").read_text() == f"warned {first}\nwarned {second}\n"
    assert Path("counted").read_text().split() == ["1", "2", "3", "4", "5", "whole"]
    assert Path("tidied").read_text() == "\n" * 3


def test_continuations_are_bounded_at_the_walltime():
    write_counter()
    flags = "--scheduler local --walltime 50s --warn-before 10s --resumable --signal USR2"
    said = cli(f"submit run {flags} --max-continuations 0 -- ./counter 100", expect=1).stderr
    assert "max_continuations=0" in said
    assert Path("log").read_text().count("warned") == 1


def test_until_runs_a_command_again_until_its_test_passes():
    line = "--shell 'echo x >> {n}' --until '[ $(wc -l < {n}) = {n} ]' --max-continuations 3"
    cli(f"submit run --scheduler local --grid n=3,9 {line}", expect=1)
    reached, beyond = hd.Run("run").results()
    assert (reached["status"], Path("3").read_text()) == ("done", "x\n" * 3)
    assert "does not pass" in beyond["error"]
    assert Path("9").read_text() == "x\n" * 4


def test_a_command_that_exits_well_on_a_cancel_is_not_done(batch):
    # The longer that a command has run, the longer its slot waits for a signal of its own.
    line = "[ -e ready ] && echo whole && exit; sleep 30"
    line += "; trap 'exit 0' TERM; touch ready; sleep 1000 & wait"
    with hd.Dispatcher("run", batch.scheduler(max_jobs=1)) as d:
        future = d.submit(hd.Command(line))
        wait_for(lambda: Path("ready").exists())
        batch.cancel(*job_ids())
        assert future.result().stdout == "whole\n"


def test_a_command_that_is_killed_while_it_saves_is_told_of():
    flags = "--scheduler local --walltime 1h --warn-before 20s --resumable --max-continuations 0"
    client = start_cli(f"submit run {flags} --shell \"trap '' TERM; touch ready; sleep 1000\"")
    wait_for(Path("ready").exists)
    warn_jobs()
    finished(client, expect=1)
    assert "killed 1 task before they had saved: raise warn_before" in status()["jobs"][0]["reason"]
    assert "raise warn_before" in here("logs run").stdout
