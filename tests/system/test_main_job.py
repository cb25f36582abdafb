"""Sweeps that outlive their jobs' walltime on real Slurm, with no option tuned."""

import json

import pytest

import hpcdispatch as hd

import work
from helpers import cli, job_ids, processes, squares


def check_clean_end(slurm, tasks, more_jobs_than):
    assert sorted(work.noted("start")) == list(range(tasks))
    assert len(job_ids()) > more_jobs_than
    assert slurm.queued() == []
    ends = slurm.command("squeue", "-h", "-tall", "-o%T", f"-j{','.join(job_ids())}").split()
    assert "COMPLETED" in ends
    assert "TIMEOUT" not in ends


@pytest.mark.quick
def test_from_the_command_line(own_slurm):
    cli(
        "submit run WORK:simulate --grid i=0:299:1 "
        "--scheduler slurm --cores 1 --walltime 1m --max-jobs 2"
    )
    check_clean_end(own_slurm, 300, more_jobs_than=2)
    assert processes() == []
    rows = [json.loads(line) for line in cli("results run --format jsonl").stdout.splitlines()]
    assert [(row["i"], row["result"]) for row in rows] == list(enumerate(squares(300)))


def test_through_a_dispatcher_with_four_jobs_at_a_time(own_slurm):
    grid = {"i": hd.steps(0, 239), "seconds": 1}
    with hd.Dispatcher("run", hd.SLURM(walltime="1m", max_jobs=4)) as d:
        assert list(d.parameter_sweep(work.square, grid)) == squares(240)
    check_clean_end(own_slurm, 240, more_jobs_than=4)
