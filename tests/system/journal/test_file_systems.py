"""Shared file systems at their worst: torn, damaged, late, full, lockless, and with odd clocks."""

import shlex
import subprocess
from pathlib import Path

import psutil
import pytest

import hpcdispatch as hd

import work
from helpers import cli, cli_argv, finished, job_ids, results, squares, start_cli, status, wait_for

LINE = "submit run WORK:square --grid i=0:49 --grid seconds=0.01 --scheduler local"


def contents():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def in_the_middle(data):
    return data[: len(data) // 2] + bytes(40) + data[len(data) // 2 + 40 :]


@pytest.mark.parametrize(
    "harm",
    [lambda data: data[:-7], lambda data: data[:-300] + bytes(300), in_the_middle],
    ids=["torn", "zero-filled", "middle"],
)
def test_damage_to_any_journal_is_reported_and_loses_no_result(harm):
    cli(LINE)
    for journal in ("leases/000001/journal", "clients/000001/journal"):
        path = Path("run", journal)
        path.write_bytes(damaged := harm(path.read_bytes()))
        assert f"{journal} is damaged from byte" in cli("status run").stdout
        assert "damaged" in cli(LINE).stderr
        assert (status()["state"], sorted(results())) == ("done", squares(50))
        assert path.read_bytes() == damaged
    assert sorted(work.noted("start")) == list(range(50))


def test_when_every_copy_is_cut_short_only_the_rest_runs_again():
    cli(LINE)
    for path in [*Path("run").glob("jobs/*/*.journal"), Path("run/leases/000001/journal")]:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    kept = {row["i"] for row in hd.Run("run").results() if row["status"] == "done"}
    cli(LINE)
    assert 0 < len(kept) < 50
    assert sorted(work.noted("start")[50:]) == sorted(set(range(50)) - kept)
    assert results() == squares(50)


@pytest.mark.parametrize(
    ("marker", "complaint"), [("3\n", "Upgrade hpcdispatch"), ("\0\0", "damaged")]
)
def test_a_format_that_cannot_be_read_is_refused_and_left_alone(marker, complaint):
    cli(LINE)
    Path("run/hpcdispatch-format").write_text(marker)
    before = contents()
    for line in (LINE, "status run", "resume run", "cancel run"):
        said = cli(line, expect=2).stderr
        assert complaint in said
        assert "run/hpcdispatch-format" in said
    assert contents() == before


def test_a_damaged_value_is_named_and_hides_no_other_row():
    with hd.Dispatcher("run", hd.Local()) as d:
        d.map(bytes, [100_000, 1])
    [blob] = [
        path for path in Path("run/blobs").iterdir() if 100_000 < path.stat().st_size < 100_100
    ]
    blob.write_bytes(blob.read_bytes()[:-1])
    damaged, good = hd.Run("run").results()
    assert f"{blob.name} is damaged" in damaged["error"]
    assert good["result"] == b"\0"


def test_outcomes_that_show_only_after_the_job_has_left_the_queue_count(own_slurm):
    with hd.Dispatcher("run", own_slurm.scheduler(), file_latency="5m") as d:
        future = d.submit(work.gated, 3)
        wait_for(lambda: future.running() and work.noted("start"))
        slot = psutil.Process(work.pid_of(3))
        runner, manager = slot.parent(), psutil.Process(status()["manager"]["pid"])
        [journal] = Path("run").glob("jobs/*/0.journal")
        for process in (runner, manager):
            process.suspend()
        visible = journal.stat().st_size + 20
        work.open_gate()
        wait_for(lambda: journal.stat().st_size > visible)
        whole = journal.read_bytes()
        journal.write_bytes(whole[:visible])
        runner.kill()
        wait_for(lambda: not own_slurm.queued())
        manager.resume()
        wait_for(lambda: job_ids("ended"))
        assert not future.done()
        journal.write_bytes(whole)
        assert future.result() == 9
    assert (work.noted("start"), len(job_ids())) == ([3], 1)


def test_a_full_disk_stops_the_run_and_it_resumes(isolated):
    Path("task.py").write_text("import os\ndef f(i): return i, os.urandom(20_000).hex()")
    line = shlex.join(cli_argv("submit small/run task.py:f --grid i=0:99 --scheduler local"))
    steps = f"""
        mkdir small && mount -t tmpfs -o size=3m tmpfs small
        {line} 2>said; echo $?
        mount -o remount,size=30m small
        {line}; echo $?
        cp -a small/run run
    """
    done = subprocess.run(
        ["unshare", "--mount", "bash", "-c", steps], capture_output=True, text=True
    )
    assert done.stdout.split() == ["1", "0"], done.stderr
    assert "No space left on device" in Path("said").read_text()
    assert "Traceback" not in Path("said").read_text()
    assert " 0 finished tasks reused" not in done.stderr
    assert [result[0] for result in results()] == list(range(100))


def test_file_locks_may_fail(monkeypatch, folder):
    Path("sitecustomize.py").write_text(
        "import fcntl\ndef refuse(*_): raise OSError(37, 'No locks')\n"
        "fcntl.flock = fcntl.lockf = refuse"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder))
    cli(LINE)
    assert results() == squares(50)


@pytest.mark.parametrize("days", [3, -3])
def test_the_login_nodes_clock_may_be_days_off(standin, monkeypatch, folder, days):
    skew = f"import time\nreal = time.time\ntime.time = lambda: real() + {days} * 86400"
    Path("sitecustomize.py").write_text(skew)
    monkeypatch.setenv("PYTHONPATH", str(folder))  # Which PBS does not pass on to jobs.
    cli("submit run WORK:square --grid i=0:9 --scheduler pbs --max-jobs 1 --walltime 5m")
    assert (results(), len(job_ids())) == (squares(10), 1)


def test_files_grow_with_jobs_and_not_with_tasks():
    with hd.Dispatcher("run", hd.Local()) as d:
        assert sum(d.map(abs, range(20_000))) == sum(range(20_000))
    assert len(contents()) < 25


def test_a_failure_to_write_the_summary_stops_nothing():
    cli(LINE)
    Path("run/summary.json").unlink()
    Path("run/summary.json").mkdir()
    cli(LINE.replace("0:49", "0:59"))
    assert (status()["state"], results()) == ("done", squares(60))


def test_storing_a_value_again_repairs_its_damaged_file():
    cli(LINE)
    [modules] = Path("run/blobs").iterdir()
    modules.write_bytes(bytes(modules.stat().st_size))
    cli(LINE.replace("0:49", "0:59"))
    assert results() == squares(60)


def test_a_node_journal_that_shows_zeros_at_first_is_read_in_the_end():
    flags = "--scheduler local --cores 1 --detach"
    cli(f"submit run WORK:gated --grid i=3 {flags}")
    wait_for(lambda: work.noted("start"))
    manager, slot = psutil.Process(status()["manager"]["pid"]), psutil.Process(work.pid_of(3))
    runner, [journal] = slot.parent(), Path("run").glob("jobs/*/0.journal")
    runner.suspend()
    manager.kill()
    visible = journal.stat().st_size
    work.open_gate()
    wait_for(lambda: journal.stat().st_size > visible)
    whole = journal.read_bytes()
    journal.write_bytes(whole[:visible].ljust(len(whole), b"\0"))
    client = start_cli("resume run")
    wait_for(Path("run/leases/000002/credential").exists)
    journal.write_bytes(whole)
    runner.resume()
    finished(client)
    assert (results(), work.noted("start")) == ([9], [3])
