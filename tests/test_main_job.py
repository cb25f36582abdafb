"""Sweeps that outlive their jobs' walltime on real Slurm, with no option tuned."""

import json

import hpcdispatch as hd

import work
from helpers import cli, job_ids, processes, results, squares, status


def check_clean_end(slurm, tasks, more_jobs_than):
    assert sorted(work.noted("start")) == list(range(tasks))
    assert len(job_ids()) > more_jobs_than
    assert slurm.queued() == []
    ends = slurm.command("squeue", "-h", "-tall", "-o%T", f"-j{','.join(job_ids())}").split()
    assert "COMPLETED" in ends
    assert "TIMEOUT" not in ends


def test_from_the_command_line(own_slurm):
    cli(
        "submit run WORK:simulate --grid i=0:299:1 "
        "--scheduler slurm --cores 1 --walltime 1m --max-jobs 2"
    )
    check_clean_end(own_slurm, 300, more_jobs_than=2)
    assert processes() == []
    rows = [json.loads(line) for line in cli("results run --format jsonl").stdout.splitlines()]
    assert [(row["i"], row["result"]) for row in rows] == list(enumerate(squares(300)))


def test_through_a_dispatcher(own_slurm):
    with hd.Dispatcher("run", hd.SLURM(cores=1, walltime="1m", max_jobs=2)) as d:
        assert list(d.parameter_sweep(work.simulate, {"i": hd.steps(0, 299, 1)})) == squares(300)
    check_clean_end(own_slurm, 300, more_jobs_than=2)


def test_four_jobs_at_a_time_leave_before_they_are_killed(own_slurm):
    with hd.Dispatcher("run", hd.SLURM(walltime="1m", max_jobs=4)) as d:
        assert list(d.map(work.square, range(240), [1] * 240)) == squares(240)
    check_clean_end(own_slurm, 240, more_jobs_than=4)


def test_a_failing_setup_stops_the_run_within_six_jobs(own_slurm):
    line = "submit run WORK:square --grid i=0:9 --scheduler slurm --max-jobs 2 --setup '{}'"
    said = cli(line.format("module load nothing/1.0"), expect=1).stderr
    assert "module: command not found" in said.partition("The run stopped")[2]
    assert len(job_ids()) <= 6
    assert (status()["state"], own_slurm.queued()) == ("stopped", [])
    cli(line.format("true"))
    assert results() == squares(10)
