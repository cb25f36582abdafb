"""A run in a few figures. The manager keeps a copy on disk, which may be deleted at any time."""

import functools
from collections import Counter, defaultdict
from contextlib import suppress

import msgspec

from hpcdispatch.file_io import read_whole, write_whole
from hpcdispatch.journal.advice import Advice, advice_for
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.lease import Lease
from hpcdispatch.journal.plain_params import params_as_text
from hpcdispatch.journal.records import Host, Job, Origin
from hpcdispatch.journal.replay import Replay
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.stats import FailureGroup, Usage
from hpcdispatch.journal.task import Status, Task
from hpcdispatch.processes import ProcessId
from hpcdispatch.resources import Demand

COUNTED = ("done", "failed", "running", "waiting", "cancelled")
#: By which tasks can be chosen.
STATUS_WORDS = (*COUNTED, "replaced")


#: The longest-running tasks that are kept, of each name and in all.
_LONGEST_OF_A_NAME, _LONGEST = 20, 200


class RunningTask(msgspec.Struct):
    task: str
    name: str
    #: Each as text, as far as that can be had without loading code.
    params: dict[str, str]
    job: str
    #: Zero if a manager of format 1 saw it start.
    since: float


class Timing(msgspec.Struct):
    """What the tasks of one name have taken, and since when its running ones have run."""

    usage: Usage
    #: Of its unfinished tasks.
    demands: set[Demand] = set()
    expected_time: float = 0
    first_start: float = 0
    last_start: float = 0
    sum_of_starts: float = 0
    #: The cores of the running ones, and the sum of each core's start.
    cores: int = 0
    sum_of_core_starts: float = 0

    def add_running(self, since: float, cores: int) -> None:
        self.first_start, self.last_start = self.first_start or since, since
        self.sum_of_starts += since
        self.cores += cores
        self.sum_of_core_starts += cores * since


class Summary(msgspec.Struct):
    """All that `status` needs. The names of its fields are those in summary.json."""

    #: For each name, the number of tasks under each word of `COUNTED`.
    counts: dict[str, dict[str, int]]
    jobs: list[Job]
    #: Why the run stopped, if it did.
    stopped: str | None
    #: Names whose cancel still stands, as nothing was submitted since.
    cancelled: list[str]
    #: Names whose map has not read all its input, each with its client if that may yet do so.
    unread_inputs: dict[str, ProcessId | None]
    #: The clients that wait, and so would start a manager.
    watchers: list[ProcessId]
    damage: list[str]
    failures: list[FailureGroup]
    #: The recent tasks a second.
    rate: float | None
    #: How much of each client's journal, and of which lease's, this sums up.
    client_lengths: dict[int, int]
    serves_cluster: bool
    #: The hosts that get no tasks, and why each stopped name was stopped.
    bad_hosts: list[Host]
    stopped_names: dict[str, str]
    #: The scheduler's words, for each pool whose last job was not queued.
    refusals: list[str]
    run_dir: str
    is_paused: bool
    #: Of the first client that submitted.
    origin: Origin | None
    timings: dict[str, Timing]
    #: The longest-running first.
    running: list[RunningTask]
    advice: list[Advice]
    lease: int = 0
    lease_length: int = 0


def summarize(replay: Replay) -> Summary:
    state = replay.state
    names = {id_: submission.name for id_, submission in state.submissions.items()}
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for submission, name in names.items():
        counts[name].update({each.value: state.table.counts[submission, each] for each in Status})
    timings, longest = _timings(state), list[RunningTask]()
    cores_of = functools.cache(state.cores_of)
    for key in sorted(state.table.running, key=state.table.running_since.__getitem__):
        task, job = state.table[key], state.table.running[key]
        count = counts[name := names[task.submission]]
        count["running"], count["waiting"] = count["running"] + 1, count["waiting"] - 1
        if since := state.table.running_since[key]:
            timings[name].add_running(since, cores_of(task.submission, job))
        if count["running"] <= _LONGEST_OF_A_NAME and len(longest) < _LONGEST:
            longest.append(running_task(state, task))
    origins = (client.origin for _, client in sorted(state.clients.items()))
    cancelled = state.recently_cancelled()
    return Summary(
        counts={name: {word: count[word] for word in COUNTED} for name, count in counts.items()},
        jobs=list(state.jobs.values()),
        stopped=state.stopped.message if state.stopped else None,
        cancelled=sorted({names[id_] for id_ in cancelled if id_ in names}),
        unread_inputs={
            name: None if state.clients[number].closed else state.clients[number].process
            for name, number in state.unread_inputs().items()
        },
        watchers=[c.process for c in state.clients.values() if c.process and not c.disconnected],
        damage=replay.damage(),
        failures=state.table.failures.largest(),
        rate=state.throughput.rate,
        client_lengths=replay.client_lengths(),
        serves_cluster=state.serves_cluster,
        bad_hosts=list(state.bad_hosts.values()),
        stopped_names=state.stopped_names,
        refusals=[each.message for each in state.refusals.values()],
        run_dir=str(replay.directory.path),
        is_paused=state.is_paused,
        origin=next(filter(None, origins), None),
        timings=timings,
        running=longest,
        advice=[] if state.table.totals[Status.OPEN] else advice_for(state),
    )


def running_task(state: RunState, task: Task) -> RunningTask:
    submission, key = state.submissions[task.submission], task.key
    params = params_as_text(submission.parameters, task.arguments)
    job, since = state.table.running[key], state.table.running_since[key]
    return RunningTask(key.hex(), submission.name, params, job, since)


def _timings(state: RunState) -> dict[str, Timing]:
    timings = {name: Timing(usage) for name, usage in state.usage_by_name().items()}
    for id_, each in state.submissions.items():
        if state.table.counts[id_, Status.OPEN]:
            timing = timings[each.name]
            timing.demands.add(Demand.of(each.options))
            timing.expected_time = max(timing.expected_time, each.options.get("expected_time", 0))
    return timings


def write_summary(replay: Replay, lease: Lease, length: int) -> None:
    """`length` is that of the lease's journal."""
    summary = summarize(replay)
    summary.lease, summary.lease_length = lease.number, length
    write_whole(replay.directory.summary, msgspec.json.encode(summary), durable=False)


def stored_summary(directory: RunDirectory) -> Summary | None:
    try:
        return msgspec.json.decode(read_whole(directory.summary), type=Summary)
    except (OSError, msgspec.DecodeError):
        return None


def live_manager(directory: RunDirectory) -> ProcessId | None:
    holder = Lease(directory, directory.leases.last()).live_holder()
    return holder.process if holder else None


def is_managed(directory: RunDirectory) -> bool:
    """Whether a live manager has got as far as accepting what the nodes' journals held."""
    summary = stored_summary(directory)
    return bool(summary and summary.lease == directory.leases.last() and live_manager(directory))


def read_summary(directory: RunDirectory, is_managed: bool) -> Summary:
    """The stored summary if it can be trusted, or else a new one from the journals."""
    with suppress(OSError):
        if (summary := stored_summary(directory)) and _is_current(summary, directory, is_managed):
            return summary
    replay = Replay.read(directory)
    if not is_managed or replay.is_damaged:
        replay.read_unaccepted()
    replay.find_losses()
    return summarize(replay)


def _is_current(summary: Summary, directory: RunDirectory, is_managed: bool) -> bool:
    clients = directory.clients.numbers()
    if summary.lease != directory.leases.last() or clients != sorted(summary.client_lengths):
        return False
    if not directory.is_at(summary.run_dir):
        return False
    if is_managed and sum(sum(count.values()) for count in summary.counts.values()) > 10_000:
        return True  # About a second old, and too large a run to replay for the sake of that.
    if not is_managed and not all(job.settled for job in summary.jobs):
        return False
    lengths = {directory.clients[n] / "journal": size for n, size in summary.client_lengths.items()}
    lengths[Lease(directory, summary.lease).journal] = summary.lease_length
    made = directory.summary.stat().st_mtime_ns
    # A purge changes the time of each folder from which it takes a file.
    leases = map(directory.leases.__getitem__, range(1, summary.lease))
    folders = directory.blobs, directory.clients.path, *leases
    if not directory.marker.exists() or any(each.stat().st_mtime_ns > made for each in folders):
        return False
    # A journal of the same length that is newer than its summary has been tampered with.
    return all(
        (journal := path.stat()).st_size == length and journal.st_mtime_ns <= made
        for path, length in lengths.items()
    )
