"""Closed by default."""

import http.client
import json
import re
import stat
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest

import hpcdispatch as hd
from hpcdispatch.engines.dask.credential import make_credential

import work
from helpers import cli, cli_argv, needs, processes, wait_for

CLIENTS = {
    "dask": """
import sys, distributed
address, path, trusted = sys.argv[1:]  # It trusts the head, so the head has to refuse.
timeout = 120 if path == trusted else 5
files = dict(tls_ca_file=trusted, tls_client_cert=path, tls_client_key=path)
security = distributed.Security(**files) if path else None
address = ("tls://" if path else "tcp://") + address
distributed.Client(address, security=security, timeout=timeout).close()
""",
    "ray": """
import os, sys
address, path, trusted = sys.argv[1:]
timeout = 120 if path == trusted else 3
os.environ.update(RAY_AUTH_MODE="token" if path else "disabled", RAY_AUTH_TOKEN_PATH=path)
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_py_gcs_connect_timeout_s=str(timeout))
import ray
ray._raylet.GcsClient(address=address).get_all_node_info(timeout=timeout)
""",
}


@pytest.fixture
def running():
    def start(backend):
        cli(f"submit run WORK:gated --grid i=1 --scheduler local --backend {backend} --detach")
        wait_for(lambda: work.noted("start"))
        return Path("run/leases/000001")

    yield start
    work.open_gate()


def test_only_a_client_with_the_runs_secret_credential_gets_in(running, backend):
    lease = running(backend)
    address = "{}:{}".format(
        *json.loads((lease / "holder.json").read_text())["contact"]["addresses"][0]
    )
    ours, theirs = lease / "credential", Path("another run's")
    theirs.write_bytes(make_credential() if backend == "dask" else b"0" * 64)
    check_it_is_kept_secret(ours)

    def gets_in(credential):
        argv = [sys.executable, "-c", CLIENTS[backend], address, credential, ours]
        return subprocess.run(argv, capture_output=True).returncode == 0

    assert [gets_in(path) for path in (ours, theirs, "")] == [True, False, False]


def check_it_is_kept_secret(credential):
    """It is private, and in no script, argument or log."""
    assert stat.S_IMODE(credential.stat().st_mode) == 0o600
    assert stat.S_IMODE(Path("run").stat().st_mode) == 0o700
    secret = max(credential.read_text().splitlines()[:2], key=len)
    others = [path for path in Path("run").rglob("*") if path.is_file() and path != credential]
    assert not any(secret.encode() in path.read_bytes() for path in others if path.name[0] != ".")
    assert not processes(secret)


def test_a_local_dask_run_listens_on_loopback_and_serves_no_page(running):
    running("dask")
    sockets = [each for process in processes() for each in process.net_connections()]
    listeners = [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]
    assert {address.ip for address in listeners} == {"127.0.0.1"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for address in listeners:
        for page in ("", "health", "metrics", "json/identity.json", "info/main/workers.html"):
            with pytest.raises((OSError, http.client.HTTPException)):
                direct.open(f"http://127.0.0.1:{address.port}/{page}", timeout=30)


def test_no_code_is_loaded_from_a_run_that_others_can_write_to():
    cli("submit run WORK:square --grid i=1 --scheduler local")
    Path("run").chmod(0o770)
    for line in (
        "results run",
        "resume run",
        "submit run WORK:square --grid i=2 --scheduler local",
    ):
        assert "chmod 700 run" in cli(line, expect=2).stderr
    assert hd.Run("run").status()["state"] == "done"


def test_nothing_contacts_an_outside_address(isolated, backend):
    needs("strace")
    trace = [
        "strace",
        "--seccomp-bpf",
        "-f",
        "-o",
        "trace",
        "-e",
        "trace=connect,sendto,sendmsg,sendmmsg",
    ]
    line = (
        f"submit run WORK:square --grid i=1 --grid seconds=3 --scheduler local --backend {backend}"
    )
    subprocess.run([*trace, *cli_argv(line)], check=True)
    pattern = r'inet_addr\("(.*?)"|inet_pton\(AF_INET6, "(.*?)"'
    contacted = {"".join(found) for found in re.findall(pattern, Path("trace").read_text())}
    assert "127.0.0.1" in contacted
    assert {
        a for a in contacted if not re.fullmatch(r"(::ffff:)?127\.[\d.]+|::1?|0.0.0.0", a)
    } == set()
