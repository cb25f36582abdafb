"""How a run stands, from its directory."""

from __future__ import annotations

import math
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from hpcdispatch.client.selection import check_name
from hpcdispatch.errors import UsageError
from hpcdispatch.files import read_tail, write_whole
from hpcdispatch.journal.directory import BY_HAND, RunDirectory
from hpcdispatch.journal.lease import Lease
from hpcdispatch.journal.log import JournalReader
from hpcdispatch.journal.records import Hello, Job, JobState, NodeRecord
from hpcdispatch.journal.replay import Replay
from hpcdispatch.journal.summary import COUNTED, Summary, read_summary, stored_summary
from hpcdispatch.processes import ProcessId
from hpcdispatch.schedulers import queue_of, scheduler_of
from hpcdispatch.schedulers.queue import QueueError

_UNATTENDED = "Tasks wait, with no manager and no job."
_MAYBE_BY_HAND = (
    "If you have submitted a script by hand, its job shows here once it starts: wait for that, "
    "since `resume` knows nothing of your edits until then."
)


def read_status(directory: RunDirectory, name: str | None) -> dict[str, Any]:
    manager = live_manager(directory)
    summary = read_summary(directory, is_managed=is_managed(directory))
    check_name(name, set(summary.counts))
    names = [each for each in summary.counts if name in (None, each)]
    counts: Counter[str] = Counter()
    for each in names:
        counts.update(summary.counts[each])
    jobs = summary.jobs if manager else _without_manager(directory, summary.jobs)
    has_jobs = any(job.state is not JobState.ENDED for job in jobs)
    if not (manager or has_jobs):
        counts.update(waiting=counts["running"], running=-counts["running"])
    goes_on = manager or has_jobs or any(p.is_local and not p.is_gone() for p in summary.watchers)
    state, reason = _judge(summary, names, counts, bool(goes_on))
    if reason == _UNATTENDED and not jobs:
        reason = f"{reason} {_MAYBE_BY_HAND}{_unknown_jobs_words(directory)}"
    is_busy = state == "running" and any(job.state is JobState.RUNNING for job in jobs)
    rate = summary.rate if is_busy else None
    return {
        "state": state,
        "reason": reason,
        "tasks": {"total": sum(counts.values()), **{word: counts[word] for word in COUNTED}},
        "rate": rate,
        "time_left": rate and (counts["waiting"] + counts["running"]) / rate,
        "failures": [msgspec.structs.asdict(f) for f in summary.failures if f.name in names],
        "jobs": [
            {"id": job.id, "state": job.state.value, "reason": job.reason, "seconds": _age(job)}
            for job in sorted(jobs, key=lambda job: job.queued_at or job.started_at or math.inf)
            if job.id or job.state is not JobState.ENDED
        ],
        "manager": manager and {"host": manager.host, "pid": manager.pid},
        "damage": summary.damage,
    }


def _unknown_jobs_words(directory: RunDirectory) -> str:
    """A job submitted by hand that dies before its runner starts leaves nothing but a log."""
    logs = [*directory.jobs.glob(f"{BY_HAND}*/log"), *directory.scheduler_logs.glob("*")]
    tails = {log: tail for log in logs if (tail := read_tail(log, lines=5))}
    if not tails:
        return ""
    latest = max(tails, key=lambda log: log.stat().st_mtime)
    return f"\nSuch a job has written {latest}, which ends:\n{tails[latest]}"


def _age(job: Job) -> float | None:
    """For how long it has waited, has run, or ran."""
    if job.state is JobState.ENDED:
        return job.started_at and job.ended_at and max(0.0, job.ended_at - job.started_at)
    since = job.queued_at if job.state is not JobState.RUNNING else job.started_at
    return since and max(0.0, time.time() - since)


def _judge(
    summary: Summary, names: list[str], counts: Counter[str], goes_on: bool
) -> tuple[str, str | None]:
    if counts["waiting"] + counts["running"] or summary.serves_cluster:
        if summary.stopped:
            return "stopped", summary.stopped
        return ("running", None) if goes_on else ("stopped", _UNATTENDED)
    feeders = {name: summary.unread_inputs[name] for name in names if name in summary.unread_inputs}
    if any(name in summary.cancelled for name in names):
        return "cancelled", None
    if any(p and not p.is_gone() and (p.is_local or goes_on) for p in feeders.values()):
        return "running", None
    if feeders:
        return "stopped", f"The input of {', '.join(feeders)} was cut off. Run its script again."
    if summary.damage and not counts.total():
        return "stopped", "No task can be read."
    return "failed" if counts["failed"] else "done", None


def live_manager(directory: RunDirectory) -> ProcessId | None:
    lease = Lease(directory, directory.leases.last())
    holder = lease.holder()
    if not holder or holder.released or holder.process.is_gone():
        return None
    # One look cannot see a counter move, so for display alone the file's age has to do.
    is_stale = time.time() - lease.written_at() > holder.takeover_after
    return None if is_stale and not holder.process.is_local else holder.process


def is_managed(directory: RunDirectory) -> bool:
    """Whether a live manager has got as far as accepting what the nodes' journals held."""
    summary = stored_summary(directory)
    return bool(summary and summary.lease == directory.leases.last() and live_manager(directory))


def _without_manager(directory: RunDirectory, jobs: list[Job]) -> list[Job]:
    """Nobody has kept the jobs' records up to date, so look for signs that they have ended."""
    ended = {
        job.name for job in jobs if job.state is not JobState.ENDED and _has_ended(directory, job)
    }
    doubtful = [job for job in jobs if job.state is not JobState.ENDED and job.name not in ended]
    if doubtful:
        ended |= _gone_from_queue(directory, doubtful)
    return [
        replace(job, state=JobState.ENDED, reason="ended unwatched") if job.name in ended else job
        for job in jobs
    ]


def _has_ended(directory: RunDirectory, job: Job) -> bool:
    folder = directory.job(job.name)
    files = folder.look()
    readers = (JournalReader[NodeRecord](folder.journal(rank), NodeRecord) for rank in files.nodes)
    greetings = [next(iter(reader.read(limit=4096)), None) for reader in readers]
    are_gone = [isinstance(hello, Hello) and hello.process.is_gone() for hello in greetings]
    return files.exit_status is not None or (bool(are_gone) and all(are_gone))


def _gone_from_queue(directory: RunDirectory, jobs: list[Job]) -> set[str]:
    """Asks the queue at most once in each poll interval, however often status is read."""
    with suppress(OSError, msgspec.DecodeError):
        due, gone = msgspec.json.decode(
            directory.queue_seen.read_bytes(), type=tuple[float, set[str]]
        )
        if time.time() < due:
            return gone
    gone, interval = set(), 0.0
    with suppress(UsageError, QueueError, OSError):
        directory.check_private()  # The pool says which command to run.
        replay = Replay(directory)
        replay.read_clients()
        for pool in replay.state.pools.values():
            if names := {job.id: job.name for job in jobs if job.id and job.pool == pool.id}:
                interval = scheduler_of(pool).poll_interval
                reports = queue_of(pool, directory).poll(names)
                gone |= {
                    names[id_] for id_, report in reports.items() if report.state is JobState.ENDED
                }
    with suppress(OSError):
        write_whole(
            directory.queue_seen, msgspec.json.encode((time.time() + interval, gone)), durable=False
        )
    return gone
