"""What made run.tar.gz, with Python 3.11. Neither may change.

It was run from / with the run's folder as its argument, and given Ctrl-C at "half way". The
lease's credential was left out.
"""

import os
import sys
from concurrent.futures import wait

import model
import numpy

import hpcdispatch as hd
from hpcdispatch import current_task


class Diverged(Exception):
    pass


def solve(T, L):
    if T == 2.0 and "TAKEN_UP" not in os.environ:
        raise Diverged(f"at L={L}")
    return {"energy": -T * L, "cores": current_task().cores}


def zeros(count):
    return numpy.zeros(count)


def count_items(*groups):
    return [len(group) for group in groups]


policy = "error" if sys.version_info[:2] == (3, 11) else "keep"
with hd.Dispatcher(sys.argv[1], hd.Local(cores=1, python="python"), on_code_change=policy) as d:
    sweep = d.parameter_sweep(solve, {"T": hd.steps(1.0, 2.0, 0.5), "L": [16]})
    large = d.submit(zeros, 600_000)
    d.parameter_sweep(hd.Command("echo sample {id}"), {"id": ["007"]})
    d.submit(hd.Command(["echo", "as it is"]))
    wait(d.futures())
    counted = d.submit(model.count_to, 4)
    d.options(after=counted).map(model.square, [3, 3])
    d.submit(count_items, large, counted)
    d.options(name="both").submit(count_items, sweep)
