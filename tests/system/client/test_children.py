"""Tasks that submit tasks."""

import asyncio
import os
import time
from concurrent.futures import CancelledError, as_completed, wait
from pathlib import Path

import pytest

import hpcdispatch as hd

import work
from helpers import finished, here, job_ids, results, script, status, wait_for, warn_jobs


def own():
    return hd.current_task().dispatcher


def one_core(**options):
    return hd.Dispatcher("run", hd.Local(cores=1), **options)


def counts(name):
    return {word: n for word, n in status()["names"][name].items() if n and word != "total"}


def fib(n):
    return n if n < 2 else sum(own().map(fib, [n - 1, n - 2]))


def test_recursion_on_one_core(backend):
    with one_core(backend=backend) as d:
        assert d.submit(fib, 6).result() == 8
    assert counts("fib") == {"done": 25}
    assert len(job_ids()) == 1
    assert len([*Path("run/clients").iterdir()]) <= 6  # A slot is one client for all its tasks.
    assert not [*Path("run/clients").glob("*/environment")]


def waits(how):
    if how == "own Dispatcher":
        with hd.Dispatcher("run", hd.Local(cores=9)) as d:
            future = d.submit(abs, -1)
        return future.done() and future.result()
    future = own().submit(abs, -1)
    if how == "as_completed":
        next(as_completed([future]))
    elif how == "await":
        asyncio.run(asyncio.wait_for(future, 200))
    elif how == "spin":
        while not future.done():
            pass
    elif how == "wait":
        own().wait()
    elif how == "joblib":
        import joblib

        joblib.Parallel(backend=own().joblib())([joblib.delayed(abs)(-2)])
    elif how == "not at all":
        return 1
    return future.result()


def test_every_way_to_wait_lends_the_core():
    ways = ["own Dispatcher", "as_completed", "await", "spin", "wait", "joblib", "not at all"]
    with one_core() as d:
        assert list(d.map(waits, ways)) == [1] * len(ways)
    assert counts("abs") == {"done": len(ways) + 1}


def sample(count):
    work.note("start", 0)
    return [own().submit(os.urandom, 8).result() for _ in range(count)]


def test_equal_calls_of_different_parents_are_different_tasks_and_few_parents_wait():
    with one_core() as d:
        samples = [each for found in d.map(sample, [2] * 12) for each in found]
    assert len(set(samples)) == 24
    assert len([*Path("run/clients").iterdir()]) <= 3


def nested(levels, **options):
    return (
        own().options(**options).submit(nested, levels - 1, **options).result() + 1 if levels else 0
    )


@pytest.mark.parametrize(
    "options", [{"max_running": 1}, {"whole_job": True}, {"gpus": 1, "memory": "900M", "cores": 2}]
)
def test_a_parent_lends_all_that_its_children_may_need(options):
    with hd.Dispatcher("run", hd.Local(cores=2, gpus=1, memory="1G")) as d:
        assert d.options(**options).submit(nested, 2, **options).result() == 2


def test_runaway_recursion_ends_at_the_limit():
    with one_core() as d, pytest.raises(RecursionError, match="nested 50 deep, which is the limit"):
        d.submit(nested, -1).result()
    assert counts("nested") == {"failed": 51}


def family(first_gated):
    work.note("parent", 0)
    return sum(own().map(work.gated, range(4), [first_gated] * 4))


def test_a_parent_that_starts_again_finds_its_children_done(slurm):
    with hd.Dispatcher("run", slurm.scheduler(max_jobs=1)) as d:
        parent = d.submit(family, 2)
        wait_for(lambda: 2 in work.noted("start"))
        slurm.cancel(*job_ids("running"))
        wait_for(lambda: work.noted("start").count(2) == 2)
        work.open_gate()
        assert parent.result() == 14
    assert (sorted(work.noted("end")), len(work.noted("parent"))) == ([0, 1, 2, 3], 2)


def through_jobs():
    work.note("parent", 0)
    return [own().submit(work.use_up_job, i, 3).result() for i in range(3)]


def test_a_waiting_parent_outlasts_any_number_of_jobs():
    with one_core() as d:
        parent = d.options(max_continuations=0).submit(through_jobs)
        for i in range(3):
            wait_for(lambda i=i: i in work.noted("start"))
            warn_jobs()
        assert len(set(parent.result())) == 3
    assert work.noted("start") == [0, 1, 2]


def samples_with_checkpoints():
    found = hd.restore([])
    while len(found) < 3:
        found.append(own().submit(os.urandom, 8).result())
        hd.checkpoint(found)
        if len(found) == 2 and not hd.current_task().attempt:
            os._exit(1)
    return found


def test_a_call_after_a_checkpoint_is_not_taken_for_one_before_it():
    with one_core(max_retries=1) as d:
        assert len(set(d.submit(samples_with_checkpoints).result())) == 3


def forgiving():
    try:
        return own().submit(family, 0).result()
    except CancelledError:
        return "partial"


def test_cancelling_a_parent_cancels_its_descendants_and_resume_goes_on():
    with one_core() as d:
        parent = d.submit(forgiving)
        wait_for(lambda: work.noted("start"))
        d.cancel(parent)
        assert status()["tasks"]["cancelled"] == 6
    work.open_gate()
    here("resume run --name gated --status cancelled")
    assert results()[0] == 14
    assert "Redo that one" in here("resume run --force --name gated", expect=2).stderr
    here("resume run --force --name forgiving")
    assert counts("gated") == {"done": 4}
    assert len(work.noted("end")) == 8


def fails_with_a_child():
    own().submit(work.gated, 0)
    own().submit(work.fail_on, 1, [1]).result()


def test_a_failed_parent_takes_its_children_with_it():
    with hd.Dispatcher("run", hd.Local(cores=2)) as d, pytest.raises(ValueError, match="1 is bad"):
        d.options(max_retries=1).submit(fails_with_a_child).result()
    assert (counts("gated"), counts("fail_on")) == ({"cancelled": 1}, {"failed": 1})
    assert work.noted("start").count(1) == 2


def restarted_after_a_failure():
    wait([own().submit(work.fail_on, 1, [1])])
    return own().submit(work.use_up_job, 0).result() and own().submit(abs, -1).result()


def test_a_childs_failure_stands_when_its_parent_merely_starts_again():
    with one_core() as d:
        parent = d.submit(restarted_after_a_failure)
        wait_for(lambda: 0 in work.noted("start"))
        warn_jobs()
        assert parent.result() == 1
    assert work.noted("start") == [1, 0]


SCRIPT = """
import os, sys
import hpcdispatch as hd
import model

def parent():
    os.environ["FROM_PARENT"] = "p"
    os.chdir("data")
    return hd.current_task().dispatcher.submit(model.child).result()

model.SCALE = 3
os.environ["FROM_SCRIPT"] = "s"
with hd.Dispatcher("run", hd.Local(cores=1), on_code_change=sys.argv[1]) as d:
    future = d.submit(parent)
    if len(sys.argv) > 2:
        open("model.py", "w").write("raise SystemExit")
    print(*future.result())
"""
MODEL = """
import os
SCALE = 1
def child():
    return SCALE * int(open("n").read()), os.environ["FROM_PARENT"], os.environ["FROM_SCRIPT"]
"""


def test_a_child_is_an_ordinary_call_and_its_parent_rests_on_what_it_read():
    Path("data").mkdir()
    Path("data/n").write_text("2")
    Path("model.py").write_text(MODEL)
    assert finished(script(SCRIPT, "error", "edit")).stdout == "6 p s\n"
    Path("model.py").write_text(f"{MODEL}# A comment.")
    assert "1 finished task reused" in finished(script(SCRIPT, "error")).stderr
    Path("data/n").write_text("5")
    assert "the file data/n" in finished(script(SCRIPT, "error"), expect=1).stderr
    assert finished(script(SCRIPT, "rerun")).stdout == "15 p s\n"
    assert results() == [(15, "p", "s")] * 2


def typos():
    return len(wait([own().submit(work.fail_on, i, range(99)) for i in range(99)]).done)


def test_a_run_stops_if_parents_wait_only_for_a_stopped_name():
    with one_core() as d, pytest.raises(hd.TooManyFailuresError, match="fail_on was stopped"):
        d.submit(typos).result()


def late_child():
    while hd.current_task().time_left > 52 and not hd.current_task().attempt:
        time.sleep(0.1)
    return own().options(expected_time="55s").submit(os.getenv, "HPCDISPATCH_JOB_ID").result()


def test_a_job_makes_way_for_a_child_that_needs_a_fresh_one():
    with hd.Dispatcher("run", hd.Local(cores=1, walltime="1m", warn_before="2s")) as d:
        assert d.submit(late_child).result() == job_ids()[1]
    assert "walltime" not in status()["jobs"][0]["reason"]


def test_outside_a_run_a_parent_is_a_plain_call():
    source = (
        "import hpcdispatch as hd\nprint(hd.current_task().dispatcher.submit(abs, -1).result())"
    )
    assert finished(script(source)).stdout == "1\n"
