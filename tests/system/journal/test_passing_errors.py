"""File system errors that pass, on the test bed."""

import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import work
from helpers import copy_work, finished, hear, job_ids, results, squares, start, start_on, wait_for

SLURM = "--scheduler slurm --cores 2 --poll-interval 2s --max-jobs 1"


def check_nothing_was_replaced(tasks):
    assert sorted(work.noted("start")) == list(range(tasks))
    assert (len(job_ids()), len(list(Path("run/leases").iterdir()))) == (1, 1)


@pytest.mark.parametrize("error", ["ESTALE", "EIO"])
def test_a_node_and_then_the_login_node_fail_every_call_for_a_while(hosts, error):
    client = start_on(hosts, f"submit run WORK:gated --grid i=0:3 {SLURM} --takeover-after 30s")
    wait_for(lambda: len(work.noted("start")) == 2)
    with hosts.nodes[0].failing(error) as count:
        wait_for(lambda: count() > 10)
    with hosts.login.failing(error):
        assert "Trying again for up to" in hear(client, "The file system fails on login")
    work.open_gate()
    finished(client)
    assert results() == squares(4)
    check_nothing_was_replaced(4)


@pytest.mark.parametrize("hosts", [1], indirect=True)
def test_errors_on_arguments_results_and_journals_are_charged_to_no_task(hosts):
    source = """
import hpcdispatch as hd, work
def copy(i, data):
    return work.gated(i), data
slurm = hd.SLURM(cores=2, max_jobs=1, poll_interval="2s")
with hd.Dispatcher("run", slurm) as d:
    data = [bytes([i]) * 100_000 for i in range(60)]
    assert list(d.map(copy, range(60), data)) == [(i * i, data[i]) for i in range(60)]
"""
    Path("go.py").write_text(source)
    copy_work()
    client = start(*hosts.argv(hosts.login, sys.executable, "go.py"))
    wait_for(lambda: len(work.noted("start")) == 2)
    with ExitStack() as stack:
        failing = (host.failing("EIO", one_in=20) for host in (hosts.login, hosts.nodes[0]))
        counts = list(map(stack.enter_context, failing))
        work.open_gate()
        finished(client)
        assert min(count() for count in counts) > 10
    check_nothing_was_replaced(60)
