"""Names, logins and installations, as sites and users have them."""

import os
import pty
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import hpcdispatch as hd

import work
from helpers import cli, cli_argv, copy_work, finished, hear, here, script, start_cli, wait_for
from laptop import RUN

PASSWORDS = "PasswordAuthentication yes\nPubkeyAuthentication no"
#: Of "open sesame".
HASH = (
    "$6$hpcdispatch$corp6POip8ZjWWFw3SJhEdBJg1SQ3vyJvxaATZNk2BKhM"
    "gNELU3W1NkHr7jpaVvQF0cPu5/QZK6JNds0OQyxi."
)
SUBMIT = f"submit {RUN} WORK:square --grid i=1,2 --scheduler local"


@pytest.mark.quick
@pytest.mark.parametrize("name", ["./a:b", "sub/a:b", "there:b", ":b", "T=1:3", Path("a:b")])
def test_a_colon_alone_makes_no_host(name):
    Path("there:b").mkdir()
    hd.Dispatcher(name, hd.Local()).shutdown()
    assert Path(name, "hpcdispatch-format").exists()


def test_a_path_on_the_wrong_machine_is_named_as_such(cluster):
    Path("local.sh").write_text("#!/bin/sh")
    submit = f"submit {RUN} --scheduler local"
    assert "scp local.sh hpc:" in here(f"{submit} -- ./local.sh", expect=2).stderr
    assert "scp local.sh hpc:" in here(f"{submit} --batch-script local.sh", expect=2).stderr
    said = here(f"{submit} --params hpc:project/p.csv -- echo", expect=2).stderr
    assert "--params takes a file of this machine" in said
    assert "write hpc:" in here("doctor hpc", expect=2).stderr
    said = cli("submit hpc:project/new/run --scheduler local -- true").stderr
    assert f"Making the folder {cluster.home}/project/new" in said


def test_a_host_is_no_option_and_a_path_is_no_code(cluster):
    with pytest.raises(ValueError, match="begins with a dash"):
        hd.Run("-oProxyCommand=touch owned:run")
    said = here("status 2027-01-02T10:30", expect=2).stderr
    assert "Could not resolve hostname" in said and "begin with ./" in said

    folder = "a b; touch $(touch owned) `touch owned` '\"!"
    with hd.Dispatcher(f"hpc:{folder}/run", hd.Local()) as d:
        assert d.submit(os.getcwd).result() == f"{cluster.home}/{folder}"
    with pytest.raises(ValueError, match="has no program"):
        hd.Run(RUN, remote_python="-x; touch ~/owned; $(touch ~/owned)")
    assert [*cluster.home.parent.rglob("owned")] == []


def test_banners_and_login_files_do_no_harm_and_the_login_shells_variables_apply(cluster, folder):
    noise = "echo Welcome; printf 'no end \\377'; echo warning >&2; read -r answer || true\n"
    (cluster.files / ".bashrc").write_text(noise.partition("; read")[0])
    with (cluster.files / ".profile").open("a") as profile:
        profile.write(f"{noise}(sleep 1; echo late) &\nexport SITE=ours; cd /\n")
    done = cli(f"submit {RUN} --scheduler local --shell 'echo $SITE'")
    assert "Welcome" not in done.stdout + done.stderr
    assert cli(f"results {RUN} --columns stdout --format csv").stdout == 'stdout\n"ours\n"\n'


def test_a_jump_host_of_the_users_configuration_applies(cluster):
    config = cluster.network.client_config
    port = re.search(r":(\d+)", (config.parent / "sshd_config").read_text())[1]
    jump = f"Host behind\nHostName 127.0.0.1\nPort {port}\nProxyJump hpc\n"
    config.write_text(jump + config.read_text())
    with hd.Dispatcher("root@behind:project/run", hd.Local()) as d:
        assert d.submit(abs, -1).result() == 1
    assert cluster.network.server_log().count("Accepted publickey") == 2


def test_a_missing_or_other_installation_is_named_with_its_fix(cluster):
    def refusal(flags=""):
        said = cli(f"{SUBMIT} {flags}", expect=2).stderr
        assert not (cluster.files / "project/run").exists()
        return said

    def python(name, change):
        start = f"import sys, hpcdispatch.version as v; {change}; import hpcdispatch.cli as c"
        line = shlex.join([sys.executable, "-c", f"{start}; c.main(['serve'])"])
        cluster.write(name, f"#!/bin/sh\nexec {line}")
        return f"--remote-python project/{name}"

    (cluster.files / ".profile").write_text("")
    version, minor = hd.__version__, sys.version_info.minor
    said = refusal()
    assert "hpc has no hpcdispatch on PATH" in said
    assert f"python3.{minor} -m venv ~/hd && ~/hd/bin/pip install hpcdispatch=={version}" in said
    assert "no hpcdispatch in /usr/bin/python3" in refusal("--remote-python /usr/bin/python3")
    said = refusal(python("newer", "v.__version__ = '9.9'"))
    assert "hpc has 9.9" in said
    assert f"{sys.executable} -m pip install hpcdispatch=={version}" in said
    other = "import hpcdispatch.cli.verbs.serve, types; "
    other += "sys.version_info = types.SimpleNamespace(major=3, minor=99)"
    assert "in Python 3.99" in refusal(python("other", other))
    cluster.write("old", "#!/bin/sh\necho \"Error: There is no command 'serve'.\" >&2; exit 2")
    assert "too old" in refusal("--remote-python '~/project/old'")

    cli(f"{SUBMIT} --remote-python {sys.executable}")
    assert hd.Run(RUN, remote_python=sys.executable).status()["state"] == "done"
    Path("hpcdispatch.toml").write_text(f'[hpc]\nremote_python = "{sys.executable}"')
    assert "done" in cli(f"status {RUN}").stdout


@pytest.fixture
def password(cluster, folder):
    (folder / "shadow").write_text(f"root:{HASH}:20000:0:99999:7:::\n")
    cluster.hosts.run(f"mount --bind {folder}/shadow /etc/shadow")
    return "open sesame"


class Terminal:
    """A process with a controlling terminal, on which a test reads and types."""

    def __init__(self, argv):
        self._fd, theirs = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process = subprocess.Popen(["setsid", "--ctty", "--wait", *argv], **streams)
        os.close(theirs)
        self.shown, self._seen = "", 0

    def wait_for(self, words):
        while words not in self.shown[self._seen :]:
            try:
                self.shown += os.read(self._fd, 4096).decode(errors="replace")
            except OSError:
                pytest.fail(f"It never showed {words!r}, only:\n{self.shown}")
        self._seen = self.shown.index(words, self._seen) + len(words)

    def type(self, text):
        os.write(self._fd, text.encode())

    def wait(self):
        with suppress(OSError):
            while data := os.read(self._fd, 4096):
                self.shown += data.decode(errors="replace")
        os.close(self._fd)
        return self.process.wait()


@pytest.mark.parametrize("cluster", [PASSWORDS], indirect=True)
def test_a_password_is_asked_once_and_after_a_cut_once_more(cluster, password):
    copy_work()
    Path("script.py").write_text(
        "import hpcdispatch as hd, work\n"
        "for name in 'one', 'two':\n"
        "    with hd.Dispatcher(f'hpc:project/{name}', hd.Local()) as d:\n"
        "        future = d.submit(work.square if name == 'one' else work.gated, 3)\n"
        "    print('got', future.result(), hd.Run(f'hpc:project/{name}').status()['state'])\n"
    )
    terminal = Terminal([sys.executable, "script.py"])
    terminal.wait_for("password:")
    terminal.type(f"{password}\n")
    terminal.wait_for("got 9 done")
    wait_for(lambda: len(work.noted("start")) == 2)
    assert cluster.network.connections == 1
    with cluster.network.down():
        terminal.wait_for("Lost the connection to hpc")
        wait_for(lambda: cluster.network.connections > 1)
    terminal.wait_for("password:")
    terminal.type(f"{password}\n")
    work.open_gate()
    terminal.wait_for("got 9 done")
    assert terminal.wait() == 0
    assert terminal.shown.count("password:") == 2
    assert "Failed password" not in cluster.network.server_log()


@pytest.mark.parametrize("cluster", [PASSWORDS], indirect=True)
def test_a_stored_answer_that_has_expired_is_tried_once(cluster, password, monkeypatch):
    Path("code").write_text(password)
    Path("ask").write_text(f"#!/bin/sh\ncat {Path('code').absolute()}")
    Path("ask").chmod(0o755)
    monkeypatch.setenv("SSH_ASKPASS", str(Path("ask").absolute()))
    monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
    argv = ["setsid", "--wait", *cli_argv(SUBMIT.replace("square", "gated"))]
    client = subprocess.Popen(argv, stderr=subprocess.PIPE, text=True)
    wait_for(lambda: work.noted("start"))
    Path("code").write_text("expired")
    cluster.network.cut()
    said = finished(client, expect=1).stderr
    assert "is not tried again" in said and "Permission denied" in said
    assert cluster.network.server_log().count("Failed password") == 1
    work.open_gate()
    wait_for(lambda: len(work.noted("end")) == 2)


@pytest.mark.parametrize("cluster", [PASSWORDS], indirect=True)
@pytest.mark.parametrize("host", ["hpc", "behind"])
def test_with_no_terminal_no_password_is_sent(cluster, password, host):
    config = cluster.network.client_config
    config.write_text(f"Host behind\nHostName 127.0.0.1\nProxyJump hpc\n{config.read_text()}")
    argv = ["setsid", "--wait", *cli_argv(f"status {host}:project/run")]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 2
    assert "no terminal to ask on" in done.stderr and "ControlMaster" in done.stderr
    assert "Failed" not in cluster.network.server_log()


def test_ctrl_c_on_a_terminal_leaves_the_run_going_over_the_same_connection(cluster):
    terminal = Terminal(cli_argv(SUBMIT.replace("square", "gated")))
    wait_for(lambda: work.noted("start"))
    terminal.type("\x03")
    assert terminal.wait() == 130
    assert f"The run goes on, with 2 tasks to do. See it with `hpcdispatch status {RUN}`" in (
        terminal.shown
    )
    assert cluster.network.connections == 1
    work.open_gate()
    assert "2 tasks done" in cli(f"wait {RUN}").stderr


def test_ctrl_c_needs_no_connection(cluster):
    client = start_cli(SUBMIT.replace("square", "gated"))
    wait_for(lambda: work.noted("start"))
    with cluster.network.down():
        hear(client, "Lost the connection")
        client.send_signal(signal.SIGINT)
        assert "Traceback" not in finished(client, expect=130).stderr
    work.open_gate()
    wait_for(lambda: hd.Run(RUN).status()["state"] == "done")


def test_the_client_uses_nothing_that_only_linux_has(cluster):
    """A stand-in for macOS: Python's Linux-only names are gone, and so is /proc for our code."""
    Path("model.py").write_text("TABLE = {'k': 1}\ndef f(x): return TABLE['k'] * x")
    Path("sitecustomize.py").write_text("""
import fcntl, mmap, os, psutil, select, signal, subprocess, sys, threading, time, uuid
import multiprocessing.connection, urllib.request, zoneinfo, sysconfig
sysconfig.get_config_vars()
sys.platform = "darwin"
for module, names in {
    os: "sched_getaffinity sched_setaffinity waitid O_PATH pipe2 memfd_create splice "
    "pidfd_open eventfd fdatasync posix_fallocate posix_fadvise getxattr copy_file_range",
    fcntl: "F_SETSIG F_SETPIPE_SZ", mmap: "MADV_HUGEPAGE MAP_POPULATE", select: "epoll",
    signal: "SIGRTMIN SIGPWR sigtimedwait sigwaitinfo pidfd_send_signal",
    time: "pthread_getcpuclockid CLOCK_BOOTTIME",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
def refuse(event, arguments):
    if event in ("open", "os.listdir") and str(arguments[0]).startswith(("/proc", "/sys")):
        if "psutil" not in sys._getframe(1).f_code.co_filename:
            raise FileNotFoundError(arguments[0])
sys.addaudithook(refuse)
""")
    source = """
import sys, hpcdispatch as hd, model
assert sys.platform == "darwin"
model.TABLE["k"] = 7
with hd.Dispatcher("hpc:project/run", hd.Local(), upload_files=["model.py"]) as d:
    print(*d.map(model.f, [1, 2]), len(d.submit(bytes, 20_000_000).result()))
print(len(hd.Run("hpc:project/run").results()))
"""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path.cwd()))
        assert finished(script(source)).stdout == "7 14 20000000\n3\n"
        for verb in ("status", "results", "logs", "resume", "clean"):
            cli(f"{verb} {RUN}")
