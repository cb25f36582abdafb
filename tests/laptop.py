"""The test's process as a laptop, with the cluster behind a real sshd on the test bed.

Neither sees the other's files under the names that it knows. The test itself has a back door.
"""

import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hpcdispatch.client.remote import link

import private_ssh
from helpers import TESTS, needs

RUN = f"{private_ssh.ALIAS}:project/run"


@dataclass
class Cluster:
    network: private_ssh.Network
    #: The home directory as the cluster names it, and the back door to it.
    home: Path
    files: Path
    #: The test bed, or only its login node.
    hosts: object

    def write(self, name, text):
        """A file in the folder that holds the run."""
        path = self.files / "project" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def shell(self, line):
        """What a line prints there, in the folder that holds the run."""
        argv = ["ssh", private_ssh.ALIAS, shlex.join(["bash", "-lc", f"cd ~/project; {line}"])]
        done = subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def export(self, **variables):
        """For later logins."""
        with (self.files / ".profile").open("a") as profile:
            profile.writelines(f"export {k}={shlex.quote(str(v))}\n" for k, v in variables.items())


def make_folders(folder):
    """Returns the back door, and where hosts are to show that folder."""
    files, home, laptop = folder / "disk", folder / "home", folder / "laptop"
    for each in (files / "project", home, laptop):
        each.mkdir(parents=True)
    for name in ("record", "gate"):  # See `work`.
        (laptop / name).symlink_to(files / "project" / name)
    return files, home


@contextmanager
def connected(folder, monkeypatch, hosts, logins, *, settings=""):
    """`hosts` are all that run tasks or servers, and `logins` those with an sshd."""
    needs(private_ssh.SSHD, package="openssh-server")
    for host in hosts:
        host.run(f"for each in {folder}/laptop {TESTS}; do mount -t tmpfs none $each; done")
    with private_ssh.private_ssh(folder / "home", logins, settings=settings) as network:
        cluster = Cluster(network, folder / "home", folder / "disk", None)
        (cluster.files / ".profile").write_text(f"PATH={Path(sys.executable).parent}:$PATH\n")
        monkeypatch.chdir(folder / "laptop")
        monkeypatch.setenv("PATH", str(network.bin), prepend=os.pathsep)
        try:
            yield cluster
        finally:
            forget_connections()


def forget_connections():
    """As a new process would."""
    for each in link._links.values():
        each.close()
    link._refusals.clear()
