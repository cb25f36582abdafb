"""However a scheduler delivers its signal, a task hears it once, may save, and runs again."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

import hpcdispatch as hd

import work
from helpers import is_gone, job_ids, manager_pid, output_of, status, wait_for

#: It exits well on TERM, after saving for a while, and is whole only when it is run again.
SOLVER = """#!/bin/bash
[[ -e saved.$1 ]] && echo whole && exit
trap 'echo TERM >> heard.$1' TERM
echo "start $1 $$" >> record
until [[ -e heard.$1 ]]; do sleep 0.1; done
sleep $2 && touch saved.$1
echo part
"""


@pytest.fixture(autouse=True)
def solver(folder):
    Path("solver").write_text(SOLVER)
    Path("solver").chmod(0o755)


def heard():
    return [path.read_text() for path in sorted(Path().glob("heard.*"))]


def suspend_and_resume(pbs):
    """Which also continues the login shell that the job's script has stopped."""
    for action in ("suspend", "resume"):
        pbs.command("qsig", "-s", action, *job_ids())
    solvers = [psutil.Process(work.pid_of(i)) for i in work.noted("start")]
    wait_for(lambda: all(each.status() != psutil.STATUS_STOPPED for each in solvers))
    leaders = [psutil.Process(os.getsid(each.pid)) for each in solvers]
    wait_for(lambda: any(each.status() == psutil.STATUS_STOPPED for each in leaders), timeout=20)


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_preempted_simulation_under_srun_has_its_grace_time_and_is_not_done(own_slurm, nodes):
    gpus = ["--gpus-per-node=1", "--gpus=8"][nodes - 1]
    scheduler = own_slurm.scheduler(nodes=nodes, partition="grace", max_jobs=1, directives=[gpus])
    with hd.Dispatcher("run", scheduler, max_failed_jobs=0) as d:
        command = hd.Command("srun bash -c './solver $SLURM_PROCID 9'")
        future = d.options(whole_job=True, resumable=nodes == 2).submit(command)
        wait_for(lambda: len(work.noted("start")) == nodes)
        own_slurm.preempt()
        assert future.result().stdout == "whole\n" * nodes
    assert heard() == ["TERM\n"] * nodes


def test_the_wait_for_a_late_signal_is_whole_and_does_not_count_towards_a_time_limit():
    as_if_killed = hd.Command("exit 143", ok_codes=[143])  # After which the wait is 2 s.
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        assert d.options(time_limit="1.8s").submit(as_if_killed).result().returncode == 143
    assert [row["seconds"] >= 2 for row in hd.Run("run").results()] == [True]


def test_a_function_whose_step_or_handler_ends_it_early_has_no_result(own_slurm):
    def by_a_step():
        return output_of("srun", "--overlap", "./solver", "0", "0")

    def by_a_step_that_is_not_waited_for():
        argv = ["srun", "--overlap", "./solver", "2", "0"]
        return subprocess.Popen(argv, stdout=subprocess.PIPE, text=True).stdout.readline()

    def by_a_handler():
        signals = []
        earlier = signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
        work.note("start", 1)
        while not (signals or hd.current_task().attempt):
            time.sleep(0.01)
        signal.signal(signal.SIGTERM, earlier)
        return "part\n" if signals else "whole\n"

    with hd.Dispatcher("run", own_slurm.scheduler(cores=3, partition="grace", max_jobs=1)) as d:
        futures = [d.submit(f) for f in (by_a_step, by_a_step_that_is_not_waited_for, by_a_handler)]
        wait_for(lambda: len(work.noted("start")) == 3)
        own_slurm.preempt()
        assert [future.result() for future in futures] == ["whole\n"] * 3


def test_a_job_that_leaves_in_its_grace_time_is_known_as_preempted(own_slurm):
    with hd.Dispatcher("run", own_slurm.scheduler(partition="grace"), max_failed_jobs=0) as d:
        future = d.submit(work.gated, 3)
        wait_for(lambda: work.noted("start"))
        own_slurm.preempt()
        wait_for(lambda: job_ids("ended"))
        work.open_gate()
        assert future.result() == 9
    assert "preempted" in status()["jobs"][0]["reason"].lower()


@pytest.mark.parametrize(
    ("kind", "nodes", "command"),
    [
        ("own_slurm", 2, "scancel"),
        ("own_slurm", 2, "scancel --batch --signal=TERM"),
        ("own_slurm", 2, "scancel --batch --signal=USR1"),
        ("pbs", 2, "qdel"),
        ("pbs", 2, "qsig -s SIGUSR1"),
    ],
)
def test_each_resumable_command_hears_once_and_saves(request, kind, nodes, command):
    site = request.getfixturevalue(kind)
    with hd.Dispatcher("run", site.scheduler(nodes=nodes, max_jobs=1), max_failed_jobs=0) as d:
        in_a_shell = hd.Command("./solver {i} 3 2>/dev/null; true")
        sweep = d.options(resumable=True).parameter_sweep(in_a_shell, {"i": range(nodes)})
        wait_for(lambda: len(work.noted("start")) == nodes)
        if "qsig" in command:
            suspend_and_resume(site)
        site.command(*command.split(), *job_ids())
        assert [result.stdout for result in sweep] == ["whole\n"] * nodes
    assert heard() == ["TERM\n"] * nodes
    assert len(work.noted("start")) == nodes


def test_a_step_that_has_had_the_warning_is_not_sent_it_again(own_slurm):
    Path("solver").write_text(SOLVER.replace("TERM", "USR1"))
    with hd.Dispatcher("run", own_slurm.scheduler(max_jobs=1)) as d:
        future = d.options(resumable=True, signal="USR1").submit(hd.Command("srun ./solver 0 2"))
        wait_for(lambda: work.noted("start"))
        own_slurm.command("scancel", "--signal=USR1", *job_ids())
        assert future.result().stdout == "whole\n"
    assert heard() == ["USR1\n"]


def start_daemon():
    script = 'echo "daemon $$ 0" >> record; exec sleep 1000'
    subprocess.run(["setsid", "--fork", "bash", "-c", script], stdout=subprocess.DEVNULL)
    wait_for(lambda: work.noted("daemon"))


def test_a_daemon_ends_with_its_job_but_a_job_that_a_task_submitted_lives_on(own_slurm):
    def leave_both():
        start_daemon()
        wrapped = "--wrap=touch begun; until [ -e gate ]; do sleep 0.1; done; touch over"
        output_of("sbatch", "--output=/dev/null", wrapped)
        wait_for(Path("begun").exists)

    with hd.Dispatcher("run", own_slurm.scheduler()) as d:
        d.submit(leave_both).result()
    assert is_gone(*work.noted("daemon"))
    work.open_gate()
    wait_for(Path("over").exists, timeout=30)


def test_neither_a_daemon_nor_a_manager_outlives_a_job_that_is_killed_outright(pbs):
    line = "setsid --fork bash -c 'echo \"daemon $$ 0\" >> record; exec sleep 1000'; sleep 1000"
    with hd.Dispatcher(
        "run", pbs.scheduler(max_jobs=1), manager="job", takeover_after=9, file_latency=1
    ) as d:
        d.submit(hd.Command(line))
        wait_for(lambda: work.noted("daemon") and job_ids("pending"))
        manager, [daemon] = manager_pid(), work.noted("daemon")
        pbs.command("qdel", "-W", "force", *job_ids("running"))
        wait_for(lambda: is_gone(manager) and is_gone(daemon), timeout=30)
        d.cancel()
