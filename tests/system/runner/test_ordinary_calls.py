"""A task is an ordinary call, and whatever it does only that task fails."""

import json
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import hpcdispatch as hd

import work
from helpers import cli, finished, results, script, wait_for


class Odd(Exception):
    def __init__(self, code, *, hint):
        super().__init__(f"code {code}")
        self.hint = hint


@pytest.mark.quick
def test_a_task_runs_like_a_direct_call_and_leaks_nothing(folder):
    def untidy(values):
        values.append(1)
        os.environ["LEAK"] = "1"
        os.chdir("/")
        (sys.stdout if values == [1] else sys.stderr).close()
        return values

    def look_around():
        print("still", file=sys.stderr)
        print("still printing")
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        return Path.cwd(), os.environ.get("LEAK"), sys.stdin.read(), os.environ["OMP_NUM_THREADS"]

    def with_a_pool():
        hd.restore()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            return pool.map(abs, [-1, -2])

    shared = []
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        assert list(d.map(untidy, [shared, shared, [0]])) == [[1], [1], [0, 1]]
        assert d.submit(look_around).result() == (folder, None, "", "1")
        assert d.submit(with_a_pool).result() == [1, 2]
    assert "still printing" in cli("logs run").stdout


def test_a_fork_of_a_task_that_can_save_dies_of_a_term_that_comes_at_once():
    def end_forks():
        hd.restore()
        for _ in range(100):
            if not (pid := os.fork()):
                time.sleep(20)
                os._exit(0)
            os.kill(pid, signal.SIGTERM)
            if not os.WIFSIGNALED(os.waitpid(pid, 0)[1]):
                return "one went on"
        return signal.pthread_sigmask(signal.SIG_BLOCK, [])

    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        assert d.submit(end_forks).result() == set()


def test_each_kind_of_failure_is_the_tasks_alone():
    def raise_odd():
        raise Odd(7, hint="look")

    def raise_from_a_module_of_the_worker():
        Path("elsewhere").mkdir()
        Path("elsewhere/rare.py").write_text("class RareError(Exception): pass")
        sys.path.append("elsewhere")
        raise __import__("rare").RareError("seldom seen")

    def raise_with_a_lock():
        raise RuntimeError(threading.Lock())

    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        calls = raise_odd, raise_from_a_module_of_the_worker, raise_with_a_lock, threading.Lock
        odd, rare, locked, unpicklable = (d.submit(call).exception() for call in calls)
        exited = d.submit(sys.exit, 3).exception()
        assert d.submit(abs, -1).result() == 1
    assert (type(odd), str(odd), odd.hint) == (Odd, "code 7", "look")
    assert 'raise Odd(7, hint="look")' in str(odd.__cause__)
    assert (type(rare), str(rare)) == (hd.DispatchError, "rare.RareError: seldom seen")
    assert "in raise_from_a_module_of_the_worker" in str(rare.__cause__)
    assert "RuntimeError: <unlocked" in str(locked)
    assert "cannot be pickled" in str(unpicklable)
    assert isinstance(exited, hd.TaskCrashedError)
    assert "SystemExit: 3" in str(exited)


def test_a_crash_among_many_quick_tasks_costs_no_other_task_anything():
    def crash_some(i):
        work.note("start", i)
        if i == 70:
            os._exit(9)
        if i == 140:
            os.kill(os.getpid(), signal.SIGSEGV)
        if i == 170:
            os.kill(os.getpid(), signal.SIGKILL)
        return i

    with hd.Dispatcher("run", hd.Local(cores=2)) as d:
        futures = [d.submit(crash_some, i) for i in range(200)]
    errors = {i: future.exception() for i, future in enumerate(futures) if future.exception()}
    assert {type(error) for error in errors.values()} == {hd.TaskCrashedError}
    assert list(errors) == [70, 140, 170]
    assert "exit code 9" in str(errors[70])
    assert "SIGSEGV" in str(errors[140])
    assert "memory" in str(errors[170])
    assert sorted(work.noted("start")) == sorted([*range(200), 170])  # Again, with the whole node.


def test_a_long_task_does_not_hold_up_the_rest_of_its_batch():
    def one_is_long(i):
        if i == 3000:
            work.wait_for_gate()
        work.note("end", i)

    with hd.Dispatcher("run", hd.Local(cores=2)) as d:
        d.map(one_is_long, range(5000))
        wait_for(lambda: len(work.noted("end")) == 4999)
        work.open_gate()
    assert sorted(work.noted("end")) == list(range(5000))


def test_a_large_value_is_stored_once(folder):
    array = np.arange(1_000_000.0)
    with hd.Dispatcher("run", hd.Local()) as d:
        assert list(d.map(lambda a, i: a[i], [array] * 20, range(20))) == list(range(20))
        assert (d.submit(np.arange, 1_000_000.0).result() == array).all()
    stored = sum(path.stat().st_size for path in (folder / "run").rglob("*") if path.is_file())
    assert stored < 1.2 * array.nbytes


def test_large_arrays_arrive_as_they_were_and_as_copies():
    def spoil(arrays):
        seen = {name: array.copy(order="K") for name, array in arrays.items()}
        arrays["plain"][:] = -1
        return seen, arrays["frozen"].flags.writeable

    plain = np.arange(1_000_000.0)
    arrays = {"plain": plain, "small": plain[:9], "strided": plain[::2], "frozen": plain + 1}
    arrays["columns"] = np.asfortranarray(plain.reshape(500, -1))
    arrays["frozen"].flags.writeable = False
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        for seen, is_writeable in d.map(spoil, [arrays] * 2):
            np.testing.assert_equal(seen, arrays)
            assert seen["columns"].flags.f_contiguous
            assert not is_writeable


def test_slots_share_no_stream_of_random_numbers():
    Path("seeded.py").write_text(
        "import numpy as np\nnp.random.seed(1)\nrng = np.random.default_rng(1)"
    )
    source = """
import functools, numpy as np, hpcdispatch as hd, seeded, time, work
from random import random
mine = np.random.default_rng(2)

def draw(i, given, bound):
    work.note("start", i)
    while len(work.noted("start")) < 2:
        time.sleep(0.05)
    return random(), np.random.rand(), *(g.random() for g in (mine, seeded.rng, bound, given))

with hd.Dispatcher("run", hd.Local(cores=2)) as d:
    one, other = d.map(functools.partial(draw, bound=np.random.default_rng(4)),
                       range(2), [np.random.default_rng(3)] * 2)
print([a == b for a, b in zip(one, other)])
"""
    assert finished(script(source)).stdout == "[False, False, False, False, False, True]\n"


def test_slots_share_no_stream_that_is_an_attribute_of_a_function():
    source = """
import numpy as np, hpcdispatch as hd, time, work

def draw(i):
    work.note("start", i)
    while len(work.noted("start")) < 2:
        time.sleep(0.05)
    return draw.rng.random(), draw.helper()

draw.rng = np.random.default_rng(1)
draw.helper = lambda rng=np.random.default_rng(2): rng.random()

with hd.Dispatcher("run", hd.Local(cores=2)) as d:
    one, other = d.map(draw, range(2))
print([a == b for a, b in zip(one, other)])
"""
    assert finished(script(source)).stdout == "[False, False]\n"


def test_what_belongs_to_a_process_is_the_slots_own():
    source = """
import random, numpy as np, hpcdispatch as hd
from os import environ

def draw(*samplers): return [sample() for sample in samplers], environ.get("GIVEN")

with hd.Dispatcher("run", hd.Local(cores=1, env={"GIVEN": "yes"})) as d:
    one, other = d.map(draw, [random.random] * 2, [np.random.normal] * 2)
print([a == b for a, b in zip(one[0], other[0])], one[1])
"""
    assert finished(script(source)).stdout == "[False, False] yes\n"
    assert "2 finished tasks reused" in finished(script(source)).stderr


def test_a_scripts_classes_come_back_as_themselves_and_the_script_never_runs_again():
    source = """
import dataclasses, functools, multiprocessing, hpcdispatch as hd, work
work.note("script", 0)

@dataclasses.dataclass
class Point:
    x: int

class Mine(Exception): pass

@functools.cache
def factorial(n): return n * factorial(n - 1) if n else 1

def double(x): return factorial(2) * x

def move(point):
    if point.x < 0:
        raise Mine()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return Point(*pool.map(double, [point.x]))

with hd.Dispatcher("run", hd.Local()) as d:
    assert d.submit(move, Point(2)).result() == Point(4)
    assert type(d.submit(move, Point(-1)).exception()) is Mine
"""
    for _ in range(2):
        finished(script(source))
    assert work.noted("script") == [0, 0]
    assert "Point(x=4)" in cli("results run").stdout


def test_jobs_import_the_code_as_it_was_submitted_wherever_they_start(batch):
    Path("package").mkdir()
    Path("package/__init__.py").write_text("")
    Path("package/late.py").write_text("from . import later\nVALUE = later.VALUE")
    Path("package/later.py").write_text("VALUE = 'submitted'")
    Path("random.py").write_text("raise SystemExit('this shadows the standard library')")
    Path("helper.py").write_text(
        "import os\n"
        "def look():\n"
        "    from package.late import VALUE\n"
        "    return [VALUE, os.getcwd(), __file__]\n"
    )
    flags = batch.flags(setup="until [ -e gate ]; do sleep 0.1; done; cd ~")
    submit = subprocess.run(
        [
            Path(sys.executable).with_name("hpcdispatch"),
            *shlex.split(f"submit run helper.py:look --detach {flags}"),
        ]
    )
    assert submit.returncode == 0
    Path("package/later.py").write_text("VALUE = 'edited'")
    Path("helper.py").write_text("raise ImportError")
    work.open_gate()
    hd.Run("run").wait()
    assert results() == [["submitted", str(Path.cwd()), str(Path.cwd() / "helper.py")]]


def test_code_that_cannot_be_loaded_is_the_jobs_fault():
    Path("picky.py").write_text(
        "import os\nif 'HPCDISPATCH_JOB' in os.environ: import not_on_the_nodes\ndef f(): pass"
    )
    said = cli("submit run picky.py:f --scheduler local --max-failed-jobs 0", expect=1).stderr
    assert "No module named 'not_on_the_nodes'" in said
    assert hd.Run("run").status()["tasks"]["waiting"] == 1


@pytest.mark.parametrize(
    ("pretence", "complaint"),
    [
        (
            "import hpcdispatch.tasks.code.fingerprint as f; f.python_version = lambda: '3.9'",
            "submitted from Python 3.9, but this job runs Python 3.1",
        ),
        ("hd.version.__version__ = '0.0.1'", "but 0.0.1 wrote the job's script"),
    ],
)
def test_another_version_on_the_node_is_named(pretence, complaint):
    source = (
        f"import hpcdispatch as hd\n{pretence}\n"
        "with hd.Dispatcher('run', hd.Local(), max_failed_jobs=0) as d: d.submit(abs, 1)"
    )
    assert complaint in finished(script(source), expect=1).stderr


def test_many_slots_fit_under_a_low_limit_of_open_files():
    with hd.Dispatcher("run", hd.Local(cores=10, setup="ulimit -Sn 40"), max_failed_jobs=0) as d:
        d.map(work.gated, range(10))
        wait_for(lambda: len(work.noted("start")) == 10)
        work.open_gate()


def test_python_may_be_a_wrapper():
    scheduler = hd.Local(python=f"env 'FOO=a b' {shlex.quote(sys.executable)}")
    assert "env 'FOO=a b' " in scheduler.job_script()
    with hd.Dispatcher("run", scheduler) as d:
        assert d.submit(lambda: os.environ["FOO"]).result() == "a b"


def test_module_works_in_setup(folder):
    (folder / ".bash_profile").write_text('module() { export LOADED="$2"; }')
    scheduler = hd.Local(env={"HOME": folder}, setup=["module load gcc/13"])
    with hd.Dispatcher("run", scheduler) as d:
        assert d.submit(lambda: os.environ["LOADED"]).result() == "gcc/13"


def test_a_flood_of_output_is_capped_and_keeps_its_end(folder):
    def flood():
        for _ in range(200):
            print("x" * 2**20)
        print("last words")

    with hd.Dispatcher("run", hd.Local()) as d:
        d.submit(flood)
    [log] = folder.glob("run/jobs/*/log")
    assert log.stat().st_size < 9 * 2**20
    assert "capped" in log.read_text()
    assert "last words" in log.read_text()


def test_rows_have_time_and_peak_memory_and_runners_report(folder):
    def hungry():
        block = np.ones(20_000_000)
        work.square(0, seconds=0.3)
        wait_for(lambda: any(report["memory"] > block.nbytes for report in reports()))

    def reports():
        [events] = folder.glob("run/jobs/*/*.events.jsonl")
        lines = events.read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if event["event"] == "progress"]

    with hd.Dispatcher("run", hd.Local(), log_interval=0.1) as d:
        d.submit(hungry)
    [row] = hd.Run("run").results()
    assert row["seconds"] >= 0.3
    assert row["peak_memory"] > 160_000_000
    assert row["status"] == "done"
    assert max(report["cpu_seconds"] for report in reports()) > 0
    assert reports()[-1]["finished"] == 1


def test_a_constant_that_the_script_changes_in_a_module_travels():
    Path("config.py").write_text(
        "import os\nJ = 1\nPID = os.getpid()\ndef f(): return J, PID == os.getpid()"
    )
    source = """
import config, hpcdispatch as hd
with hd.Dispatcher("run", hd.Local(cores=1)) as d:
    futures = []
    for config.J in (1, 5, 1):
        futures.append(d.submit(config.f))
print([future.result() for future in futures])
"""
    assert finished(script(source)).stdout == "[(1, True), (5, True), (1, True)]\n"


def test_a_changed_constant_travels_though_the_task_imports_the_module_itself():
    Path("config.py").write_text("K = 1 / 2")
    source = """
import config, hpcdispatch as hd
def f():
    import config
    return config.K
config.K = 2
print(hd.Dispatcher("run", hd.Local(cores=1)).submit(f).result())
"""
    assert finished(script(source)).stdout == "2\n"
    edited = source.replace("K = 2", "K = 3")
    assert "stored: config.K." in finished(script(edited), expect=1).stderr
