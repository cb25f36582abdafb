"""Checkpoints, expected times and time limits."""

import math
import subprocess
import time
from datetime import timedelta
from pathlib import Path

import psutil
import pytest

import hpcdispatch as hd

import work
from helpers import cli, is_gone, job_ids, results, wait_for


def count_to(end, seconds):
    step = hd.restore(0)
    while step < end:
        work.note("step", step)
        time.sleep(seconds)
        step += 1
        hd.checkpoint(step, every="1h")
    return step


def test_a_task_longer_than_any_job_finishes_and_repeats_no_step():
    with hd.Dispatcher("run", hd.Local(walltime="40s")) as d:
        assert d.submit(count_to, 65, seconds=1).result() == 65
    assert work.noted("step") == list(range(65))
    assert len(job_ids()) >= 3


def test_a_cancelled_job_is_a_warning_to_a_task_that_saves(batch):
    def until_second_attempt():
        task, steps = hd.current_task(), hd.restore(0)
        (task.dir / f"seed {task.seed}").touch()
        while task.attempt == 0:
            steps += 1
            work.note("step", steps)
            time.sleep(0.1)
            hd.checkpoint(steps, every="1h")
        return steps, len(list(task.dir.iterdir())), 0 < task.time_left < 3600

    with hd.Dispatcher("run", batch.scheduler()) as d:
        future = d.submit(until_second_attempt)
        wait_for(lambda: work.noted("step"))
        batch.cancel(*batch.queued())
        assert future.result() == (work.noted("step")[-1], 1, True)


def test_outside_a_run_it_is_all_harmless():
    assert count_to(3, seconds=0) == 3
    task = hd.current_task()
    assert (task.attempt, task.stopping, task.time_left, task.cores) == (0, False, math.inf, 1)

    def read_back(text):
        assert not list(hd.current_task().dir.iterdir())
        (hd.current_task().dir / "file").write_text(text)
        return (lambda: hd.current_task().dir / "file")().read_text()

    assert [read_back("one call"), read_back("another")] == ["one call", "another"]


@pytest.mark.quick
def test_continuations_are_bounded_and_resume_goes_on_from_the_checkpoint():
    def one_step_a_job():
        step = hd.restore(0) + 1
        if step < 3:
            psutil.Process().parent().send_signal(10)
            wait_for(lambda: hd.current_task().stopping)
            hd.checkpoint(step)
        return step

    with hd.Dispatcher("run", hd.Local()) as d:
        future = d.options(max_continuations=1).submit(one_step_a_job)
    with pytest.raises(hd.WalltimeError, match="max_continuations=1"):
        future.result()
    cli("resume run")
    assert results() == [3]


def test_a_task_too_long_for_two_jobs_fails_and_succeeds_with_a_longer_walltime():
    line = "submit run WORK:gated --grid i=2 --scheduler local --walltime 30s --warn-before 2s"
    assert "longer --walltime" in cli(line, expect=1).stderr
    assert work.noted("start") == [2, 2]
    work.open_gate()
    assert "2h" in cli("resume run --expected-time 2h", expect=2).stderr
    cli("resume run --walltime 1h")
    assert results() == [4]


def test_a_task_waits_for_a_job_with_time_for_it():
    def leave_too_little(i):
        wait_for(lambda: i or hd.current_task().time_left < 3595)
        return work.use_up_job(1)

    with hd.Dispatcher("run", hd.Local(cores=1, walltime=timedelta(seconds=3630))) as d:
        first, second = d.options(expected_time="3595s").map(leave_too_little, range(2))
        assert hd.Run("run").status()["jobs"][0]["reason"] == "no longer needed"
    assert first != second


def test_a_task_that_fits_no_job_is_refused_with_both_numbers():
    with (
        hd.Dispatcher("run", hd.Local(walltime="30m")) as d,
        pytest.raises(hd.DispatchError, match=r"1h.*30m"),
    ):
        d.options(expected_time="60m").submit(abs, 1)
    assert job_ids() == []


def with_children():
    for apart in (False, True):
        work.note("child", subprocess.Popen(["sleep", "1000"], start_new_session=apart).pid)
    work.wait_for_gate()


def children_are_gone():
    return len(work.noted("child")) == 2 and all(map(is_gone, work.noted("child")))


def test_a_time_limit_ends_the_whole_process_tree():
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        with pytest.raises(hd.TaskTimeoutError, match="15s"):
            d.options(time_limit="15s").submit(with_children).result()
        wait_for(children_are_gone)
        assert d.submit(abs, -1).result() == 1


def test_cancelling_ends_the_whole_process_tree():
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        d.submit(with_children)
        wait_for(lambda: len(work.noted("child")) == 2)
        d.cancel()
        wait_for(children_are_gone)


def test_resume_failed_gives_its_flags_to_the_failed_tasks():
    line = "submit run WORK:gated --grid i=3 --scheduler local"
    assert "time_limit" in cli(f"{line} --time-limit 1s", expect=1).stderr
    work.open_gate()
    cli("resume run --failed --time-limit 1h")
    assert results() == [9]


def test_a_state_that_cannot_be_saved_fails_at_the_first_checkpoint():
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        future = d.submit(lambda: hd.checkpoint((i for i in ()), every="1h"))
    assert "The checkpoint cannot be pickled" in str(future.exception())


def test_a_task_that_saves_and_never_restores_is_named():
    Path("task.py").write_text(
        "import hpcdispatch as hd\ndef f():\n    hd.checkpoint({'step': 1})\n"
        "    assert hd.current_task().attempt"
    )
    said = cli("submit run task.py:f --scheduler local --max-retries 1").stderr
    assert said.count("without calling `restore`") == 1
