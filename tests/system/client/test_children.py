"""Tasks that submit tasks."""

import asyncio
import os
import subprocess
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
        while not wait([future], timeout=0).done:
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


def never_the_same():
    own().submit(abs, -1).result()
    own().submit(work.gated, int.from_bytes(os.urandom(4), "big")).result()


def test_a_parent_that_makes_other_calls_in_each_job_is_stopped():
    with hd.Dispatcher("run", hd.Local(cores=1, max_jobs=1, walltime="6s", warn_before="1s")) as d:
        error = d.submit(never_the_same).exception()
    assert "whole walltime of two jobs" in str(error)


def saves_after_a_program():
    if hd.restore(False):
        return "went on"
    own().submit(work.use_up_job, 0)
    own().submit(work.gated, 1)
    subprocess.run("until [ -e warned ]; do sleep 0.1; done; sleep 5", shell=True, check=True)
    hd.checkpoint(True)
    return "was not stopped"


def test_a_parent_that_runs_a_program_has_its_time_to_save():
    with one_core() as d:
        parent = d.submit(saves_after_a_program)
        wait_for(lambda: work.noted("start"))
        warn_jobs()
        Path("warned").touch()
        wait_for(lambda: len(job_ids()) > 1)
        assert [*Path("run").rglob("checkpoint-*")]
        work.open_gate()
        assert parent.result() == "went on"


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


def test_after_a_name_leaves_out_children():
    with one_core() as d:
        parent = d.submit(family, 0)
        wait_for(lambda: work.noted("start"))
        work.open_gate()
        with pytest.raises(hd.DispatchError, match="submitted by other tasks"):
            d.options(after="gated").submit(abs, -1)
        assert parent.result() == 14


def tolerant():
    return str(own().submit(work.fail_on, 1, [1]).exception())


def test_forgetting_a_parent_forgets_its_descendants():
    with one_core() as d:
        d.submit(tolerant).result()
    assert hd.Run("run").forget("tolerant") == 2
    assert not status()["names"]


def makes_and_uses(levels):
    if levels:
        return own().submit(makes_and_uses, levels - 1).result()
    Path("out/a").write_text("made")
    return own().options(inputs="out/a").submit(Path("out/a").read_text).result()


@pytest.mark.parametrize("levels", [0, 2])
def test_a_child_may_read_what_its_ancestors_declare_as_outputs(levels):
    with one_core() as d:
        assert d.options(outputs="out/a").submit(makes_and_uses, levels).result() == "made"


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
