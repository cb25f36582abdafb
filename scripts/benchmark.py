#!/usr/bin/env python3
"""No-op tasks a second on two slots: ours, with every result journalled, beside the plain engine.

    scripts/isolated scripts/benchmark.py

Start-up is left out for all. Each figure is the median of interleaved runs, with their range.
"""

import argparse
import logging
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import hpcdispatch as hd

SLOTS = 2


def rate(run, tasks):
    """`run` maps the identity over its inputs."""
    run(range(-20, 0))
    began = time.perf_counter()
    answers = run(range(tasks))
    seconds = time.perf_counter() - began
    assert answers == list(range(tasks))
    return tasks / seconds


def ours(backend, tasks):
    with (
        tempfile.TemporaryDirectory() as folder,
        hd.Dispatcher(folder, hd.Local(cores=SLOTS), backend=backend, progress=False) as d,
    ):
        return rate(lambda inputs: list(d.map(lambda x: x, inputs)), tasks)


def plain_dask(tasks):
    from distributed import Client

    with Client(
        n_workers=SLOTS,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.CRITICAL,
    ) as client:
        return rate(lambda inputs: client.gather(client.map(lambda x: x, inputs)), tasks)


def plain_ray(tasks):
    """Ray's defaults, apart from the switches that keep it from contacting outside addresses."""
    from hpcdispatch.engines.ray_common import closed_environment

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder, "token").write_text(os.urandom(16).hex())
        os.environ.update(closed_environment(Path(folder, "token")))
        import ray

        flags = (
            f"--head --block --port=0 --num-cpus={SLOTS} --temp-dir={folder} --disable-usage-stats"
        )
        flags += " --node-ip-address=127.0.0.1 --include-dashboard=false"
        command = [
            sys.executable,
            "-m",
            "ray.scripts.scripts",
            "start",
            *flags.split(),
            '--resources={"TPU":0}',
        ]
        head = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            announcement = Path(folder, "ray_current_cluster")
            while head.poll() is None and not (announcement.exists() and announcement.read_text()):
                time.sleep(0.1)
            ray.init(announcement.read_text(), logging_level="ERROR")
            identity = ray.remote(lambda x: x)
            return rate(lambda inputs: ray.get([identity.remote(x) for x in inputs]), tasks)
        finally:
            ray.shutdown()
            head.terminate()
            head.wait()


def our_commands(count):
    """Seconds from the first task's start until the client has the last result."""
    with (
        tempfile.TemporaryDirectory() as folder,
        hd.Dispatcher(folder, hd.Local(cores=SLOTS), progress=False) as d,
    ):
        stamp = Path(folder, "first")
        rows = [{"i": i} for i in range(count)]
        d.submit(hd.Command(["touch", stamp]))
        results = list(d.parameter_sweep(hd.Command("true {i}"), rows))
        seconds = time.time() - stamp.stat().st_mtime
    assert [result.returncode for result in results] == [0] * count
    return seconds


def xargs(count):
    began = time.perf_counter()
    argv = ["xargs", "-P", str(SLOTS), "-n", "1", "bash", "-c"]
    subprocess.run(argv, input=b"true\n" * count, check=True)
    return time.perf_counter() - began


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tasks", type=int, default=200_000, help="the plain engines get 1 in 50")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--backends", nargs="+", default=["dask", "ray"])
    arguments = parser.parse_args()
    plain, rates = {"dask": plain_dask, "ray": plain_ray}, defaultdict(list)
    for _ in range(arguments.runs):
        for backend in arguments.backends:
            rates[backend, "ours"].append(in_fresh_process(ours, backend, arguments.tasks))
            rates[backend, "plain"].append(in_fresh_process(plain[backend], arguments.tasks // 50))
        rates["commands"].append(in_fresh_process(our_commands, arguments.tasks // 20))
        rates["xargs"].append(xargs(arguments.tasks // 20))
    for name in ("commands", "xargs"):
        print(name, sorted(rates[name]))
    print("| engine | hpcdispatch, tasks/s | plain engine, tasks/s | ratio |\n|---|---|---|---|")
    for backend in arguments.backends:
        both = rates[backend, "ours"], rates[backend, "plain"]
        cells = [f"{statistics.median(r):,.0f} ({min(r):,.0f} to {max(r):,.0f})" for r in both]
        ratio = statistics.median(both[0]) / statistics.median(both[1])
        print(f"| {backend} | {' | '.join(cells)} | {ratio:.0f} |")


if __name__ == "__main__":
    main()
