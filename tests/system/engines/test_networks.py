"""A login node and a compute node, each in a network namespace of its own."""

import shlex
import subprocess
import sys

import pytest

from helpers import TESTS, cli_argv, results, squares

NETWORK = """
read -r node < <(unshare --net sh -c 'ip link set lo up && echo $$ && exec sleep 600')
trap 'kill $node' EXIT
on_node="nsenter --target $node --net"
ip link add login0 type veth peer name ib0 netns $node
ip address add 10.99.0.1/24 dev login0
$on_node ip address add 10.99.0.2/24 dev ib0
ip link set login0 up
$on_node ip link set ib0 up
"""


@pytest.fixture
def submit(isolated, standin):
    def run(flags, *, is_cut=False, then=""):
        line = f"submit run WORK:square --grid i=0:4 --scheduler pbs --max-jobs 1 {flags}"
        cut = "$on_node ip route add prohibit 10.99.0.1/32" if is_cut else ""
        python = f'--python "$on_node {shlex.quote(sys.executable)}"'
        steps = f"{NETWORK}\n{cut}\n{shlex.join(cli_argv(line))} {python}\n{then}"
        argv = [TESTS.parent / "scripts" / "isolated", "bash", "-c", steps]
        return subprocess.run(argv, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("flags", ["", "--backend ray", "--interface ib0 --head-interface login0"])
def test_a_node_finds_the_way_to_the_head(submit, flags):
    done = submit(flags)
    assert done.returncode == 0, done.stderr
    assert results() == squares(5)


def test_a_manager_that_takes_over_on_a_node_does_without_the_login_nodes_interface(submit):
    manager = "$(grep -o '\"pid\":[0-9]*' run/leases/000001/holder.json | cut -d: -f2)"
    finish = f"kill -9 {manager}; until grep -qs '\"done\":5' run/summary.json; do sleep 0.2; done"
    submit("--head-interface login0 --detach", then=finish)
    assert results() == squares(5)


def test_a_missing_interface_is_answered_with_those_that_exist(submit):
    assert "It has: lo (127.0.0.1), login0 (10.99.0.1)" in submit("--head-interface ib0").stderr
    said = submit("--interface login0 --max-failed-jobs 0").stderr
    assert "It has: lo (127.0.0.1), ib0 (10.99.0.2)" in said


def test_a_node_that_cannot_reach_the_head_names_the_addresses_and_the_way_out(submit):
    said = submit("--max-failed-jobs 0", is_cut=True).stderr
    assert "10.99.0.1:" in said
    assert "--manager job" in said
    done = submit("--manager job", is_cut=True)
    assert done.returncode == 0, done.stderr
    assert results() == squares(5)
