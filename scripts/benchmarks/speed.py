"""Trials of speed. Answers are checked, and start-up is left out unless it is what is measured."""

import os
import random
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import hpcdispatch as hd

from benchmarks import work
from benchmarks.tools import COLD, CORES, TOOLS, dask_client, dispatcher, warm_up
from benchmarks.trial import manager, peak_mebibytes, since_launch, timed


def no_ops(tool, count):
    with TOOLS[tool]() as map_:
        if tool not in COLD:
            warm_up(map_)
        seconds, answers = timed(map_, work.identity, range(count))
        if tool in COLD:
            seconds = time.time() - Path("began").stat().st_mtime
    assert answers == list(range(count))
    return {"tasks/s": count / seconds}


def bare_writes(count):
    """The limit for whatever stores each result as its task ends."""

    def loop(fd):
        for i in range(count):
            os.write(fd, b"%d\n" % work.identity(i))

    with Path("results").open("ab") as file:
        return {"tasks/s": count / timed(loop, file.fileno())[0]}


def first_result(tool):
    with TOOLS[tool]() as map_:
        assert map_(work.identity, [1]) == [1]
        return {"seconds": since_launch()}


def _bare_loop(tasks):
    return list(map(work.spin, tasks))


def bare_seconds(tasks):
    """With a plain loop on each core."""
    with ProcessPoolExecutor(CORES) as pool:
        warm_up(lambda function, inputs: list(pool.map(function, inputs)))
        return timed(lambda: list(pool.map(_bare_loop, [tasks[::CORES]] * CORES)))[0]


def cpu_tasks(task_seconds, seconds):
    return [task_seconds] * CORES * int(seconds / task_seconds)


def efficiency(tool, task_seconds, seconds):
    tasks = cpu_tasks(task_seconds, seconds)
    bare = bare_seconds(tasks)
    with TOOLS[tool]() as map_:
        warm_up(map_)
        ours, answers = timed(map_, work.spin, tasks)
    assert answers == tasks
    return {"% of a bare loop": 100 * bare / ours}


def watched(name, count):
    """The least CPU time of five tasks, over that of five direct calls between them."""
    function, rounds = getattr(work, name), []
    Path("tables").mkdir()
    for i in range(count):
        Path(f"tables/{i}.txt").write_text(f"{i} 0.5 0.25\n" * 500)
    with dispatcher("dask") as d:
        for _ in range(5):
            as_task = d.submit(work.cpu_seconds, function, count).result()
            rounds.append((as_task, work.cpu_seconds(function, count)))
    as_task, direct = map(min, zip(*rounds, strict=True))
    return {"times a direct call": as_task / direct}


def mixed_lengths(tool, order, scale):
    counts = {0.001: 3000, 0.01: 300, 0.1: 30, 1: 3, 5: 6}
    lengths = [seconds * scale for seconds, count in counts.items() for _ in range(count)]
    if order == "shuffled":
        random.Random(0).shuffle(lengths)
    elif order == "longest first":
        lengths.reverse()
    with TOOLS[tool]() as map_:
        warm_up(map_)
        seconds, answers = timed(map_, work.nap, lengths)
    assert answers == lengths
    return {"times (ideal + longest)": seconds / (sum(lengths) / CORES + max(lengths))}


def large_array(backend, megabytes):
    import numpy

    def by_hand(array):
        with Path("array.npy").open("wb") as file:
            numpy.save(file, array)
            file.flush()
            os.fsync(file.fileno())
        return [work.pick(numpy.load("array.npy"), i) for i in range(100)]

    def by_us(d):
        array = d.submit(work.make_array, length)
        return [each.result() for each in [d.submit(work.pick, array, i) for i in range(100)]]

    length = int(megabytes * 10**6) // 8
    baseline, expected = timed(by_hand, work.make_array(length))
    with dispatcher(backend) as d:
        warm_up(lambda function, inputs: list(d.map(function, inputs)))
        seconds, answers = timed(by_us, d)
        peak = peak_mebibytes(*manager())
    assert answers == expected
    stored = sum(path.stat().st_size for path in Path("run").rglob("*"))
    return {
        "times by hand": seconds / baseline,
        "copies stored": stored / (8 * length),
        "manager's MiB": peak,
    }


def _executor(name):
    return dask_client() if name == "plain Dask" else dispatcher(name)


def tree(name, nodes):
    """Pairs are added up, each by a task that has two futures as its arguments."""

    def reduce(executor):
        level = [executor.submit(work.add, i) for i in range(leaves)]
        while len(level) > 1:
            level = [executor.submit(work.add, *level[i : i + 2]) for i in range(0, len(level), 2)]
        return level[0].result()

    leaves = nodes // 2
    with _executor(name) as executor:
        executor.submit(work.nap, 0).result()
        seconds, total = timed(reduce, executor)
    assert total == sum(range(leaves))
    return {"tasks/s": nodes / seconds}


def chain(name, links):
    def count(executor):
        last = 0
        for _ in range(links):
            last = executor.submit(work.add, last, 1)
        return last.result()

    with _executor(name) as executor:
        executor.submit(work.nap, 0).result()
        seconds, total = timed(count, executor)
    assert total == links
    return {"ms a link": 1000 * seconds / links}


def commands(backend, count):
    def xargs():
        argv = ["xargs", "-P", str(CORES), "-n", "1", "bash", "-c"]
        subprocess.run(argv, input=b"true\n" * count, check=True)

    with dispatcher(backend) as d:
        warm_up(lambda function, inputs: list(d.map(function, inputs)))
        sweep = {"i": range(count)}
        seconds, results = timed(lambda: list(d.parameter_sweep(hd.Command("true {i}"), sweep)))
    assert [result.returncode for result in results] == [0] * count
    return {"times xargs": seconds / timed(xargs)[0]}


def python_seconds(*arguments):
    return timed(subprocess.check_output, [sys.executable, *arguments])[0]
