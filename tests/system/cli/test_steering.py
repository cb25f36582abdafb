"""Looking into running tasks, and steering them: progress, cancel, pause, redo, wait, on_end."""

import json
import re
import shutil
import signal
import sys
import time
from concurrent.futures import CancelledError
from pathlib import Path

import pytest

import hpcdispatch as hd

import work
from helpers import (
    TESTS,
    cli,
    finished,
    here,
    job_ids,
    output_of,
    results,
    script,
    start,
    start_cli,
    status,
    wait_for,
)

TRAINING = """
import os, time, pathlib, numpy, hpcdispatch as hd
def train(i):
    step = hd.restore(0)
    print("task", i, "from", step)
    os.system(f"echo child of {i}")
    hd.current_task().report(first=numpy.float32(0.5), odd=object(), loss=float("nan"))
    while not pathlib.Path("gate").exists():
        hd.current_task().report(step=(step := step + 1))
        hd.checkpoint(step, every="1h" if step > 1 else 0)
        time.sleep(0.05)
    print("the end of", i)
    return step
"""


def test_running_tasks_show_their_progress_and_output_and_can_be_cancelled_and_paused(slurm):
    Path("train.py").write_text(TRAINING)
    hook = "--on-end 'echo $HPCDISPATCH_STATE >> ends'"
    cli(f"submit run train.py:train --grid i=1,2 {slurm.flags(cores=2)} {hook} --detach")
    run = hd.Run("run")
    wait_for(lambda: sum("step" in (t["progress"] or {}) for t in status()["running"]) == 2)
    [first] = run.results(task="i=1")
    assert (first["progress"]["first"], first["progress"]["odd"][:7]) == (0.5, "<object")
    assert json.loads(here("status run --json").stdout)["running"][0]["progress"]["loss"] == "NaN"
    assert re.search(r"i=2 +first=0.5 .* step=\d+", here("status run").stdout)
    assert run.checkpoint({"i": 1}) == 1
    shown = wait_for(lambda: re.search("(?s).*child.*", here("logs run --task i=1").stdout))[0]
    assert shown.endswith("task 1 from 0\nchild of 1\n")
    assert "task 2 from" not in shown
    wait_for(lambda: run.logs(task="i=2").endswith("task 2 from 0\nchild of 2\n"))

    cli("cancel run --task i=1")
    wait_for(lambda: "child of 1" in here("logs run --status cancelled").stdout)
    assert [
        (row["status"], "step" in row["progress"]) for row in run.results(columns="+progress")
    ] == [
        ("cancelled", True),
        ("running", True),
    ]

    cli("pause run")
    assert (status()["state"], slurm.queued()) == ("paused", [])
    assert (saved := run.checkpoint("i=2")) > 1
    assert run.checkpoint(name="train", status="waiting") == saved
    assert "step" in run.results(status="waiting")[0]["progress"]
    assert "paused" in cli("wait run", expect=1).stderr
    cli("resume run --detach")
    follower = start_cli("logs run --task i=2 --follow")
    assert any(line == f"task 2 from {saved}\n" for line in follower.stdout)
    work.open_gate()
    cli("wait run")
    rest = follower.stdout.read()
    assert (rest.count("child of 2"), rest.count("the end of 2")) == (1, 1)
    assert "from" not in rest
    finished(follower)
    assert [row["status"] for row in run.results()] == ["cancelled", "done"]
    assert Path("ends").read_text().split() == ["paused", "done"]
    cli("resume run --task i=1")
    assert results()[0] == 1
    assert [row["attempts"] for row in run.results(columns="attempts")] == [2, 2]


def test_a_dispatcher_reads_progress_cancels_a_future_and_waits_out_a_pause(backend):
    def step_forever(i):
        hd.current_task().report(i=i)
        while not Path("gate").exists():
            hd.checkpoint(i, every="1h")
            time.sleep(0.05)
        return i

    hd.current_task().report(outside="of a run")
    with hd.Dispatcher("run", hd.Local(cores=2), backend=backend) as d:
        first, second = d.submit(step_forever, 1), d.submit(step_forever, 2)
        wait_for(lambda: (first.progress, second.progress) == ({"i": 1}, {"i": 2}))
        d.cancel(first)
        with pytest.raises(CancelledError):
            first.result()
        assert first.progress == {"i": 1}
        assert d.submit(abs, -3).result() == 3
        assert len(job_ids()) == 1
        hd.Run("run").pause()
        assert not second.done()
        work.open_gate()
        hd.Run("run").resume()
        assert (second.result(), second.progress, first.progress) == (2, {"i": 2}, {"i": 1})
    assert status()["state"] == "done"


def test_a_long_tasks_output_has_nothing_of_the_short_ones_before_it():
    def say(i):
        print("this is", i)
        if i == 300:
            work.wait_for_gate()

    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        d.map(say, range(301))
        shown = wait_for(lambda: re.findall("this is .*", here("logs run --task i=300").stdout))
        time_left = status()["time_left"]
        work.open_gate()
    assert (shown, time_left) == (["this is 300"], None)


def test_time_left_is_given_for_even_tasks_and_not_once_one_runs_far_longer():
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        for i in range(60):
            d.submit(lambda i: time.sleep(0.3) if i != 8 else work.wait_for_gate(), i)
        assert wait_for(lambda: status()["time_left"]) > 50 * 0.3
        wait_for(lambda: (now := status())["tasks"]["done"] == 8 and not now["time_left"])
        assert "left" not in here("status run").stdout
        d.cancel()


def test_on_end_runs_in_the_last_job_with_nobody_logged_in(slurm):
    hook = (
        "sleep 12; echo $HPCDISPATCH_STATE $(hpcdispatch results $HPCDISPATCH_RUN | wc -l) >>ends"
    )
    flags = f"{slurm.flags()} --manager job --detach --on-end '{hook}'"
    cli(f"submit run {flags} --grid i=0,1 --shell 'exit {{i}}'")
    wait_for(lambda: Path("ends").exists() and not slurm.queued())
    assert "1 failed" in cli("wait run", expect=1).stderr
    assert Path("ends").read_text() == "failed 4\n"


def test_wait_gives_up_at_its_timeout_and_a_failing_on_end_is_reported():
    cli("submit run WORK:gated --grid i=1 --scheduler local --on-end 'exit 3' --detach")
    cli("wait run --timeout 0.5s", expect=124)
    waiter = start_cli("wait run")
    wait_for(lambda: len(list(Path("run/clients").iterdir())) == 3)
    work.open_gate()
    assert "`on_end` command ended with exit code 3" in finished(waiter).stderr


GRAPH = """
import os, sys, hpcdispatch as hd
def draw(i):
    hd.checkpoint(value := hd.restore(os.urandom(4).hex() + os.environ["KIND"]))
    return value
def both(values, big):
    return "+".join(values)
with hd.Dispatcher("run", hd.Local(cores=1)) as d:
    draws = d.parameter_sweep(draw, {"i": [1, 2]})
    joined = d.submit(both, draws, bytes(100_000))
    last = d.options(after=[joined]).submit(os.urandom, 4)
    print(*draws, joined.result(), last.result().hex())
"""


def test_a_forced_task_is_redone_with_its_dependants_and_its_script_finds_them(monkeypatch):
    monkeypatch.setenv("KIND", "a")
    before = finished(script(GRAPH)).stdout.split()
    assert "Add --force" in cli("resume run --task i=2").stderr
    assert "Add --task" in here("resume run --force", expect=2).stderr
    monkeypatch.setenv("KIND", "b")
    assert "differ in $KIND" in here("resume run --task i=2 --force", expect=2).stderr
    monkeypatch.setenv("KIND", "a")
    for _ in range(2):
        assert "Redoing 3 tasks" in cli("resume run --task i=2 --force").stderr
    rerun = finished(script(GRAPH))
    assert "4 finished tasks reused" in rerun.stderr
    after = rerun.stdout.split()
    assert [old == new for old, new in zip(before, after, strict=True)] == [True] + [False] * 3
    assert after[2] == f"{after[0]}+{after[1]}"
    assert len(results()) == 4
    assert before[1] in here("results run --all").stdout


@pytest.mark.parametrize("mishap", ["a kill", "a cancelled dependant"])
def test_no_dependant_keeps_what_it_made_of_a_task_that_was_redone(mishap):
    program = """
import os, hpcdispatch as hd
def use(drawn, i):
    hd.checkpoint(state := hd.restore(drawn))
    assert i or os.path.exists("gate")
    return state
with hd.Dispatcher("run", hd.Local(cores=2)) as d:
    drawn = d.submit(os.urandom, 4)
    used = [d.submit(use, drawn, i) for i in range(COUNT)]
print({each.result() for each in used if not each.exception()} <= {drawn.result()})
""".replace("COUNT", "510" if mishap == "a kill" else "1")
    finished(script(program))
    if mishap == "a kill":
        killed = """
import os, hpcdispatch as hd
from hpcdispatch.journal.task_table import TaskTable
TaskTable.add, real = (lambda table, record: real(table, record) if record.submission[0] == 1 else os._exit(9)), TaskTable.add
hd.Run("run").resume("urandom", force=True)
"""  # noqa: E501
        finished(start(sys.executable, "-c", killed), expect=9)
    else:
        cli("cancel run --failed")
        cli("resume run --name urandom --force")
    work.open_gate()
    assert finished(script(program)).stdout == "True\n"


def test_a_cancel_can_be_undone_task_by_task_and_on_end_outlasts_a_stop(monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hunter2hunter2")
    Path("secret.py").write_text("import os\ndef f(): return len(os.environ.get('API_TOKEN', ''))")
    line = "submit run WORK:gated --grid i=1:3 --scheduler local --cores 1 --warn-before 1s"
    assert "single quotes" in here(f"{line} --on-end 'true hunter2hunter2'", expect=2).stderr
    cli(f"{line} --detach --on-end 'echo $HPCDISPATCH_STATE >> ends'")
    hd.Run("run").cancel(status=[])
    cli("pause run")
    cli(f"{line} --detach")
    cli("cancel run")
    work.open_gate()
    cli("resume run --task i=1")
    cli("resume run")
    cli("submit run secret.py:f --scheduler local")
    assert results() == [1, 4, 9, 14]
    assert Path("ends").read_text().split() == ["paused", "cancelled"]
    monkeypatch.delenv("API_TOKEN")
    assert "differ in $API_TOKEN" in here("resume run --name f --force", expect=2).stderr


def test_logs_and_debug_know_a_batch_scripts_own_log(slurm):
    lines = "echo task $SLURM_ARRAY_TASK_ID; until [ -e gate ]; do sleep 0.1; done"
    Path("job.sh").write_text(f"#!/bin/bash\n#SBATCH --array=7 -o %a.log\n{lines}\n")
    cli(f"submit run --batch-script job.sh {slurm.flags()} --detach --task-env MY_PASSWORD=abc")
    wait_for(lambda: "7.log\ntask 7\n" in here("logs run --task index=7").stdout, timeout=60)
    work.open_gate()
    cli("wait run")
    done = cli("debug run")
    pasted = re.search("(?s)by hand:\n(.*)\nhpcdispatch", done.stderr)[1]
    assert done.stdout == output_of("bash", "-c", pasted) == "task 7\n"
    assert "=abc" not in pasted


def test_debug_opens_the_debugger_in_the_stored_code_and_stores_nothing(monkeypatch):
    source = """
import os, hpcdispatch as hd
def fit(x):
    print("from", hd.restore(0), os.environ["SAMPLE"], os.listdir(hd.current_task().dir))
    (hd.current_task().dir / f"file{hd.restore(0)}").touch()
    hd.checkpoint(hd.restore(0) + 1)
    divisor = x - 2
    return 1 / divisor
"""
    Path("fit.py").write_text(source)
    monkeypatch.setenv("SAMPLE", "mouse")
    cli("submit run fit.py:fit --grid x=1,2 --scheduler local", expect=1)
    line = "'echo out {x} $SAMPLE; exit {x}'"
    cli(f"submit run --scheduler local --grid x=0,3 --stdout {{x}}.txt --shell {line}", expect=1)
    Path("0.txt").write_text("kept")
    Path("fit.py").write_text("raise SystemExit")
    monkeypatch.setenv("SAMPLE", "human")
    files = {p: p.read_bytes() for p in Path("run").rglob("*") if p.is_file()}

    done = cli("debug run", expect=1, input="p ('divisor', divisor)\nlist\nquit\n")
    assert "from 1 mouse ['file0']" in done.stdout
    assert "('divisor', 0)" in done.stdout
    assert re.search(r"->\s+return 1 / divisor", done.stdout)
    assert "It has returned -1.0" in cli("debug run --task x=1").stderr
    done = cli("debug run --task x=3", expect=1)
    assert done.stdout == "out 3 mouse\n"
    assert f"cd {Path.cwd()}\necho out 3 $SAMPLE; exit 3\n" in done.stderr
    assert hd.Run("run").debug("x=0")
    assert Path("0.txt").read_text() == "kept"
    assert files == {p: p.read_bytes() for p in Path("run").rglob("*") if p.is_file()}


def test_the_optuna_study_prunes_trials_and_survives_a_kill(monkeypatch):
    shutil.copy(TESTS.parent / "examples" / "optuna_study.py", "study.py")
    Path("hpcdispatch.toml").write_text(
        '[default]\nscheduler = "local"\ncores = 4\nmax_failed_jobs = 0\n'
    )
    # Its rates are the same each time: two are good, and the others are far off.
    fixed = "import optuna, study\nrates = [1e-2, 1e-5, 1, 2e-2, 1e-5, 1]\n"
    fixed += "optuna.samplers.TPESampler.sample_independent = lambda _, s, t, *a: rates[t.number]\n"
    argv = sys.executable, "-c", f"{fixed}study.main(6)"
    with monkeypatch.context() as patch:  # A run that stops costs the study no trial.
        patch.setenv("BASH_ENV", str(Path("broken").absolute()))
        Path("broken").write_text("exit 3")
        assert "without progress" in finished(start(*argv), expect=1).stderr
    driver = start(*argv)
    wait_for(lambda: Path("study/leases").exists() and status("study")["tasks"]["cancelled"])
    driver.send_signal(signal.SIGKILL)
    finished(driver, expect=-signal.SIGKILL)
    printed = finished(start(*argv)).stdout
    rows = hd.Run("study").results(columns="rate,status,attempts,progress.epoch")
    pruned = [row for row in rows if row["status"] == "cancelled"]
    assert f"{len(pruned)} of 6 trials were pruned.\nThe best rate is 0.01" in printed
    assert pruned
    assert all(row["rate"] in (1e-5, 1) and row["progress.epoch"] < 29 for row in pruned)
    assert [row["attempts"] for row in rows if row["rate"] in (1e-2, 2e-2)] == [1, 1]


def test_failed_is_short_for_that_status_and_adds_to_others():
    cli("submit run --scheduler local --grid code=0,1,2 --shell 'exit {code}'", expect=1)
    assert here("results run --failed --columns code --format csv").stdout.split() == [
        "code",
        "1",
        "2",
    ]
    assert json.loads(here("status run --failed --json").stdout)["tasks"]["total"] == 2
    here("script run --scheduler slurm --grid status=active --shell 'echo {status}'")
    run = hd.Run("run")
    assert len(run.results(task="status=active")) == 1
    run.cancel(failed=True, status="waiting")
    assert status()["tasks"]["cancelled"] == 3


def test_a_line_that_changes_the_options_of_live_jobs_says_so():
    line = "submit run WORK:gated --grid first_gated=0 --scheduler local --detach --grid i="
    cli(f"{line}0 --cores 1 --walltime 1h")
    assert "change in walltime," in cli(f"{line}1 --cores 1").stderr
    cli("cancel run")
