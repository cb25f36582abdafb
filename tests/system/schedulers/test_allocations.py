"""A job's state, time, nodes and cores are what the scheduler now says, within what was asked."""

import os
import re
import time
from pathlib import Path

import pytest

import hpcdispatch as hd
from hpcdispatch.processes import current_umask

import pbs_standin
import work
from helpers import cli, job_ids, shadow, status, wait_for, wait_to_hear


def cores_of_node(d):
    return d.options(whole_job=True).submit(lambda: hd.current_task().cores).result()


@pytest.mark.parametrize(
    ("options", "cores"),
    [({"partition": "lean", "memory": "1000M"}, 1), ({"partition": "whole"}, 32)],
    ids=["raised for memory", "whole node"],
)
def test_more_cores_than_were_asked_for_are_used_only_on_a_whole_node(own_slurm, options, cores):
    with hd.Dispatcher("run", own_slurm.scheduler(**options)) as d:
        assert cores_of_node(d) == cores


@pytest.mark.parametrize(
    ("options", "cores"),
    [({"nodes": 2}, 2), ({"resources": "ncpus"}, 2), ({"directives": ["-l place=excl"]}, 8)],
    ids=["select", "ncpus", "whole node"],
)
def test_cores_that_a_pbs_site_adds_are_used_only_on_a_whole_node(standin, options, cores):
    pbs_standin.configure(standin, ncpus=8)
    with hd.Dispatcher("run", hd.PBS(cores=2, poll_interval=2, **options)) as d:
        assert cores_of_node(d) == cores


def test_a_job_that_is_killed_for_its_memory_is_known_as_that(own_slurm):
    def hold_too_much():
        held = b"" if hd.current_task().attempt else b"x" * 600 * 2**20
        wait_for(lambda: not held)

    scheduler = own_slurm.scheduler(memory="500M", directives=["--acctg-freq=task=1"])
    with hd.Dispatcher("run", scheduler, file_latency="1s") as d:
        d.submit(hold_too_much).result()
    assert status()["jobs"][0]["reason"] == "went over its memory"


def test_all_of_a_pbs_jobs_chunks_and_cores_are_used_wherever_they_land(standin):
    pbs_standin.configure(standin, ompthreads=1)
    scheduler = hd.PBS(nodes=6, cores=4, directives=["-l place=pack"], poll_interval=2)
    with hd.Dispatcher("run", scheduler, max_failed_jobs=0) as d:
        assert cores_of_node(d) == 24


def test_a_suspended_job_is_waited_for_and_loses_none_of_its_time(batch, capsys):
    suspend, resume = {
        "slurm": (["scontrol", "suspend"], ["scontrol", "resume"]),
        "pbs": (["qsig", "-s", "suspend"], ["qsig", "-s", "resume"]),
    }[batch.kind]

    def time_used():
        began, left = time.monotonic(), hd.current_task().time_left
        work.gated(0)
        time.sleep(1)
        return time.monotonic() - began, left - hd.current_task().time_left

    options = {"takeover_after": 6, "file_latency": 1, "progress": True}
    with hd.Dispatcher("run", batch.scheduler(max_jobs=1), **options) as d:
        future = d.options(time_limit="15s").submit(time_used)
        wait_for(lambda: work.noted("start"))
        batch.command(*suspend, *job_ids())
        wait_to_hear(capsys, "is suspended")
        wait_to_hear(capsys, "jobs: 1 suspended")
        assert status()["jobs"][0]["reason"].lower() == "suspended"
        time.sleep(16)  # Longer than any of its limits.
        work.open_gate()
        batch.command(*resume, *job_ids())
        passed, used = future.result()
    assert passed - used > 12
    assert (work.noted("start"), len(job_ids())) == ([0], 1)


def test_status_shows_that_a_job_is_suspended_with_its_manager(own_slurm):
    cli(f"submit run WORK:gated --grid i=3 --detach {own_slurm.flags(manager='job', max_jobs=1)}")
    wait_for(lambda: work.noted("start") and job_ids("running"))
    own_slurm.command("scontrol", "suspend", job := job_ids("running")[0])
    try:
        wait_for(lambda: status()["jobs"][0]["reason"] == "suspended", timeout=20)
    finally:
        work.open_gate()
        own_slurm.command("scontrol", "resume", job)
        wait_for(lambda: not own_slurm.queued())


def test_a_task_learns_of_a_new_limit(own_slurm):
    def await_new_limits():
        for minutes in (20, 120):
            work.note("start", minutes)
            wait_for(lambda m=minutes: m - 3 < hd.current_task().time_left / 60 < m, timeout=30)

    with hd.Dispatcher("run", own_slurm.scheduler(walltime="1h")) as d:
        future = d.submit(await_new_limits)
        for minutes in (20, 120):
            wait_for(lambda m=minutes: m in work.noted("start") or future.done())
            own_slurm.command("scontrol", "update", f"JobId={job_ids()[0]}", f"TimeLimit={minutes}")
        future.result()


def test_jobs_that_get_less_time_than_was_asked_for_are_no_whole_ones(pbs):
    shadow("qsub", 'real "$@" -l walltime=$(( call < 3 ? 20 : 3600 ))')

    def outlast_two_jobs():
        work.note("start", 0)
        wait_for(lambda: hd.current_task().time_left > 60)

    with hd.Dispatcher("run", pbs.scheduler(warn_before="3s", max_jobs=1)) as d:
        d.submit(outlast_two_jobs).result()
    assert "the scheduler gave it only 20s" in status()["jobs"][0]["reason"]


def test_a_lost_node_costs_tasks_with_the_whole_job_nothing(own_slurm):
    line = "srun bash -c 'echo start {i} $$ >> record; until [ -e gate ]; do sleep 0.1; done'"
    with hd.Dispatcher("run", own_slurm.scheduler(nodes=2, max_jobs=1), file_latency=1) as d:
        sweep = d.options(whole_job=True).parameter_sweep(hd.Command(line), {"i": range(6)})
        wait_for(lambda: len(work.noted("start")) == 2)
        hosts = own_slurm.command("squeue", "--noheader", "--format=%N").strip()
        second = f"NodeName={own_slurm.command('scontrol', 'show', 'hostnames', hosts).split()[1]}"
        try:
            own_slurm.command("scontrol", "update", second, "State=DOWN", "Reason=test")
            wait_for(lambda: job_ids("ended"))
        finally:
            own_slurm.command("scontrol", "update", second, "State=RESUME")
        work.open_gate()
        assert [result.returncode for result in sweep] == [0] * 6
    assert "lost a node" in status()["jobs"][0]["reason"]


def test_a_job_that_the_site_renames_is_still_the_same_job(own_slurm):
    shadow("sbatch", 'real "${@/#--job-name=/--job-name=lab_}"')
    flags = own_slurm.flags(max_failed_jobs=1, setup="exit 3")
    assert "end without progress" in cli(f"submit run WORK:square --grid i=1 {flags}", 1).stderr
    assert len(job_ids()) == len(list(Path("run/jobs").iterdir())) == 2


def test_a_job_has_the_same_variables_on_one_node_and_on_two(batch, folder, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    setup = "export SEEN=$USER:$LOGNAME:$(umask):$SLURM_SUBMIT_DIR$PBS_O_WORKDIR SLURM_MINE=1"

    def world(i):
        work.note("start", i)
        wait_for(lambda: len(work.noted("start")) > (i > 0) * 2)
        return dict(os.environ)

    def whole_job():
        return os.environ.get("OMP_NUM_THREADS"), os.environ.get("SLURM_MINE")

    with hd.Dispatcher("run", batch.scheduler(setup=setup)) as d:
        one = d.submit(world, 0).result()
        alone = d.options(whole_job=True).submit(whole_job).result()
    scheduler = batch.scheduler(setup=setup, max_jobs=1, **TWO_NODES[batch.kind])
    with hd.Dispatcher("other", scheduler) as d:
        two = list(d.map(world, [1, 2]))
        assert d.options(whole_job=True).submit(whole_job).result() == alone
    assert alone == ("1" if batch.kind == "pbs" else None, "1")
    assert one["SEEN"].endswith(f":{folder}")
    assert int(one["SEEN"].split(":")[2], 8) == current_umask()
    for variables in two:
        assert variables["SEEN"] == one["SEEN"]
        assert {
            name
            for name in variables.keys() ^ one.keys()
            if not re.match("_?HPCDISPATCH|SHLVL", name)
        } == set()
    assert {variables["HPCDISPATCH_RANK"] for variables in two} == {"0", "1"}


TWO_NODES = {
    "slurm": {"directives": ["--nodes=2"]},
    "pbs": {"nodes": 2, "directives": ["-l place=excl"]},
}
