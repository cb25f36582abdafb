"""A harmless edit must not stop a rerun, and a real one must never pass in silence."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hpcdispatch as hd

import work
from helpers import cli, finished, results, script, status, wait_for

FILES = {
    "script.py": """
import dataclasses, functools, sys
from math import floor as rounded
import hpcdispatch as hd, helper

SCALE, UNUSED = 10, 1
TABLE = {"twice": lambda x: 2 * x}

@dataclasses.dataclass
class Model:
    offset: int = 3
    def apply(self, x): return x + self.offset

class Given:
    def value(self): return 5

@functools.cache
def cached(x): return x * 7

def unrelated(): return 1

def main(x, given):
    "Does it all."
    import late
    try:
        y = helper.step(x) * SCALE
    finally:
        pass
    y = Model().apply(y) + TABLE["twice"](x)
    return rounded(y + helper.cached(x) + late.f(x) + given.value())

with hd.Dispatcher("run", hd.Local(cores=1)) as d:
    print(d.submit(main, 1, Given()).result())
""",
    "helper.py": "import functools\nLIMIT = 100\ndef step(x): return min(x + 1, LIMIT)\n"
    "def idle(): return 0\n@functools.cache\ndef cached(x): return x * 8\n",
    "late.py": "def g(x): return x - 4\ndef f(x): return g(x)\ndef spare(): return 6\n",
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
        ("helper.py", "def step(x): return", "def step(x):\n    # Why.\n    return"),
        ("late.py", "return 6", "return 7"),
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
        (("helper.py", "= 100", "= 1"), "helper.LIMIT"),
        (("helper.py", "x * 8", "x * 9"), "helper.cached"),
        (("late.py", "x - 4", "x - 5"), "late"),
    ],
)
def test_a_real_edit_is_named(finished_run, edit, named):
    error = rerun_after(finished_run, *edit).stderr.splitlines()[-1]
    assert "CodeChangedError" in error
    assert named in error.partition("stored: ")[2].partition(". Nothing")[0].split(", ")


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


def test_a_global_that_changes_between_submissions_travels_with_each():
    source = """
import sys, hpcdispatch as hd
def f(): return T
with hd.Dispatcher("run", hd.Local()) as d:
    futures = []
    for T in sys.argv[1:]:
        futures.append(d.submit(f))
print(*(future.result() for future in futures))
"""
    for _ in range(2):
        assert finished(script(source, "a", "b")).stdout == "a b\n"
    assert "CodeChangedError" in finished(script(source, "b", "a"), expect=1).stderr
