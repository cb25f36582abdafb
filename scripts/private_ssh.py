"""Real sshd servers, and a network to them that can be slowed, measured and cut.

The network is a ProxyCommand, which is this file run as a program. It takes its orders from files.
"""

import getpass
import json
import os
import queue
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

SSHD = "/usr/sbin/sshd"
#: The name by which `ssh` reaches them.
ALIAS = "hpc"


class Network:
    """A folder of keys, configurations and orders. Its `bin` has an `ssh` that uses them."""

    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "bin"
        self.client_config = folder / "ssh_config"
        self._orders = {"delay": 0, "port": 0, "enter": [], "is_down": False, "cuts": []}

    def order(self, **orders):
        """For later connections. Each in turn is cut after as many bytes as `cuts` has next."""
        self._orders |= orders
        (self.folder / "orders").write_text(json.dumps(self._orders))

    def lead_to(self, host):
        """Have the name stand for that host of the test bed."""
        self.order(enter=["nsenter", f"--target={host.pid}", "--net"])
        (self.folder / "enter").write_text(shlex.join(self._orders["enter"]))

    def _relays(self):
        return [int(path.suffix[1:]) for path in self.folder.glob("relay.*")]

    @property
    def connections(self):
        """How many have been tried."""
        return len(self._relays())

    @property
    def bytes_moved(self):
        """In both directions, with all that ssh adds."""
        return sum(path.stat().st_size for path in self.folder.glob("relay.*"))

    def _signal(self, number):
        for pid in self._relays():
            with suppress(OSError):
                if os.fsencode(self.folder) in Path(f"/proc/{pid}/cmdline").read_bytes():
                    os.kill(pid, number)

    def cut(self):
        """End the connections, as a reset does."""
        self._signal(signal.SIGKILL)

    def freeze(self):
        """Have the connections go silent, as when a laptop changes its network."""
        self._signal(signal.SIGSTOP)

    def thaw(self):
        self._signal(signal.SIGCONT)

    @contextmanager
    def down(self):
        self.order(is_down=True)
        self.cut()
        try:
            yield
        finally:
            self.order(is_down=False)

    def server_log(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("sshd*.log")))


@contextmanager
def private_ssh(home, hosts=(None,), *, round_trip=0.0, settings=""):
    """Yields a `Network`. There is a server on each host of the test bed, or on loopback for None.

    `settings` are lines for the servers' configuration.
    """
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ssh")))
        network = Network(folder)
        stack.callback(network.cut)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        network.order(delay=round_trip / 2, port=port)
        (folder / "enter").touch()
        _configure(network, home, port, settings)
        for number, host in enumerate(hosts):
            log = folder / f"sshd{number}.log"
            argv = [SSHD, "-D", "-f", folder / "sshd_config", "-E", log]
            server = subprocess.Popen([*(host.prefix if host else ()), *argv], env={})
            stack.enter_context(server)
            stack.callback(server.kill)
            while not (log.exists() and "listening" in log.read_text()):
                assert server.poll() is None, log.read_text()
                time.sleep(0.02)
        if hosts[0]:
            network.lead_to(hosts[0])
        yield network


def _configure(network, home, port, settings):
    folder = network.folder
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"]
    subprocess.run(keygen, check=True)
    (folder / "known").write_text(f"* {(folder / 'key.pub').read_text()}")
    (folder / "sshd_config").write_text(
        f"{settings}\nListenAddress 127.0.0.1:{port}\nHostKey {folder}/key\nPidFile none\n"
        f"AuthorizedKeysFile {folder}/key.pub\nStrictModes no\nPasswordAuthentication no\n"
        f'UsePAM no\nPermitRootLogin yes\nAcceptEnv LANG LC_*\nSetEnv "HOME={home}"\n'
    )
    relay = shlex.join([sys.executable, "-IS", __file__, str(folder)])
    network.client_config.write_text(
        f"Host {ALIAS}\nProxyCommand sh -c 'exec $(cat {folder}/enter) \"$@\"' sh {relay}\n"
        f"Host *\nUser {getpass.getuser()}\nIdentityFile {folder}/key\nIdentityAgent none\n"
        f"UserKnownHostsFile {folder}/known\nSendEnv LANG LC_*\n"
        f"Match originalhost !{ALIAS},!behind,*\nProxyCommand sh -c "
        "'echo ssh: Could not resolve hostname %h: Name or service not known >&2'\n"
    )
    network.bin.mkdir()
    ssh = network.bin / "ssh"
    ssh.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {network.client_config} "$@"\n')
    ssh.chmod(0o755)


def _relay(folder):
    orders, earlier = json.loads((folder / "orders").read_text()), len([*folder.glob("relay.*")])
    # Its length is the count of bytes.
    counter = os.open(folder / f"relay.{os.getpid()}", os.O_WRONLY | os.O_CREAT)
    if orders["is_down"]:
        sys.exit("ssh: connect to host hpc port 22: Network is unreachable")
    time.sleep(2 * orders["delay"])  # TCP's own handshake.
    server = socket.create_connection(("127.0.0.1", orders["port"]))
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    limit, moved, lock = [*orders["cuts"][earlier:], sys.maxsize][0], 0, threading.Lock()

    def read(source, packets):
        while data := os.read(source, 2**18):
            packets.put((time.monotonic() + orders["delay"], data))
        packets.put((time.monotonic() + orders["delay"], b""))

    def write(target, packets):
        nonlocal moved
        with os.fdopen(target, "wb") as file:
            while (packet := packets.get())[1]:
                time.sleep(max(0, packet[0] - time.monotonic()))
                with lock:
                    data, moved = packet[1][: max(0, limit - moved)], moved + len(packet[1])
                    os.ftruncate(counter, moved)
                file.write(data)
                file.flush()
                if len(data) < len(packet[1]):
                    break
            os._exit(0)

    threading.excepthook = lambda _: os._exit(0)
    for source, target in ((0, server.fileno()), (server.fileno(), 1)):
        packets = queue.SimpleQueue()
        threading.Thread(target=read, args=(source, packets)).start()
        threading.Thread(target=write, args=(target, packets)).start()
    threading.Event().wait()


if __name__ == "__main__":
    _relay(Path(sys.argv[1]))
