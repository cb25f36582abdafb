"""A harmless edit must not stop a rerun, and a real one must never pass in silence."""

import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

import hpcdispatch as hd

import work
from helpers import cli, finished, results, script, status, wait_for

FILES = {
    "script.py": """
import collections, dataclasses, enum, functools, math, numpy as np
from math import floor as rounded
from os import environ
from random import random
import hpcdispatch as hd, helper, handed, listed

SCALE, UNUSED = 10, 1
OPTIONS = {"queue": collections.deque([0])}
TABLE = {"twice": lambda x: 2 * x}
SOLVERS, SAMPLERS = {"a": listed}, [np.random.normal]
KIND, draw = np.dtype("f4"), np.random.default_rng().random

class Mode(enum.Flag): A, B = 1, 2

@dataclasses.dataclass
class Model:
    offset: int = 3
    act = staticmethod(math.ceil)
    def apply(self, x): return x + self.offset

class Given:
    def value(self): return 5

shift = Model(20).apply

@functools.cache
def cached(x): return x * 7

@functools.cache
def passed(): return 21

def tuned(module): return module.solve() * tuned.factor
tuned.factor = 22

def unrelated(): return 1

def main(x, given, passed):
    "Does it all."
    import late
    _ = (SOLVERS["a"].run(), tuned(handed), shift(0), helper.Shape().area(1), passed())
    _ = (random(), draw(), environ, SAMPLERS, KIND, Mode.A, late.STEPS)
    try:
        y = helper.step(x=x) * SCALE + OPTIONS["queue"][0] * cached(x)
    finally:
        pass
    y = Model().apply(y) + TABLE["twice"](x)
    return rounded(y + helper.cached(x) + late.f(x) + given.value())

with hd.Dispatcher("run", hd.Local(cores=1)) as d:
    print(d.submit(main, 1, Given(), passed).result())
""",
    "helper.py": "import functools, threading\nLIMITS = [100, threading.Lock()]\n"
    "def step(x=0, y=0): return min(x + 1, LIMITS[0])\n"
    "def idle(): return 0\n@functools.cache\ndef cached(x): return x * 8\n"
    "class Shape:\n @functools.singledispatchmethod\n def area(self, x): return 23\n"
    "def solve(): return 24\n",
    "handed.py": "def solve(): return 25\ndef idle(): return 0\n",
    "listed.py": "def run(): return 26\n",
    "late.py": "import base, mid\ndef f(x): return mid.h(x)\ndef spare(): return 6\n"
    "DPI = 300\nSTEPS = []\n@STEPS.append\ndef first(): return 27\n"
    "if __name__ == '__main__': print(1)\nelse: STEPS.append(28)\n",
    "mid.py": "import base\ndef h(x): return base.g(x)\n",
    "base.py": "def g(x): return x - 4\n",
}


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    origin = tmp_path_factory.mktemp("origin")
    for name, text in FILES.items():
        (origin / name).write_text(text)
    subprocess.run([sys.executable, "-B", "script.py"], cwd=origin, check=True)
    return origin


def rerun_after(origin, name, old, new):
    shutil.copytree(origin, ".", dirs_exist_ok=True)
    assert old in FILES[name]
    Path(name).write_text(FILES[name].replace(old, new))
    return subprocess.run([sys.executable, "-B", "script.py"], capture_output=True, text=True)


@pytest.mark.parametrize(
    "edit",
    [
        ("script.py", "\nSCALE", "\n\n# A comment.\n\nSCALE"),
        ("script.py", "Does it all.", "Does most of it."),
        ("script.py", "= 10, 1", "= 10, 2"),
        ("script.py", "unrelated(): return 1", "unrelated(): return 2"),
        ("script.py", "cores=1", "cores=2"),
        ("helper.py", "idle(): return 0", "idle(): return 1"),
        ("helper.py", "y=0): return", "y=0):\n    # Why.\n    return"),
        ("late.py", "return 6", "return 7"),
        ("late.py", "print(1)", "print(2)"),
        ("late.py", "300", "600"),
        ("script.py", "\ntuned.factor", "\ntuned.unread = 1\ntuned.factor"),
        ("late.py", "import base", "'A docstring.'\nimport base"),
        ("handed.py", "return 0", "return 1"),
        ("helper.py", "return 24", "return 0"),
        ("script.py", "\nwith hd", "\nMode.A | Mode.B\nwith hd"),
        ("script.py", ", helper,", "\nhelper = __import__('helper')\nimport"),
    ],
)
def test_a_harmless_edit_reuses_the_result(finished_run, edit):
    done = rerun_after(finished_run, *edit)
    assert done.stdout == "35\n", done.stderr
    assert "1 finished task reused" in done.stderr


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (("script.py", "* SCALE", "+ SCALE"), "main"),
        (("script.py", "= 10, 1", "= 11, 1"), "SCALE"),
        (("script.py", "2 * x", "3 * x"), "TABLE"),
        (("script.py", "x + self.offset", "x - self.offset"), "Model.apply"),
        (("script.py", "int = 3", "int = 4"), "Model.offset"),
        (("script.py", "return 5", "return 6"), "Given.value"),
        (("script.py", "floor as", "ceil as"), "rounded"),
        (("helper.py", "x + 1", "x + 2"), "helper.step"),
        (("helper.py", "[100", "[1"), "helper.LIMITS"),
        (("helper.py", "x * 8", "x * 9"), "helper.cached"),
        (("base.py", "x - 4", "x - 5"), "base"),
        (("script.py", "step(x=x)", "step(y=x)"), "main"),
        (("script.py", "deque([0])", "deque([1])"), "OPTIONS"),
        (("script.py", "math.ceil", "math.floor"), "Model.act"),
        (("script.py", "x * 7", "x * 6"), "cached"),
        (("helper.py", "y=0", "y=1"), "helper.step"),
        (("script.py", '"f4"', '"f8"'), "KIND"),
        (("script.py", "().random", "().normal"), "draw"),
        (("script.py", "Model(20)", "Model(0)"), "shift"),
        (("script.py", "return 21", "return 0"), "passed"),
        (("script.py", "factor = 22", "factor = 0"), "tuned.factor"),
        (("helper.py", "return 23", "return 0"), "helper.Shape.area"),
        (("handed.py", "return 25", "return 0"), "handed.solve"),
        (("listed.py", "return 26", "return 0"), "listed.run"),
        (("late.py", "return 27", "return 0"), "late"),
        (("late.py", "(28)", "(0)"), "late"),
    ],
)
def test_a_real_edit_is_named(finished_run, edit, named):
    error = rerun_after(finished_run, *edit).stderr.splitlines()[-1]
    assert "CodeChangedError" in error
    assert named in error.partition("stored: ")[2].partition(". This affects")[0].split(", ")


def write_task(body):
    shutil.copy(work.__file__, "work.py")
    Path("task.py").write_text(
        f"import work\ndef f(i):\n    work.note('start', i)\n    return {body}"
    )


LINE = "submit run task.py:f --grid i=0:99 --scheduler local"


def test_keep_runs_only_the_failed_tasks_on_the_new_code_and_is_remembered():
    write_task("1 // (i % 40 > 0)")
    cli(LINE, expect=1)
    write_task("2")
    assert "--on-code-change keep" in cli(LINE, expect=2).stderr
    cli(f"{LINE} --on-code-change keep")
    cli(LINE)
    assert sorted(work.noted("start")[100:]) == [0, 40, 80]
    assert results() == [1 if i % 40 else 2 for i in range(100)]
    cli(f"{LINE.replace('0:99', '0:1')} --on-code-change rerun")
    assert results() == [2] * 4


@pytest.mark.quick
def test_rerun_starts_a_generation_and_keeps_the_old_results():
    write_task("1")
    cli(LINE)
    write_task("2")
    cli(f"{LINE} --on-code-change rerun")
    cli(LINE)
    assert (results(), status()["tasks"]["total"]) == ([2] * 100, 100)
    rows = cli("results run --all --format jsonl").stdout.splitlines()
    assert [row.count('"result": 1') for row in rows] == [1] * 100 + [0] * 100


def test_a_new_generation_takes_up_no_older_attempt_or_checkpoint():
    source = """
import work, hpcdispatch as hd
def f():
    state = hd.restore("{0}")
    hd.checkpoint(state)
    work.gated({1})
    return state
"""
    line = "submit run task.py:f --scheduler local --detach"
    write_task("")
    Path("task.py").write_text(source.format("old", 0))
    cli(line)
    wait_for(lambda: work.noted("start"))
    Path("task.py").write_text(source.format("new", 1))
    cli(line, expect=2)
    cli(f"{line} --on-code-change rerun")
    work.open_gate()
    hd.Run("run").wait()
    assert results() == ["new"]


def test_code_with_no_results_may_change_freely():
    write_task("1 / 0")
    cli(LINE, expect=1)
    write_task("3")
    cli(LINE)
    assert results() == [3] * 100


LOOP = """
import sys, hpcdispatch as hd
def f(): return T
class Reader:
    def __call__(self): return T
def apply(given): return given()
with hd.Dispatcher("run", hd.Local(), on_code_change=sys.argv[1]) as d:
    futures = []
    for T in sys.argv[2]:
        futures.append(d.submit(CALL))
print(*(future.result() for future in futures), sep="")
"""


@pytest.mark.parametrize("call", ["f", "apply, f", "apply, Reader()"])
def test_a_global_that_changes_between_submissions_is_compared_task_by_task(call):
    loop = LOOP.replace("CALL", call)
    for _ in range(2):
        assert finished(script(loop, "error", "aab")).stdout == "aab\n"
    for other in ("baa", "abb", "aaa"):
        assert "CodeChangedError" in finished(script(loop, "error", other), expect=1).stderr
    for policy in ("rerun", "error"):
        assert finished(script(loop, policy, "aac")).stdout == "aac\n"
    assert results() == ["a", "a", "c"]


def test_new_points_of_changed_code_do_not_join_old_results_in_silence():
    write_task("1")
    cli("submit run task.py:f --grid i=0 --scheduler local")
    write_task("2")
    cli("submit run task.py:f --grid i=1 --scheduler local", expect=2)


def test_closures_among_the_arguments_may_come_and_go():
    def adder(amount):
        return lambda: amount

    for amounts in ([1, 2], [0, 1, 2]):
        with hd.Dispatcher("run", hd.Local()) as d:
            assert list(d.map(lambda f: f(), map(adder, amounts))) == amounts


def test_a_key_of_ones_own_hides_neither_an_edit_nor_a_new_version():
    with hd.Dispatcher("run", hd.Local()) as d:
        d.options(key="k").submit(lambda: 1)
    with hd.Dispatcher("run", hd.Local()) as d:
        with pytest.raises(hd.CodeChangedError):
            d.options(key="k").submit(lambda: 2)
        assert d.options(key="k", version=2).submit(lambda: 2).result() == 2


def test_a_command_among_the_globals_is_compared():
    source = """
import hpcdispatch as hd
TOOL = hd.Command("echo 1")
with hd.Dispatcher("run", hd.Local(cores=1)) as d:
    d.submit(lambda: TOOL())
"""
    finished(script(source))
    assert "stored: TOOL." in finished(script(source.replace("o 1", "o 2")), expect=1).stderr


def test_a_module_that_was_edited_after_its_import_is_refused():
    write_task("1")
    source = (
        "import pathlib, task, hpcdispatch as hd\n"
        "pathlib.Path('task.py').write_text('def f(i): return 2')\n"
        "hd.Dispatcher('run', hd.Local()).submit(task.f, 0)"
    )
    assert "task.py was edited after it was imported" in finished(script(source), expect=1).stderr


def test_a_module_that_travels_by_value_is_sent_as_it_is_at_each_submit():
    config = types.ModuleType("loaded_by_hand")

    def scaled(x):
        return x * config.factor

    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        config.factor = 1
        first = d.submit(scaled, 1)
        config.factor = 2
        assert (d.submit(scaled, 10).result(), first.result()) == (20, 1)


def test_a_global_may_hold_a_function_whose_type_names_no_module():
    """Such is each function that Cython 3.0 has compiled, as in NumPy 2.2."""
    Path("site-packages").mkdir()
    Path("site-packages/compiled.py").write_text("""
class Function:
    __module__ = property(lambda self: "compiled")
    def __call__(self, x): return 2 * x
    def __reduce__(self): return "twice"
twice = Function()
""")
    source = """
import sys; sys.path.append("site-packages")
import compiled, hpcdispatch as hd
STEPS = [compiled.twice]
def main(x, step): return step(STEPS[0](x))
with hd.Dispatcher("run", hd.Local(cores=1)) as d:
    print(d.submit(main, 3, compiled.twice).result())
"""
    assert finished(script(source)).stdout == "12\n"
    assert "1 finished task reused" in finished(script(source)).stderr
