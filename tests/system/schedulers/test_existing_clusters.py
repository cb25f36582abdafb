"""A Dispatcher on a cluster that someone else started."""

import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import hpcdispatch as hd

from helpers import finished, processes, script, squares


def test_a_dask_jobqueue_cluster_lends_its_workers_and_is_left_as_it_was(own_slurm):
    program = script("""
import os, shlex, sys, time, distributed, hpcdispatch as hd, work
from dask_jobqueue import SLURMCluster

here = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
options = dict(cores=2, processes=1, memory="1GB", nanny=False, scheduler_options=here)
options["python"] = shlex.quote(sys.executable)  # dask-jobqueue writes it into a script as it is.
extra = ["--host", "127.0.0.1", "--no-dashboard", "--resources", "GPU=1"]
with SLURMCluster(worker_extra_args=extra, security=True, **options) as cluster:
    cluster.scale(1)
    client = distributed.Client(cluster)
    client.wait_for_workers(1, timeout=300)
    with hd.Dispatcher("run", cluster) as d:
        try:
            d.options(cores=3).submit(abs, 1)
        except ValueError as error:
            print(error)
        values = d.map(work.gated, range(8))
        while len(work.noted("start")) < 2:
            time.sleep(0.1)
        with hd.Dispatcher("other", cluster) as other:  # The only worker is busy.
            other.options(cores=2).submit(abs, 1).cancel()
        cluster.scale(2)
        while len(work.noted("start")) < 4:
            time.sleep(0.1)
        print(len(work.noted("start")))
        work.open_gate()
        print(sum(values), d.options(gpus=1).submit(os.getenv, "CUDA_VISIBLE_DEVICES").result())
    while cluster.scheduler.tasks:
        time.sleep(0.1)
    print(len(client.nthreads()), client.submit(abs, -1).result())
""")
    misfit, *rest = finished(program).stdout.splitlines()
    for worker in processes("dask_worker"):  # Dask's own may hang when it is closed and cancelled.
        with suppress(psutil.Error):
            worker.kill()
    assert "needs 3 cores, but nodes have 2" in misfit
    assert rest == ["4", "140 0", "2 1"]


def test_a_clusters_certificates_may_be_files_in_the_current_directory():
    program = script("""
import pathlib, distributed, hpcdispatch as hd

made, files = distributed.Security.temporary(), {}
for name in made.__slots__:
    if name.endswith(("_file", "_cert", "_key")):
        pathlib.Path(name).write_text(getattr(made, name))
        files[name] = name
options = dict(n_workers=1, processes=False, host="127.0.0.1", dashboard_address="127.0.0.1:0")
security = distributed.Security(require_encryption=True, **files)
with distributed.LocalCluster(security=security, protocol="tls", **options) as cluster:
    with hd.Dispatcher("run", cluster) as d:
        print(d.submit(abs, -1).result())
    security.extra_conn_args = {"server_hostname": b"localhost"}
    try:
        hd.Dispatcher("other", cluster)
    except ValueError as error:
        print(error)
""")
    result, refusal = finished(program).stdout.splitlines()
    assert result == "1"
    assert "Give `extra_conn_args` as a dict of text and numbers" in refusal


def test_a_ray_cluster_at_an_address(ray):
    program = script("""
import time, ray, hpcdispatch as hd, work

with hd.Cluster("theirs", hd.Local(cores=2), backend="ray") as cluster:
    cluster.connect()
    cluster.wait_for_workers(1)
    with hd.Dispatcher("run", address=cluster.scheduler_address, backend="ray") as d:
        seen = list(d.map(work.square, range(4))), ray.available_resources().get("CPU", 0)
    while ray.available_resources().get("CPU") != 2:
        time.sleep(0.1)
    actors = ray.util.list_named_actors(all_namespaces=True)
print(*seen, actors)
""")
    assert f"{squares(4)} 0 []" in finished(program).stdout.splitlines()


def test_a_cluster_that_cannot_run_tasks_is_refused_with_the_cause(folder):
    def refusal(address):
        with pytest.raises(ValueError) as caught:
            hd.Dispatcher("run", address=address)
        return str(caught.value)

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        assert f"Nothing answers at {address}" in refusal(address)
    assert "host:port" in refusal("ray://somewhere:10001")
    assert not Path("run").exists()

    source = """
import asyncio, os, sys, types, distributed
async def main():
    quiet = dict(dashboard_address="127.0.0.1:0", host="127.0.0.1")
    async with distributed.Scheduler(port=0, **quiet) as scheduler:
        async with distributed.Worker(scheduler.address, **quiet):
            while True:
                print(scheduler.address, flush=True)
                exec(await asyncio.to_thread(input))
asyncio.run(main())
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", source], **pipes) as cluster:

        def refusal_after(line):
            print(line, file=cluster.stdin)
            cluster.stdout.readline()
            return refusal(address)

        address = cluster.stdout.readline().strip()
        try:
            assert "does not see" in refusal_after("os.path.isdir = lambda path: False")
            assert "has hpcdispatch 0.0 in" in refusal_after(
                "import hpcdispatch as h; h.__version__ = '0.0'"
            )
            assert "has no hpcdispatch in" in refusal_after("sys.modules['hpcdispatch'] = None")
        finally:
            cluster.kill()
