"""How a run stands, from its directory."""

import json
import math
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from hpcdispatch.client.views.estimates import core_hours, time_left
from hpcdispatch.client.views.size import size_of_run
from hpcdispatch.errors import UsageError
from hpcdispatch.file_io import has_appeared, read_tail, write_whole
from hpcdispatch.journal.directory import BY_HAND, RunDirectory
from hpcdispatch.journal.live import OUTPUT, PROGRESS, LiveReader
from hpcdispatch.journal.records import HostState, Job, JobState
from hpcdispatch.journal.replay import Replay
from hpcdispatch.journal.stop_note import read_stop_note
from hpcdispatch.journal.summary import (
    COUNTED,
    RunningTask,
    Summary,
    is_managed,
    live_manager,
    read_summary,
)
from hpcdispatch.journal.task_table import check_name
from hpcdispatch.manager.core.jobs.lifecycle import TrackedJob
from hpcdispatch.schedulers import queue_of, scheduler_of
from hpcdispatch.schedulers.queue import Queue, QueueError

_SHOWN = 20
_UNATTENDED = "Tasks wait, with no manager and no job."
_BEING_REFUSED = "A job was not queued, and will be tried again. {}"
_NO_SUCCESSOR = (
    "Tasks wait, since the last manager ended before it could queue a job. {}\nIf compute nodes "
    "may not submit, or the queue takes only one job of yours, keep the manager on a login node: "
    "`hpcdispatch resume --manager here`."
)
_MAYBE_BY_HAND = (
    "If you have submitted a script by hand, its job shows here once it starts: wait for that, "
    "since `resume` knows nothing of your edits until then."
)


class Chosen(NamedTuple):
    """Some of a run's tasks, as its summary has them all."""

    counts: dict[str, dict[str, int]]
    running: list[RunningTask]


def read_status(
    directory: RunDirectory, name: str | None, chosen: Chosen | None = None
) -> dict[str, Any]:
    manager = live_manager(directory)
    summary = read_summary(directory, is_managed(directory))
    check_name(name, set(summary.counts))
    names = [each for each in summary.counts if name in (None, each)]
    shown = chosen or Chosen(summary.counts, summary.running)
    is_followed = manager and not manager.is_stopped()
    jobs = summary.jobs if is_followed else _without_manager(directory, summary.jobs)
    has_jobs = any(job.state is not JobState.ENDED for job in jobs)
    if not (manager or has_jobs):
        shown.running.clear()
        for count in shown.counts.values():
            count.update(waiting=count["waiting"] + count["running"], running=0)
    counts = _sum_of(summary.counts, names)
    goes_on = manager or has_jobs or any(p.is_local and not p.is_gone() for p in summary.watchers)
    state, reason = _state_of(summary, names, counts, bool(goes_on))
    if reason == _UNATTENDED and (note := read_stop_note(directory)):
        reason = note
    elif summary.refusals and (reason == _UNATTENDED or state == "running"):
        reason = (_NO_SUCCESSOR if reason else _BEING_REFUSED).format(summary.refusals[0])
    elif reason == _UNATTENDED and not jobs:
        reason = f"{reason} {_MAYBE_BY_HAND}{_unknown_jobs_words(directory)}"
    running = (job for job in jobs if job.state is JobState.RUNNING and not job.is_suspended)
    is_busy = state == "running" and any(running)
    rate = summary.rate if is_busy else None
    shown_counts = _sum_of(shown.counts, names)
    failing = {each for each in names if each in shown.counts and shown.counts[each]["failed"]}
    now, live = time.time(), LiveReader(directory)
    longest = [each for each in shown.running if each.name in names]
    return {
        "state": state,
        "reason": reason,
        "tasks": _with_total(shown_counts),
        "rate": rate,
        "time_left": time_left(summary, names, now) if rate and not chosen else None,
        "failures": [msgspec.structs.asdict(f) for f in summary.failures if f.name in failing],
        "jobs": [
            {"id": job.id, "state": job.state.value, "reason": _reason(job), "seconds": _age(job)}
            for job in sorted(jobs, key=lambda job: job.queued_at or job.started_at or math.inf)
            if job.id or job.state is not JobState.ENDED
        ],
        "manager": manager and {"host": manager.host, "pid": manager.pid},
        "damage": summary.damage,
        "bad_hosts": [
            {"host": host.name, "state": host.state.value, "reason": host.reason}
            for host in summary.bad_hosts
            if host.state is HostState.EXCLUDED or state == "running"
        ],
        "stopped_names": {
            each: message
            for each, message in summary.stopped_names.items()
            if each in names and summary.counts[each]["waiting"]
        },
        "started": _start_of(summary),
        "last_activity": _last_activity(directory, {task.job for task in longest[:_SHOWN]}),
        "names": {
            each: _with_total(count)
            for each, count in shown.counts.items()
            if name in (None, each) and any(count.values())
        },
        "running": [
            _running(task, jobs, live, now) for task in longest[: None if chosen else _SHOWN]
        ],
        "core_hours": core_hours(summary, jobs, now),
        "size": size_of_run(directory),
        "advice": [
            asdict(each) for each in summary.advice if each.name is None or each.name in names
        ],
    }


def _sum_of(counts: Mapping[str, Mapping[str, int]], names: list[str]) -> Counter[str]:
    total: Counter[str] = Counter()
    for name in names:
        total.update(counts.get(name, {}))
    return total


def _with_total(counts: Mapping[str, int]) -> dict[str, int]:
    return {"total": sum(counts.values()), **{word: counts.get(word, 0) for word in COUNTED}}


def _start_of(summary: Summary) -> dict[str, Any]:
    if summary.origin:
        return {"line": summary.origin.line, "at": summary.origin.at}
    return {
        "line": None,
        "at": min(filter(None, (j.queued_at for j in summary.jobs)), default=None),
    }


def _last_activity(directory: RunDirectory, jobs: set[str]) -> float | None:
    """When a client or a manager last wrote, or a task of these jobs reported or printed."""
    paths = [each[each.last()] / "journal" for each in (directory.clients, directory.leases)]
    paths += (directory.job(job).live("0", kind) for job in jobs for kind in (PROGRESS, OUTPUT))
    times = []
    for path in paths:
        with suppress(OSError):
            times += [path.stat().st_mtime] if has_appeared(path) else []
    return max(times, default=None)


def _running(task: RunningTask, jobs: list[Job], live: LiveReader, now: float) -> dict[str, Any]:
    progress = None
    with suppress(PermissionError):  # As in another user's run.
        progress = live.progress(task.job, bytes.fromhex(task.task))
    return {
        "task": task.task,
        "name": task.name,
        "params": task.params,
        "job": next((job.id for job in jobs if job.name == task.job), None),
        "seconds": max(0.0, now - task.since) if task.since else None,
        # JSON has no NaN, and a loss that has become one is worth seeing.
        "progress": json.loads(json.dumps(progress), parse_constant=str),
    }


def _reason(job: Job) -> str:
    if job.is_suspended and job.state is JobState.RUNNING:
        return "suspended"
    return job.trouble if job.trouble and job.state is JobState.RUNNING else job.reason


def _unknown_jobs_words(directory: RunDirectory) -> str:
    """The log of a job submitted by hand that died before its runner started, if there is one."""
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


def _state_of(
    summary: Summary, names: list[str], counts: Counter[str], goes_on: bool
) -> tuple[str, str | None]:
    if counts["waiting"] + counts["running"] or summary.serves_cluster:
        if summary.stopped:
            return "paused" if summary.is_paused else "stopped", summary.stopped
        return ("running", None) if goes_on else ("stopped", _UNATTENDED)
    readers = {name: summary.unread_inputs[name] for name in names if name in summary.unread_inputs}
    if any(name in summary.cancelled for name in names):
        return "cancelled", None
    if any(p and not p.is_gone() and (p.is_local or goes_on) for p in readers.values()):
        return "running", None
    if readers:
        return "stopped", f"The input of {', '.join(readers)} was cut off. Run its script again."
    if summary.damage and not counts.total():
        return "stopped", "No task can be read."
    return "failed" if counts["failed"] else "done", None


def _without_manager(directory: RunDirectory, records: list[Job]) -> list[Job]:
    """The jobs' records, brought up to date by the rule that a manager would use."""
    jobs = [TrackedJob(r, {}, 0, lambda _: None) for r in records if r.state is not JobState.ENDED]
    for job in jobs:
        job.observe_folder(directory.job(job.name).listing(), 0)
    ended = {job.name for job in jobs if not job.is_live}
    if live := [job for job in jobs if job.is_live]:
        gone, suspended = _seen_in_queue(directory, live)
        ended |= gone
        records = [replace(job, is_suspended=job.name in suspended) for job in records]
    as_ended = {"state": JobState.ENDED, "reason": "ended while no manager was running"}
    return [replace(job, **as_ended) if job.name in ended else job for job in records]


def _seen_in_queue(directory: RunDirectory, jobs: list[TrackedJob]) -> tuple[set[str], set[str]]:
    """The jobs that have ended, and those that are suspended. It asks once per poll interval."""
    with suppress(OSError, msgspec.DecodeError):
        seen = directory.queue_seen.read_bytes()
        due, gone, suspended = msgspec.json.decode(seen, type=tuple[float, set[str], set[str]])
        if time.time() < due:
            return gone, suspended
    interval = 0.0
    with suppress(UsageError, QueueError, OSError):
        directory.check_private()  # The pool says which command to run.
        replay = Replay(directory)
        replay.read_clients()
        for pool in replay.state.pools.values():
            if own := [job for job in jobs if job.pool == pool.id]:
                interval = scheduler_of(pool).poll_interval
                _ask_about(own, queue_of(pool, directory))
    gone = {job.name for job in jobs if not job.is_live}
    suspended = {job.name for job in jobs if job.is_suspended}
    with suppress(OSError):
        seen = msgspec.json.encode((time.time() + interval, gone, suspended))
        write_whole(directory.queue_seen, seen, durable=False)
    return gone, suspended


def _ask_about(jobs: list[TrackedJob], queue: Queue) -> None:
    for job in jobs:
        if job.record.id is None:  # Its manager ended while submitting it.
            if found := queue.find(job.name):
                job.confirm(found, now=0)
            else:
                job.never_queued(now=0)
    if ids := {id_: job for job in jobs if (id_ := job.record.id)}:
        for id_, report in queue.poll(ids).items():
            ids[id_].observe_report(report, polled_at=math.inf, now=0)
