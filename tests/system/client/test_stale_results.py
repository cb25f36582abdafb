"""Which stored work a change touches, and what each choice then does with it."""

import os
import re
import subprocess
from pathlib import Path

import adaptive
import pytest

import hpcdispatch as hd

import work
from helpers import cli, cli_argv, here, job_ids, needs, results, status, wait_for


def dispatcher(on_code_change="error"):
    return hd.Dispatcher("run", hd.Local(cores=1), on_code_change=on_code_change)


def test_only_the_tasks_that_read_a_file_are_counted_and_redone_with_their_dependants():
    def read(i):
        work.note("start", i)
        return Path(f"{i % 2}.txt").read_text()

    def run(*policy, count=4):
        Path("record").unlink(missing_ok=True)
        with dispatcher(*policy) as d:
            sweep = d.parameter_sweep(read, {"i": range(count)[::-1]})
            return d.submit("".join, sweep).result(), sorted(work.noted("start"))

    Path("0.txt").write_text("a")
    Path("1.txt").write_text("b")
    assert run() == ("baba", [0, 1, 2, 3])
    Path("1.txt").write_text("c")
    with pytest.raises(hd.CodeChangedError, match=r": the file 1\.txt\..*2 finished tasks"):
        run(count=5)
    assert (status()["state"], status()["tasks"]["total"]) == ("done", 5)
    assert run("keep") == run() == ("baba", [])
    Path("1.txt").write_text("d")
    with pytest.raises(hd.CodeChangedError):
        run()
    assert run("rerun") == ("dada", [1, 3])
    assert run() == ("dada", [])


CACHES = """
import functools, types, numpy as np
def read(name): return float(open(name).read())
@functools.cache
def decorated(): return read("decorated")
TABLE, SPACE, ARRAY, NUMBER = {}, types.SimpleNamespace(), np.zeros(3), 0
def table():
    if not TABLE: TABLE["k"] = read("table")
    return TABLE["k"]
def space():
    if not vars(SPACE): SPACE.k = read("space")
    return SPACE.k
def array():
    if not ARRAY[1]: ARRAY[1] = read("array")
    return ARRAY[1]
def number():
    global NUMBER
    NUMBER = NUMBER or int(read("number"))
    return NUMBER
def enclose(k=None):
    def closure():
        nonlocal k
        k = k or read("closure")
        return k
    return closure
closure = enclose()
class Box: __slots__ = ["k"]
BOX = Box()
def slots():
    if not hasattr(BOX, "k"): BOX.k = read("slots")
    return BOX.k
"""


@pytest.mark.parametrize(
    "name", ["decorated", "table", "space", "array", "number", "closure", "slots"]
)
def test_a_task_that_finds_a_file_in_a_cache_rests_on_it_too(name):
    Path("task.py").write_text(f"{CACHES}def f(i): return {name}() * i")
    line = "submit run task.py:f --grid i=1:3 --scheduler local --cores 1 --on-code-change rerun"
    Path(name).write_text("1")
    cli(line)
    Path(name).write_text("10")
    cli(line)
    assert results() == [10, 20, 30]


def test_each_task_of_a_slot_rests_on_what_its_own_pool_has_read():
    Path("task.py").write_text(
        "import multiprocessing\ndef read(i): return open(f'in{i}').read()\ndef f(i):\n"
        " with multiprocessing.get_context('fork').Pool(1) as pool: return pool.map(read, [i])"
    )
    for i in range(3):
        Path(f"in{i}").write_text("a")
    line = "submit run task.py:f --grid i=0:2 --scheduler local --cores 1 --max-retries 0"
    cli(line)
    Path("in1").write_text("b")
    assert "This affects 1 finished task." in cli(line, expect=2).stderr


def test_a_rerun_looks_at_a_file_once_and_reads_it_only_if_it_was_touched():
    def calls_on_the_file():
        strace = ["strace", "-fo", "trace", "-P", Path("shared.txt").resolve()]
        subprocess.run([*strace, *cli_argv(line)], check=True)
        return re.findall(r"(?m)^\d+ +(open|read)\w*\(", Path("trace").read_text())

    needs("strace")
    Path("shared.txt").write_text("a")
    Path("task.py").write_text("def f(i): return open('shared.txt').read()")
    line = "submit run task.py:f --grid i=1:50 --scheduler local"
    cli(line)
    assert calls_on_the_file() == ["open"]  # Which makes NFS ask for its size and time.
    os.utime("shared.txt")
    assert calls_on_the_file()[:3] == ["open", "open", "read"]


def test_a_changed_setup_or_env_stops_and_a_comment_or_a_credential_does_not():
    def submit(setup, env, expect=0):
        line = f"submit run --scheduler local --setup '{setup}' {env} --shell 'echo $V'"
        return here(line, expect).stderr

    submit("export V=1", "--env API_TOKEN=a")
    assert "1 finished task reused" in submit("export V=1  # Why.", "--env API_TOKEN=b")
    assert "stored: the jobs' `setup`." in submit("export V=2", "", expect=2)
    assert "stored: the jobs' `env`." in submit("export V=1", "--env W=1", expect=2)
    submit("export V=2", "--on-code-change rerun")
    assert results()[0].stdout == "2\n"
    assert not job_ids("running"), "a job still waits for work from a line that was stopped"


def test_what_setup_sources_and_names_is_compared(monkeypatch):
    line = "submit run --scheduler local --setup '. ./env.sh; export V=$K$BASE' --shell 'echo $V'"
    Path("env.sh").write_text("K=1")
    monkeypatch.setenv("BASE", "a")
    cli(line)
    Path("env.sh").write_text("K=1  # Why.")
    assert "1 finished task reused" in cli(line).stderr
    Path("env.sh").write_text("K=2")
    monkeypatch.setenv("BASE", "b")
    said = cli(line, expect=2).stderr
    assert "the file env.sh of `setup`, the variable BASE of `setup`." in said
    cli(f"{line} --on-code-change rerun")
    assert results()[0].stdout == "2b\n"


def test_a_live_job_takes_no_new_task_once_what_its_setup_read_has_changed(monkeypatch):
    line = "submit run --scheduler local --cores 2 --setup '. ./env.sh; export V=$K$BASE' "
    Path("env.sh").write_text("K=1")
    monkeypatch.setenv("BASE", "a")
    cli(line + "--detach --shell 'touch began; until [ -e gate ]; do sleep 0.1; done'")
    try:
        wait_for(lambda: Path("began").exists())
        Path("env.sh").write_text("K=2")
        cli(line + "--detach --shell 'echo $V'")
        monkeypatch.setenv("BASE", "b")
        said = cli(line + "--shell 'printf $V'", expect=2).stderr
        assert "`setup` read another value of $BASE than yours" in said
    finally:
        work.open_gate()
    hd.Run("run").wait()
    assert results()[1].stdout == "2a\n"


@pytest.mark.parametrize(
    "command",
    [
        lambda text: (hd.Command(f"echo {text} > out{{i}}; echo {text} >> log"), {"i": 1}),
        lambda text: (hd.Command(f"echo {text} > out1"), {}),
    ],
)
def test_a_line_that_is_put_back_does_not_leave_the_files_of_its_correction(command):
    def run(text, *policy):
        function, keywords = command(text)
        with dispatcher(*policy) as d:
            d.submit(function, **keywords).result()
        return Path("out1").read_text()

    assert [run("A"), run("B"), run("B")] == ["A\n", "B\n", "B\n"]
    with pytest.raises(hd.CodeChangedError, match=r": the file out1 \(another command has ov"):
        run("A")
    assert run("A", "rerun") == run("A") == "A\n"


def test_a_line_that_is_put_back_makes_its_stdout_again():
    def run(text):
        with dispatcher() as d:
            d.submit(hd.Command(f"echo {text}", stdout="out")).result()
        return Path("out").read_text()

    assert [*map(run, "ABA")] == ["A\n", "B\n", "A\n"]


def test_a_running_command_is_not_joined_once_its_script_or_variable_has_changed(monkeypatch):
    def write(text):
        Path("new.sh").write_text(f"touch began\nuntil [ -e gate ]; do sleep 0.1; done\n{text}")
        Path("new.sh").replace("run.sh")

    line = "submit run --scheduler local --detach {} -- bash run.sh"
    write("echo old $GENOME")
    cli(line.format(""))
    wait_for(lambda: Path("began").exists())
    assert "1 already submitted" in cli(line.format("")).stderr
    monkeypatch.setenv("GENOME", "human")
    write("echo new $GENOME")
    said = cli(line.format(""), expect=2).stderr
    assert re.search("the file run.sh, the variable GENOME.*1 running task", said)
    cli(line.format("--on-code-change rerun"))
    work.open_gate()
    hd.Run("run").wait()
    assert [result.stdout for result in results()] == ["new human\n"]


SIMULATION = """
import hpcdispatch as hd
def sim(n):
    state = hd.restore({"step": 0, "x": 0.0})
    while state["step"] < n:
        state = {"step": state["step"] + 1, "x": state["x"] + STEP}
        hd.checkpoint(state)
        assert state["x"] < 450 or STEP == 1
    return state["x"]
"""


@pytest.mark.parametrize(
    ("step", "choice", "answers", "words"),
    [
        ("{}", "keep-results", [100, 10], "the other tasks start over"),
        ("{}", "keep", [100, 505], "continue from checkpoints made before the change"),
        ("int(open('step').read())", "keep-results", [100, 10], "the file step"),
    ],
)
def test_checkpoints_of_other_code_are_counted_and_may_be_dropped(step, choice, answers, words):
    def write(size):
        Path("step").write_text(str(size))
        Path("task.py").write_text(SIMULATION.replace("STEP", step.format(size)))

    line = "submit run task.py:sim --grid n=1,10 --scheduler local --cores 1"
    write(100)
    cli(line, expect=1)
    write(1)
    said = cli(line, expect=2).stderr
    assert "affects 1 finished task and 1 checkpoint" in said
    assert "--on-code-change keep-results" in said
    assert words in cli(f"{line} --on-code-change {choice}").stderr
    assert results() == answers
    assert "2 finished tasks reused" in cli(line).stderr


def test_a_learners_file_of_another_function_is_not_continued_in_silence():
    def slopes(slope, goal, *policy):
        learner = adaptive.Learner1D(lambda x: slope * x, (1, 2))
        with dispatcher(*policy) as d:
            run = hd.run_learners(d, [learner], ["points"], goal=goal, save_dataframe=False)
        return {round(y / x) for x, y in run.load()[0].data.items()}

    assert slopes(1, 3) == slopes(1, 4) == {1}
    with pytest.raises(hd.CodeChangedError, match="affects 1 learner's file"):
        slopes(2, 6)
    assert slopes(2, 6, "keep-results") == {2}
    assert len([*Path().glob("points.*.old")]) == 1


def test_a_warning_or_a_librarys_cache_does_not_tie_later_tasks_to_the_first_ones_file():
    Path("model.py").write_text(
        "import logging, pathlib, warnings, pandas\nlog = logging.getLogger('a')\n"
        "HERE, TABLE = pathlib.Path('.'), pandas.DataFrame({'a': range(4)})\n"
        "def f(i):\n if not i: warnings.warn('first')\n log.debug(HERE)\n"
        " return (HERE / f'in{TABLE.a[i]}').read_text()"
    )
    for i in range(4):
        Path(f"in{i}").write_text("a")
    line = "submit run model.py:f --grid i=0:3 --scheduler local --cores 1"
    cli(line)
    Path("in0").write_text("b")
    assert "3 finished tasks reused" in cli(f"{line} --on-code-change rerun").stderr
