#!/usr/bin/env python3
"""The test bed: a private Slurm whose hosts each have their own name, process ids, network and
cached view of one shared folder. It needs root, and Debian's bindfs, strace and iproute2.

    scripts/private_hosts.py FOLDER                # a shell on the login node, in that folder
    scripts/private_hosts.py FOLDER COMMAND ...    # or one command

A view is the kernel's cache over bindfs. It keeps a file's size, and that a name is absent, for
--cache seconds. It is a model of a network file system, and neither NFS nor Lustre.
"""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

import private_slurm

INSTALL = f"{private_slurm.INSTALL} bindfs strace iproute2"
#: The calls by which bindfs reaches the folder, and not those by which it talks to the kernel.
FILE_CALLS = "%file,pread64,pwrite64,getdents64,fsync,fdatasync"

_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_NO_SUCH_CARD = "02:00:00:00:00:99"


def missing_programs():
    own = [name for name in ("bindfs", "strace", "ip") if not shutil.which(name, path=_PATH)]
    return [*private_slurm.missing_programs(), *own]


def _await(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise RuntimeError("The test bed is stuck.")
        time.sleep(0.02)
    return result


class Host:
    """A set of namespaces. All its processes end when it does."""

    def __init__(self, name, address, stack):
        self.name, self.address = name, address
        unshare = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        # As process 1 it has to reap the orphans.
        init = f"hostname {name}; ip link set lo up; echo; while :; do sleep 3600 & wait; done"
        process = subprocess.Popen(
            [*unshare, "bash", "-c", init],
            env={"PATH": _PATH},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        process.stdout.readline()
        [self._init] = psutil.Process(process.pid).children()
        self.pid = self._init.pid
        #: The words that run a command on this host.
        self.prefix = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--pid", "--mount"]

    def run(self, line):
        subprocess.run([*self.prefix, "bash", "-ec", line], env={"PATH": _PATH}, check=True)

    def has(self, pid):
        """Whether the process runs on this host."""
        return Path(f"/proc/{pid}/ns/pid").samefile(f"/proc/{self.pid}/ns/pid")

    def mount_view(self, folder, seconds, at):
        caches = ",".join(f"{kind}_timeout={seconds}" for kind in ("attr", "entry", "negative"))
        self.run(shlex.join(["bindfs", "-o", caches, str(folder), str(at)]))
        self._bindfs = _await(lambda: [p for p in self._init.children() if p.name() == "bindfs"])[0]

    @contextmanager
    def stalled(self):
        """Meanwhile, every call that its cache cannot answer blocks."""
        self._bindfs.suspend()
        try:
            yield
        finally:
            self._bindfs.resume()

    @contextmanager
    def failing(self, error, *, one_in=1, calls=FILE_CALLS):
        """Meanwhile, those calls fail with that error, such as EIO. Yields a function that tells
        how many have. One host can have one such fault at a time."""
        with tempfile.NamedTemporaryFile() as log:
            inject = f"--inject={calls}:error={error}:when={one_in}+{one_in}"
            flags = ["--follow-forks", "--failed-only", f"--trace={calls}", f"--output={log.name}"]
            argv = ["strace", *flags, inject, f"--attach={self._bindfs.pid}"]
            with subprocess.Popen(argv, stderr=subprocess.PIPE) as strace:
                try:
                    assert b"attached" in (said := strace.stderr.readline()), said
                    yield lambda: Path(log.name).read_bytes().count(b"(INJECTED)")
                finally:
                    strace.terminate()
                    strace.communicate()


class Hosts:
    """Two login nodes and the compute nodes, on one bridge. Slurm's controller is on the hub."""

    def __init__(self, folder, nodes, stack):
        #: The shared folder, and the one in which commands start.
        self.folder = self.cwd = folder
        names = ["hub", "login", "login2", *(f"n{number}" for number in range(1, nodes + 1))]
        self.all = [Host(name, f"10.9.0.{at}", stack) for at, name in enumerate(names, 1)]
        self.hub, self.login, self.login2, *self.nodes = self.all
        #: The variables that lead Slurm's commands to the cluster.
        self.variables = {}

    def connect(self, scratch):
        lines = ["127.0.0.1 localhost", *(f"{host.address} {host.name}" for host in self.all)]
        (scratch / "hosts").write_text("\n".join([*lines, ""]))
        self.hub.run("ip link add eth0 type bridge")
        for host in self.all[1:]:
            # From here, where the hosts' process ids mean something.
            pair = f"{host.name} type veth peer name eth0 netns {host.pid}"
            in_hub = ["nsenter", f"--target={self.hub.pid}", "--net"]
            subprocess.run([*in_hub, "ip", "link", "add", *pair.split()], check=True)
            self.hub.run(f"ip link set {host.name} master eth0 up")
        for host in self.all:
            host.run(
                f"ip address add {host.address}/24 dev eth0; ip link set eth0 up; "
                f"mount --bind {scratch}/hosts /etc/hosts"
            )

    def argv(self, host, *words):
        """The command line that runs these words on that host."""
        variables = (f"{name}={value}" for name, value in self.variables.items())
        return [*host.prefix, "env", f"--chdir={self.cwd}", *variables, *words]

    def ask(self, *words):
        """What a command prints on the hub, which has no cache and no fault."""
        return subprocess.check_output(self.argv(self.hub, *words), text=True)

    @contextmanager
    def cut(self, host):
        """Meanwhile, its packets vanish on their way to any host but the hub."""
        others = [each.address for each in self.all[1:] if each is not host]
        misled = (f"{to} lladdr {_NO_SUCH_CARD} dev eth0 nud permanent" for to in others)
        host.run("; ".join(f"ip neigh replace {each}" for each in misled))
        try:
            yield
        finally:
            host.run("; ".join(f"ip neigh del {to} dev eth0" for to in others))

    def lose_large_packets(self, host):
        """Give all hosts jumbo frames, and that one a switch port without them."""
        for each in self.all[1:]:
            each.run("ip link set eth0 mtu 9000")
            self.hub.run(f"ip link set {each.name} mtu {1500 if each is host else 9000}")
        host.run(f"ip route add {self.hub.address}/32 dev eth0 mtu 1400 advmss 1360")
        for each in self.all[1:]:  # Or veth would pass them on as segments.
            each.run("ip link set eth0 gso_max_segs 1")


@contextmanager
def private_hosts(folder, *, cache=60, nodes=4, cores=2, at=None):
    """Yields the `Hosts`. This process and the hub see the folder as it really is.

    The other hosts see it in its own place, or else `at` another.
    """
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hosts")))
        hosts = Hosts(Path(folder).resolve(), nodes, stack)
        hosts.connect(scratch)
        for host in hosts.all[1:]:
            host.mount_view(hosts.folder, cache, at or hosts.folder)
        slurm = private_slurm.private_slurm(hosts.hub, hosts.nodes, cores)
        hosts.variables = stack.enter_context(slurm)
        yield hosts


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cache", type=float, default=60, help="seconds; 60 by default")
    parser.add_argument("--cores", type=int, default=2, help="of each node; 2 by default")
    parser.add_argument("folder", type=Path)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if missing := missing_programs():
        sys.exit(f"Not installed: {', '.join(missing)}. Run: {INSTALL}")
    if os.geteuid() or not arguments.folder.is_dir():
        sys.exit("Run this as root, and give it a folder that exists.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with private_hosts(arguments.folder, cache=arguments.cache, cores=arguments.cores) as hosts:
        print(f"Slurm is up: {len(hosts.nodes)} nodes, each with its own view.", file=sys.stderr)
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command.
        command = arguments.command or [os.environ.get("SHELL", "bash")]
        status = subprocess.call(hosts.argv(hosts.login, *command))
    sys.exit(status)


if __name__ == "__main__":
    main()
