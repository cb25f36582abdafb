"""Cluster: the engines' own interfaces, on jobs that come and go."""

import os
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import hpcdispatch as hd

import work
from helpers import (
    cli,
    finished,
    job_ids,
    manager_pid,
    processes,
    script,
    status,
    wait_for,
    wait_to_hear,
)

DASK = """
import time, dask.array as da, distributed, hpcdispatch as hd, work
from dask.dataframe import from_dask_array

slurm = hd.SLURM(cores=1, walltime="2m", warn_before="50s", poll_interval=2)
with hd.Cluster("run", slurm, jobs=2) as cluster, distributed.Client(cluster) as client:
    cluster.wait_for_workers(2)
    x = da.arange(1000, chunks=125)
    x = x.map_blocks(lambda block: block + work.gated(0), meta=x._meta).persist()
    distributed.wait(x)
    # Nothing could compute this again, so it has to be handed on.
    scattered, steps = client.scatter(1000), 0
    first = set(client.nthreads())
    while first & set(client.nthreads()):
        x, steps = (x + 1).persist(), steps + 1
        distributed.wait(x)
        time.sleep(1)
    total = from_dask_array(x, columns="x").sum().compute()
    print(total - steps * scattered.result())
"""
RAY = """
import os, ray, hpcdispatch as hd, work

@ray.remote
def square(i):
    return work.gated(i)

@ray.remote(num_gpus=1)
class Keeper:
    def device(self):
        return os.environ["CUDA_VISIBLE_DEVICES"]

slurm = hd.SLURM(cores=2, gpus=1, poll_interval=2)
with hd.Cluster("run", slurm, backend="ray", jobs=0) as cluster:
    cluster.adapt(maximum_jobs=1)
    cluster.connect()
    total = sum(ray.get([square.remote(i) for i in range(4)]))
    device = ray.get(Keeper.remote().device.remote())
print(total, device.isdecimal())
"""


def test_dask_work_outlives_a_cancel_of_all_jobs_and_then_their_walltime(own_slurm):
    program = script(DASK)
    wait_for(lambda: len(work.noted("start")) >= 2 or program.poll() is not None)
    own_slurm.cancel(*own_slurm.queued())
    wait_for(lambda: len(work.noted("start")) > 2 or program.poll() is not None)
    work.open_gate()
    assert finished(program).stdout == f"{sum(range(1000))}\n"
    assert (own_slurm.queued(), len(job_ids()) >= 6) == ([], True)


def test_ray_tasks_outlive_a_cancel_and_an_actor_gets_its_gpu(own_slurm, ray):
    program = script(RAY)
    wait_for(lambda: len(work.noted("start")) == 2 or program.poll() is not None)
    own_slurm.cancel(*own_slurm.queued())
    wait_for(lambda: len(work.noted("start")) > 2 or program.poll() is not None)
    work.open_gate()
    assert "14 True" in finished(program).stdout.splitlines()
    assert own_slurm.queued() == []


def test_dying_jobs_fail_no_task_but_one_that_kills_its_worker_fails(pbs, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "1")
    with hd.Cluster("run", pbs.scheduler(cores=2), processes=1) as cluster:
        client = cluster.connect()
        future = client.submit(work.gated, 3)
        for deaths in range(1, 3):
            wait_for(lambda: len(work.noted("start")) == deaths)  # noqa: B023
            wait_for(lambda: job_ids("running"))
            pbs.cancel(*pbs.queued())
        wait_for(lambda: len(work.noted("start")) == 3)
        work.open_gate()
        assert (future.result(), list(client.nthreads().values())) == (9, [2])
        assert "KilledWorker" in repr(client.submit(os._exit, 1).exception())


def test_scaling_down_keeps_the_data_and_adapting_follows_the_load():
    with hd.Cluster("run", hd.Local(cores=1), jobs=2, idle_timeout=1) as cluster:
        cluster.wait_for_workers(2)
        assert status()["state"] == "running"
        with pytest.raises(ValueError, match="3 workers will never come"):
            cluster.wait_for_workers(3)
        with pytest.raises(ValueError, match="a Cluster that is open"):
            hd.Cluster("run", hd.Local())
        client = cluster.connect()
        held = [client.scatter(i, workers=[w]) for i, w in enumerate(client.nthreads())]
        cluster.scale(1)
        wait_for(lambda: len(job_ids("running")) == 1)
        assert client.gather(held) == [0, 1]
        del held
        cluster.adapt(0, 1)
        wait_for(lambda: not job_ids("running"))
        assert client.submit(abs, -1).result() == 1
    with pytest.raises(ValueError, match="is closed"):
        cluster.scale(1)


def connected_pair(security):
    near, far = socket.socketpair()
    listening = security.get_listen_args("scheduler")["ssl_context"]
    connecting = security.get_connection_args("worker")["ssl_context"]
    with ThreadPoolExecutor() as pool:
        accepted = pool.submit(listening.wrap_socket, near, server_side=True)
        return connecting.wrap_socket(far), accepted.result()


def test_a_broken_connection_breaks_no_other():
    """Left to itself, Python fails this from OpenSSL 3.4."""
    with hd.Cluster("run", hd.Local(), jobs=0) as cluster:
        worker, head = connected_pair(cluster.security)
        dead_worker, orphan = connected_pair(cluster.security)
    with worker, head, orphan:
        dead_worker.close()
        with pytest.raises((BrokenPipeError, ssl.SSLEOFError)):
            orphan.send(b"task")
        head.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            head.recv(1)


def test_when_its_client_is_killed_its_jobs_go(own_slurm):
    program = script("""
import time, hpcdispatch as hd, work
cluster = hd.Cluster("run", hd.SLURM(cores=32, nodes=3, poll_interval=2), jobs=2, processes=1)
time.sleep(1000)
""")
    wait_for(lambda: job_ids("running") and job_ids("pending"))
    program.kill()
    wait_for(lambda: not own_slurm.queued() and not processes())
    finished(program, expect=-9)
    hd.Cluster("run", hd.Local(), jobs=0).close()


def test_a_task_that_outlasts_its_job_is_told_of(capfd):
    with hd.Cluster("run", hd.Local(cores=1, walltime="45s", warn_before="3s")) as cluster:
        future = cluster.connect().submit(work.gated, 2)
        wait_to_hear(capfd, "starts again")
        work.open_gate()
        assert future.result() == 4


def test_jobs_that_cannot_start_and_a_dead_manager_are_told_of():
    # The job waits, since a failure before the head is up would be raised by Cluster itself.
    setup = "until [ -e go ]; do sleep 0.1; done; cat licence"
    cluster = hd.Cluster("run", hd.Local(setup=setup), max_failed_jobs=0)
    Path("go").touch()
    with pytest.raises(hd.MaxRestartsReachedError, match="licence: No such file"):
        cluster.wait_for_workers(1)
    with hd.Cluster("run", hd.Local(setup="sleep 1000")) as cluster:
        with pytest.raises(TimeoutError, match="Only 0 of 1 workers"):
            cluster.wait_for_workers(1, timeout=0.1)
        wait_for(lambda: job_ids("running"))
        psutil.Process(manager_pid()).kill()
        with pytest.raises(hd.DispatchError, match="its manager died"):
            cluster.wait_for_workers(1)
    assert (
        "a Cluster's folder" in cli("submit run WORK:square --grid i=1 --scheduler local", 2).stderr
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"jobs": 3}, "jobs=3 is over max_jobs=2"),
        ({"jobs": -1}, "whole number"),
        ({"processes": 3}, "2 cores of a node"),
        ({"proceses": 3}, "no option 'proceses'"),
        ({"backend": "spark"}, "dask, ray"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(options, words):
    with pytest.raises(ValueError, match=words):
        hd.Cluster("run", hd.Local(cores=2, max_jobs=2), **options)
    assert not Path("run").exists()
