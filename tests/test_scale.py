"""Large runs. How fast they are is for scripts/benchmark to say."""

import re
import subprocess
import sys

import pytest

from helpers import TESTS, finished, script, status


def test_tasks_from_a_generator_give_an_early_first_result_in_modest_memory():
    program = script("""
import resource, time, hpcdispatch as hd

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

def inputs():
    yield from range(10)
    while not hd.Run("run").status()["tasks"]["done"]:
        time.sleep(0.1)
    yield from range(10, 100_000)

with hd.Dispatcher("run", hd.Local(cores=1)) as d:
    before = peak()
    print(sum(d.map(abs, inputs())), (peak() - before) // 100_000)
""")
    total, bytes_for_each = map(int, finished(program).stdout.split())
    assert (total, status()["tasks"]["done"]) == (sum(range(100_000)), 100_000)
    assert bytes_for_each < 1000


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
