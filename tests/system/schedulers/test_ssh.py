"""Plain machines, through a real sshd on loopback."""

import getpass
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

import hpcdispatch as hd

import work
from helpers import calls, cli, job_ids, needs, processes, shadow, squares, status, wait_for

SSHD = "/usr/sbin/sshd"


@pytest.fixture
def machine(folder):
    """Options for a host `box` that only the user's own ssh configuration knows."""
    needs(SSHD, package="openssh-server")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key"], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    Path("ssh_config").write_text(
        f"Host box\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\n"
        f'IdentityFile "{folder}/key"\nUserKnownHostsFile "{folder}/known"\n'
        "StrictHostKeyChecking accept-new\nHost down\nHostName 127.0.0.1\nPort 1\n"
    )
    Path("sshd_config").write_text(
        f'ListenAddress 127.0.0.1:{port}\nHostKey "{folder}/key"\nPidFile none\nStrictModes no\n'
        f'AuthorizedKeysFile "{folder}/key.pub"\nPasswordAuthentication no\nUsePAM no\n'
    )
    shadow("ssh", '[[ -e cut ]] && { echo "Broken pipe" >&2; exit 255; }; real -F ssh_config "$@"')
    with subprocess.Popen([SSHD, "-D", "-f", folder / "sshd_config"], env={}) as server:
        probe = [shutil.which("ssh"), "box", "true"]
        wait_for(lambda: subprocess.run(probe, capture_output=True).returncode == 0)
        yield {"poll_interval": "1s", "env": {"TEST_FOLDER": folder}}
        server.terminate()


def test_a_dropped_connection_is_not_a_death_and_cancel_leaves_nothing(machine):
    with hd.Dispatcher("run", hd.SSH(hosts=["down", "box"], cores=2, **machine)) as d:
        values = d.map(work.gated, range(4))
        wait_for(lambda: len(work.noted("start")) == 2)
        Path("cut").touch()
        asked = len(calls("ssh"))
        wait_for(lambda: len(calls("ssh")) > asked + 2)
        work.open_gate()
        assert list(values) == squares(4)
        Path("cut").unlink()
        assert (sorted(work.noted("start")), len(job_ids())) == ([0, 1, 2, 3], 1)
        assert "127.0.0.1" in d.submit(os.getenv, "SSH_CONNECTION").result()

        d.submit(hd.Command("touch begun; setsid sleep 1000"))
        wait_for(Path("begun").exists)
        d.cancel()
    wait_for(lambda: not (processes("sleep") or processes("ssh.sh") or processes("runner")))


def test_a_machine_works_beside_a_batch_pool(machine, slurm):
    def where(i):
        work.gated(i)
        return "SLURM_JOB_ID" in os.environ

    with hd.Dispatcher("run", [slurm.scheduler(max_jobs=1), hd.SSH(hosts="box", **machine)]) as d:
        places = d.map(where, range(2))
        wait_for(lambda: len(work.noted("start")) == 2)
        work.open_gate()
        assert sorted(places) == [False, True]


def test_a_host_that_cannot_be_reached_stops_the_run_in_the_words_of_ssh(machine):
    with (
        pytest.raises(hd.SubmitError, match="Connection refused"),
        hd.Dispatcher("run", hd.SSH(hosts="down", **machine)) as d,
    ):
        d.submit(abs, 1)
    assert status()["state"] == "stopped"
    with pytest.raises(ValueError, match="hosts as ssh takes them"):
        hd.SSH(hosts="-oProxyCommand=x")


def test_on_resuming_the_hosts_share_max_jobs_and_can_be_changed():
    def hosts_tried(line):
        Path("ssh.calls").unlink(missing_ok=True)
        cli(line, expect=1)
        return sorted({call.split()[-3] for call in calls("ssh")})

    shadow("ssh", "echo 'Permission denied' >&2; exit 255")
    submit = "submit run WORK:square --grid i=0:9 --scheduler ssh --host a --host b"
    assert hosts_tried(submit) == ["a", "b"]
    assert hosts_tried("resume run --host c --host d --host e") == ["c", "d", "e"]
    assert hosts_tried("resume run --max-jobs 2") == ["c", "d"]
