"""Plain machines that share the run directory, reached through the system's `ssh`."""

from __future__ import annotations

import re
import shutil
from collections import Counter
from collections.abc import Collection, Mapping
from itertools import cycle, islice
from typing import Any

from msgspec.structs import replace

from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import JobState, Pool
from hpcdispatch.options import Option, at_least, changed, line, list_of, stored
from hpcdispatch.schedulers.base import Scheduler
from hpcdispatch.schedulers.batch import BatchScheduler
from hpcdispatch.schedulers.commands import Commands
from hpcdispatch.schedulers.queue import (
    KILL_WAIT,
    PROCESS_GONE,
    QueueError,
    RefusedError,
    Report,
    Submitted,
    is_overdue,
)
from hpcdispatch.schedulers.script import shell


def _host(value: object) -> str:
    if not re.fullmatch(r"[\w\[][\w@.:%/\[\]-]*", host := line(value)):
        raise ValueError("must be hosts as ssh takes them, like node7 or me@node7, one by one")
    return host


def _jobs_on_host(value: object) -> int:
    """`max_jobs` for one host; see `parts`."""
    return 1 if value is None else at_least(1)(value)


class SSH(Scheduler):
    """Jobs on the given hosts: by default one on each, with no walltime."""

    hosts = Option(list_of(_host), (), "A machine to reach by ssh (SSH).", "host")
    walltime = Scheduler.walltime.with_default(None)
    max_jobs = Option(_jobs_on_host, None, Scheduler.max_jobs.help)
    interface = BatchScheduler.interface.with_default(None)

    kind, order = "ssh", 11
    base_template = "ssh.sh.j2"
    shares_programs = False

    def check_available(self) -> None:
        if not shutil.which("ssh"):
            raise UsageError("ssh is not on PATH. Install the OpenSSH client.")

    def extra_runner_kwargs(self) -> dict[str, Any]:
        return {"interface": self.interface}

    def parts(self) -> list[SSH]:
        """A scheduler for each host, so that one that is down holds up no other."""
        if not self.hosts:
            raise UsageError("SSH needs its machines. Give hosts=[...], or --host for each.")
        jobs = Counter(islice(cycle(self.hosts), stored(self).get("max_jobs", len(self.hosts))))
        return [changed(self, hosts=host, max_jobs=count) for host, count in jobs.items()]

    def open_queue(self, directory: RunDirectory, environ: Mapping[str, str]) -> SshQueue:
        return SshQueue(self.hosts[0], directory, self.walltime, environ)


def join_hosts(pools: list[Pool]) -> list[Pool]:
    """Undo `parts`, so that options can apply to all hosts together. Their scripts are lost."""
    joined: dict[str, Pool] = {}
    for pool in pools:
        shared = {k: v for k, v in pool.options.items() if k not in ("hosts", "max_jobs")}
        like = repr(shared) if pool.scheduler == SSH.kind else pool.id
        if earlier := joined.get(like):
            sums = {k: earlier.options[k] + pool.options[k] for k in ("hosts", "max_jobs")}
            pool = replace(pool, options=shared | sums, script="")
        joined[like] = pool
    return [_without_implied_max_jobs(pool) for pool in joined.values()]


def _without_implied_max_jobs(pool: Pool) -> Pool:
    if pool.scheduler != SSH.kind or pool.options["max_jobs"] != len(pool.options["hosts"]):
        return pool
    return replace(pool, options={k: v for k, v in pool.options.items() if k != "max_jobs"})


#: What ssh says when it has certainly run nothing.
_NO_SESSION = re.compile(
    r"Could not resolve|connect to host|Permission denied|Host key verification|Bad configuration"
)
_END = "hpcdispatch: that is all"


class SshQueue:
    """A job's id is the process id of its script, which leads a session of its own there.

    So it outlives the connection that started it, and a failed connection tells nothing of it.
    """

    def __init__(
        self, host: str, directory: RunDirectory, walltime: float | None, environ: Mapping[str, str]
    ) -> None:
        self._host, self._directory, self._walltime = host, directory, walltime
        self._commands = Commands([], environ)

    def submit(
        self, name: str, script: str, after: str | None, avoid: Collection[str]
    ) -> Submitted:
        folder = self._directory.job(name).path
        reply = self._run(
            f"[ -d {shell(self._directory.jobs)} ] || {{ echo no folder; finish; }}",
            f"mkdir -p {shell(folder)} && cd {shell(folder)} || exit",
            f"printf %s {shell(script)} >ssh.sh || exit",
            f"setsid bash {shell(folder / 'ssh.sh')} {shell(name)} </dev/null >/dev/null 2>&1 &",
            "echo started $!",
            may_refuse=True,
        )
        if not (started := re.search(r"^started (\d+)$", reply, re.MULTILINE)):
            raise RefusedError(
                f"{self._host} does not see {self._directory.path}. Keep the run on a file system "
                "that all hosts share under the same path."
            )
        return Submitted(started[1])

    def try_submit(self, script: str) -> None:
        self._run(may_refuse=True)

    def find(self, name: str) -> str | None:
        return next((pid for pid, (job, _) in self._jobs().items() if job == name), None)

    def poll(self, ids: Collection[str]) -> dict[str, Report]:
        jobs = self._jobs()
        self._end([id_ for id_ in ids if id_ in jobs and is_overdue(jobs[id_][1], self._walltime)])
        running = Report(JobState.RUNNING, f"on {self._host}")
        return {id_: running if id_ in jobs else PROCESS_GONE for id_ in ids}

    def cancel(self, ids: Collection[str]) -> None:
        self._end([id_ for id_ in self._jobs() if id_ in ids])

    def _end(self, ids: list[str]) -> None:
        if ids:
            groups = " ".join(f"-{id_}" for id_ in ids)
            check = f"kill -0 -- {groups} || finish"
            wait = f"for _ in $(seq {5 * KILL_WAIT}); do {check}; sleep 0.2; done"
            self._run(f"kill -TERM -- {groups}", wait, f"kill -KILL -- {groups}")

    def _jobs(self) -> dict[str, tuple[str, int]]:
        """The name and age of each job of ours that runs there, by its id."""
        listing = self._run('ps -ww -u "$UID" -o pid=,sid=,etimes=,args= || exit')
        row = r"^ *(\d+) +\1 +(\d+) bash .*/jobs/(\S+)/ssh\.sh \3$"
        return {
            pid: (name, int(age))
            for pid, age, name in re.findall(row, listing, re.MULTILINE)
            if self._directory.job(name).path.exists()
        }

    def _run(self, *lines: str, may_refuse: bool = False) -> str:
        """Run the lines on the host, as input to bash so that the login shell never reads them."""
        script = "\n".join([f"finish() {{ echo {_END}; exit; }}; echo", *lines, "finish\n"])
        options = ("-T", "-oBatchMode=yes", "-oConnectTimeout=20")
        reply = self._commands.run("ssh", *options, self._host, "bash", "-s", stdin=script)
        if _END not in reply.stdout:
            is_refused = may_refuse and _NO_SESSION.search(reply.stderr)
            raise (RefusedError if is_refused else QueueError)(str(reply))
        return reply.stdout
