"""What a large run costs in memory, files and idle CPU, and what its rerun takes."""

import time
from pathlib import Path

import psutil

import hpcdispatch as hd

from benchmarks import work
from benchmarks.speed import python_seconds
from benchmarks.tools import CORES, dispatcher
from benchmarks.trial import await_tasks, cpu_seconds, manager, peak_mebibytes, timed


def _sweep(backend, count):
    """In two jobs, from the Dispatcher's start to its last result."""
    began = time.perf_counter()
    with dispatcher(backend, cores=1, max_jobs=CORES) as d:
        assert sum(d.map(work.identity, iter(range(count)))) == sum(range(count))
        seconds, is_managed = time.perf_counter() - began, hd.Run("run").status()["manager"]
        return seconds, is_managed and (peak_mebibytes(manager()[0]), peak_mebibytes(*manager()))


def large_run(backend, count):
    seconds, (managers_peak, with_head) = _sweep(backend, count)
    figures = {
        "seconds": seconds,
        "client's MiB": peak_mebibytes(psutil.Process()),
        "manager's MiB": managers_peak,
        "with its head": with_head,
        "files": sum(path.is_file() for path in Path("run").rglob("*")),
        "status, s": python_seconds("-m", "hpcdispatch", "status", "run"),
    }
    jobs = len(hd.Run("run").status()["jobs"])
    rerun = f"from benchmarks.footprint import _sweep; _sweep({backend!r}, {count})"
    figures["rerun, s"] = python_seconds("-c", rerun)
    figures["rerun's jobs"] = len(hd.Run("run").status()["jobs"]) - jobs
    return figures


def start_up():
    return {
        "import, s": python_seconds("-c", "import hpcdispatch"),
        "--help, s": python_seconds("-m", "hpcdispatch", "--help"),
    }


def idle(backend, count, seconds):
    """While tasks of an hour run, and the others wait."""

    def used():
        return cpu_seconds(psutil.Process(), *processes)

    with dispatcher(backend) as d:
        d.map(work.nap, (3600 + i for i in range(count)))
        await_tasks(lambda tasks: (tasks["running"], tasks["total"]) == (CORES, count))
        processes = manager()
        time.sleep(seconds / 4)
        before = used()
        elapsed, _ = timed(time.sleep, seconds)
        share = (used() - before) / elapsed
        d.cancel()
    return {"% of a core": 100 * share}
