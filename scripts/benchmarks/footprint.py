"""What a large run of ordinary tasks costs in memory, and how long it takes to open."""

import csv
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

import hpcdispatch as hd

from benchmarks import work
from benchmarks.speed import python_seconds
from benchmarks.tools import CORES, dispatcher
from benchmarks.trial import await_tasks, cpu_seconds, manager, peak_mebibytes, timed

#: Runs the command line, and leaves its status in a file. A child's rusage would count its parent.
_CLI = """
import atexit, runpy, shutil
atexit.register(shutil.copyfile, "/proc/self/status", "status")
runpy.run_module("hpcdispatch", run_name="__main__")
"""


def _peaks():
    return {
        "client's MiB": peak_mebibytes(psutil.Process()),
        "manager's MiB": peak_mebibytes(manager()[0]),
        "with its head": peak_mebibytes(*manager()),
    }


def _sweep(backend, start, stop, after=lambda: None):
    """In two jobs. Returns the seconds to its last result, and what `after` then returns."""
    began = time.perf_counter()
    with dispatcher(backend, cores=1, max_jobs=CORES) as d:
        results = d.map(work.ordinary, iter(range(start, stop)))
        assert sum(each["i"] for each in results) == sum(range(start, stop))
        return time.perf_counter() - began, after()


def _sweep_anew(backend, start, stop):
    """The same in a new process."""
    call = f"_sweep({backend!r}, {start}, {stop})[0]"
    code = f"from benchmarks.footprint import _sweep; print({call})"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def _cli(line, lines=None):
    """Its seconds, to its end or until it has printed so many lines, and its MiB."""
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", _CLI, *line.split()], stdout=subprocess.PIPE
    ) as cli:
        printed = [cli.stdout.readline() for _ in range(lines)] if lines else [cli.stdout.read()]
        seconds = time.perf_counter() - began
    assert all(printed) if lines else cli.returncode == 0, line
    return seconds, int(Path("status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def _bare_export(count):
    """The seconds of a loop that unpickles the same values, and writes the same rows."""
    stored = [
        (pickle.dumps(((i,), {})), pickle.dumps({"i": i, "half": i / 2})) for i in range(count)
    ]
    began = time.perf_counter()
    with Path("bare.csv").open("w", newline="") as file:
        write = csv.writer(file).writerow
        for number, (arguments, result) in enumerate(stored):
            cells = *pickle.loads(arguments)[0], *pickle.loads(result).values()
            write((*cells, "done", None, number * 1.1e-11, None))
    return time.perf_counter() - began


def large_run(backend, count):
    seconds, peaks = _sweep(backend, 0, count, _peaks)
    files = sum(path.is_file() for path in Path("run").rglob("*"))
    return {"seconds": seconds, **peaks, "files": files}


def loud_commands(backend, count):
    """Each prints 30 kB."""
    began = time.perf_counter()
    with dispatcher(backend) as d:
        sweep = d.parameter_sweep(hd.Command("printf %030000d {i}"), {"i": range(count)})
        assert all(int(each.stdout[-9:]) == i for i, each in enumerate(sweep))
        return {"seconds": time.perf_counter() - began, **_peaks()}


def finished_run(backend, count, tries):
    """For each use of it: its seconds, those that it is held to, and its MiB."""
    first, _ = _sweep(backend, 0, count)
    jobs = len(hd.Run("run").status()["jobs"])
    rows = {"A rerun; the first run": (_sweep_anew(backend, 0, count), first)}
    assert len(hd.Run("run").status()["jobs"]) == jobs
    with hd.Dispatcher("run", progress=False) as d:
        key = d.submit(work.ordinary, count // 2).key
    status = min(_cli("status run")[0] for _ in range(tries))
    for line, lines in (
        (f"logs run --task {key}", None),
        ("logs run --failed", None),
        ("results run", 9),
        ("results run --columns i,half,host", 9),
        ("list .", None),
        ("wait run", None),
        (f"cancel run --task {key}", None),
        (f"debug run --task {key}", None),
        ("clean run", None),
    ):
        seconds, peak = min(_cli(line, lines) for _ in range(tries))
        rows[f"{line.replace(key, 'ID')}; status"] = seconds, status, peak
    bare = _bare_export(count)
    for line in (
        "results run -o rows.csv",
        "results run -o rows.parquet",
        "results run --sort -half --limit 5",
        "results run --sort -half -o rows.csv",
        f"logs run --task i={count // 2}",
        "report run",
    ):
        seconds, peak = _cli(line)
        rows[f"{line}; a bare loop"] = seconds, bare, peak
    one_more = _sweep_anew(backend, count, count + 1)
    for line in (f"resume run --task {key} --force", "forget run --name ordinary --yes"):
        seconds, peak = _cli(line)
        rows[f"{line.replace(key, 'ID')}; a bare loop"] = seconds, bare, peak
    Path("run").rename("finished")
    rows["One more task; in a new run"] = one_more, _sweep_anew(backend, 0, 1)
    return rows


def takeover(backend, count):
    """From `resume` until a task has begun, after client, manager and jobs were killed."""

    def seconds_to_resume(done):
        code = f"from benchmarks.footprint import _stalling; _stalling({backend!r}, {done})"
        with subprocess.Popen([sys.executable, "-c", code]) as client:
            while not Path("stalled").exists():
                time.sleep(0.1)
            await_tasks(lambda tasks: tasks["total"] == 2 * done and tasks["done"] >= 0.9 * done)
            victims = [*psutil.Process(client.pid).children(recursive=True), client]
            for process in victims:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
        Path("stalled").unlink()
        began = time.perf_counter()
        hd.Run("run").resume()
        while not Path("stalled").exists():
            time.sleep(0.01)
        seconds = time.perf_counter() - began
        hd.Run("run").cancel()
        Path("run").rename(f"run{done}")
        Path("stalled").unlink()
        return seconds

    # The new run has finished a few tasks, or the job's replacement would wait for a backoff.
    return {"half done, s": seconds_to_resume(count // 2), "new, s": seconds_to_resume(CORES)}


def _stalling(backend, done):
    with hd.Dispatcher("run", hd.Local(cores=CORES), backend=backend, progress=False) as d:
        d.map(work.stalls_from, range(2 * done), iter(lambda: done, None))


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
