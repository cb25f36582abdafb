"""A scheduler signals a job's processes one by one, so a program may end of a signal that has yet
to reach its task. These tests send the signals themselves, with a gap between them."""

import os
import resource
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import hpcdispatch as hd

import work
from helpers import job_ids, output_of, processes, wait_for

#: It exits well on TERM, and is whole only when it is run again.
SOLVER = """#!/bin/bash
[[ -e heard.$1 ]] && echo whole && exit
trap 'touch heard.$1; echo part; exit' TERM
echo "start $1 $$" >> record
while sleep 0.05; do :; done
"""
GAP = 0.6
RUNNER = "--serialized-runner-kwargs"


@pytest.fixture(autouse=True)
def solver(folder):
    Path("solver").write_text(SOLVER)
    Path("solver").chmod(0o755)


def not_waited_for(*argv):
    return subprocess.Popen(argv, stdout=subprocess.PIPE, text=True).stdout.readline()


def as_a_command(*argv):
    return hd.Command(argv)().stdout


def raising(*argv):
    assert output_of(*argv) == "whole\n"
    return "whole\n"


def beside_a_command(*argv):
    program = subprocess.Popen(argv, stdout=subprocess.PIPE, text=True)
    wait_for(lambda: int(argv[-1]) in work.noted("start"))
    hd.Command("true")()
    work.note("ready", 0)
    return program.communicate()[0]


def submit_each_way(d, *launcher):
    functions = (output_of, not_waited_for, as_a_command, raising, beside_a_command)
    futures = [d.submit(f, *launcher, "./solver", str(i)) for i, f in enumerate(functions)]
    futures.append(d.submit(hd.Command([*launcher, "./solver", "5"])))
    wait_for(lambda: len(work.noted("start")) == len(futures) and work.noted("ready"))
    return futures


def outputs_of(futures):
    return [getattr(future.result(), "stdout", future.result()) for future in futures]


def signal_with_a_gap(number=signal.SIGTERM):
    """First those that have noted their start, and then their slots and the runner."""
    [runner] = processes(RUNNER)
    first = [psutil.Process(work.pid_of(item)) for item in work.noted("start")]
    rest = [child for child in runner.children() if child not in first]
    for process in first:
        process.send_signal(number)
    time.sleep(GAP)
    for process in (*rest, runner):
        with suppress(psutil.NoSuchProcess):  # The runner may have begun to end its slots.
            process.send_signal(number)


@contextmanager
def stopped(name):
    """As if this ancestor of the tasks had lost the CPU."""
    parents = psutil.Process(work.pid_of(0)).parents()
    process = next(each for each in parents if name in (each.name(), *each.cmdline()))
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def test_a_step_that_has_the_signal_before_the_other_steps_gives_no_result(own_slurm):
    with hd.Dispatcher("run", own_slurm.scheduler(cores=6, max_jobs=1)) as d:
        futures = submit_each_way(d, "srun")
        signal_with_a_gap()
        assert outputs_of(futures) == ["whole\n"] * 6


def test_nor_does_the_step_of_a_task_that_has_the_whole_job(own_slurm):
    with hd.Dispatcher("run", own_slurm.scheduler(max_jobs=1)) as d:
        future = d.options(whole_job=True).submit(hd.Command("srun ./solver 0"))
        wait_for(lambda: work.noted("start"))
        signal_with_a_gap()
        assert future.result().stdout == "whole\n"


@pytest.mark.parametrize(("kind", "name"), [("own_slurm", "slurmstepd"), ("pbs", "pbs_mom")])
def test_a_program_gives_no_result_while_the_daemon_is_still_sending_signals(request, kind, name):
    site = request.getfixturevalue(kind)
    with hd.Dispatcher("run", site.scheduler(cores=6, max_jobs=1)) as d:
        futures = submit_each_way(d)
        with stopped(name):
            signal_with_a_gap()
        assert outputs_of(futures) == ["whole\n"] * 6


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_nor_does_a_function_that_its_own_handler_has_ended(pbs, number):
    def with_a_handler():
        signals = []
        earlier = signal.signal(number, lambda *_: signals.append(1))
        work.note("start", 0)
        while not (signals or hd.current_task().attempt):
            time.sleep(0.01)
        signal.signal(number, earlier)
        return "part" if signals else "whole"

    with hd.Dispatcher("run", pbs.scheduler(max_jobs=1)) as d:
        future = d.submit(with_a_handler)
        wait_for(lambda: work.noted("start"))
        with stopped(RUNNER):
            with stopped("pbs_mom"):
                signal_with_a_gap(number)
            time.sleep(GAP)
        assert future.result() == "whole"


@pytest.mark.parametrize("name", ["USR1", "STOP"])
def test_a_signal_for_steps_alone_leaves_a_function_with_a_child_its_result(own_slurm, name):
    def with_a_server():
        server = subprocess.Popen(["sleep", "1000"])
        work.gated(0)
        return server.poll(), hd.current_task().attempt

    with hd.Dispatcher("run", own_slurm.scheduler(max_jobs=1)) as d:
        future = d.submit(with_a_server)
        wait_for(lambda: work.noted("start"))
        own_slurm.command("scancel", f"--signal={name}", *job_ids())
        if name == "USR1":
            wait_for(lambda: output_of("grep", "-r", "runner leaving", "run/jobs"))
        work.open_gate()
        assert future.result() == (None, 0)
        assert d.options(time_limit="5s").submit(hd.Command("echo 1")).result().stdout == "1\n"


@pytest.mark.parametrize("name", ["USR1", "TERM"])
def test_a_signal_from_a_task_s_own_program_is_not_taken_for_the_job_s(name):
    def signalled(fails):
        if hd.current_task().attempt:
            return "again"
        hd.Command(f"kill -{name} $PPID; sleep 0.1")()
        assert not fails
        return "first"

    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        assert d.submit(signalled, False).result() == "first"
        assert type(d.submit(signalled, True).exception()) is AssertionError


def test_a_job_goes_on_when_the_runner_s_idle_child_is_killed():
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        d.submit(hd.Command("true")).result()
        [runner] = processes(RUNNER)
        [idle] = [child for child in runner.children() if "read line" in child.cmdline()]
        idle.kill()
        wait_for(lambda: not idle.is_running())
        assert d.submit(hd.Command("echo 1")).result().stdout == "1\n"
        assert len(job_ids()) == 1


def test_a_task_that_has_run_out_of_descriptors_fails_with_its_own_error(own_slurm):
    def leaking():
        subprocess.run(["sleep", "0.01"])
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        while True:
            os.open(os.devnull, os.O_RDONLY)

    with hd.Dispatcher("run", own_slurm.scheduler()) as d:
        assert "Too many open files" in str(d.submit(leaking).exception())


def test_the_waits_are_whole_and_extend_a_time_limit_but_not_for_ever():
    def killed(times):
        as_if_killed = hd.Command("exit 143", ok_codes=[143])  # After which the wait is 2 s.
        return [as_if_killed().returncode for _ in range(times)]

    with hd.Dispatcher("run", hd.Local(cores=2)) as d:
        short, long = (d.options(time_limit="3.8s").submit(killed, n) for n in (3, 15))
        assert short.result() == [143] * 3
        assert type(long.exception()) is hd.TaskTimeoutError
    assert hd.Run("run").results()[0]["seconds"] >= 6
