"""What is particular to Ray."""

import os
import subprocess
import sys

import hpcdispatch as hd

import work
from helpers import (
    cli,
    job_ids,
    manager_pid,
    processes,
    results,
    squares,
    wait_for,
)


def test_the_private_names_that_the_start_hook_replaces_are_still_in_use():
    source = """
import inspect
from ray._private import node, ray_constants, services
from ray.scripts import scripts
assert ray_constants.RAY_START_HOOK == "RAY_START_HOOK"
assert ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR == "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
assert "RAY_START_HOOK])(ray_params, head)" in inspect.getsource(scripts)
assert "self.start_api_server(" in inspect.getsource(node.Node.start_head_processes)
for name in ("ENABLE_RAY_CLUSTER", "node_ip_address_from_perspective("):
    assert name in inspect.getsource(services.get_node_ip_address)
"""
    subprocess.run([sys.executable, "-c", source], check=True)


def test_a_node_is_sized_from_its_allocation_even_under_a_long_tmpdir(
    own_slurm, ray, folder, monkeypatch
):
    (folder / ("long" * 30)).mkdir()
    monkeypatch.setenv("TMPDIR", str(folder / ("long" * 30)))
    scheduler = own_slurm.scheduler(cores=2, memory="3G", env={"CUDA_VISIBLE_DEVICES": "2,3"})
    with hd.Dispatcher("run", scheduler, backend=ray) as d:
        d.submit(work.gated, 1)
        wait_for(lambda: work.noted("start"))
        [raylet] = [p for p in processes("raylet/raylet") if "HPCDISPATCH_JOB" in p.environ()]
        flags = dict(word.split("=", 1) for word in raylet.cmdline() if word.startswith("--static"))
        assert not processes("dashboard/dashboard.py")
        work.open_gate()
        assert not d.submit(lambda: [name for name in os.environ if "RAY_AUTH" in name]).result()
    offered = flags["--static_resource_list"].split(",")
    sizes = dict(zip(offered[::2], map(float, offered[1::2]), strict=True))
    assert (sizes["CPU"], sizes["GPU"], sizes["memory"]) == (2, 2, 3 * 2**30)
    assert sizes["object_store_memory"] == 80 * 2**20


def test_two_runs_share_a_host_and_the_end_of_one_leaves_the_other_alone(slurm, ray):
    flags = slurm.flags(backend=ray, max_jobs=2)
    for run, grid in (("run", "0:1"), ("other", "2:3")):
        cli(f"submit {run} WORK:gated --grid i={grid} --detach {flags}")
    wait_for(lambda: len(work.noted("start")) == 4)
    cli("cancel other")
    work.open_gate()
    hd.Run("run").wait()
    assert (results(), len(job_ids())) == (squares(2), 2)
    assert sorted(work.noted("start")) == [0, 1, 2, 3]


def test_a_dead_head_is_replaced(ray):
    with hd.Dispatcher("run", hd.Local(cores=1), backend=ray) as d:
        values = d.map(work.gated, range(3))
        wait_for(lambda: work.noted("start"))
        first = manager_pid()
        [store] = processes("gcs/gcs_server")
        store.kill()
        wait_for(lambda: manager_pid() != first)
        work.open_gate()
        assert list(values) == squares(3)
    assert work.noted("start") == [0, 1, 2]


def test_a_head_that_is_killed_while_it_starts_does_not_stop_the_run(ray):
    with hd.Dispatcher("run", hd.Local(cores=1), backend=ray) as d:
        future = d.submit(abs, -1)
        wait_for(lambda: processes("start --block --head"))[0].kill()
        assert future.result() == 1
