"""The promise, on each scheduler with each engine. The `folder` fixture checks for leftovers."""

import os
from pathlib import Path

import psutil
import pytest

import hpcdispatch as hd

import work
from helpers import (
    cli,
    finished,
    is_gone,
    job_ids,
    processes,
    results,
    shadow,
    squares,
    start_cli,
    status,
    wait_for,
)

#: Ray is slow to start, and meets a scheduler only as its job starts. The first test has all pairs.
RAY_ON_SLURM_ONLY = pytest.mark.parametrize(
    ("site", "backend"),
    [("local", "dask"), ("slurm", "dask"), ("pbs", "dask"), ("slurm", "ray")],
    indirect=True,
)


def test_results_and_a_rerun_that_needs_no_job(site, backend):
    for _ in range(2):
        with hd.Dispatcher("run", site.scheduler(cores=2, max_jobs=1), backend=backend) as d:
            assert list(d.map(work.square, range(200))) == squares(200)
        assert site.queued() == []
    assert sorted(work.noted("start")) == list(range(200))
    assert len(job_ids()) == 1
    assert (status()["state"], status()["manager"]) == ("done", None)


@RAY_ON_SLURM_ONLY
def test_a_job_leaves_at_its_walltime_and_another_goes_on(site, backend):
    scheduler = site.scheduler(walltime="1m", warn_before="15s", max_jobs=1)
    with hd.Dispatcher("run", scheduler, backend=backend) as d:
        first, *rest = d.map(work.use_up_job, range(5))
    assert first not in rest
    assert sorted(work.noted("start")) == list(range(5))
    assert status()["jobs"][0]["reason"] == "reached its walltime"


@RAY_ON_SLURM_ONLY
def test_cancelling_every_job_repeats_only_tasks_in_flight(site, backend):
    with hd.Dispatcher("run", site.scheduler(max_jobs=2), backend=backend) as d:
        values = d.map(work.gated_after, range(30), [20] * 30)
        wait_for(lambda: len(work.noted("held")) == 2)
        in_flight = set(work.noted("held"))
        site.cancel(*site.queued())
        wait_for(lambda: len(work.noted("held")) > 2)
        work.open_gate()
        assert list(values) == squares(30)
    starts = work.noted("start")
    assert {i for i in starts if starts.count(i) > 1} <= in_flight
    assert sorted(work.noted("end")) == list(range(30))
    assert site.queued() == []


def test_the_breaker_stops_failing_jobs_and_the_same_line_works_once_fixed(site):
    flags = site.flags(max_jobs=1, max_failed_jobs=1, setup="cat licence")
    line = f"submit run WORK:square --grid i=0:3 {flags}"
    assert "licence: No such file" in cli(line, expect=1).stderr
    assert (status()["state"], len(job_ids())) == ("stopped", 2)
    Path("licence").touch()
    cli(line)
    assert results() == squares(4)


@RAY_ON_SLURM_ONLY
def test_cancel_ends_tasks_jobs_and_the_waiting_client(site, backend):
    flags = site.flags(backend=backend, max_jobs=1)
    client = start_cli(f"submit run WORK:gated_after --grid i=0:5 --grid ended=3 {flags}")
    wait_for(lambda: work.noted("held") and status()["tasks"]["done"] == 3)
    assert "3 tasks cancelled" in cli("cancel run").stderr
    assert site.queued() == []
    assert "3 cancelled" in finished(client, expect=1).stderr
    wait_for(lambda: not processes())
    assert status()["state"] == "cancelled"
    assert results() == [i * i if i in work.noted("end") else None for i in range(6)]


def test_a_job_of_two_nodes_sets_up_each_and_outlives_one(batch):
    scheduler = batch.scheduler(nodes=2, max_jobs=1, env={"A": "it's $a"}, setup="export B=$A!")

    def on_node(i):
        work.gated(i)
        return os.environ["B"], os.environ["HPCDISPATCH_RANK"], os.environ["HPCDISPATCH_JOB_ID"]

    with hd.Dispatcher("run", scheduler, file_latency="1s") as d:
        values = d.map(on_node, range(2))
        wait_for(lambda: len(work.noted("start")) == 2)
        victim = psutil.Process(work.pid_of(1))
        assert victim.environ()["B"] == "it's $a!"
        victim.parent().kill()
        wait_for(lambda: is_gone(victim.pid))
        work.open_gate()
        survivor, repeated = values
    assert survivor == repeated
    assert survivor[0] == "it's $a!"
    assert sorted(work.noted("start")) == [0, 1, 1]


def test_a_runner_has_all_its_nodes_cores_however_ranks_and_threads_share_them(batch):
    threads = {"chunk": "ompthreads=1"} if batch.kind == "pbs" else {}
    scheduler = batch.scheduler(nodes=2, cores=2, ranks_per_node=2, max_jobs=1, **threads)
    # From Slurm 23.11, srun would give its step only so many.
    shadow("srun", '[[ $SLURM_CPUS_PER_TASK ]] && exit 1; real "$@"')
    with hd.Dispatcher("run", scheduler, max_failed_jobs=0) as d:
        assert d.options(cores=2).submit(work.square, 3).result() == 9
