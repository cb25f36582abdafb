"""What made run.tar.gz, with Python 3.11. Neither may change.

It was run from / with the run's folder and "first" as its arguments. The leases' credentials were
left out.
"""

import sys
import time
from concurrent.futures import wait

import model
import numpy

import hpcdispatch as hd


class Diverged(Exception):
    pass


def solve(T, L):
    if T == 2.0 and not (tried := hd.current_task().dir / "tried").exists():
        tried.touch()
        raise Diverged(f"at L={L}")
    return {"energy": -T * L}


def field(count):
    return {"mean": 0.5, "values": numpy.zeros(count)}


def count_items(*groups):
    return [len(group) for group in groups]


run, is_first = sys.argv[1], "first" in sys.argv
sys.argv[1:], model.SCALE = [], 2
policy = "error" if sys.version_info[:2] == (3, 11) else "keep"
with hd.Dispatcher(run, hd.Local(cores=1, python="python"), on_code_change=policy) as d:
    sweep = d.parameter_sweep(solve, {"T": hd.steps(1.0, 2.0, 0.5), "L": [16]})
    large = d.submit(field, 600_000)
    d.parameter_sweep(hd.Command("echo sample {id:03d}"), {"id": [7]})
    d.submit(model.total, 2)
    unwanted = d.options(name="unwanted").submit(abs, -1) if is_first else None
    wait(d.futures())
    if is_first:
        hd.Run(run).forget(task=unwanted)
        hd.Run(run).resume(task={"T": 1.5}, force=True, python="python")
        d.wait("solve")
    counted = d.submit(model.count_to, 4)
    d.submit(count_items, large, counted)
    if is_first:
        while counted.progress != {"step": 2}:
            time.sleep(0.1)
        hd.Run(run).pause()
        d.detach()
