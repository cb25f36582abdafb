"""The run goes on when the processes of the login node are dead, or were never there."""

import os
import shlex
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

import hpcdispatch as hd

import work
from helpers import (
    SUBMIT,
    calls,
    cli,
    copy_work,
    finished,
    here,
    job_ids,
    manager_pid,
    output_of,
    processes,
    results,
    script,
    shadow,
    squares,
    start_cli,
    status,
    wait_for,
    warn_jobs,
)

GATED = "run WORK:gated_after --grid i=0:19 --grid ended=10"


def test_with_client_and_manager_killed_the_run_finishes_unaided(own_slurm):
    check_it_finishes_unaided(own_slurm, "--scheduler slurm --max-jobs 1")


@pytest.mark.quick
def test_it_does_so_locally(local):
    check_it_finishes_unaided(local, local.flags(takeover_after="30s"))


def test_it_does_so_on_pbs_and_ray(pbs, ray):
    check_it_finishes_unaided(pbs, pbs.flags(backend=ray, max_jobs=1, takeover_after="30s"))


def check_it_finishes_unaided(site, flags):
    line = f"submit {GATED} {flags}"
    client = start_cli(line)
    wait_for(lambda: work.noted("held"))
    client.kill()
    os.kill(manager_pid(), signal.SIGKILL)
    finished(client, expect=-9)
    work.open_gate()
    wait_for(lambda: status()["state"] == "done" and not processes() and not site.queued())
    jobs = job_ids()
    cli(line)
    assert (results(), job_ids()) == (squares(20), jobs)
    assert sorted(work.noted("start")) == list(range(20))


def test_a_manager_that_was_only_frozen_does_no_harm_when_it_wakes(slurm):
    with hd.Dispatcher("run", slurm.scheduler(max_jobs=1), takeover_after="10s") as d:
        values = d.map(work.gated, range(4), [2] * 4)
        wait_for(lambda: 2 in work.noted("start"))
        frozen = psutil.Process(manager_pid())
        frozen.suspend()
        wait_for(lambda: manager_pid() != frozen.pid)
        frozen.resume()
        wait_for(lambda: frozen not in processes("hpcdispatch.manager"))
        work.open_gate()
        assert list(values) == squares(4)
    assert sorted(work.noted("start")) == [0, 1, 2, 3]


#: In the first manager, once told to, it loops as Python does when it is out of memory: mostly in
#: the kernel, and letting no other thread run.
SPINNING = """
import ctypes, itertools, os, sys, threading, time
def spin():
    while not os.path.exists(os.environ["TEST_FOLDER"] + "/spin"):
        time.sleep(0.1)
    arguments = ctypes.create_string_buffer(2**24), 2**24, 0
    sum(itertools.starmap(ctypes.PyDLL(None).getrandom, itertools.repeat(arguments)))
if sys.orig_argv[2:3] == ["hpcdispatch.manager"] and sys.orig_argv[4] == "1":
    threading.Thread(target=spin, daemon=True).start()
"""


def test_a_manager_that_is_stuck_in_a_loop_does_not_outlive_its_run(monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(SPINNING)
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()), prepend=os.pathsep)
    client = start_cli("submit run WORK:gated --grid i=3 --scheduler local --takeover-after 6s")
    wait_for(lambda: work.noted("start"))
    stuck = manager_pid()
    Path("spin").touch()
    wait_for(lambda: manager_pid() != stuck)
    work.open_gate()
    finished(client)
    assert results() == [9]
    wait_for(lambda: not processes())
    assert " in spin" in Path("run/leases/000001/log").read_text()


def in_the_first_manager(monkeypatch, source):
    is_first = 'sys.orig_argv[2:3] == ["hpcdispatch.manager"] and sys.orig_argv[4] == "1"'
    body = textwrap.indent(source, "    ")
    Path("sitecustomize.py").write_text(f"import os, sys, threading, time\nif {is_first}:{body}")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))


#: With too little memory for its first call a thread dies, and `Thread.start` waits for ever.
DYING_AT_THE_START = """
begin = threading.Thread._bootstrap
threading.Thread._bootstrap = lambda self: self.name == "lease" and begin(self)
"""
#: Only the threads of scheduler commands, since the head's start has a deadline of its own.
DYING_LATER = """
def die(event, args):
    if event == "subprocess.Popen" and threading.current_thread() is not threading.main_thread():
        raise SystemExit
sys.addaudithook(die)
"""


@pytest.mark.parametrize(
    ("fault", "said"),
    [(DYING_AT_THE_START, "has waited 30s"), (DYING_LATER, "thread has died")],
    ids=["at the start", "later"],
)
def test_a_manager_whose_threads_die_is_replaced(monkeypatch, fault, said):
    in_the_first_manager(monkeypatch, fault)
    cli("submit run WORK:square --grid i=3 --scheduler local --takeover-after 6s")
    assert results() == [9]
    assert said in Path("run/leases/000001/log").read_text().splitlines()[-1]


SLOW_SYNC = """
def slowly(fd, delays=[40]):
    if delays and threading.current_thread() is threading.main_thread():
        time.sleep(delays.pop())
os.fsync = os.fdatasync = slowly
"""


def test_a_manager_outlasts_one_slow_call_to_the_file_system(monkeypatch):
    in_the_first_manager(monkeypatch, SLOW_SYNC)
    cli("submit run WORK:square --grid i=3 --scheduler local --takeover-after 6s")
    assert results() == [9]
    assert len(list(Path("run/leases").iterdir())) == 1


def test_a_manager_that_is_cancelled_while_its_head_starts_waits_for_it_and_leaves_in_order(
    monkeypatch,
):
    slow_import = (
        "lambda event, args: event == 'import' and args[0] == 'distributed' and time.sleep(40)"
    )
    in_the_first_manager(monkeypatch, f"\nsys.addaudithook({slow_import})")
    cli("submit run WORK:square --grid i=3 --scheduler local --takeover-after 6s --detach")
    cli("cancel run")
    assert "manager ended" in Path("run/leases/000001/events.jsonl").read_text()


def test_a_manager_on_another_host_is_known_dead_by_its_lease_alone(own_slurm, isolated):
    flags = own_slurm.flags(max_jobs=1, takeover_after="10s", file_latency=1, head_interface="lo")
    cli(f"script {GATED} {flags}")
    manage = "import socket, hpcdispatch as hd; socket.sethostname('login2'); "
    manage += "hd.JobManager('run').run()"
    elsewhere = ["unshare", "--uts", "--pid", "--mount-proc", "--kill-child"]
    manager = subprocess.Popen([*elsewhere, sys.executable, "-c", manage])
    wait_for(lambda: work.noted("held"))
    assert status()["manager"] == {"host": "login2", "pid": 1}
    manager.kill()
    manager.wait()
    work.open_gate()
    wait_for(lambda: status()["state"] == "done")
    assert (results(), sorted(work.noted("start"))) == (squares(20), list(range(20)))


def test_a_manager_in_the_foreground(slurm):
    cli(f"script run WORK:gated --grid i=0:2 {slurm.flags(max_jobs=1)}")
    assert (status()["state"], processes()) == ("stopped", [])
    manager = script("import hpcdispatch; hpcdispatch.JobManager('run').run()")
    wait_for(lambda: work.noted("start"))
    assert manager_pid() == manager.pid
    with pytest.raises(hd.DispatchError, match="already has a manager"):
        hd.JobManager("run").run()
    work.open_gate()
    finished(manager)
    assert (results(), slurm.queued()) == (squares(3), [])


def test_a_manager_that_is_interrupted_lets_go_though_its_process_lives_on():
    cli("submit run WORK:gated --grid i=3 --scheduler local --detach")
    wait_for(lambda: work.noted("start"))
    runner = psutil.Process(work.pid_of(3)).parent()
    runner.suspend()
    os.kill(manager_pid(), signal.SIGKILL)
    wait_for(lambda: not status()["manager"])
    source = (
        "import sys, hpcdispatch as hd, work\n"
        "try: hd.JobManager('run').run()\n"
        "except KeyboardInterrupt: work.note('interrupted', 0); work.wait_for_gate()"
    )
    manager = script(source)
    wait_for(lambda: events().count("head started") == 2)
    manager.send_signal(signal.SIGINT)
    wait_for(lambda: work.noted("interrupted"))
    assert status()["manager"] is None
    wait_for(lambda: all(each.raddr for each in psutil.Process(manager.pid).net_connections()))
    runner.resume()
    work.open_gate()
    finished(manager)
    assert hd.Run("run").wait()["state"] == "done"


def test_a_manager_in_a_job_chains_itself_across_walltimes(batch):
    flags = batch.flags(manager="job", walltime="1m", warn_before="15s", max_jobs=1)
    cli(f"submit run WORK:use_up_job --grid i=0:2 --grid count=2 --detach {flags}")
    wait_for(lambda: work.noted("start"))
    assert "HPCDISPATCH_JOB" in psutil.Process(manager_pid()).environ()
    wait_for(lambda: status()["state"] == "done" and not batch.queued())
    assert len(set(results())) == 3
    assert work.noted("start") == [0, 1, 2]


def test_waiting_for_a_managers_job_to_start_takes_one_stand_in(own_slurm):
    shadow("squeue", 'real "$@"')
    flags = own_slurm.flags(manager="job", directive="--hold")
    cli(f"submit run WORK:square --grid i=3 --detach {flags}")
    wait_for(lambda: not processes())
    polls, waiter = len(calls("squeue")), script("import hpcdispatch as hd; hd.Run('run').wait()")
    wait_for(lambda: len(calls("squeue")) > polls + 3)
    assert len(list(Path("run/leases").iterdir())) == 2
    own_slurm.command("scontrol", "release", *job_ids())
    finished(waiter)


def test_a_script_that_was_edited_and_submitted_by_hand_is_every_later_job(batch):
    Path("task.py").write_text(
        "import os, work\ndef f(i): return work.use_up_job(i), os.environ['EDIT']"
    )
    copy_work()
    flags = batch.flags(max_jobs=1)
    text = cli(f"script run task.py:f --grid i=0:1 {flags}").stdout
    assert processes() == []
    Path("job.sh").write_text(text.replace("    exec ", "    export EDIT=mine\n    exec "))
    output_of(SUBMIT[batch.kind], "job.sh")
    wait_for(lambda: work.noted("start") and job_ids("pending"))
    warn_jobs()
    wait_for(lambda: status()["state"] == "done" and not batch.queued())
    (first, edit), (second, later_edit) = results()
    assert first != second
    assert edit == later_edit == "mine"


def test_a_successor_takes_over_from_a_job_that_was_killed_with_its_manager(own_slurm):
    cli(f"submit {GATED} --detach {own_slurm.flags(manager='job', max_jobs=1, file_latency=1)}")
    wait_for(lambda: work.noted("held") and job_ids("pending"))
    own_slurm.command("scancel", "--full", "--signal=KILL", *job_ids("running"))
    wait_for(lambda: len(work.noted("held")) == 2)
    cli("cancel run")
    wait_for(lambda: not own_slurm.queued())
    assert [results()[i] for i in work.noted("end")] == [i * i for i in work.noted("end")]


def events():
    return "".join(path.read_text() for path in Path("run/leases").glob("*/events.jsonl"))


def test_where_compute_nodes_may_not_submit_a_manager_there_says_what_to_do(own_slurm):
    shadow("sbatch", 'in_job && { echo "sbatch: not on compute nodes" >&2; exit 1; }; real "$@"')
    flags = own_slurm.flags(manager="job", max_jobs=1)
    cli(f"submit run WORK:use_up_job --grid i=0:2 --detach {flags}")
    wait_for(lambda: work.noted("start") and "not on compute nodes" in events())
    own_slurm.command("scancel", "--batch", "--signal=USR1", *job_ids())
    wait_for(lambda: status()["reason"] and not processes())
    assert "not on compute nodes" in status()["reason"]
    assert "hpcdispatch resume" in status()["reason"]
    assert status()["tasks"]["done"] == 1
    cli("resume run --manager here")
    assert (status()["state"], len(calls("sbatch"))) == ("done", 2)


def test_a_dispatcher_inside_an_allocation_uses_it(batch):
    source = """
import os, time, hpcdispatch as hd, work
def where(i):
    work.note("start", i)
    while len(work.noted("start")) < 4:
        time.sleep(0.05)
    return os.environ["HPCDISPATCH_RANK"], hd.current_task().time_left < 300
with hd.Dispatcher("run") as d:
    print(sorted(d.map(where, range(4))))
"""
    copy_work()
    Path("driver.py").write_text(source)
    lines = batch.scheduler(nodes=2, cores=2, walltime="5m").job_script().splitlines()
    header = [
        line for line in lines if line.startswith(("#!", "#SBATCH", "#PBS")) and "logs" not in line
    ]
    folder, python = shlex.quote(str(Path.cwd())), shlex.quote(sys.executable)
    body = f"cd {folder}; {python} driver.py >out 2>err; touch over"
    Path("job.sh").write_text("\n".join([*header, body, ""]))
    output_of(SUBMIT[batch.kind], "job.sh")
    wait_for(Path("over").exists)
    assert "Using the allocation" in Path("err").read_text()
    assert Path("out").read_text() == f"{[('0', True)] * 2 + [('1', True)] * 2}\n"


def test_when_everything_is_killed_at_once_results_are_still_read_and_the_state_is_stopped(
    own_slurm,
):
    tasks = "WORK:gated_after --grid i=0:999 --grid ended=10"
    cli(f"submit run {tasks} --detach {own_slurm.flags(max_jobs=1, file_latency=1)}")
    [held] = wait_for(lambda: work.noted("held"))
    early = [*work.noted("end"), held]
    manager, slot = psutil.Process(manager_pid()), psutil.Process(work.pid_of(held))
    manager.suspend()
    work.open_gate()
    wait_for(lambda: held in work.noted("end") and slot.status() == psutil.STATUS_SLEEPING)
    slot.parent().kill()
    manager.kill()
    wait_for(lambda: not processes())
    assert status()["state"] == "stopped"
    assert [results()[i] for i in early] == [i * i for i in early]
    cli("resume run")
    assert work.noted("start").count(held) == 1
    assert results() == squares(1000)


def test_managers_that_keep_dying_are_counted_and_given_up(monkeypatch, folder):
    Path("sitecustomize.py").write_text(
        "import os, sys\n"
        "def die(event, args):\n"
        "    if event == 'import' and args[0].endswith('.manager.loop'):\n"
        "        print('out of memory', flush=True); os._exit(9)\n"
        "sys.addaudithook(die)"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder))
    said = cli("submit run WORK:square --grid i=1 --scheduler local", expect=1).stderr
    for told in (said, status()["reason"]):
        assert "10 managers in a row" in told
        assert "out of memory" in told
    assert len(list(Path("run/leases").iterdir())) == 10


def test_a_manager_whose_head_never_starts_is_replaced(monkeypatch, folder):
    Path("sitecustomize.py").write_text(
        "import sys, threading\n"
        "def hang(event, args):\n"
        "    if event == 'import' and args[0] == 'distributed':\n"
        "        threading.Event().wait()\n"
        "if sys.orig_argv[2:3] == ['hpcdispatch.manager'] and sys.orig_argv[4] == '1':\n"
        "    sys.addaudithook(hang)"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder))
    cli("submit run WORK:square --grid i=3 --scheduler local --takeover-after 6s")
    assert results() == [9]
    assert "or Ray did not start within" in Path("run/leases/000001/log").read_text()


def test_a_script_whose_edit_fails_shows_in_the_status(own_slurm):
    text = here(f"script run WORK:square --grid i=1 {own_slurm.flags()}").stdout
    assert "Next: submit the script" in here("status run").stdout
    Path("job.sh").write_text(text.replace("\njob_name=", "\nno-module load || exit\njob_name=", 1))
    output_of("sbatch", "job.sh")
    wait_for(lambda: "no-module: command not found" in status()["reason"])
