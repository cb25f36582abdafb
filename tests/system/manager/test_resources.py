"""Cores, memory and GPUs for single tasks, and several pools."""

import os
import sys
import time
import zipfile
from pathlib import Path

import pytest

import hpcdispatch as hd

import work
from helpers import cli, finished, job_ids, refusal, results, script, status, wait_for


def most_at_once(weigh=lambda item: 1):
    now = most = 0
    for line in Path("record").read_text().splitlines():
        event, item, _ = line.split()
        now += weigh(int(item)) * (1 if event == "start" else -1)
        most = max(most, now)
    return most


@pytest.mark.parametrize(
    ("flag", "numbers"),
    [
        ("--expected-time 60m", "take 1h, but jobs have a walltime of 30m"),
        ("--task-cores 8", "needs 8 cores, but nodes have 4"),
        ("--task-memory 9G", "needs 9.0G of memory, but nodes have 8.0G"),
        ("--task-gpus 0.5", "gpus=0.5, but nodes have 0"),
        ("--ranks 5", "5 ranks, but a job has room for 4"),
        ("--task-gpus 1.5", "a whole number, or a fraction of one"),
        ("--inputs nowhere-{i}", "square lacks 1 input"),
    ],
)
def test_a_task_that_can_never_run_is_refused_with_both_numbers(flag, numbers):
    pool = "--scheduler local --cores 4 --memory 8G --walltime 30m --env CUDA_VISIBLE_DEVICES="
    assert numbers in refusal(f"submit run WORK:square --grid i=1 {pool} {flag}")


def test_each_task_has_its_own_cpus_threads_and_variables(monkeypatch):
    def look(i):
        import numpy  # noqa: F401
        from threadpoolctl import threadpool_info

        work.gated(i)
        return os.sched_getaffinity(0), threadpool_info()[0]["num_threads"], os.getenv("COLOUR")

    if len(mine := os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with hd.Dispatcher("run", hd.Local()) as d:
        small = d.map(look, range(2))
        wait_for(lambda: len(work.noted("start")) == 2)
        work.open_gate()
        (one, *rest), (other, *_) = small
        assert (len(one), len(one | other), rest) == (1, 2, [1, None])
        cpus, *rest = d.options(cores=2, env={"COLOUR": "red"}).submit(look, 2).result()
        assert (len(cpus), rest) == (2, [2, "red"])
        assert d.submit(look, 3).result()[1:] == (1, None)
    with hd.Dispatcher("wider", hd.Local(cores=1)) as d:
        assert d.submit(os.sched_getaffinity, 0).result() == mine


def test_tasks_see_the_devices_that_their_job_was_given():
    def devices(i):
        work.gated(i)
        return os.environ["CUDA_VISIBLE_DEVICES"]

    def together(count, gpus):
        for name in ("gate", "record"):
            Path(name).unlink(missing_ok=True)
        seen = d.options(gpus=gpus).map(devices, range(count))
        wait_for(lambda: len(work.noted("start")) == count)
        work.open_gate()
        return sorted(seen)

    with hd.Dispatcher("run", hd.Local(cores=4, gpus=2, env={"CUDA_VISIBLE_DEVICES": "2,3"})) as d:
        assert together(2, gpus=1) == ["2", "3"]
        assert together(4, gpus=0.5) == ["2", "2", "3", "3"]
        assert together(1, gpus=2) == ["2,3"]
        assert together(1, gpus=0) == [""]


def test_memory_and_max_running_limit_what_runs_at_once():
    with hd.Dispatcher("run", hd.Local(cores=4, memory="4G")) as d:

        def together(i):
            work.note("start", i)
            wait_for(lambda: len(work.noted("start")) == 4)

        list(d.map(together, range(4)))  # So that no slot is slow to start, and hides an overlap.

        def overlap(i, least):
            work.note("start", i)
            wait_for(lambda: len(work.noted("start")) >= least, timeout=60)
            time.sleep(0.3)  # For one too many to show.
            work.note("end", i)

        def run(view, count, least):
            Path("record").unlink(missing_ok=True)
            list(view.map(overlap, range(count), [least] * count))
            return most_at_once()

        assert run(d.options(memory="3G"), 3, least=1) == 1
        assert run(d.options(memory="2G"), 6, least=2) == 2
        assert run(d.options(max_running=2), 6, least=2) == 2


def test_priority_goes_first_and_small_tasks_fill_the_gaps():
    def beside_a_small_one():
        work.note("start", 3)
        wait_for(lambda: 1 in work.noted("start"))
        work.note("end", 3)

    late = hd.Local(cores=4, setup="until [ -e gate ]; do sleep 0.05; done")
    with hd.Dispatcher("run", late) as d:
        small = d.map(work.square, [1] * 12, [1] * 12)
        large = d.options(cores=3).submit(beside_a_small_one)
        urgent = d.options(cores=2, priority=5).map(work.square, [2, 2], [0.1, 0.1])
        wait_for(lambda: status()["tasks"]["waiting"] == 15)
        work.open_gate()
        assert (large.result(), sum(small), sum(urgent)) == (None, 12, 8)
    starts = work.noted("start")
    assert most_at_once(weigh=lambda cores: cores) <= 4
    assert starts[:2] == [2, 2]
    assert starts.index(3) < len(starts) - 1, "the large task waited for all the small ones"


def test_short_tasks_prefetched_hold_up_neither_urgent_ones_nor_other_nodes():
    def node(i):
        work.gated(i)
        return os.environ["HPCDISPATCH_JOB_ID"]

    with hd.Dispatcher("run", hd.Local(cores=1, max_jobs=2)) as d:
        d.map(time.sleep, [0.02] * 20_000)
        wait_for(lambda: status()["tasks"]["done"] > 50 and len(job_ids("running")) == 2)
        assert d.options(priority=1, max_running=1).submit(abs, -1).result() == 1
        nodes = d.options(priority=1).map(node, range(6))
        wait_for(lambda: len(work.noted("start")) == 2)
        work.open_gate()
        assert len(set(nodes)) == 2
        d.cancel()


def test_a_node_keeps_few_tasks_prefetched_if_its_memory_runs_few_at_once():
    with hd.Dispatcher("run", hd.Local(cores=16, memory="4G")) as d:
        d.options(memory="3G").map(work.square, [1] * 1000, [0.25] * 1000)
        wait_for(lambda: len(work.noted("end")) > 3)
        urgent = d.options(priority=1).submit(work.square, 2)
        wait_for(lambda: status()["tasks"]["total"] == 1001)
        before = len(work.noted("start"))
        urgent.result()
        d.cancel()
    assert work.noted("start").index(2) - before < 10


def test_gpu_jobs_exist_only_while_gpu_tasks_need_them(own_slurm):
    def place(i, *_):
        work.gated(i, first_gated=100)
        return os.environ["SLURM_JOB_ID"], os.getenv("CUDA_VISIBLE_DEVICES")

    def gpu_jobs():
        return own_slurm.command("squeue", "-h", "-o%b").count("gpu")

    with hd.Dispatcher("run", own_slurm.scheduler(cores=2, max_jobs=1)) as d:
        plain = d.parameter_sweep(place, {"i": range(100)})
        with pytest.raises(ValueError, match="does not fit in any job"):
            d.options(gpus=1).submit(place, 0)
        d.add_pool(own_slurm.scheduler(cores=2, gpus=2, max_jobs=1))
        gate = d.submit(work.gated, 100)
        on_gpus = [d.options(gpus=1).submit(place, i, gate) for i in range(4)]
        [(cpu_job, no_device)] = set(plain)
        assert (no_device, gpu_jobs(), len(job_ids())) == (None, 0, 1)
        work.open_gate()
        assert {future.result()[1] for future in on_gpus} <= {"0", "1"}
        assert cpu_job not in {future.result()[0] for future in on_gpus}
        Path("gate").unlink()
        d.submit(work.gated, 101)
        wait_for(lambda: not gpu_jobs())
        work.open_gate()


def test_resume_gives_more_memory_to_the_failed_tasks_only():
    Path("hungry.py").write_text(
        "import hpcdispatch as hd\n"
        "def eat(i):\n"
        "    assert hd.current_task().cores >= i\n"
        "    return hd.current_task().cores\n"
    )
    cli("submit run hungry.py:eat --grid i=1,2 --scheduler local --cores 2 --memory 4G", expect=1)
    assert "needs 8.0G" in cli("resume run --failed --task-memory 8G", expect=2).stderr
    cli("resume run --failed --task-memory 8G --memory 8G --task-cores 2")
    assert results() == [1, 2]


def test_the_initializer_runs_once_in_each_slot_and_uploads_can_be_imported(tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    (elsewhere / "table.txt").write_text("7")
    with zipfile.ZipFile(elsewhere / "library.zip", "w") as archive:
        archive.writestr("uploaded.py", "FACTOR = 6")
    source = """
import os, shutil, sys, hpcdispatch as hd, work
def load():
    global table
    work.note("load", 0)
    table = int(open(os.environ["HPCDISPATCH_UPLOADS"] + "/table.txt").read())
def task(i):
    import uploaded
    return table * uploaded.FACTOR, os.getpid()
files = [sys.argv[1] + "/table.txt", sys.argv[1] + "/library.zip"]
with hd.Dispatcher("run", hd.Local(cores=2), initializer=load, upload_files=files) as d:
    shutil.rmtree(sys.argv[1])
    print({value for value, _ in d.map(task, range(50))})
"""
    assert finished(script(source, elsewhere)).stdout == "{42}\n"
    loaders = [line.split()[2] for line in Path("record").read_text().splitlines()]
    assert len(loaders) == len(set(loaders)) <= 2


def test_a_failing_initializer_is_the_jobs_fault():
    options = {"initializer": lambda: sys.exit("no licence"), "max_failed_jobs": 0}
    with (
        pytest.raises(hd.MaxRestartsReachedError, match="no licence"),
        hd.Dispatcher("run", hd.Local(cores=1), **options) as d,
    ):
        d.submit(abs, 1)
    assert (status()["tasks"]["failed"], status()["tasks"]["waiting"]) == (0, 1)


def test_a_failure_on_a_gpu_does_not_break_the_next_tasks():
    def kernel(i):
        """CUDA's errors stick to their process like this."""
        if i == 20 or hasattr(sys, "has_failed"):
            sys.has_failed = True
            raise RuntimeError("device-side assert triggered")
        return i

    with hd.Dispatcher("run", hd.Local(cores=1, gpus=1)) as d:
        d.options(gpus=1).map(kernel, range(100))
    assert results() == [None if i == 20 else i for i in range(100)]
