import json
import os
import shutil
import signal
import socket
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings

import hpcdispatch as hd

import laptop
import pbs_standin
import private_hosts
import private_slurm
from helpers import TESTS, Site, processes, unavailable

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell that starts the tests in the background makes them, and all they start, ignore Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--site",
        nargs="?",
        const="{}",
        metavar="JSON",
        help="Test on the SLURM or PBS that is on PATH, giving its jobs these options.",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not item.path.is_relative_to(TESTS / "system"):
            item.add_marker("quick")
    # The main job waits out real walltimes, so the other tests should run meanwhile.
    items.sort(key=lambda item: item.path.name != "test_main_job.py")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test works in a folder of its own, and must leave no process behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}/bin", prepend=os.pathsep)
    monkeypatch.setenv("XDG_CONFIG_HOME", f"{tmp_path}/config")
    monkeypatch.setenv("DASK_CONFIG", f"{tmp_path}/config/dask")
    for variable in ("SLURM_JOB_ID", "PBS_JOBID"):
        monkeypatch.delenv(variable, raising=False)
    (tmp_path / "bin").mkdir()
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield tmp_path
    for name, module in list(sys.modules.items()):  # Files that `here` has loaded.
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        if name.startswith("work_") or file.startswith(str(tmp_path)):
            del sys.modules[name]
    if not (runs := [marker.parent for marker in tmp_path.glob("*/leases")]):
        return
    deadline = time.monotonic() + 60
    while (left := processes()) and time.monotonic() < deadline:
        time.sleep(0.2)
    described = [" ".join(process.as_dict(["cmdline"])["cmdline"] or [])[:200] for process in left]
    for run in runs if left else []:
        with suppress(hd.DispatchError):
            hd.Run(run).cancel()
    for process in processes():
        with suppress(psutil.Error):
            process.kill()
    assert not described, "processes were left behind"


def real_site(request, kind, command):
    """With --site, the real scheduler; or None where a private one is wanted."""
    if (options := request.config.getoption("--site")) is None:
        return None
    if not shutil.which(command):
        pytest.skip(f"this site has no {command}")
    return Site(kind, json.loads(options))


@pytest.fixture(scope="session")
def slurm_cluster():
    if missing := private_slurm.missing_programs():
        unavailable(f"Slurm is missing ({', '.join(missing)}). Run: {private_slurm.INSTALL}")
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("TEST_FOLDER", "XDG_CONFIG_HOME", "DASK_CONFIG"):
            patch.delenv(variable, raising=False)
        with private_slurm.private_slurm() as variables:
            patch.undo()
            yield variables


@pytest.fixture
def own_slurm(request, monkeypatch):
    """The private Slurm, for tests that count on its settings or act as its administrator."""
    if request.config.getoption("--site") is not None:
        pytest.skip("needs the private Slurm")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", os.environ["PATH"].partition(os.pathsep)[2])
        patch.chdir("/")
        variables = request.getfixturevalue("slurm_cluster")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    site = Site("slurm", path=os.environ["PATH"].partition(os.pathsep)[2])
    site.command("scancel", "--me")  # What a failed test has left must not fail this one.
    return site


@pytest.fixture
def slurm(request):
    return real_site(request, "slurm", "sbatch") or request.getfixturevalue("own_slurm")


@pytest.fixture
def standin(folder, monkeypatch):
    """The folder of a stand-in PBS, whose commands are on PATH."""
    shadows, _, path = os.environ["PATH"].partition(os.pathsep)
    commands = pbs_standin.install(folder / "pbs")
    monkeypatch.setenv("PATH", os.pathsep.join([shadows, str(commands), path]))
    return folder / "pbs"


@pytest.fixture
def pbs(request):
    if not (site := real_site(request, "pbs", "qsub")):
        request.getfixturevalue("standin")
        site = Site("pbs")
    site.path = os.environ["PATH"].partition(os.pathsep)[2]
    return site


@pytest.fixture
def local():
    return Site("local")


@pytest.fixture(params=["local", "slurm", "pbs"])
def site(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["slurm", "pbs"])
def batch(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def isolated(request):
    """For tests that must not run where anything outside could be reached."""
    has_routes = len(Path("/proc/net/route").read_text().splitlines()) > 1
    if has_routes or any(
        name != "lo" and psutil.net_if_stats()[name].isup for _, name in socket.if_nameindex()
    ):
        unavailable("needs a network namespace of its own, which scripts/test makes where it can")


@pytest.fixture
def can_make_hosts(isolated):
    if missing := private_hosts.missing_programs():
        unavailable(f"{', '.join(missing)} is missing. Run: {private_hosts.INSTALL}")
    if os.geteuid() or not Path("/dev/fuse").exists():
        unavailable("the test bed needs root and /dev/fuse")


@pytest.fixture
def hosts(request, can_make_hosts, folder):
    """The test bed. Only `run` lies in the shared folder, so the tasks' record meets no fault.

    A test may name the seconds of its caches, as an indirect parameter.
    """
    Path("shared").mkdir()
    Path("run").symlink_to("shared/run")
    with private_hosts.private_hosts("shared", cache=getattr(request, "param", 60)) as hosts:
        hosts.cwd = folder
        yield hosts


@pytest.fixture
def cluster(request, can_make_hosts, folder, monkeypatch):
    """A login node that is reached by ssh, with no batch system. See `laptop`.

    A test may give lines for its sshd, as an indirect parameter.
    """
    files, home = laptop.make_folders(folder)
    with ExitStack() as stack:
        login = private_hosts.Host("login", None, stack)
        login.run(f"mount --bind {files} {home}")
        settings = getattr(request, "param", "")
        with laptop.connected(folder, monkeypatch, [login], [login], settings=settings) as cluster:
            cluster.hosts = login
            yield cluster


@pytest.fixture
def slurm_cluster_by_ssh(can_make_hosts, folder, monkeypatch):
    """The same with the whole test bed: two login nodes, Slurm, and caches of 5 s."""
    files, home = laptop.make_folders(folder)
    with (
        private_hosts.private_hosts(files, at=home, nodes=2, cache=5) as hosts,
        laptop.connected(folder, monkeypatch, hosts.all, hosts.all[1:3]) as cluster,
    ):
        cluster.hosts = hosts
        cluster.export(**hosts.variables)
        yield cluster


@pytest.fixture(params=["here", "over ssh"])
def run(request):
    """A run's name."""
    if request.param == "here":
        return "run"
    request.getfixturevalue("cluster")
    return laptop.RUN


@pytest.fixture
def ray(request):
    if request.config.getoption("--site") is None:
        request.getfixturevalue("isolated")  # Ray listens on every interface.
    return "ray"


@pytest.fixture(params=["dask", "ray"])
def backend(request):
    return request.getfixturevalue("ray") if request.param == "ray" else "dask"
