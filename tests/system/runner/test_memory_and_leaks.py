"""Tasks that need more memory, and slots that earlier tasks have used up.

A task plays the kernel's part here, and sends itself the SIGKILL.
"""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import hpcdispatch as hd

import work
from helpers import cli_argv, results

MIB = 2**20
LEAKS = """
import os
KEPT = []
def descriptors(i): KEPT.extend(os.open("/dev/null", os.O_RDONLY) for _ in range(10))
def memory(i): KEPT.append(bytearray(20_000_000))
def greedy(i): [os.open("/dev/null", os.O_RDONLY) for _ in range(1000 * i)]
"""


def submit_under(limit, tasks):
    Path("leaks.py").write_text(LEAKS)
    line = shlex.join(cli_argv(f"submit run {tasks} --scheduler local --cores 1"))
    return subprocess.run(["bash", "-c", f"ulimit {limit}; {line}"], capture_output=True, text=True)


@pytest.mark.parametrize(("limit", "leak"), [("-n 512", "descriptors"), ("-v 1500000", "memory")])
def test_an_exhausted_slot_is_replaced_and_no_task_is_charged(limit, leak):
    done = submit_under(limit, f"leaks.py:{leak} --grid i=0:199")
    assert done.returncode == 0, done.stderr
    assert results() == [None] * 200


def test_a_task_that_exhausts_a_new_slot_by_itself_fails_and_names_the_limit():
    assert submit_under("-n 512", "leaks.py:greedy --grid i=0,1,-1").returncode == 1
    rows = hd.Run("run").results()
    assert [row["status"] for row in rows] == ["done", "failed", "done"]
    assert "`ulimit -n`" in rows[1]["error"]


def hold(mebibytes):
    return bytearray(b"x") * (mebibytes * MIB)


def leak(i, mebibytes):
    vars(sys).setdefault("leaked", []).append(hold(mebibytes))
    time.sleep(0.15)
    return os.getpid()


def test_a_slot_that_has_grown_far_past_its_share_is_replaced():
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        slots = list(d.options(memory="200M").map(leak, range(12), [60] * 12))
    assert 2 <= len(set(slots)) <= 6


def test_peak_memory_leaves_out_what_earlier_tasks_have_leaked():
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        slots = [d.submit(leak, i, size).result() for i, size in enumerate([300, 1])]
    large, small = (row["peak_memory"] / MIB for row in hd.Run("run").results())
    assert slots[0] == slots[1]
    assert large - small > 250


def test_peak_memory_is_that_of_the_whole_process_tree():
    def three_children():
        child = "import time; held = bytearray(b'x') * 100 * 2**20; print(flush=True); input()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        children = [subprocess.Popen([sys.executable, "-c", child], **pipes) for _ in range(3)]
        for each in children:
            each.stdout.readline()
        time.sleep(3)
        for each in children:
            each.communicate(b"\n")

    with hd.Dispatcher("run", hd.Local()) as d:
        d.submit(three_children)
    assert 300 < hd.Run("run").results()[0]["peak_memory"] / MIB < 500


def test_so_is_that_of_a_child_that_is_gone_before_it_is_sampled():
    def brief_child():
        subprocess.run([sys.executable, "-S", "-c", "b'x' * 150 * 2**20"], check=True)
        time.sleep(0.1)

    with hd.Dispatcher("run", hd.Local()) as d:
        d.submit(brief_child)
    assert hd.Run("run").results()[0]["peak_memory"] / MIB > 150


@pytest.mark.parametrize(("most", "slots"), [(1, 6), (3, 2), (None, 1)])
def test_max_tasks_per_child(most, slots):
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        d.options(max_tasks_per_child=most).map(work.square, range(6))
    assert len({work.pid_of(i) for i in range(6)}) == slots


def needs_half_the_node(i):
    """Is killed if it ever has more than one neighbour."""
    held, running = hold(150), Path(f"running-{i}")
    running.touch()
    for _ in range(10):
        time.sleep(0.1)
        if len(list(Path().glob("running-*"))) > 2:
            work.note("killed", i)
            running.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
    running.unlink()
    return len(held) // MIB


def test_a_task_killed_for_memory_gets_more_room_and_its_siblings_learn(capsys):
    with hd.Dispatcher("run", hd.Local(cores=4, memory="800M")) as d:
        assert list(d.map(needs_half_the_node, range(20))) == [150] * 20
    assert 0 < len(work.noted("killed")) < 12
    assert "was killed for memory" in capsys.readouterr().err


def test_so_does_one_whose_child_is_killed():
    def run_child():
        line = "true" if hd.current_task().attempt else "kill -9 $$"
        return subprocess.run(line, shell=True, check=True).returncode

    with hd.Dispatcher("run", hd.Local(cores=2)) as d:
        assert d.submit(run_child).result() == 0


def test_with_a_whole_node_it_fails_with_its_peak_and_the_limit():
    def outgrow():
        work.note("start", 0)
        hold(300)
        os.kill(os.getpid(), signal.SIGKILL)

    with hd.Dispatcher("run", hd.Local(cores=4, memory="1G")) as d:
        error = d.submit(outgrow).exception()
    assert isinstance(error, hd.TaskCrashedError)
    assert ", and the limit on this node is 1" in str(error)
    assert 300 < hd.Run("run").results()[0]["peak_memory"] / MIB < 450
    assert work.noted("start") == [0, 0]
