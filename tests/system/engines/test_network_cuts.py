"""Networks that fail after they have worked, on the test bed."""

import json
from pathlib import Path

import pytest

import work
from helpers import (
    finished,
    hear,
    job_ids,
    logs_of_jobs,
    results,
    squares,
    start_on,
    status,
    wait_for,
)

SLURM = "--scheduler slurm --cores 2 --poll-interval 2s --max-jobs 1"

pytestmark = pytest.mark.parametrize("hosts", [1], indirect=True)


def beats():
    return json.loads(Path("run/leases/000001/holder.json").read_text())["beat"]


def test_a_route_that_has_worked_is_waited_for(hosts, backend):
    flags = f"{SLURM} --backend {backend} --takeover-after 20s --file-latency 1s"
    client = start_on(hosts, f"submit run WORK:gated --grid i=0:9 {flags}")
    wait_for(lambda: len(work.noted("start")) == 2)
    with hosts.cut(hosts.nodes[0]):
        assert "n1 does not answer" in hear(client, "over the network")
        wait_for(lambda: "login cannot be reached. Waiting" in logs_of_jobs())
        assert status()["jobs"][0]["reason"] == "n1 does not answer over the network"
        before = beats()
        wait_for(lambda: beats() > before + 4)  # After two, a route that never worked is given up.
    work.open_gate()
    finished(client)
    assert (results(), len(job_ids())) == (squares(10), 1)
    assert sorted(work.noted("start")) == list(range(10))


def test_when_only_large_packets_are_lost_the_user_is_told_what_to_check(hosts):
    hosts.lose_large_packets(hosts.login)
    Path("task.py").write_text("def f(i): return bytes(20_000)")
    client = start_on(hosts, f"submit run task.py:f --grid i=0:59 {SLURM}")
    said = hear(client, "n1 does not answer over the network")
    assert "loses large packets" in said
    finished(start_on(hosts, "cancel run"))
    client.communicate()
