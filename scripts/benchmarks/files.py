"""File operations on the run directory, counted and delayed by strace."""

import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import hpcdispatch as hd

from benchmarks import speed, work
from benchmarks.tools import CORES, warm_up

_METADATA = "openat,newfstatat,statx,getdents64,fsync,mkdir,rename,unlink"
_ROLES = {
    "hpcdispatch.manager": "manager",
    "hpcdispatch.runner.slots.process": "slots",
    "hpcdispatch.runner": "runner",
    "hpcdispatch.engines": "engine",
}


def _sweep(backend, length, count):
    """Locally, so that strace follows every process."""
    with hd.Dispatcher("run", hd.Local(cores=CORES), backend=backend, progress=False) as d:
        warm_up(lambda function, inputs: list(d.map(function, inputs)))
        began = time.time()
        assert list(d.map(work.spin, [length] * count)) == [length] * count
        print(began, time.time())


def _traced(backend, tasks, *options):
    """Returns when the sweep began and ended."""
    sweep = f"from benchmarks.files import _sweep; _sweep({backend!r}, {tasks[0]}, {len(tasks)})"
    argv = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", "trace", *options, sys.executable]
    return map(float, subprocess.check_output([*argv, "-c", sweep]).split())


def operations(backend, length, seconds):
    """With tasks of this length. If they are long, it counts only while they have run a while."""
    tasks = speed.cpu_tasks(length, seconds)
    calls = f"trace={_METADATA},read,write,execve,clone,clone3,vfork"
    began, ended = _traced(backend, tasks, "-ttt", "-y", "-s200", "-e", calls)
    if len(tasks) == CORES:
        began, ended = began + 0.4 * length, began + length
    run, parents, roles, counts = str(Path("run").resolve()), {}, {}, Counter()
    # By its path or by a descriptor, but not for being the current directory.
    in_run = re.compile(rf'\w+\((\d+<|[^"]*"){re.escape(run)}')
    for line in Path("trace").read_text(errors="replace").splitlines():
        thread, when, call = line.split(maxsplit=2)
        if child := re.match(r"(?:<\.\.\. )?(?:clone|vfork).* = (\d+)$", call):
            parents[child[1]] = thread
        elif module := re.match(r'execve.*"-m", "([\w.]+)"', call):
            roles[thread] = _ROLES.get(module[1], "engine")
        elif began <= float(when) <= ended and in_run.match(call):
            counts[thread, call.partition("(")[0]] += 1
    figures = Counter()
    for (thread, name), count in counts.items():
        while thread in parents and thread not in roles:
            thread = parents[thread]
        kind = {"read": "data", "write": "data", "fsync": "syncs"}.get(name, "metadata")
        figures[roles.get(thread, "client"), f"{kind} a second"] += count / (ended - began)
        figures[roles.get(thread, "client"), "all, for each task"] += count / len(tasks)
    return figures


def delayed(backend, seconds, microseconds):
    """Each open, stat, listing and sync, of any file, takes so much longer."""
    tasks = speed.cpu_tasks(0.01, seconds)
    bare = speed.bare_seconds(tasks)
    delay = f"inject={_METADATA}:delay_exit={microseconds}"
    began, ended = _traced(backend, tasks, "-e", f"trace={_METADATA}", "-e", delay)
    return {"% of a bare loop": 100 * bare / (ended - began)}
