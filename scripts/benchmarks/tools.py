"""Each tool on two cores, at its best settings.

A tool is a context manager that gives a `map(function, inputs)`, which returns a list. If it is
`wary`, it has the settings that are best in a mishap, and gives None for a task that failed.
"""

import asyncio
import functools
import itertools
import logging
import os
import secrets
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import hpcdispatch as hd

from benchmarks.work import whoami

CORES = 2
LOOPBACK = "127.0.0.1"


def _results(futures):
    return [None if future.exception() else future.result() for future in futures]


def _slurm(**options):
    return hd.SLURM(**{"cores": CORES, "max_jobs": 1, **options})


def dispatcher(backend, **job_options):
    return hd.Dispatcher("run", _slurm(**job_options), backend=backend, progress=False)


def warm_up(map_):
    """Until both cores have run a task."""
    numbers, workers = itertools.count(), set()
    while len(workers) < CORES:
        workers.update(map_(whoami, [*itertools.islice(numbers, 2 * CORES)]))


@contextmanager
def our_map(backend, wary=False):
    with dispatcher(backend) as d:
        yield lambda function, inputs: list(d.map(function, inputs))


@contextmanager
def our_submit(backend, wary=False):
    with dispatcher(backend) as d:
        yield lambda function, inputs: _results([d.submit(function, x) for x in inputs])


@contextmanager
def our_cluster(backend, wary=False):
    with hd.Cluster("cluster", _slurm(max_jobs=2), backend=backend) as cluster:
        cluster.wait_for_workers(CORES if backend == "dask" else 1)
        connection = cluster.connect()
        yield _dask_map(connection, wary) if backend == "dask" else _ray_map(wary)


def _dask_map(client, wary):
    from distributed import as_completed

    def map_(function, inputs):
        futures = client.map(function, inputs, pure=len({*inputs}) == len(inputs))
        if not wary:
            return client.gather(futures)
        # Taken as they come, results do not die with their worker.
        taken = {
            future: result if future.status == "finished" else None
            for future, result in as_completed(futures, with_results=True, raise_errors=False)
        }
        return [taken[future] for future in futures]

    return map_


def dask_client(**options):
    from distributed import Client

    return Client(
        n_workers=CORES,
        threads_per_worker=1,
        host=LOOPBACK,
        dashboard_address=f"{LOOPBACK}:0",
        silence_logs=logging.CRITICAL,
        **options,
    )


@contextmanager
def plain_dask(wary=False, **options):
    with dask_client(**options) as client:
        yield _dask_map(client, wary)


@contextmanager
def dask_jobqueue(wary=False):
    import dask
    from dask_jobqueue import SLURMCluster
    from distributed import Client

    dask.config.set({"distributed.scheduler.worker-saturation": "inf"})
    with SLURMCluster(
        cores=1,
        memory="2GB",
        worker_extra_args=["--host", LOOPBACK, "--dashboard-address", f"{LOOPBACK}:0"],
        scheduler_options={"host": LOOPBACK, "dashboard_address": f"{LOOPBACK}:0"},
    ) as cluster:
        cluster.adapt(minimum_jobs=CORES, maximum_jobs=CORES)
        with Client(cluster) as client:
            yield _dask_map(client, wary)


def _ray_map(wary):
    import ray

    def map_(function, inputs):
        remote = ray.remote(function)
        references = [remote.remote(x) for x in inputs]
        return _results([each.future() for each in references]) if wary else ray.get(references)

    return map_


@contextmanager
def plain_ray(wary=False):
    """Ray's defaults, apart from the switches that keep it from contacting outside addresses."""
    from hpcdispatch.engines.ray.common import closed_environment

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder, "token").write_text(secrets.token_hex())
        os.environ.update(closed_environment(Path(folder, "token")))
        import ray

        flags = (
            f"--head --block --port=0 --num-cpus={CORES} --temp-dir={folder} --disable-usage-stats "
            f'--node-ip-address={LOOPBACK} --include-dashboard=false --resources={{"TPU":0}}'
        )
        head = subprocess.Popen(
            [sys.executable, "-m", "ray.scripts.scripts", "start", *flags.split()]
        )
        try:
            announcement = Path(folder, "ray_current_cluster")
            while head.poll() is None and not (announcement.exists() and announcement.read_text()):
                time.sleep(0.1)
            ray.init(announcement.read_text(), _node_ip_address=LOOPBACK, logging_level="ERROR")
            yield _ray_map(wary)
        finally:
            ray.shutdown()
            head.terminate()
            head.wait()


@contextmanager
def process_pool(wary=False):
    with ProcessPoolExecutor(CORES) as pool:
        yield lambda function, inputs: _results([pool.submit(function, x) for x in inputs])


@contextmanager
def parsl(wary=False):
    import parsl
    from parsl.dataflow.memoization import BasicMemoizer
    from parsl.executors import HighThroughputExecutor
    from parsl.providers import SlurmProvider
    from parsl.utils import get_all_checkpoints

    blocks = dict.fromkeys(("init_blocks", "min_blocks", "max_blocks"), CORES)
    executor = HighThroughputExecutor(
        address=LOOPBACK,
        max_workers_per_node=1,
        prefetch_capacity=100,
        provider=SlurmProvider(cores_per_node=1, exclusive=False, **blocks),
        **({"heartbeat_period": 2, "heartbeat_threshold": 10} if wary else {}),
    )
    memoizer = BasicMemoizer(checkpoint_mode="task_exit", checkpoint_files=get_all_checkpoints())
    config = parsl.Config([executor], memoizer=memoizer, retries=2, initialize_logging=False)

    def map_(function, inputs):
        app = parsl.python_app(function, cache=True)
        return _results([app(x) for x in inputs])

    with parsl.load(config):
        yield map_


def _halves(inputs):
    middle = (len(inputs) + 1) // 2
    return [half for half in (inputs[:middle], inputs[middle:]) if half]


@contextmanager
def adaptive_scheduler(wary=False):
    import adaptive
    from adaptive_scheduler import RunManager
    from adaptive_scheduler.scheduler import SLURM

    async def run(learners, names):
        manager = RunManager(
            SLURM(cores=1, executor_type="process-pool"),
            learners,
            names,
            url=f"tcp://{LOOPBACK}:{20000 + os.getpid() % 10000}",
            job_name=f"learn{secrets.token_hex(3)}",
            save_interval=5 if wary else 300,
            job_manager_interval=5,
            quiet=True,
        )
        manager.start()
        while not (manager.job_manager.task.done() or manager.database_manager.is_done()):
            await asyncio.sleep(0.05)

    def map_(function, inputs):
        learners = [adaptive.SequenceLearner(function, half) for half in _halves(inputs)]
        names = [f"half{index}.pickle" for index in range(len(learners))]
        for learner, name in zip(learners, names, strict=True):
            learner.load(name)
        asyncio.run(run(learners, names))
        for learner, name in zip(learners, names, strict=True):
            learner.load(name)
        return [each.data.get(i) for each in learners for i in range(len(each.sequence))]

    yield map_


@contextmanager
def submitit(batched, wary=False):
    import submitit

    executor = submitit.SlurmExecutor("submitit")
    executor.update_parameters(time=60, array_parallelism=CORES, use_srun=False)

    def map_(function, inputs):
        if not batched:
            return _results(executor.map_array(function, inputs))
        batches = [submitit.helpers.FunctionSequence() for _ in _halves(inputs)]
        for batch, half in zip(batches, _halves(inputs), strict=True):
            for x in half:
                batch.add(function, x)
        jobs = executor.submit_array(batches)
        while not (wary or all(job.paths.result_pickle.exists() for job in jobs)):
            time.sleep(0.02)  # Its own wait looks once a second.
        return [result for job in jobs for result in job.result()]

    yield map_


def ours(backend):
    engine = backend.title()
    return {
        f"hpcdispatch on {engine}, map": functools.partial(our_map, backend),
        f"hpcdispatch on {engine}, submit": functools.partial(our_submit, backend),
        f"Cluster on {engine}": functools.partial(our_cluster, backend),
    }


TOOLS = {
    **ours("dask"),
    **ours("ray"),
    "plain Dask": plain_dask,
    "plain Dask with TLS": functools.partial(plain_dask, security=True),
    "plain Ray": plain_ray,
    "ProcessPoolExecutor": process_pool,
    "dask-jobqueue": dask_jobqueue,
    "Parsl": parsl,
    "adaptive-scheduler": adaptive_scheduler,
    "submitit": functools.partial(submitit, False),
    "submitit, batched by hand": functools.partial(submitit, True),
}
#: Those that start jobs for each `map`, and so cannot be warmed up.
COLD = ("adaptive-scheduler", "submitit", "submitit, batched by hand")
PEERS = ("dask-jobqueue", "Parsl", *COLD)
