"""The state of a run: what its records add up to. No I/O happens here.

Journals of different writers have no common order, so each rule here and in `task_table` gives the
same state whichever of two such records comes first.
"""

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from hpcdispatch.journal import records as r
from hpcdispatch.journal.stats import Throughput, Usage
from hpcdispatch.journal.task import Facts, Status
from hpcdispatch.journal.task_table import TaskTable
from hpcdispatch.options import restored
from hpcdispatch.processes import ProcessId
from hpcdispatch.resources import Demand
from hpcdispatch.settings import RunSettings

ByName = TypeVar("ByName", r.Host, r.NameStopped, r.Refusal, r.Resized)


@dataclass
class ClientState:
    """What one client's journal says of that client."""

    process: ProcessId | None = None
    #: See `Opened`.
    job: str = ""
    origin: r.Origin | None = None
    #: The pools for its tasks, and the place of the configuration that has said so.
    pool_ids: tuple[str, ...] = ()
    pools_order: tuple[int, int] = (0, 0)
    closed: bool = False
    disconnected: bool = False
    #: How many records it has written, and how many it had when a manager last found it idle.
    records: int = 0
    idle_at: int = -1
    #: For each name, how many of its maps have not reached the end of their input.
    open_inputs: Counter[str] = field(default_factory=Counter)

    @property
    def may_add_tasks(self) -> bool:
        """A slot's client does only while one of the run's tasks is open anyway."""
        return not (self.closed or self.job) and self.records > self.idle_at


class RunState:
    """A run's clients, configuration, jobs and tasks."""

    def __init__(self) -> None:
        self.clients: defaultdict[int, ClientState] = defaultdict(ClientState)
        self.submissions: dict[r.SubmissionId, r.Submission] = {}
        #: How many of them are no copies that `resume` has made.
        self.submitted = 0
        #: The submissions of each function.
        self.lineages: defaultdict[bytes, list[r.Submission]] = defaultdict(list)
        self.table = TaskTable(self.submissions)
        self.throughput = Throughput()
        self.usage: defaultdict[r.SubmissionId, Usage] = defaultdict(Usage)
        #: See `Redone`.
        self.first_keys: dict[r.Key, r.Key] = {}
        self.kept: set[tuple[bytes, bytes]] = set()
        #: How often the whole run has been cancelled, and the highest `submissions` of those.
        self.cancels, self._cancelled_at = 0, -1
        self.jobs: dict[str, r.Job] = {}
        #: Every pool that the run has had. `current_pools` are those for new jobs.
        self.pools: dict[str, r.Pool] = {}
        self.notices: list[r.Notice] = []
        self.config: r.RunConfig | None = None
        #: How many configurations there have been. Each lifts a stop, and resets the breakers.
        self.config_count = 0
        self.scaled: r.Scaled | None = None
        self.code_seen: set[r.CodeSeen] = set()
        self._configs_read, self._config_order = 0, (0, 0)
        #: The highest `config_count` in any record. It is ahead of ours if a journal is lost.
        self._highest_count = 0
        self._hosts: dict[str, r.Host] = {}
        self._name_stops: dict[str, r.NameStopped] = {}
        self._refusals: dict[str, r.Refusal] = {}
        self._scales: dict[str, r.Resized] = {}
        self._cluster_owner: ClientState | None = None
        self._breakers: dict[str, r.Breaker] = {}
        self._stopped: r.Stopped | None = None
        #: The newest configuration that has an `on_end`, and the last end that was announced.
        self._with_on_end: r.RunConfig | None = None
        self._on_end_order = 0, 0
        self._announced = r.EndAnnounced(0, 0, False)
        #: The records that made all but the table, each with its client's number or zero.
        self.log: list[tuple[int, r.ClientRecord | r.ManagerRecord]] = []

    @property
    def settings(self) -> RunSettings:
        return restored(RunSettings, self.config.settings if self.config else {})

    @property
    def current_pools(self) -> list[r.Pool]:
        return self.config.pools if self.config else []

    def has_setup_of(self, client: int, pool: r.Pool) -> bool:
        """Whether the tasks that this client has submitted may run in the pool."""
        setup_ids = {each.setup_id for each in self.pools_of(client)} - {""}
        return not setup_ids or pool.setup_id in setup_ids

    def pools_of(self, client: int) -> list[r.Pool]:
        ids = self.clients[client].pool_ids if client in self.clients else ()
        return [self.pools[id_] for id_ in ids]

    @property
    def stopped(self) -> r.Stopped | None:
        stop = self._stopped
        return stop if stop and stop.config_count >= self.config_count else None

    @property
    def is_paused(self) -> bool:
        return bool(self.stopped and self.stopped.is_pause)

    @property
    def due_on_end(self) -> r.RunConfig | None:
        """The configuration whose `on_end` has yet to run. A later one without any leaves it in
        force, until the work has been seen to its end."""
        config, last = self._with_on_end, self._announced
        if not (config and config.settings["on_end"]):
            return None
        if config.number > last.config_count:
            return config
        has_grown = self.table.additions.count > last.additions and not self.stopped
        has_gone_on = has_grown or self.config_count > last.config_count
        return config if has_gone_on and (config is self.config or last.has_tasks_left) else None

    @property
    def file_latency(self) -> float:
        """How late another process's write may show here."""
        is_one_host = self.config and all(pool.is_loopback for pool in self.config.pools)
        return 0 if is_one_host else self.settings.file_latency

    def numbered(self, config: r.RunConfig) -> r.RunConfig:
        """The configuration as the run's newest."""
        return replace(config, number=max(self.config_count, self._highest_count) + 1)

    @property
    def bad_hosts(self) -> dict[str, r.Host]:
        """The hosts that are suspect or excluded."""
        current = self._current(self._hosts)
        return {name: host for name, host in current if host.state is not r.HostState.USED}

    @property
    def stopped_names(self) -> dict[str, str]:
        """Each name whose tasks no longer start, and why."""
        current = self._current(self._name_stops)
        return {name: stop.message for name, stop in current if stop.message}

    @property
    def refusals(self) -> dict[str, r.Refusal]:
        """For each pool whose last job was not queued, why not."""
        return {pool: each for pool, each in self._current(self._refusals) if each.message}

    @property
    def scales(self) -> dict[str, int]:
        return {name: resized.scale for name, resized in self._current(self._scales)}

    def _current(self, records: dict[str, ByName]) -> Iterator[tuple[str, ByName]]:
        return (item for item in records.items() if item[1].config_count >= self.config_count)

    def breaker(self, pool: str) -> r.Breaker:
        found, count = self._breakers.get(pool), self.config_count
        return found if found and found.config_count >= count else r.Breaker(count, pool)

    def is_recent_cancel(self, cancelled_at: int) -> bool:
        """Whether nothing has been submitted since a task's cancel, so that `resume` undoes it."""
        return cancelled_at >= self.submitted

    def is_given_up(self, facts: Facts) -> bool:
        """For a cancelled task: whether `resume` skips it, unless it is named."""
        return not self.is_recent_cancel(facts.cancelled_at)

    def recently_cancelled(self) -> set[r.SubmissionId]:
        """The submissions that have such a task."""
        return {id_ for id_, at in +self.table.cancels if self.is_recent_cancel(at)}

    @property
    def has_work(self) -> bool:
        has_demand = self.table.totals[Status.OPEN] or self.serves_cluster
        return bool(has_demand and self.config and not self.stopped)

    @property
    def serves_cluster(self) -> bool:
        return bool(self._cluster_owner and not self._cluster_owner.closed)

    @property
    def may_get_work(self) -> bool:
        """Whether a client might yet add tasks, for which jobs and manager should stay a while."""
        is_cancelled = self.is_recent_cancel(self._cancelled_at)
        is_open = any(client.may_add_tasks for client in self.clients.values())
        return is_open and not (self.stopped or is_cancelled)

    def is_closed(self, client: ClientState) -> bool:
        """Whether it stores nothing more. A slot's client ends with its job at the latest."""
        return client.closed or (client.job in self.jobs and self.jobs[client.job].gone)

    def live_jobs(self) -> list[r.Job]:
        return [job for job in self.jobs.values() if job.state is not r.JobState.ENDED]

    def unread_inputs(self) -> dict[str, int]:
        """Each name whose latest map has not read all its input, and that map's client."""
        clients = [(n, client) for n, client in sorted(self.clients.items()) if not client.job]
        latest = {name: number for number, client in clients for name in client.open_inputs}
        return {name: n for name, n in latest.items() if self.clients[n].open_inputs[name] > 0}

    def apply_client(self, number: int, record: r.ClientRecord) -> None:
        client = self.clients[number]
        client.records += 1
        if not isinstance(record, r.Added | r.Replaced | r.Lost | r.Withdrawn | r.Stopped):
            self.log.append((number, record))
        match record:
            case r.Added():
                self.table.add(record)
            case r.Opened(process, job):
                client.process, client.job = process, job
            case r.Origin():
                client.origin = record
            case r.RunConfig(pools=pools):
                self._configs_read += 1
                self.config_count = max(self.config_count, self._configs_read, record.number)
                self.pools.update((pool.id, pool) for pool in (*pools, *record.other_pools))
                for owner, ids in {**record.reassigned, number: [p.id for p in pools]}.items():
                    if (record.number, number) >= (other := self.clients[owner]).pools_order:
                        other.pool_ids, other.pools_order = tuple(ids), (record.number, number)
                if (record.number, number) >= self._config_order:
                    self.config, self._config_order = record, (record.number, number)
                if "on_end" in record.settings and (record.number, number) >= self._on_end_order:
                    self._with_on_end, self._on_end_order = record, (record.number, number)
            case r.Submission(lineage=lineage):
                self.submissions[record.id] = record
                self.submitted += record.origin in (0, number)
                self.lineages[lineage].append(record)
                self.table.add_submission(record)
            case r.Ordered(keys, earlier):
                self.table.order(keys, earlier)
            case r.Withdrawn(tasks, submissions, everything):
                self.log.append((number, replace(record, tasks=[])))
                if everything:
                    self.cancels += 1
                    self._cancelled_at = max(self._cancelled_at, submissions)
                self._cluster_owner = None
                self.table.cancel(tasks, submissions)
            case r.Kept(old, new):
                self.kept.add((old, new))
            case r.Replaced(keys, is_forgotten):
                self.table.replace(keys, is_forgotten)
            case r.Redone(first_keys):
                self.first_keys.update(first_keys)
            case r.Lost(tasks):
                for key, round_ in tasks:
                    self.table.lose(key, round_)
            case r.InputProgress(name, finished):
                client.open_inputs[name] += -1 if finished else 1
            case r.Scaled():
                if self._cluster_owner and self._cluster_owner is not client:
                    self._cluster_owner.closed = True  # It had stopped, or none could follow it.
                self.scaled, self._cluster_owner = record, client
            case r.Closed():
                client.closed = True
            case r.Disconnected():
                client.closed = client.disconnected = True
            case r.Job(name=name):
                self.jobs.setdefault(name, record)
            case r.Stopped():
                self.apply_manager(record)

    def apply_manager(self, record: r.ManagerRecord) -> None:
        self._highest_count = max(self._highest_count, getattr(record, "config_count", 0))
        if not isinstance(record, r.Accepted | r.Requeued | r.Running | r.Withdrawn | r.Notice):
            self.log.append((0, record))
        match record:
            case r.Accepted(outcomes=outcomes):
                self.table.accept(record)
                self.throughput.add(outcomes)
                self._add_usage(record)
            case r.Requeued():
                self.table.requeue(record)
                self._add_usage(record)
            case r.Running():
                self.table.mark_running(record)
            case r.Withdrawn(tasks, submissions):
                self.table.cancel(tasks, submissions)
            case r.Job(name=name):
                if not (name in self.jobs and self.jobs[name].settled > record.settled):
                    self.jobs[name] = record
                if record.state is r.JobState.ENDED:
                    self.table.end_job(name)
            case r.Breaker(pool=pool):
                self._breakers[pool] = record
            case r.Stopped(config_count, is_pause=is_pause):
                last = self._stopped
                if not last or (config_count, is_pause) > (last.config_count, last.is_pause):
                    self._stopped = record
            case r.NameStopped(name=name):
                self._name_stops[name] = record
            case r.Host(name=name):
                self._hosts[name] = record
            case r.Refusal(name=name):
                self._refusals[name] = record
            case r.Resized(name=name):
                self._scales[name] = record
            case r.Idle(number, records) if number in self.clients:
                self.clients[number].idle_at = records
            case r.CodeSeen():
                self.code_seen.add(record)
            case r.EndAnnounced():
                self._announced = record
            case r.Notice():
                self.notices.append(record)

    def _add_usage(self, record: r.Accepted | r.Requeued) -> None:
        for named, some in itertools.groupby(record.outcomes, operator.attrgetter("submission")):
            for outcomes in [list(some)] if named else ([each] for each in some):
                id_ = named or self.table[outcomes[0].attempt.key].submission
                if id_ in self.submissions:
                    self.usage[id_].add(outcomes, self.cores_of(id_, record.job))

    def usage_by_name(self) -> dict[str, Usage]:
        """Results that were all replaced or forgotten count only for their core-seconds."""
        parts = defaultdict(list)
        for id_, each in self.submissions.items():
            usage = self.usage.get(id_) or Usage()
            is_outdated = usage.done and not self.table.counts[id_, Status.DONE]
            parts[each.name].append(Usage(usage.core_seconds) if is_outdated else usage)
        return {name: Usage.total(some) for name, some in parts.items()}

    def cores_of(self, submission: r.SubmissionId, job: str) -> int:
        """Those that one of its tasks takes in that job."""
        demand = Demand.of(self.submissions[submission].options)
        if demand.whole_job and job in self.jobs:
            return self.jobs[job].cores
        return demand.cores * max(demand.ranks, 1)
