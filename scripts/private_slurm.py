#!/usr/bin/env python3
"""A private Slurm cluster on loopback, for root or an ordinary user.

    scripts/private_slurm.py                # a shell in which sbatch and squeue use the cluster
    scripts/private_slurm.py COMMAND ...    # or one command

The cluster, its jobs and its files are gone afterwards. It needs Debian's slurmctld, slurmd,
slurm-client and munge.
"""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

INSTALL = "sudo apt-get install slurmctld slurmd slurm-client munge"
NODES, CORES = 4, 32

#: Any character devices will do for Slurm to hand out.
_GPUS = ("full", "null", "random", "zero")
_SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_CONFIG = """\
ClusterName=private
SlurmctldHost={controller}
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=2000
JobAcctGatherFrequency=task=600  # A job that wants its memory enforced gives --acctg-freq.
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherParams=OverMemoryKill
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
ReturnToService=2
KillWait=10
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
{nodes}
PartitionName=main Nodes=ALL Default=YES State=UP
PartitionName=short Nodes=ALL MaxTime=1 State=UP
PartitionName=grace Nodes=ALL GraceTime=120 State=UP
PartitionName=lean Nodes=ALL DefMemPerCPU=200 MaxMemPerCPU=200 State=UP
PartitionName=whole Nodes=ALL OverSubscribe=EXCLUSIVE State=UP
PartitionName=urgent Nodes=ALL PriorityTier=2 State=UP
"""


def missing_programs():
    programs = ("slurmctld", "slurmd", "munged", "sbatch")
    return [name for name in programs if not shutil.which(name, path=_SEARCH_PATH)]


class Loopback:
    """This machine, as the host of every daemon."""

    name, address, prefix = "localhost", "127.0.0.1", ()


@contextmanager
def private_slurm(controller=Loopback, nodes=(Loopback,) * NODES, cores=CORES):
    """Yields the environment variables that lead Slurm's commands to the cluster."""
    with ExitStack() as stack:
        # Not under TMPDIR, which may be too long for the paths of Slurm's sockets.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp")))
        ports = [stack.enter_context(_reserved_port()) for _ in (controller, *nodes)]
        variables = {"SLURM_CONF": str(_configure(folder, controller, nodes, cores, *ports))}
        environment = {**os.environ, **variables}

        def start(host, program, *arguments):
            daemon = subprocess.Popen(
                [*host.prefix, shutil.which(program, path=_SEARCH_PATH), *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context((folder / "daemons.log").open("a")),
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            stack.callback(_stop, daemon)

        def ask(*words):
            argv = [*controller.prefix, *words]
            return subprocess.run(argv, env=environment, capture_output=True, text=True).stdout

        def await_(condition):
            deadline = time.monotonic() + 60
            while not condition():
                if time.monotonic() > deadline:
                    raise RuntimeError(f"Slurm is stuck:\n{(folder / 'daemons.log').read_text()}")
                time.sleep(0.1)

        def drain():
            ask("scancel", "--me")
            await_(lambda: not ask("squeue", "--noheader"))

        files = ("key-file", "socket", "pid-file", "seed-file")
        paths = [f"--{name}={folder}/munge.{name.removesuffix('-file')}" for name in files]
        start(Loopback, "munged", "--foreground", "--force", *paths)
        await_((folder / "munge.socket").exists)
        start(controller, "slurmctld", "-D")
        await_(lambda: "UP" in ask("scontrol", "ping"))
        for number, node in enumerate(nodes, 1):
            start(node, "slurmd", "-D", "-N", f"n{number}")
        idle = ["idle"] * len(nodes)
        await_(lambda: ask("sinfo", "-h", "-N", "-p", "main", "-o", "%T").split() == idle)
        stack.callback(drain)
        yield variables


def _configure(folder, controller, hosts, cores, own_port, *ports):
    nodes = [
        f"NodeName=n{number} NodeHostname={host.name} NodeAddr={host.address} Port={port} "
        f"CPUs={cores} RealMemory=64000 Gres=gpu:{len(_GPUS)}"
        for number, (host, port) in enumerate(zip(hosts, ports, strict=True), 1)
    ]
    for name in ("state", *(f"spool/n{number}" for number in range(1, len(hosts) + 1))):
        (folder / name).mkdir(parents=True)
    (folder / "munge.key").touch(mode=0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    for number, device in enumerate(_GPUS):
        (folder / f"gpu{number}").symlink_to(f"/dev/{device}")
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{len(_GPUS) - 1}]\n")
    config = folder / "slurm.conf"
    user = getpass.getuser()
    config.write_text(
        _CONFIG.format(
            controller=f"{controller.name}({controller.address})",
            port=own_port,
            user=user,
            folder=folder,
            nodes="\n".join(nodes),
        )
    )
    return config


@contextmanager
def _reserved_port():
    """A daemon that names it may listen on it, but it is not handed out as a free one."""
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def _stop(daemon):
    with suppress(ProcessLookupError):  # Its group, since a host's prefix passes no signal on.
        os.killpg(daemon.pid, signal.SIGKILL)
    daemon.wait()


def main():
    if missing := missing_programs():
        sys.exit(f"Not installed: {', '.join(missing)}. Run: {INSTALL}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with private_slurm() as variables:
        print(f"Slurm is up: {NODES} nodes with pretend cores and GPUs.", file=sys.stderr)
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command.
        command = sys.argv[1:] or [os.environ.get("SHELL", "bash")]
        status = subprocess.call(command, env={**os.environ, **variables})
    sys.exit(status)


if __name__ == "__main__":
    main()
