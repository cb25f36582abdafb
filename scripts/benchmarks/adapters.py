"""Trials of joblib, Hydra and recursion, beside the tools that their users have."""

import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import hpcdispatch as hd

from benchmarks import work
from benchmarks.speed import cpu_tasks
from benchmarks.tools import CORES, dispatcher, warm_up
from benchmarks.trial import timed

_APP = """
import os, time
import hydra

@hydra.main(version_base=None)
def trial(cfg):
    time.sleep(cfg.seconds)
    with open("ran", "a") as record:
        record.write(f"{cfg.i} {os.environ['SLURM_JOB_ID']}\\n")

if __name__ == "__main__":
    trial()
"""
_LAUNCHERS = {
    "hpcdispatch": {"scheduler": "slurm", "cores": CORES, "max_jobs": 1},
    "submitit_slurm": {"array_parallelism": CORES},
}


def joblib_calls(backend, seconds):
    from joblib import Parallel, delayed

    tasks = cpu_tasks(0.01, seconds)
    with nullcontext() if backend == "loky" else dispatcher(backend) as d:

        def map_(function, inputs):
            loop = Parallel(-1, d.joblib() if d else "loky")
            return loop(delayed(function)(each) for each in inputs)

        warm_up(map_)
        took, answers = timed(map_, work.spin, tasks)
    assert answers == tasks
    return {"calls/s": len(tasks) / took}


def hydra_sweep(launcher, trials, seconds):
    """From the command's start to its end."""
    Path("app.py").write_text(_APP)
    keys = [f"hydra.launcher.{key}={value}" for key, value in _LAUNCHERS[launcher].items()]
    sweep = [f"+i=range({trials})", f"+seconds={seconds}", f"hydra/launcher={launcher}", *keys]
    took, _ = timed(subprocess.check_call, [sys.executable, "app.py", "-m", *sweep])
    numbers, jobs = zip(*map(str.split, Path("ran").read_text().splitlines()), strict=True)
    assert sorted(map(int, numbers)) == list(range(trials))
    return {"seconds": took, "jobs": len(set(jobs))}


def leaves(levels):
    return sum(hd.current_task().dispatcher.map(leaves, [levels - 1] * 2)) if levels else 1


def recursion(backend, levels):
    with dispatcher(backend) as d:
        warm_up(lambda function, inputs: list(d.map(function, inputs)))
        took, count = timed(d.submit(leaves, levels).result)
    assert count == 2**levels
    return {"parents/s": (count - 1) / took, "clients": len([*Path("run/clients").iterdir()])}
