"""Getting the disk back: `clean` and `forget`."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

import hpcdispatch as hd

import work
from helpers import cli, finished, here, results, script, status, wait_for


def make(i, size, table=None):
    (hd.current_task().dir / "note").write_text(str(i))
    hd.checkpoint(os.urandom(200_000))
    if i < 0:
        raise ValueError(i)
    return numpy.random.default_rng(i).bytes(size)


def value(i, size):
    return numpy.random.default_rng(i).bytes(size)


@pytest.fixture(scope="module")
def two_sweeps(tmp_path_factory):
    """Results in files and in the journals. `good` shares one of each, and a table, with `bad`."""
    run, shared = tmp_path_factory.mktemp("sweeps") / "run", bytes(300_000)
    with hd.Dispatcher(run, hd.Local(cores=2)) as d:
        for name, numbers in (("bad", range(10)), ("good", [3, 20, -1])):
            for i in numbers:
                table = value(99, 400_000) if i == 5 else shared
                for size in (50_000, 500_000):
                    d.options(name=name, version=name).submit(make, i, size, table)
        d.options(name="good", ranks=2).submit(value, 30, 100_000)
    return run


@pytest.fixture
def run(two_sweeps):
    shutil.copytree(two_sweeps, "run")
    return hd.Run("run")


GOOD = [value(i, size) for i in (3, 20) for size in (50_000, 500_000)]
GOOD += [None, None, [value(30, 100_000)] * 2]


def check_good(run):
    rows = run.results("good")
    assert [row["result"] for row in rows] == GOOD
    assert all(row["table"] == bytes(300_000) for row in rows[:6])
    assert run.status()["damage"] == []


def test_clean_takes_the_checkpoints_of_finished_tasks_and_nothing_that_a_row_needs(run):
    before, rows = status()["size"], run.results(columns="+dir")
    assert "would be freed" in here("clean run --dry-run").stderr
    assert status()["size"] == before
    assert 24 * 200_000 < run.clean() < 25 * 210_000
    assert status()["size"] < before - 24 * 200_000
    assert run.results(columns="+dir") == rows
    assert Path(rows[2]["dir"], "note").read_text() == "1"
    assert run.checkpoint("i=20,size=50000") is None
    assert len(run.checkpoint("i=-1,size=50000")) == 200_000
    assert "nothing to remove" in here("clean run").stderr


def test_a_new_value_stays_since_the_journal_that_names_it_may_not_show_here_yet(run):
    old, new = (Path("run/blobs", letter * 32) for letter in "ab")
    old.touch(), new.touch()
    os.utime(old, (0, 0))
    run.clean()
    assert (old.exists(), new.exists()) == (False, True)


def test_forget_asks_and_then_frees_all_that_no_other_task_has(run):
    before = status()["size"]
    assert "Add --name" in here("forget run --yes", expect=2).stderr
    asked = cli("forget run --name bad", expect=2, input="n\n").stderr
    assert "20 tasks permanently" in asked
    assert "bad: 20 done" in asked
    assert status()["tasks"]["total"] == 27
    with hd.Dispatcher("run", hd.Local()) as d:
        unread = d.futures("good")
    assert "20 tasks forgotten" in cli("forget run --name bad", input="y\n").stderr
    checkpoints, files, in_journals = 20 * 200_000, 9 * 500_000 + 400_000, 2 * 10 * 40_000
    assert status()["size"] < before - checkpoints - files - in_journals
    assert unread[0].result() == GOOD[0], "a process that has the run open can still read it"
    assert "bad" not in here("results run --all --columns task_name").stdout
    assert list(status()["names"]) == ["good"]
    check_good(run)
    for cache in ("snapshot", "summary.json"):
        Path("run", cache).unlink()
    check_good(run)


def test_a_kill_before_any_change_to_a_file_loses_nothing_else(two_sweeps):
    """It is killed again and again, each time a few changes further on."""
    killed = """
import os, sys, hpcdispatch as hd
from hpcdispatch.client.run import Run
for allowed in range(0, 1000, 3):
    if not (child := os.fork()):
        def count(event, arguments, left=[allowed]):
            if event in ("os.remove", "os.rename", "os.rmdir"):
                left[0] -= 1
                left[0] < 0 and os.kill(os.getpid(), 9)
        sys.addaudithook(count)
        Run("run").forget("bad"), Run("run").clean()
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    print(status, flush=True)
    input()
    if not status:
        break
"""
    shutil.copytree(two_sweeps, "run")
    kills = 0
    with subprocess.Popen([sys.executable, "-c", killed], stdin=-1, stdout=-1, text=True) as killer:
        for line in killer.stdout:
            kills += int(line) == signal.SIGKILL
            check_good(hd.Run("run"))
            print(file=killer.stdin, flush=True)
    assert (killer.returncode, int(line), kills > 5) == (0, 0, True)
    assert status()["size"] < 3_500_000


def test_forget_spares_what_unfinished_tasks_need_and_a_forgotten_task_runs_afresh():
    program = """
import os, work, hpcdispatch as hd
def draw():
    return os.urandom(100_000)
def start_of(data):
    work.wait_for_gate()
    return data[:4].hex()
with hd.Dispatcher("run", hd.Local(cores=1)) as d:
    d.submit(os.urandom, 200_000)
    print(d.submit(start_of, d.submit(draw)).result())
"""
    first = script(program)
    wait_for(lambda: Path("run/leases").exists() and status()["tasks"]["done"] == 2)
    assert "1 unfinished task" in here("forget run --name draw --yes", expect=2).stderr
    assert "once the run has ended" in here("forget run --name urandom --yes").stderr
    assert sum(path.stat().st_size > 200_000 for path in Path("run/blobs").iterdir()) == 1
    work.open_gate()
    before = finished(first).stdout
    assert hd.Run("run").forget("draw") == 1
    assert max(path.stat().st_size for path in Path("run/blobs").iterdir()) < 100_000
    assert "was forgotten" in here("resume run --name start_of --force", expect=2).stderr
    assert results() == [before.strip()]
    after = finished(script(program)).stdout
    assert after != before
    assert [row["result"] for row in hd.Run("run").results("start_of")] == [after.strip()]


def test_clean_spares_what_is_stored_or_finishes_while_it_runs(monkeypatch):
    def late():
        work.wait_for_gate()
        return bytes(100_000)

    def finish_first(unneeded):
        work.open_gate()
        hd.Run("run").wait()
        return []

    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        grid = [{"data": bytes(200_000)}, {"data": CleansWhenPickled()}]
        assert list(d.parameter_sweep(lambda data: len(data), grid)) == [200_000, 0]
        d.submit(late)
        d.detach()
    monkeypatch.setattr("hpcdispatch.client.disk._Unneeded.of_tasks", finish_first)
    hd.Run("run").clean()
    assert results()[-1] == bytes(100_000)


class CleansWhenPickled:
    def __reduce__(self):
        hd.Run("run").clean()
        return bytes, ()


def test_an_open_dispatcher_can_go_on_after_its_tasks_were_forgotten():
    with hd.Dispatcher("run", hd.Local(cores=1), idle_timeout=0) as d:
        assert d.submit(work.square, 2).result() == 4
        wait_for(lambda: not status()["manager"])
        assert "has left the run" in here("forget run --name square --yes").stderr
        assert d.submit(work.square, 3).result(timeout=60) == 9


def test_a_gangs_result_stays_after_it_was_kept_for_a_task_that_is_none():
    for options in ({"ranks": 2}, {"name": "other"}):
        with hd.Dispatcher("run", hd.Local(cores=2), on_code_change="keep") as d:
            d.options(**options).submit(bytes, 100_000)
    hd.Run("run").clean()
    assert results() == [[bytes(100_000)] * 2]


def test_a_result_still_rests_on_what_an_earlier_attempt_read_after_clean():
    program = """
import hpcdispatch as hd
def load():
    if (text := hd.restore()) is None:
        hd.checkpoint(open("data.txt").read())
        raise OSError
    return text
with hd.Dispatcher("run", hd.Local(cores=1), max_retries=1) as d:
    print(d.submit(load).result())
"""
    Path("data.txt").write_text("old")
    finished(script(program))
    assert hd.Run("run").clean()
    Path("data.txt").write_text("newer")
    assert "the file data.txt" in finished(script(program), expect=1).stderr
