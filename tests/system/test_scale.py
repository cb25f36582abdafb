"""Large runs. How fast they are is for scripts/benchmark to say."""

import re
import signal
import subprocess
import sys
import threading
import tracemalloc
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
import pytest

import hpcdispatch as hd
from hpcdispatch.client.location import locate
from hpcdispatch.client.selection import Selection
from hpcdispatch.client.views.rows import Rows
from hpcdispatch.interrupts import deferred_interrupt
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.log import JournalReader
from hpcdispatch.journal.records import ClientRecord
from hpcdispatch.journal.replay import Replay

from helpers import TESTS, finished, script, status

PEAK = """
import os, re, hpcdispatch as hd

def peak(pid="self"):
    return int(re.search("VmHWM:.*?([0-9]+)", open(f"/proc/{pid}/status").read())[1]) * 1024
"""


def test_ordinary_tasks_give_an_early_first_result_and_leave_little_in_memory():
    """The caches are full after the first 60,000, and then a task took a kilobyte to keep."""
    program = script(f"""{PEAK}
import time

def ordinary(i):
    print("working on", i)
    return {{"i": i, "half": i / 2}}

def peaks():
    return peak(), peak(hd.Run("run").status()["manager"]["pid"])

def inputs():
    for start in range(0, 120_000, 10_000):
        while hd.Run("run").status()["tasks"]["done"] < start:
            time.sleep(0.2)
        before.extend(peaks() if start == 60_000 else ())
        yield from range(start, start + 10_000)

before = []
with hd.Dispatcher("run", hd.Local(cores=1)) as d:
    assert all(result["i"] == i for i, result in enumerate(d.map(ordinary, inputs())))
    print(*((now - then) // 60_000 for now, then in zip(peaks(), before)))
""")
    bytes_each = list(map(int, finished(program).stdout.splitlines()[-1].split()))
    assert status()["tasks"]["done"] == 120_000
    assert max(bytes_each) < 300, bytes_each
    table = Replay(RunDirectory("run")).state.table
    assert table.totals["done"] == 120_000, "the manager left no snapshot"


def test_forget_takes_little_memory_for_each_task():
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        assert sum(d.map(bool, range(400_000))) == 399_999
    program = script(f"""{PEAK}
from hpcdispatch.cli import main

main(["clean", "run"], standalone_mode=False)
before = peak()
main("forget run --status done --yes".split(), standalone_mode=False)
print((peak() - before) // 400_000)
""")
    done = finished(program)
    assert "400,000 tasks forgotten" in done.stderr
    assert int(done.stdout.splitlines()[-1]) < 220


def test_no_record_grows_with_arguments_that_are_stored_singly():
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        pairs = [b"%040000d" % i for i in range(100)], [b"x" * 40_000] * 100
        assert list(d.map(min, *pairs)) == pairs[0]
    records = JournalReader(Path("run/clients/000001/journal").absolute(), ClientRecord).read()
    assert max(len(msgspec.msgpack.encode(record)) for record in records) < 2**19


def test_the_client_lets_go_of_the_callables_of_finished_calls():
    program = script("""
import gc, weakref, hpcdispatch as hd

class Simulation:
    def __init__(self, i):
        self.grid = bytes([i]) * 5_000_000
    def run(self):
        return self.grid[0]

alive = weakref.WeakSet()
with hd.Dispatcher("run", hd.Local(cores=1)) as d:
    for i in range(10):
        alive.add(simulation := Simulation(i))
        assert d.submit(simulation.run).result() == i
    gc.collect()
    print(len(alive))
""")
    assert int(finished(program).stdout) <= 2


def test_a_large_grid_is_not_held_whole():
    program = script(f"""{PEAK}
from hpcdispatch.cli import main

before = peak()
line = "submit run --scheduler local --dry-run --grid a=1:300 --grid b=1:1000 -- echo {{a}} {{b}}"
main(line.split(), standalone_mode=False)
print(peak() - before)
""")
    done = finished(program)
    assert "300,000 tasks" in done.stderr
    assert int(done.stdout.splitlines()[-1]) < 40 * 2**20


def test_a_sweep_too_large_to_hold_is_still_checked_whole_and_then_runs_in_order():
    def length(text, i):
        return len(text) + i

    grid = {"text": "x" * 60_000, "i": range(600)}
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        with pytest.raises(hd.DispatchError, match="cannot be pickled"):
            d.parameter_sweep(length, grid | {"i": [*range(600), threading.Lock()]})
        assert status()["tasks"]["total"] == 0
        assert list(d.parameter_sweep(length, grid)) == list(range(60_000, 60_600))


def test_a_grid_past_the_memory_limit_gets_a_message():
    program = script("""
import resource, psutil, hpcdispatch as hd

with hd.Dispatcher("run", hd.Local(cores=1)) as d:
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**26, -1))
    try:
        d.parameter_sweep(dict, ({"text": "%09999d" % i} for i in range(10**6)))
    except hd.DispatchError as error:
        print(error)
""")
    assert re.search(r"ran out of memory.*`ulimit -v`", finished(program).stdout)


def test_ctrl_c_while_tasks_are_recorded_leaves_a_dispatcher_that_gives_right_answers():
    program = script("""
import signal, pytest, hpcdispatch as hd
from hpcdispatch.journal.key_index import KeyIndex

def press(times, *call):
    def add(*arguments):
        KeyIndex.add = real
        for _ in range(times):
            signal.raise_signal(signal.SIGINT)
        return real(*arguments)
    KeyIndex.add = add
    with d._client.connection.mutex:  # Or another thread may record them, which no Ctrl-C reaches.
        pytest.raises(KeyboardInterrupt, d.map, *call)

real = KeyIndex.add
signal.signal(signal.SIGINT, signal.default_int_handler)
d = hd.Dispatcher("run", hd.Local(cores=1))
press(1, abs, range(-9, 0))
assert list(d.map(str, range(3))) == ["0", "1", "2"]
d.wait()
press(2, hex, range(9))
with pytest.raises(hd.DispatchError, match="Make a new Dispatcher"):
    d.submit(str, 5)
with hd.Dispatcher("run", hd.Local(cores=1)) as d:
    assert list(d.map(hex, range(2))) == ["0x0", "0x1"]
""")
    finished(program)
    hd.Run("run").cancel()


def test_a_handler_of_the_users_gets_each_ctrl_c_that_came_while_tasks_were_recorded():
    frames = []
    usual = signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        for presses in (1, 2):
            with suppress(KeyboardInterrupt), deferred_interrupt():
                for _ in range(presses):
                    signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert list(map(bool, frames)) == [True] * 3


def test_the_large_results_of_gangs_are_exported_one_at_a_time():
    with hd.Dispatcher("run", hd.Local(cores=2)) as d:
        list(d.options(ranks=2).map(bytes, range(10**6, 10**6 + 8)))
    tracemalloc.start()
    lengths = [len(row["result"][1]) for row in Rows(locate("run"), Selection())]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert lengths == list(range(10**6, 10**6 + 8))
    assert peak < 8 * 10**6


def test_equal_calls_keep_their_own_results_after_their_clients_journal_is_purged():
    program = script("""
import os, hpcdispatch as hd

def draw(n):
    return os.urandom(n).hex()

with hd.Dispatcher("run", hd.Local(cores=1)) as d:
    print(*d.map(draw, [8, 8, 8]))
""")
    first = finished(program).stdout
    Path("run/clients/000001/journal").unlink()
    assert len(set(first.split())) == 3
    assert finished(program).stdout == first


def test_a_job_manager_leaves_no_file_open():
    hd.Dispatcher("run", hd.Local(cores=1)).shutdown()
    hd.JobManager("run").run()
    assert not [f.path for f in psutil.Process().open_files() if f.path.startswith(str(Path.cwd()))]


def test_a_column_or_a_type_that_only_late_rows_have_is_exported():
    import pandas

    def late(i):
        return {"x": i} if i < 1100 else {"x": i + 0.5, "y": "late"}

    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        list(d.map(late, range(1102)))
    for name, read in (("a.csv", pandas.read_csv), ("a.parquet", pandas.read_parquet)):
        subprocess.run(
            [sys.executable, "-m", "hpcdispatch", "results", "run", "-o", name], check=True
        )
        assert list((frame := read(name)).x) == [*range(1100), 1100.5, 1101.5]
        assert list(frame.y.dropna()) == ["late"] * 2


@pytest.mark.parametrize(
    ("parts", "tables"),
    [
        ("rates start short cluster mixed", 6),
        ("array graphs commands adapters footprint reopen", 12),
        ("remote files mishaps nodes jobs", 8),
    ],
)
def test_the_benchmark_still_runs(own_slurm, monkeypatch, parts, tables):
    monkeypatch.setenv("PYTHONPATH", str(TESTS.parent / "scripts"))
    flags = f"--tiny --runs=1 --backends=dask --only {parts}".split()
    argv = [sys.executable, "-m", "benchmarks", *flags]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("\n## ") == tables
    # Of nine tasks, only the one that crashes in the last mishap may be missing.
    survivors = re.findall(r"(\d+) results in", done.stdout)
    assert survivors == (["9", "9", "8"] if "mishaps" in parts else [])
