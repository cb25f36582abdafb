"""Refusals that pass, limits on jobs, and ends whose cause the scheduler hardly tells."""

import os
import signal
from pathlib import Path

import pytest

import hpcdispatch as hd

import pbs_standin
import work
from helpers import (
    calls,
    cli,
    copy_work,
    job_ids,
    manager_pid,
    processes,
    results,
    shadow,
    start_cli,
    status,
    wait_for,
    warn_jobs,
)

#: As MaxSubmitJobsPerUser=2 does, which takes accounting.
TWO_JOBS = """exec 9>lock; flock 9
(( $(squeue --noheader | wc -l) < 2 )) && { real "$@"; exit; }
echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1"""
UNTIL_WARNED = """
import os, time, hpcdispatch as hd, work
def f(i):
    work.note("start", i)
    while not (hd.current_task().stopping or os.path.exists("enough")):
        time.sleep(0.05)
    return i
"""


def test_a_drained_partition_is_waited_out_and_shown(own_slurm):
    def set_partition(state):
        own_slurm.command("scontrol", "update", "PartitionName=short", f"State={state}")

    scheduler = own_slurm.scheduler(partition="short", walltime="1m", max_jobs=1)
    with hd.Dispatcher("run", scheduler) as d:
        values = d.map(work.use_up_job, range(2))
        wait_for(lambda: work.noted("start"))
        try:
            set_partition("DRAIN")
            warn_jobs()
            wait_for(lambda: "(inactive or drain)" in (status()["reason"] or ""))
            assert status()["state"] == "running"
        finally:
            set_partition("UP")
        assert len(set(values)) == 2
    assert status()["reason"] is None


def test_a_pbs_server_that_shuts_down_is_waited_out(standin):
    with hd.Dispatcher("run", hd.PBS(max_jobs=1, poll_interval=2)) as d:
        values = d.map(work.use_up_job, range(2))
        wait_for(lambda: work.noted("start"))
        pbs_standin.configure(standin, shutting_down=True)
        warn_jobs()
        wait_for(lambda: "Server shutting down" in (status()["reason"] or ""))
        assert status()["state"] == "running"
        pbs_standin.configure(standin)
        assert len(set(values)) == 2


def test_under_a_limit_a_manager_in_a_job_outlives_jobs_that_all_end_together(own_slurm):
    shadow("sbatch", TWO_JOBS)
    copy_work()
    Path("task.py").write_text(UNTIL_WARNED)
    flags = own_slurm.flags(manager="job", setup="until [ -e gate ]; do sleep 0.1; done")
    client = start_cli(f"submit run task.py:f --grid i=0:3 {flags}")
    wait_for(lambda: len(job_ids("running")) == 2)
    client.kill()
    client.communicate()
    work.open_gate()
    wait_for(lambda: len(work.noted("start")) == 2 or (work.noted("start") and job_ids("ended")))
    warn_jobs()
    wait_for(lambda: len(job_ids("ended")) >= 2)
    Path("enough").touch()
    wait_for(lambda: status()["state"] != "running" and not own_slurm.queued())
    assert (status()["state"], results()) == ("done", [0, 1, 2, 3])


def test_where_no_successor_can_ever_be_queued_the_stop_says_why_and_what_to_do(standin):
    pbs_standin.configure(standin, max_queued=1)
    flags = "--scheduler pbs --poll-interval 2s --manager job --max-jobs 1"
    cli(f"submit run WORK:use_up_job --grid i=0:1 --detach {flags}")
    wait_for(lambda: work.noted("start") and status()["reason"], timeout=90)
    warn_jobs()
    wait_for(lambda: status()["state"] == "stopped" and not processes())
    assert "would exceed" in status()["reason"]
    assert "--manager here" in status()["reason"]


def test_a_submission_that_died_with_its_manager_does_not_pass_for_a_job(own_slurm):
    shadow("sbatch", "sleep 1000")
    client = start_cli(f"submit run WORK:square --grid i=1 {own_slurm.flags()}")
    wait_for(lambda: calls("sbatch"))
    client.kill()
    client.communicate()
    os.kill(manager_pid(), signal.SIGKILL)
    wait_for(lambda: not processes())
    assert status()["state"] == "stopped"


def test_what_sbatch_warns_of_is_shown_once(own_slurm):
    shadow("sbatch", 'echo "sbatch: warning: $((100 - call)) hours are left" >&2; real "$@"')
    said = cli(f"submit run WORK:square --grid i=0:2 {own_slurm.flags(max_jobs=3)}").stderr
    assert (said.count("hours are left"), len(job_ids())) == (1, 3)


@pytest.mark.parametrize(
    ("flags", "causes"),
    [
        ("--queue route", ["never started", "routing queue"]),
        ("--walltime 4s --setup 'sleep 1000'", ["reached its walltime, during `setup`"]),
    ],
    ids=["no route", "slow setup"],
)
def test_a_pbs_job_that_never_has_a_runner_ends_with_its_cause(standin, flags, causes):
    flags += " --scheduler pbs --poll-interval 2s --max-failed-jobs 0"
    said = cli(f"submit run WORK:square --grid i=1 {flags}", expect=1).stderr
    assert all(cause in said for cause in causes), said
