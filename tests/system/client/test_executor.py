"""The Dispatcher as a concurrent.futures.Executor."""

import asyncio
import concurrent.futures as cf
import itertools
import logging
import os
import sys
import threading

import pytest

import hpcdispatch as hd

import work
from helpers import finished, job_ids, script, squares, status, wait_for


@pytest.fixture
def d(run):
    with hd.Dispatcher(run, hd.Local(cores=2)) as dispatcher:
        yield dispatcher
        work.open_gate()


@pytest.mark.quick
def test_futures_work_with_the_standard_library(d, run):
    assert isinstance(d, cf.Executor)
    slow, quick = d.submit(work.gated, 3), d.submit(work.square, i=4)
    called = threading.Event()
    slow.add_done_callback(lambda future: future.result() == 9 and called.set())
    assert isinstance(slow, cf.Future)
    assert (slow.params, quick.params) == ({"i": 3}, {"i": 4})
    assert cf.wait([slow, quick], return_when=cf.FIRST_COMPLETED) == ({quick}, {slow})
    with pytest.raises(cf.TimeoutError):
        slow.result(timeout=0.01)
    with pytest.raises(cf.TimeoutError):
        next(d.map(work.gated, [5], timeout=0.01))
    with pytest.raises(cf.TimeoutError):
        d.wait(timeout=0.01)
    work.open_gate()
    assert {future.result() for future in cf.as_completed([slow, quick])} == {9, 16}
    assert called.wait(60)

    async def from_asyncio():
        return await asyncio.get_running_loop().run_in_executor(d, pow, 2, 10)

    assert asyncio.run(from_asyncio()) == 1024
    assert len(job_ids(run=run)) == 1


def test_a_waiting_future_can_be_cancelled_and_a_running_one_cannot(d, run):
    futures = [d.submit(work.gated, i) for i in range(3)]
    wait_for(lambda: futures[0].running() and futures[1].running())
    assert [future.cancel() for future in futures] == [False, False, True]
    assert futures[2].cancelled()
    assert cf.wait(futures, timeout=0).done == {futures[2]}
    wait_for(lambda: status(run)["tasks"]["cancelled"] == 1)
    work.open_gate()
    d.shutdown()
    assert sorted(work.noted("start")) == [0, 1]
    with pytest.raises(RuntimeError, match="after shutdown"):
        d.submit(work.square, 1)


def test_shutdown_can_cancel_what_has_not_started(d):
    futures = [d.submit(work.gated, i) for i in range(4)]
    wait_for(lambda: futures[0].running() and futures[1].running())
    d.shutdown(wait=False, cancel_futures=True)
    assert [future.cancelled() for future in futures] == [False, False, True, True]
    work.open_gate()
    assert [future.result() for future in futures[:2]] == [0, 1]


def test_cancel_by_name_ends_running_tasks_and_spares_the_others(d):
    to_forget = d.options(name="to_forget").submit(work.gated, 1)
    spared = d.submit(work.gated, 2)
    wait_for(lambda: len(work.noted("start")) == 2)
    d.cancel("to_forget")
    assert to_forget.cancelled()
    assert d.submit(work.square, 3).result() == 9  # Which needs the cancelled task's slot.
    work.open_gate()
    assert spared.result() == 4
    assert 1 not in work.noted("end")


def test_map_starts_work_while_it_reads_a_generator(d, run):
    def inputs():
        yield from (0, 1)
        wait_for(lambda: len(work.noted("end")) == 2)
        assert status(run)["state"] == "running"
        yield 2

    assert list(d.map(work.square, inputs())) == squares(3)
    assert list(d.map(pow, [2, 3], [5, 2, 99])) == [32, 9]
    assert list(d.map(abs, [])) == []


def test_buffersize_makes_map_lazy(d):
    inputs = itertools.count()
    values = d.map(work.square, inputs, buffersize=3)
    assert list(itertools.islice(values, 5)) == squares(5)
    assert next(inputs) == 8


def test_a_sweep_is_a_sequence_in_grid_order(d, run):
    def measure(T, L, label="x"):
        return {"energy": T * L, "L": -L} if L else [][0]

    sweep = d.parameter_sweep(measure, {"T": hd.steps(0.1, 0.3, 0.1), "L": [1, 2], "label": "ab"})
    assert len(sweep) == 6
    assert sweep[-1] == {"energy": 0.6, "L": -2}
    assert [value["L"] for value in sweep[:3]] == [-1, -2, -1]
    frame = sweep.to_dataframe()
    assert list(frame["T"]) == [0.1, 0.1, 0.2, 0.2, 0.3, 0.3]
    assert list(frame["L"]) == list(-frame["result_L"])
    assert set(frame["label"]) == {"ab"}

    listed = d.parameter_sweep(measure, [{"T": 1, "L": 1}, {"T": 1, "L": 0}])
    with pytest.raises(IndexError):
        list(listed)
    assert list(listed.to_dataframe()["status"]) == ["done", "failed"]
    assert len(hd.Run(run).to_dataframe()) == 8


@pytest.mark.quick
def test_retries_are_counted_for_each_task(capsys, run):
    def flaky(i, succeeds_at):
        work.note("start", i)
        assert hd.current_task().attempt >= succeeds_at
        return i

    with hd.Dispatcher(run, hd.Local(), max_retries=1) as d:
        futures = [d.submit(flaky, 0, 1), d.submit(flaky, 1, 2)]
        futures.append(d.options(max_retries=2).submit(flaky, 2, 2))
    assert [type(future.exception()) for future in futures] == [
        type(None),
        AssertionError,
        type(None),
    ]
    assert sorted(work.noted("start")) == [0, 0, 1, 1, 2, 2, 2]
    assert "1 task failed" in capsys.readouterr().err


def test_leaving_after_an_exception_waits_and_says_so(run):
    client = script(
        """
import sys, hpcdispatch as hd, work
try:
    with hd.Dispatcher(sys.argv[1], hd.Local()) as d:
        future = d.submit(work.gated, 3)
        raise KeyError("mine")
except KeyError:
    print(future.result(timeout=0))
""",
        run,
    )
    assert any("After KeyError('mine'), still waiting for 1 task" in said for said in client.stderr)
    work.open_gate()
    assert finished(client).stdout == "9\n"


def test_a_stop_is_raised_even_if_no_result_is_read(run):
    scheduler = hd.Local(python="/nowhere/python")
    with (
        pytest.raises(hd.MaxRestartsReachedError, match="/nowhere/python: No such file"),
        hd.Dispatcher(run, scheduler, max_failed_jobs=0) as d,
    ):
        d.submit(abs, 1)


def test_a_dispatcher_goes_on_after_a_stop_and_no_wait_hangs(run):
    retried = cf.Future()

    def fix_and_retry(_):
        work.open_gate()
        retried.set_result(d.submit(abs, -2))
        sys.exit()

    with hd.Dispatcher(run, hd.Local(setup="cat gate"), max_failed_jobs=0) as d:
        sweep = d.parameter_sweep(work.square, {"i": [3]})
        d.submit(abs, -1).add_done_callback(fix_and_retry)
        assert retried.result().result() == 2
        assert sweep[0] == 9


def test_the_progress_bar_counts_to_the_end_and_logging_is_left_alone(capsys, run):
    handlers = logging.getLogger().handlers[:]
    with hd.Dispatcher(run, hd.Local(), progress=True) as d:
        list(d.map(abs, range(7)))
    assert "7/7" in capsys.readouterr().err
    assert logging.getLogger().handlers == handlers


def test_the_users_process_loads_no_engine_and_may_still_choose_how_to_fork():
    source = (
        "import multiprocessing, sys, hpcdispatch as hd\n"
        "with hd.Dispatcher('run', hd.Local(), progress=True) as d: d.submit(abs, 1)\n"
        "multiprocessing.set_start_method('spawn')\n"
        "print([name for name in ('dask', 'distributed', 'ray') if name in sys.modules])"
    )
    assert finished(script(source)).stdout == "[]\n"


def test_with_no_batch_system_the_default_is_local(monkeypatch, capsys):
    monkeypatch.setenv("PATH", sys.prefix)
    hd.Dispatcher("run").shutdown()
    assert "Using Local" in capsys.readouterr().err


def test_the_default_is_the_batch_system_on_path(own_slurm, capsys):
    with hd.Dispatcher("run") as d:
        assert d.submit(lambda: "SLURM_JOB_ID" in os.environ).result()
    assert "Using SLURM" in capsys.readouterr().err


def test_a_view_has_all_the_dispatchers_methods(run):
    with hd.Dispatcher(run, hd.Local(cores=1)).options(name="mine") as view:
        future = view.submit(abs, -1)
        assert [each.key for each in view.futures("mine")] == [future.key]
    assert future.done()


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda d: d.options(on_code_change="keep"), "when you make the Dispatcher"),
        (lambda d: d.options(key="k").run_graph(hd.TaskGraph()), "names one task"),
        (lambda d: d.options(env={"A": None}), "must be NAME=value"),
        (lambda d: d.options(env={"A=B": "c"}), "must be NAME=value"),
        (lambda d: d.options(env={"A": "\udcff"}), "UTF-8"),
        (lambda d: d.wait(timeout="soon"), "timeout='soon'"),
        (lambda d: hd.PBS(ncpus=4), "Use cores"),
        (lambda d: hd.PBS(directives="#SBATCH --time=10"), "qsub knows no"),
        (lambda d: hd.Local(template="{{ cores + 'x' }}\n").job_script(), "template has an error"),
    ],
)
def test_a_mistake_is_named(mistake, words):
    with hd.Dispatcher("run", hd.Local()) as d, pytest.raises(ValueError, match=words):
        mistake(d)
