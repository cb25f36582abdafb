"""Runs that are copied or moved, and people who work from several places."""

import os
import shutil
import stat
import sys
from pathlib import Path

import pytest

import hpcdispatch as hd

import work
from helpers import (
    cli,
    finished,
    here,
    job_ids,
    processes,
    results,
    squares,
    start,
    status,
    unavailable,
    wait_for,
)


def test_a_client_that_was_killed_on_another_host_keeps_no_later_job_waiting(own_slurm, isolated):
    source = """
import os, socket, hpcdispatch as hd
socket.sethostname("login2")
d = hd.Dispatcher("run", hd.SLURM(poll_interval="2s"), idle_timeout="1s", head_interface="lo")
d.submit(abs, -1).result()
os.kill(os.getpid(), 9)
"""
    finished(start("unshare", "--uts", sys.executable, "-c", source), expect=-9)
    wait_for(lambda: not processes())
    cli(f"submit run WORK:square --grid i=0:3 {own_slurm.flags(idle_timeout='1h')}")
    wait_for(lambda: not own_slurm.queued() and not processes())


def test_cancelling_a_copy_leaves_the_original_alone(site):
    cli(f"submit run WORK:gated --grid i=0:1 --detach {site.flags(max_jobs=1, file_latency=3)}")
    wait_for(lambda: work.noted("start") and job_ids("running"))
    shutil.copytree("run", "backup")
    assert "of which this is a copy" in here("status backup").stdout
    said = cli("cancel backup").stderr
    assert ("Waiting up to 3s" in said) == (site.kind != "local")
    assert status("backup")["state"] == "cancelled"
    work.open_gate()
    assert hd.Run("run").wait()["state"] == "done"
    assert (work.noted("start"), len(job_ids())) == ([0, 1], 1)


@pytest.fixture
def moved_project(own_slurm, monkeypatch, folder):
    """A run in `project/run`, of which one task failed while that was `scratch/run`."""
    Path("scratch").mkdir()
    monkeypatch.chdir("scratch")
    Path("task.py").write_text("def f(i): return i and open('input.txt').read()")
    cli(f"submit run task.py:f --grid i=0:1 {own_slurm.flags(max_jobs=1)}", expect=1)
    Path("input.txt").write_text("read")
    monkeypatch.chdir(folder)
    Path("scratch").rename("project")


def test_resume_follows_a_project_that_has_moved(moved_project):
    cli("resume project/run")
    assert (results("project/run"), len(job_ids(run="project/run"))) == ([0, "read"], 2)


def test_a_copy_of_a_project_is_resumed_in_the_copy(monkeypatch, folder):
    Path("original").mkdir()
    monkeypatch.chdir("original")
    Path("task.py").write_text("def f(): return open('input.txt').read()")
    cli("submit run task.py:f --scheduler local", expect=1)
    monkeypatch.chdir(folder)
    shutil.copytree("original", "copy")
    for name in ("original", "copy"):
        Path(name, "input.txt").write_text(name)
    for name in ("copy", "original"):
        cli(f"resume {name}/run")
        assert results(f"{name}/run") == [name]


def test_a_live_run_that_is_renamed_leaves_no_process_and_can_be_resumed(site):
    cli(f"submit old WORK:gated --grid i=0:1 --detach {site.flags(max_jobs=1, file_latency=1)}")
    wait_for(lambda: work.noted("start"))
    Path("old").rename("run")
    wait_for(lambda: not processes("hpcdispatch.manager"), timeout=60)
    work.open_gate()
    wait_for(lambda: not processes(), timeout=60)
    cli("resume run")
    assert (results(), work.noted("start")) == (squares(2), [0, 1])


def test_resume_spends_no_job_if_the_project_is_nowhere_to_be_found(moved_project):
    Path("a/b").mkdir(parents=True)
    Path("project/run").rename("a/b/run")
    said = cli("resume a/b/run", expect=2).stderr
    assert "scratch, which no longer exists" in said
    assert len(job_ids(run="a/b/run")) == 1


def test_nor_does_it_run_a_command_in_whatever_folder_now_holds_the_run(monkeypatch, folder):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    cli("submit run --scheduler local --shell 'touch out; false'", expect=1)
    monkeypatch.chdir(folder)
    Path("project/run").rename("run")
    shutil.rmtree("project")
    assert "project, which no longer exists" in cli("resume run", expect=2).stderr


def test_all_files_of_a_run_get_the_group_of_a_setgid_folder(own_slurm):
    groups = {4242} if os.geteuid() == 0 else {*os.getgroups()} - {os.getegid()}
    if not groups:
        unavailable("needs a second group")
    os.chown(".", -1, group := min(groups))
    Path().chmod(0o2770)

    def task():
        (hd.current_task().dir / "data").touch()
        return bytes(1_000_000)

    with hd.Dispatcher("run", own_slurm.scheduler()) as d:
        d.submit(task)
    assert {path.stat().st_gid for path in Path("run").rglob("*")} == {group}
    assert stat.S_IMODE(Path("run").stat().st_mode) == 0o2700


def test_add_pool_counts_after_a_later_client_has_submitted(own_slurm):
    held = own_slurm.scheduler(directives=["--hold"], max_jobs=1)
    with hd.Dispatcher("run", held) as first:
        values = first.map(work.square, range(2))
        with hd.Dispatcher("run", held) as later:
            later.submit(work.square, 2)
            later.detach()
        first.add_pool(hd.Local(cores=1))
        first.wait(timeout=120)
        assert list(values) == squares(2)
    assert hd.Run("run").wait()["state"] == "done"
