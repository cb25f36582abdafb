"""asyncio, a sweep's futures and constants, and Dask's collections."""

import asyncio
from concurrent.futures import as_completed
from pathlib import Path

import numpy as np
import pytest

import hpcdispatch as hd

import work
from helpers import finished, script, status


async def halve(i):
    await asyncio.sleep(0)
    return 1 / i


def stop():
    raise StopIteration


def test_async_functions_and_awaited_futures():
    async def main(d):
        slow = d.submit(work.gated, 3)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(slow, 0.1)
        assert await asyncio.gather(d.submit(halve, 2), d.submit(halve, 4)) == [0.5, 0.25]
        with pytest.raises(ZeroDivisionError):
            await d.submit(halve, 0)
        with pytest.raises(RuntimeError, match="StopIteration"):
            await d.submit(stop)
        work.open_gate()
        return await slow

    with hd.Dispatcher("run", hd.Local(cores=2)) as d:
        assert asyncio.run(main(d)) == 9


def test_a_sweeps_futures_and_its_rows_so_far():
    with hd.Dispatcher("run", hd.Local(cores=2)) as d:
        sweep = d.parameter_sweep(work.gated, {"i": [1, 2]}, first_gated=2)
        assert next(as_completed(sweep.futures)).params == {"i": 1, "first_gated": 2}
        rows = sweep.to_dataframe(wait=False)
        assert (rows.status[0], rows.status[1] in ("waiting", "running")) == ("done", True)
        work.open_gate()
        assert d.submit(sum, sweep.futures).result() == 5


def total(i, table, extra=0):
    return float(table.sum()) + i + extra


def test_constants_are_passed_whole_and_stored_once():
    table = np.ones((100, 200))
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        with pytest.raises(ValueError, match="'i' is both in the grid and a constant"):
            d.parameter_sweep(total, [{"i": 1}], i=2, table=table)
        with pytest.raises(ValueError, match="Did you mean 'table'"):
            d.parameter_sweep(total, {"i": [1]}, tabel=table)
        sweep = d.parameter_sweep(total, {"i": [1, 2]}, table=table, extra=d.submit(abs, -10))
        assert list(sweep) == [20_011, 20_012]
        assert list(d.parameter_sweep(total, {"i": [1]}, table=table)) == [20_001]
    assert sum(table.tobytes() in file.read_bytes() for file in Path("run/blobs").iterdir()) == 1
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        assert d.submit(total, 1, table).done() is False
        assert d.submit(total, i=1, table=table).done()


def test_dask_computes_on_a_dispatcher():
    source = """
import dask, dask.array, pytest
import hpcdispatch as hd
def scaled(x): return FACTOR * x
with hd.Dispatcher("run", hd.Local(cores=2), on_code_change="rerun") as d:
    lazy = dask.delayed(sum, pure=True)([dask.delayed(scaled, pure=True)(i) for i in range(4)])
    print(*dask.compute(lazy, dask.array.arange(10, chunks=3).sum(), scheduler=d))
    with pytest.raises(ZeroDivisionError):
        dask.delayed(divmod)(1, 0).compute(scheduler=d)
"""
    assert finished(script(f"FACTOR = 2{source}")).stdout == "12 45\n"
    assert status()["tasks"]["done"] > 5
    assert finished(script(f"FACTOR = 3{source}")).stdout == "18 45\n"
