"""Trials of a run that is reached by ssh. Laptop, sshd and cluster share this machine's cores."""

import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import hpcdispatch as hd

import private_ssh
from benchmarks import work
from benchmarks.tools import CORES
from benchmarks.trial import timed

ROUND_TRIP = 0.05
_REMOTE_RUN = f"{private_ssh.ALIAS}:run"


@contextmanager
def _network():
    """The login shell there gets this process's variables, which lead to Slurm."""
    exports = (f"export {k}={shlex.quote(v)}\n" for k, v in os.environ.items() if k.isidentifier())
    Path(".profile").write_text("".join(each for each in exports if "HOME=" not in each))
    with private_ssh.private_ssh(Path.cwd(), round_trip=ROUND_TRIP) as network:
        os.environ["PATH"] = f"{network.bin}:{os.environ['PATH']}"
        yield network


def _map(run, backend, count):
    """Returns the seconds from before the Dispatcher is made, and so before ssh starts, until the
    last result is at hand."""

    def submit():
        d = hd.Dispatcher(run, hd.SLURM(cores=CORES, max_jobs=1), backend=backend, progress=False)
        return d, list(d.map(work.identity, range(count)))

    seconds, (d, answers) = timed(submit)
    d.shutdown()
    assert answers == list(range(count))
    return seconds


def from_login_node(backend, count):
    return {"seconds": _map("run", backend, count)}


def from_laptop(backend, count):
    with _network() as network:
        return {"seconds": _map(_REMOTE_RUN, backend, count), "MB moved": network.bytes_moved / 1e6}


def status(backend, count):
    """The whole command, with all that ssh itself sends."""
    _map("run", backend, count)
    with _network() as network:
        argv = [sys.executable, "-m", "hpcdispatch", "status", _REMOTE_RUN]
        seconds, shown = timed(subprocess.check_output, argv)
        assert f"{count:,} done".encode() in shown
        return {"kB moved": network.bytes_moved / 1000, "seconds": seconds}
