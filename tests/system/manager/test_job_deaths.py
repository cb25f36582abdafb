"""Jobs that are warned, killed, preempted or silent cost their tasks nothing."""

import os
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

import hpcdispatch as hd

import work
from helpers import cli, job_ids, squares, status, wait_for


def test_no_signal_to_a_job_is_charged_to_its_task(own_slurm):
    def under_a_shell(i):
        work.note("start", i)
        subprocess.run("until [ -e gate ]; do sleep 0.1; done", shell=True, check=True)
        return i

    with hd.Dispatcher("run", own_slurm.scheduler(max_jobs=1), file_latency="1s") as d:
        future = d.submit(under_a_shell, 7)
        for starts, signals in enumerate([["USR1", "TERM"], ["TERM"], ["KILL"]], 1):
            wait_for(lambda n=starts: len(work.noted("start")) == n)
            [job] = wait_for(lambda: job_ids("running"))
            for name in signals:
                own_slurm.command("scancel", "--full", f"--signal={name}", job)
        wait_for(lambda: len(work.noted("start")) == 4)
        work.open_gate()
        assert future.result() == 7


@pytest.mark.quick
def test_preemption_costs_no_retry_and_trips_no_breaker(own_slurm):
    with hd.Dispatcher("run", own_slurm.scheduler(poll_interval=10), max_failed_jobs=0) as d:
        future = d.submit(work.gated, 3)
        wait_for(lambda: work.noted("start"))
        own_slurm.preempt()
        wait_for(lambda: len(work.noted("start")) == 2)
        work.open_gate()
        assert future.result() == 9
    assert "PREEMPTED" in status()["jobs"][0]["reason"]


def test_the_only_job_is_killed_outright_and_the_cause_is_shown(own_slurm, capsys):
    with hd.Dispatcher("run", own_slurm.scheduler(), file_latency="1s") as d:
        future = d.submit(work.gated, 3)
        wait_for(lambda: work.noted("start"))
        runner = psutil.Process(work.pid_of(3)).parent()
        runner.suspend()  # Or it might leave in good order, on seeing its script go.
        runner.parent().kill()
        with suppress(psutil.NoSuchProcess):  # A stopped orphan is sent a hang-up.
            runner.kill()
        wait_for(lambda: len(work.noted("start")) == 2)
        work.open_gate()
        assert future.result() == 9
    assert "killed by a signal" in status()["jobs"][0]["reason"]
    assert "killed by a signal" in capsys.readouterr().err


def test_an_idle_job_leaves_while_the_last_task_runs(slurm):
    def one_is_long(i):
        work.note("start", i)
        wait_for(lambda: len(work.noted("start")) >= 2)
        return work.gated(i + 10, first_gated=11)

    with hd.Dispatcher("run", slurm.scheduler(max_jobs=2), idle_timeout="1s") as d:
        values = d.map(one_is_long, range(2))
        wait_for(lambda: job_ids("ended"))
        work.open_gate()
        assert list(values) == [100, 121]
    assert len(job_ids()) == 2


def test_a_frozen_job_is_given_up_and_cancelled(slurm):
    with hd.Dispatcher("run", slurm.scheduler(max_jobs=1), takeover_after="10s") as d:
        future = d.submit(work.gated, 3)
        wait_for(lambda: work.noted("start"))
        psutil.Process(work.pid_of(3)).parent().suspend()
        wait_for(lambda: len(work.noted("start")) == 2)
        work.open_gate()
        assert future.result() == 9
    assert slurm.queued() == []


@pytest.mark.quick
def test_a_killed_engine_worker_disturbs_no_task(backend):
    with hd.Dispatcher("run", hd.Local(cores=1), backend=backend) as d:
        values = d.map(work.gated, range(3))
        wait_for(lambda: work.noted("start"))
        slot = psutil.Process(work.pid_of(0))
        [worker] = [
            each
            for each in slot.parent().children()
            if "hpcdispatch.engines" in each.cmdline() or "ray.scripts.scripts" in each.cmdline()
        ]
        worker.kill()
        work.open_gate()
        assert list(values) == squares(3)
    assert (work.noted("start"), len(job_ids())) == ([0, 1, 2], 1)


def test_a_requeued_job_gives_each_task_one_result(own_slurm):
    with hd.Dispatcher("run", own_slurm.scheduler(max_jobs=1)) as d:
        values = d.map(work.gated, range(4), [2] * 4)
        wait_for(lambda: 2 in work.noted("start"))
        [job] = job_ids()
        own_slurm.command("scontrol", "update", f"JobId={job}", "Requeue=1")
        own_slurm.command("scontrol", "requeue", job)
        wait_for(lambda: work.noted("start").count(2) == 2)
        work.open_gate()
        assert list(values) == squares(4)
    assert sorted(work.noted("end")) == [0, 1, 2, 3]
    assert own_slurm.queued() == []


def test_a_task_that_takes_its_job_down_fails_alone():
    def one_is_deadly(i):
        # The others keep it company until they are tried without it.
        job, is_in_company = os.environ["HPCDISPATCH_JOB_ID"], hd.current_task().attempt < 2
        work.note(job, i)
        if i == 2:
            wait_for(lambda: not is_in_company or len(work.noted(job)) == 4)
            os.killpg(os.getpgid(os.getppid()), signal.SIGKILL)
            signal.pause()
        return work.square(i, seconds=3600 if is_in_company else 0)

    with hd.Dispatcher("run", hd.Local(cores=4)) as d:
        futures = [d.submit(one_is_deadly, i) for i in range(4)]
    with pytest.raises(hd.TaskCrashedError, match="crashed its job"):
        futures.pop(2).result()
    assert [future.result() for future in futures] == [0, 1, 9]


def test_a_local_job_that_hangs_in_setup_is_ended_at_its_walltime():
    line = "submit run WORK:square --grid i=1 --scheduler local --walltime 15s --max-failed-jobs 0"
    assert "stuck here" in cli(f"{line} --setup 'echo stuck here; sleep 1000'", expect=1).stderr
