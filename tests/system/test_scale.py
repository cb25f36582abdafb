"""Large runs. How fast they are is for scripts/benchmark to say."""

import re
import subprocess
import sys

import pytest

from helpers import TESTS, finished, script, status


@pytest.mark.parametrize(("task", "most"), [("abs", (570, 610)), ("ordinary", (1020, 1100))])
def test_tasks_from_a_generator_give_an_early_first_result_in_modest_memory(task, most):
    """`most` is the bytes for each task in the client and the manager: a third over today's."""
    program = script(f"""
import re, time, hpcdispatch as hd

def ordinary(i):
    print("working on", i)
    return {{"i": i, "half": i / 2}}

def peaks():
    pids = "self", hd.Run("run").status()["manager"]["pid"]
    texts = (open(f"/proc/{{pid}}/status").read() for pid in pids)
    return [int(re.search("VmHWM:.*?([0-9]+)", text)[1]) for text in texts]

def inputs():
    yield from range(10)
    while not hd.Run("run").status()["tasks"]["done"]:
        time.sleep(0.1)
    before.extend(peaks())
    yield from range(10, 200_000)

before = []
with hd.Dispatcher("run", hd.Local(cores=1)) as d:
    assert all(result == {task}(i) for i, result in enumerate(d.map({task}, inputs())))
    print(*((now - then) * 1024 // 200_000 for now, then in zip(peaks(), before)))
""")
    client, manager = map(int, finished(program).stdout.splitlines()[-1].split())
    assert status()["tasks"]["done"] == 200_000
    assert client < most[0] and manager < most[1], (client, manager)


@pytest.mark.parametrize(
    ("parts", "tables"),
    [
        ("rates start short cluster mixed", 6),
        ("array graphs commands footprint", 7),
        ("files mishaps nodes jobs", 5),
    ],
)
def test_the_benchmark_still_runs(own_slurm, monkeypatch, parts, tables):
    monkeypatch.setenv("PYTHONPATH", str(TESTS.parent / "scripts"))
    flags = f"--tiny --runs=1 --backends=dask --only {parts}".split()
    argv = [sys.executable, "-m", "benchmarks", *flags]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("\n## ") == tables
    # Of nine tasks, only the one that crashes in the last mishap may be missing.
    survivors = re.findall(r"(\d+) results in", done.stdout)
    assert survivors == (["9", "9", "8"] if "mishaps" in parts else [])
