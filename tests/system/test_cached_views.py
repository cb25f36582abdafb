"""The main job and takeovers on the test bed, whose hosts cache what they see for 60 s."""

import json
import sys
from pathlib import Path

import pytest

import hpcdispatch as hd

import work
from helpers import (
    copy_work,
    finished,
    job_ids,
    processes,
    results,
    squares,
    start,
    start_on,
    status,
    wait_for,
)

SLURM = "--scheduler slurm --cores 2 --poll-interval 2s"


def check_each_ran_once(hosts, tasks):
    wait_for(lambda: not processes("hpcdispatch") and not hosts.ask("squeue", "-h"))
    assert sorted(work.noted("start")) == list(range(tasks))
    assert (status()["state"], status()["damage"], results()) == ("done", [], squares(tasks))
    for seal in Path("run/leases").glob("*/sealed"):
        assert int(seal.read_text()) == seal.with_name("journal").stat().st_size


def test_the_main_job_with_no_option_tuned(hosts):
    line = "submit run WORK:simulate --grid i=0:249 --scheduler slurm --walltime 1m --max-jobs 2"
    finished(start_on(hosts, line))
    assert len(job_ids()) > 2
    rows = finished(start_on(hosts, "results run --format jsonl", hosts.login2)).stdout
    assert [json.loads(row)["result"] for row in rows.splitlines()] == squares(250)
    check_each_ran_once(hosts, 250)


def test_a_task_is_watched_paused_and_forgotten_from_another_login_node(hosts):
    def there(line):
        return finished(start_on(hosts, line, hosts.login2))

    Path("train.py").write_text("""
import time, hpcdispatch as hd
def train(i):
    for step in range(10**6):
        print("step", step, "." * 999)
        hd.current_task().report(step=step)
        hd.checkpoint(step, every="1h")
        time.sleep(0.1)
""")
    finished(start_on(hosts, f"submit run train.py:train --grid i=1 {SLURM} --detach"))
    wait_for(lambda: "step=" in (shown := there("logs run --task i=1").stdout) and "..." in shown)
    there("pause run")
    assert hd.Run("run").checkpoint("i=1") > 0
    assert "1 task forgotten" in there("forget run --task i=1 --yes").stderr
    wait_for(lambda: not processes("hpcdispatch") and not hosts.ask("squeue", "-h"))
    assert (results(), list(Path("run/tasks").iterdir())) == ([], [])


def test_a_successor_sees_all_that_a_manager_in_a_job_has_accepted(hosts):
    copy_work()
    source = """
import time, hpcdispatch as hd, work
slurm = hd.SLURM(cores=2, walltime="20m", max_jobs=3, poll_interval="2s")
with hd.Dispatcher("run", slurm, manager="job") as d:
    d.submit(work.square, 0, 12)
    while not work.noted("start"):  # So that the manager in the job submits the other jobs.
        time.sleep(0.1)
    d.map(work.square, range(1, 25), [3] * 24)
"""
    Path("go.py").write_text(source)
    finished(start(*hosts.argv(hosts.login, sys.executable, "go.py")))
    check_each_ran_once(hosts, 25)
    assert list(Path("run/leases").glob("*/sealed"))
    assert len(job_ids()) == len(list(Path("run/jobs").iterdir()))


def kill_all_on(host):
    for process in processes("hpcdispatch"):
        if host.has(process.pid):
            process.kill()


GATED = f"submit run WORK:gated_after --grid i=0:19 --grid ended=10 {SLURM} --max-jobs 2"


@pytest.mark.parametrize("hosts", [20], indirect=True)
def test_a_node_takes_over_from_a_login_node_that_is_gone(hosts, backend):
    flags = f"--backend {backend} --takeover-after 10s --file-latency 20s"
    client = start_on(hosts, f"{GATED} {flags}")
    wait_for(lambda: len(work.noted("held")) == 4)
    kill_all_on(hosts.login)
    client.communicate()
    work.open_gate()
    wait_for(lambda: status()["state"] == "done")
    check_each_ran_once(hosts, 20)


def test_another_login_node_joins_a_run_that_it_looked_for_too_early(hosts):
    assert "does not exist" in finished(start_on(hosts, "status run", hosts.login2), 2).stderr
    first = start_on(hosts, GATED)
    wait_for(lambda: work.noted("held"))
    second = start_on(hosts, GATED, hosts.login2)
    wait_for(lambda: Path("run/clients/000002/journal").exists() or second.poll() is not None)
    work.open_gate()
    finished(first)
    finished(second)
    check_each_ran_once(hosts, 20)


def test_the_same_line_on_another_login_node_reuses_what_has_just_finished(hosts):
    line = f"submit run WORK:square {SLURM} --max-jobs 1 --grid i=0:"
    finished(start_on(hosts, f"{line}4"))
    finished(start_on(hosts, "status run", hosts.login2))
    finished(start_on(hosts, f"{line}9"))
    finished(start_on(hosts, f"{line}14", hosts.login2))
    check_each_ran_once(hosts, 15)


def test_an_output_that_a_node_has_just_made_is_not_taken_for_lost(hosts):
    """The login node asks for it too early, and so has cached that it is absent."""
    task = "--outputs shared/out/a --shell 'echo start 0 >>record; >shared/out/a'"
    hosts.login.run(f"test ! -e {hosts.folder}/out/a")
    for _ in range(2):
        finished(start_on(hosts, f"submit run {SLURM} {task}"))
    assert work.noted("start") == [0]


def test_the_doctor_finds_nothing_wrong(hosts):
    finished(start_on(hosts, f"doctor shared {SLURM}"))
    assert list(Path("shared").iterdir()) == []


def test_a_parent_outlasts_the_walltimes_that_its_children_need(hosts):
    copy_work()
    Path("tree.py").write_text("""
import hpcdispatch as hd, work
def parent(count):
    work.note("parent", 0)
    return sum(hd.current_task().dispatcher.map(work.simulate, range(count)))
""")
    jobs = "--scheduler slurm --walltime 1m --max-jobs 1"
    finished(start_on(hosts, f"submit run tree.py:parent --grid count=150 {jobs}"))
    wait_for(lambda: not processes("hpcdispatch") and not hosts.ask("squeue", "-h"))
    assert (results()[0], status()["damage"]) == (sum(squares(150)), [])
    assert sorted(work.noted("start")) == list(range(150))
    assert len(work.noted("parent")) > 1
