"""Running the same thing again, after a success, a failure, a kill or a cancel."""

import itertools
import os
import signal
from pathlib import Path

import pytest

import hpcdispatch as hd

import work
from helpers import (
    cli,
    copy_work,
    finished,
    here,
    job_ids,
    processes,
    results,
    script,
    squares,
    start_cli,
    status,
    wait_for,
)

GATED = "submit run WORK:gated_after --grid i=0:99 --grid ended=50"


def dispatcher():
    return hd.Dispatcher("run", hd.Local(cores=1))


def test_equal_calls_are_separate_tasks_today_and_on_the_rerun(capsys):
    with dispatcher() as d:
        d.map(work.square, [1, 1, 1])
        keys = [future.key for future in d.futures()]
    with dispatcher() as d:
        assert [d.submit(work.square, 1).key for _ in range(4)][:3] == keys
    assert work.noted("start") == [1] * 4
    assert "3 finished tasks reused" in capsys.readouterr().err


def test_version_and_key_decide_identity_and_names_group():
    with dispatcher() as d:
        d.options(name="first").submit(work.square, 2)
        assert d.options(key="mine").submit(work.square, 3).key == "mine"
    with dispatcher() as d:
        d.options(version="2").submit(work.square, 2)
        assert d.options(key="mine").submit(work.square, 99).result() == 9
        assert [future.result() for future in d.futures("first")] == [4]
        assert "mine" in [future.key for future in d.futures()]
    with dispatcher() as d:
        d.options(name="renamed").submit(work.square, 2)
    assert [row["result"] for row in hd.Run("run").results("renamed")] == [4]
    assert work.noted("start") == [2, 3, 2]
    assert [row["version"] for row in hd.Run("run").results("square")] == [None, "2"]


def test_a_rerun_and_a_resume_retry_only_what_failed():
    Path("fragile.py").write_text(
        "import work, os\n"
        "def f(i): return work.fail_on(i, [] if os.path.exists('gate') else [1, 3])"
    )
    copy_work()
    line = "submit run fragile.py:f --grid i=0:4 --scheduler local"
    assert "ValueError: " in cli(line, expect=1).stderr
    assert "3 finished tasks reused, 2 failed" in cli(line, expect=1).stderr
    assert status()["state"] == "failed"
    logs = cli("logs run --failed --all").stdout
    assert "f(i=3)" in logs
    assert "ValueError: 3 is bad" in logs
    assert "f(i=1), failed" in cli(f"logs run --task {logs.split()[2][:10]}").stdout
    Path("fragile.py").unlink()
    work.open_gate()
    assert "code is as it was submitted" in cli("resume run").stderr
    assert results() == list(range(5))
    assert sorted(work.noted("start")) == [0, 1, 1, 1, 2, 3, 3, 3, 4]
    assert "Nothing is left" in cli("resume run").stderr


@pytest.mark.quick
def test_a_killed_client_is_started_again_and_adopts_the_live_job(slurm):
    line = f"{GATED} {slurm.flags(max_jobs=1)}"
    first = start_cli(line)
    wait_for(lambda: work.noted("held") and status()["tasks"]["done"] == 50)
    first.kill()
    finished(first, expect=-9)
    second = start_cli(line)
    said = second.stderr.readline()
    assert "50 finished tasks reused, 50 already submitted" in said
    work.open_gate()
    finished(second)
    assert sorted(work.noted("start")) == list(range(100))
    assert results() == squares(100)
    assert len(job_ids()) == 1


def test_a_killed_script_that_nobody_restarts_leaves_nothing_behind(slurm):
    source = (
        "import hpcdispatch as hd, work\n"
        f"d = hd.Dispatcher('run', hd.SLURM(max_jobs=2, **{slurm.options}))\n"
        "list(d.map(work.gated, range(10)))"
    )
    client = script(source)
    wait_for(lambda: work.noted("start"))
    client.kill()
    finished(client, expect=-9)
    work.open_gate()
    wait_for(lambda: not processes())
    assert (status()["state"], results(), slurm.queued()) == ("done", squares(10), [])


@pytest.mark.parametrize("looks", range(1, 5))
def test_a_folder_that_another_client_makes_between_two_looks_is_no_file(looks, monkeypatch):
    def stat(path, **options):
        try:
            return real_stat(path, **options)
        except FileNotFoundError:
            if str(path) == run and next(misses) == looks:
                Path(run).mkdir()
            raise

    real_stat, run, misses = os.stat, str(Path("run").absolute()), itertools.count(1)
    monkeypatch.setattr(os, "stat", stat)
    with hd.Dispatcher(run, hd.Local(cores=1)) as d:
        assert d.futures() == []


def test_the_same_run_started_twice_at_once_runs_each_task_once(slurm):
    source = (
        "import hpcdispatch as hd, work\n"
        f"with hd.Dispatcher('run', hd.SLURM(max_jobs=2, **{slurm.options})) as d:\n"
        "    print(list(d.map(work.square, range(40), [0.05] * 40)))"
    )
    clients = [script(source, name=f"script{n}.py") for n in range(2)]
    assert [finished(client).stdout for client in clients] == [f"{squares(40)}\n"] * 2
    assert sorted(work.noted("start")) == list(range(40))
    assert len(job_ids()) <= 2


def test_the_newest_submission_goes_first(capsys):
    with dispatcher() as d:
        d.map(work.gated, range(5))
        wait_for(lambda: work.noted("start"))
        d.detach()
    assert "hpcdispatch cancel run" in capsys.readouterr().err
    with dispatcher() as d:
        d.submit(work.square, 9)
        d.detach()
    assert "5 unfinished tasks from before" in capsys.readouterr().err
    work.open_gate()
    assert hd.Run("run").wait()["state"] == "done"
    assert work.noted("start").index(9) == 1


def test_ctrl_c_leaves_a_batch_run_going(slurm):
    client = start_cli(f"{GATED} {slurm.flags(max_jobs=1)}")
    wait_for(lambda: work.noted("held"))
    client.send_signal(signal.SIGINT)
    assert "hpcdispatch cancel run" in finished(client, expect=130).stderr
    work.open_gate()
    wait_for(lambda: status()["state"] == "done")


def test_ctrl_c_stops_a_local_run_and_resume_goes_on():
    client = start_cli(f"{GATED} --scheduler local --cores 1")
    wait_for(lambda: work.noted("held"))
    client.send_signal(signal.SIGINT)
    finished(client, expect=130)
    wait_for(lambda: not processes())
    assert (status()["state"], status()["tasks"]["done"]) == ("stopped", 50)
    work.open_gate()
    cli("resume run")
    assert results() == squares(100)


def test_a_script_that_just_ends_lets_the_run_go_on():
    source = (
        "import hpcdispatch as hd, work\nhd.Dispatcher('run', hd.Local()).submit(work.gated, 3)"
    )
    assert "The run goes on" in finished(script(source)).stderr
    work.open_gate()
    wait_for(lambda: results() == [9])


def test_resume_undoes_a_cancel_unless_something_was_submitted_since():
    run = "submit run WORK:gated --scheduler local --cores 1 --detach"
    cli(f"{run} --grid i=1 --name early")
    cli("cancel run")
    cli(f"{run} --grid i=2 --name late")
    hd.Run("run").cancel()
    work.open_gate()
    hd.Run("run").resume()
    assert hd.Run("run").wait()["state"] == "done"
    assert [row["status"] for row in hd.Run("run").results()] == ["cancelled", "done"]


def test_a_map_whose_input_was_cut_off_is_never_done():
    def inputs(is_cut):
        yield from range(3)
        if is_cut:
            raise OSError("the input's file has gone")

    with pytest.raises(OSError, match="has gone"), dispatcher() as d:
        d.map(work.square, inputs(is_cut=True))
    assert (status()["state"], results()) == ("stopped", squares(3))
    assert "cut off" in cli("resume run", expect=1).stderr
    with dispatcher() as d:
        d.map(work.square, inputs(is_cut=False))
    assert status()["state"] == "done"


def test_a_changed_pool_drains_the_running_job(slurm):
    cli(f"submit run WORK:gated --grid i=0:2 --detach {slurm.flags(max_jobs=1, env='POOL=old')}")
    wait_for(lambda: work.noted("start"))
    cli("resume run --env POOL=new --walltime 2h --detach")
    work.open_gate()
    hd.Run("run").wait()
    assert work.noted("start") == [0, 1, 2]
    assert len(job_ids()) == 2
    assert work.pid_of(0) != work.pid_of(1)


def test_another_backend_is_refused_while_jobs_live():
    cli("submit run WORK:gated --grid i=1 --scheduler local --detach")
    said = cli("submit run WORK:gated --grid i=2 --scheduler local --backend ray", expect=2).stderr
    assert "'dask'" in said
    assert status()["tasks"]["total"] == 1
    cli("cancel run")


def test_looking_at_a_run_leaves_its_jobs_as_they_were_asked_for():
    with hd.Dispatcher("run", hd.Local(cores=1, env={"POOL": "first"})) as d:
        d.submit(lambda _: os.getenv("POOL"), d.submit(work.gated, 1))
        d.detach()
    with hd.Dispatcher("run", hd.Local(env={"POOL": "second"})) as d:
        futures = d.futures()
        work.open_gate()
        d.wait(timeout="10m")
    assert ([future.result() for future in futures], len(job_ids())) == ([1, "first"], 1)


def test_directives_do_not_follow_a_run_to_another_scheduler(standin):
    cli("script run WORK:square --grid i=3 --scheduler slurm --directive=--exclusive --qos long")
    said = cli("resume run --scheduler pbs --manager here --poll-interval 1").stderr
    assert "do not carry over to PBS: directives, qos" in said
    assert results() == [9]


def test_a_fixed_row_can_take_the_place_of_the_one_that_failed():
    def submit(rows, expect):
        Path("rows.csv").write_text(f"id,file\n{rows}")
        work_flags = "--shell 'cat {file} > {id}.out' --outputs {id}.out"
        return here(f"submit run --scheduler local --params rows.csv {work_flags}", expect).stderr

    Path("in put").write_text("data")
    assert "`cat 'in  put' > b.out` ended" in submit("a,in put\nb,in  put", expect=1)
    assert "also has 1 failed task" in submit("a,in put\nb,in put", expect=0)
    assert "Skipping 1 task" in here("resume run").stderr
    assert Path("b.out").read_text() == "data"

    assert "1 task cancelled" in here("cancel run --failed").stderr
    assert (status()["state"], status()["failures"]) == ("done", [])
    assert "Nothing is left" in here("resume run").stderr
    table = here("results run --status done --format tsv").stdout
    assert [row.split("\t")[:2] for row in table.splitlines()[1:]] == [
        ["a", "in put"],
        ["b", "in put"],
    ]
    assert "1 failed or cancelled retried" in submit("b,in  put", expect=1)
