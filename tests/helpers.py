"""What the tests share, apart from fixtures."""

import base64
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

import hpcdispatch as hd
from hpcdispatch.cli import main

from pictures import run_in_terminal

TESTS = Path(__file__).parent
WORK = TESTS / "work.py"
SUBMIT = {"slurm": "sbatch", "pbs": "qsub"}


def unavailable(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def needs(program, package=None):
    if not shutil.which(program):
        unavailable(f"{program} is missing. Run: sudo apt-get install {package or program}")


def wait_for(condition, timeout=240):
    deadline = time.monotonic() + timeout
    while True:
        began = time.thread_time()
        if result := condition():
            return result
        assert time.monotonic() < deadline, "the condition never came true"
        # The suite is bound by the CPU, so a costly condition is looked at less often.
        time.sleep(min(max(30 * (time.thread_time() - began), 0.2), 0.6))


def wait_to_hear(capture, words):
    """On standard error, through pytest's `capsys` or `capfd`."""
    said = []
    wait_for(lambda: said.append(capture.readouterr().err) or words in "".join(said))


def cli_argv(line):
    return [
        sys.executable,
        "-m",
        "hpcdispatch",
        *shlex.split(line.replace("WORK", shlex.quote(str(WORK)))),
    ]


def cli(line, expect=0, input=""):
    done = subprocess.run(cli_argv(line), input=input, capture_output=True, text=True)
    assert done.returncode == expect, done.stderr
    assert "Traceback" not in done.stderr or expect == 1
    return done


def on_a_terminal(line, **variables):
    """What it prints in a window of 80 columns."""
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **variables}
    return run_in_terminal(cli_argv(line), env=env).replace("\r\n", "\n")


def here(line, expect=0):
    """As `cli`, but in this process, which is much quicker. For what starts no job."""
    argv = cli_argv(line)[3:]
    result = CliRunner().invoke(main, argv, catch_exceptions=False)
    assert result.exit_code == expect, result.stderr
    return result


def refusal(line):
    """What is said of bad input, which must leave no trace."""
    said = here(line, expect=2).stderr
    assert not Path("run").exists()
    return said


def start(*argv):
    return subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def start_cli(line):
    return start(*cli_argv(line))


def start_on(hosts, line, host=None):
    """As `start_cli`, on a host of the test bed: by default its first login node."""
    return start(*hosts.argv(host or hosts.login, *cli_argv(line)))


def hear(process, words):
    """Read its standard error up to a line with these words, and return that line."""
    said = []
    for line in process.stderr:
        if words in line:
            return line
        said.append(line)
    pytest.fail(f"It never said {words!r}, only:\n{''.join(said)}")


def copy_work():
    shutil.copy(WORK, "work.py")


def script(source, *arguments, name="script.py"):
    """Start a user's script, which can import `work`."""
    copy_work()
    Path(name).write_text(source)
    return start(sys.executable, "-B", name, *map(str, arguments))


def finished(process, expect=0):
    out, err = process.communicate()
    assert process.returncode == expect, err
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def status(run="run"):
    return hd.Run(run).status()


def results(run="run"):
    return [row["result"] for row in hd.Run(run).results()]


def job_ids(state=None, run="run"):
    with suppress(hd.DispatchError):
        return [
            job["id"] for job in status(run)["jobs"] if job["id"] and state in (None, job["state"])
        ]
    return []


def manager_pid(run="run"):
    return wait_for(lambda: status(run)["manager"])["pid"]


def squares(count):
    return [i * i for i in range(count)]


def processes(containing=""):
    """Those that this test started, however indirectly: they all carry its folder."""
    folder, found = f"{os.environ['TEST_FOLDER']}/", []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = process.cmdline()
            carried = [*words, *(f"{value}/" for value in process.environ().values())]
            if process.pid != os.getpid() and containing in " ".join(words):
                found += [process] if any(folder in each for each in carried) else []
    return found


def logs_of_jobs():
    return "".join(path.read_text() for path in Path("run/jobs").glob("*/log"))


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def warn_jobs():
    for runner in processes("--serialized-runner-kwargs"):
        runner.send_signal(signal.SIGUSR1)


def transcript(name):
    recorded = json.loads((TESTS / "transcripts" / f"{name}.json").read_text())
    if "stdout_base64" in recorded:
        recorded["stdout"] = base64.b64decode(recorded["stdout_base64"]).decode(errors="replace")
    return recorded


def shadow(name, body):
    """Put a shell script before a command on PATH. `real` in it runs the command itself."""
    real = shutil.which(name, path=os.environ["PATH"].partition(os.pathsep)[2])
    path = Path(os.environ["TEST_FOLDER"], "bin", name)
    calls = shlex.quote(f"{os.environ['TEST_FOLDER']}/{name}.calls")
    path.with_suffix(".new").write_text(
        f'#!/bin/bash\nreal() {{ {shlex.quote(real or "false")} "$@"; }}\n'
        f"in_job() {{ grep -qsz ^HPCDISPATCH_JOB= /proc/$$/environ /proc/$PPID/environ; }}\n"
        f'in_job || echo "$*" >> {calls}\n'
        f"call=$(cat {calls} 2>/dev/null | wc -l)\n"
        f"cd {shlex.quote(os.environ['TEST_FOLDER'])}\n{body}\n"
    )
    path.with_suffix(".new").chmod(0o755)
    path.with_suffix(".new").replace(path)


def calls(name):
    """The arguments of each call of a shadowed command from outside a job."""
    path = Path(f"{name}.calls")
    return path.read_text().splitlines() if path.exists() else []


def output_of(*argv):
    return subprocess.run(argv, capture_output=True, text=True).stdout


@dataclass
class Site:
    """A scheduler to test on, with the options that every job needs there."""

    kind: str
    options: dict = field(default_factory=dict)
    #: The commands as they were before any test shadowed them.
    path: str = field(default_factory=lambda: os.environ["PATH"])

    def scheduler(self, **options):
        kinds = {"local": hd.Local, "slurm": hd.SLURM, "pbs": hd.PBS}
        return kinds[self.kind](**{"cores": 1, "poll_interval": "2s", **self.options, **options})

    def flags(self, **options):
        options = {"cores": 1, "poll_interval": "2s", **self.options, **options}
        words = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        return shlex.join([f"--scheduler={self.kind}", *words])

    def command(self, name, *arguments):
        return output_of(shutil.which(name, path=self.path), *arguments)

    def queued(self, run="run"):
        """Those of the run's jobs that the scheduler itself still has."""
        names = {path.name for path in Path(run, "jobs").iterdir()}
        if self.kind == "slurm":
            rows = [
                row.split() for row in self.command("squeue", "--me", "-h", "-o%i %j").splitlines()
            ]
        elif self.kind == "pbs":
            rows = re.findall(r"Job Id: (\S+)\n +Job_Name = (\S+)", self.command("qstat", "-f"))
        else:
            leaders = (p for p in processes("local.sh") if _leads_session(p))
            rows = [(str(p.pid), "") for p in leaders]
        ids = job_ids(run=run)
        return [id_ for id_, name in rows if name in names or id_ in ids]

    def preempt(self):
        """On the private Slurm: have an urgent job take every node."""
        everything = ["--partition=urgent", "--nodes=4", "--exclusive", "--output=/dev/null"]
        self.command("sbatch", *everything, "--wrap=true")

    def cancel(self, *ids):
        if self.kind == "local":
            for pid in ids:
                os.killpg(int(pid), 15)
        else:
            self.command("scancel" if self.kind == "slurm" else "qdel", *ids)


def _leads_session(process):
    with suppress(OSError):
        return os.getsid(process.pid) == process.pid
    return False
