"""Reading a run directory's journals into a `RunState`, and keeping up with them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hpcdispatch.files import list_names
from hpcdispatch.journal import records as r
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.lease import Lease
from hpcdispatch.journal.log import JournalReader
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task_table import DONE, Status, Task
from hpcdispatch.units import count_of

_MAX_NAMED = 3


class Replay:
    """Keeps a `RunState` up to date. A refresh reads only the journals that still grow."""

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.state = RunState()
        self._clients: dict[int, JournalReader[r.ClientRecord]] = {}
        self._leases: dict[int, JournalReader[r.ManagerRecord]] = {}
        self._complete: set[JournalReader[Any]] = set()
        self._is_foreign: dict[str, bool] = {}
        #: From `find_losses`: a sentence for each, and the round of each result that is gone.
        self._losses: list[str] = []
        self.lost_results: dict[r.Key, int] = {}
        self._has_read_unknown_job = False

    def refresh(self) -> Replay:
        self.read_clients()
        self.read_managers()
        return self

    def read_clients(self) -> None:
        for number in self.directory.clients.numbers():
            if self._clients.get(number) in self._complete:
                continue
            client = self.state.clients[number]
            if number not in self._clients:
                self.read_client(number)  # To learn its process.
            # Checked before reading, so that nothing written in its last moments is missed.
            was_gone = client.process is not None and client.process.is_gone()
            reader = self.read_client(number)
            if was_gone:
                self.state.apply_client(number, r.Disconnected())
            if client.disconnected and not reader.gaps:
                self._complete.add(reader)

    def read_client(self, number: int) -> JournalReader[r.ClientRecord]:
        if number not in self._clients:
            path = self.directory.clients[number] / "journal"
            self._clients[number] = JournalReader(path, r.ClientRecord)
        for record in self._clients[number].read():
            self.state.apply_client(number, self._here(record) if type(record) is r.Job else record)
        return self._clients[number]

    def take_own(self, number: int, records: Iterable[r.ClientRecord], length: int) -> None:
        """Records that this process has just written, in so many bytes, need not be read back."""
        if (reader := self._clients.get(number)) and not reader.tail:
            reader.offset += length
            for record in records:
                self.state.apply_client(number, record)
        else:
            self.read_client(number)

    def read_managers(self, own: int | None = None) -> None:
        """Read the managers' journals. A manager names its `own` lease, which it has applied."""
        numbers = self.directory.leases.numbers() if own is None else range(1, own)
        latest = own or max(numbers, default=0)
        for number in numbers:
            lease = Lease(self.directory, number)
            if number not in self._leases:
                self._leases[number] = JournalReader(lease.journal, r.ManagerRecord, offloads=True)
            if (reader := self._leases[number]) in self._complete:
                continue
            length = lease.sealed_length() if number < latest else None
            for record in reader.read(length):
                self.state.apply_manager(self._here(record) if type(record) is r.Job else record)
            is_whole = length is not None and reader.offset >= length and not reader.gaps
            if is_whole or (own and reader.is_missing):
                self._complete.add(reader)

    def _here(self, job: r.Job) -> r.Job:
        """The job as this run has it. A copy of a live run must leave the original's jobs alone."""
        if job.gone or not (pool := self.state.pools.get(job.pool)):
            return job
        if pool.id not in self._is_foreign:
            self._is_foreign[pool.id] = self.directory.is_elsewhere(pool.run_dir)
        if not self._is_foreign[pool.id]:
            return job
        reason = f"it belongs to {pool.run_dir}, of which this is a copy"
        return replace(job, state=r.JobState.ENDED, reason=reason, gone=True, end=r.JobEnd.OUTSIDE)

    def unaccepted(self) -> Iterator[r.Accepted]:
        """The successes that only their nodes' journals hold."""
        jobs, is_damaged = self.state.jobs, self.is_damaged
        for job in [*jobs, *self._unknown_jobs()]:
            if job in jobs and jobs[job].settled and not is_damaged:
                continue
            files = (folder := self.directory.job(job)).listing()
            for node in sorted(files.nodes):
                reader: JournalReader[object] = JournalReader(folder.journal(node), r.NodeRecord)
                ends = (record for record in reader.read() if isinstance(record, r.Outcome))
                outcomes = (each for each in ends if len(each.attempt.key) == r.KEY_BYTES)
                if news := [each for each in outcomes if self.state.table.is_first_success(each)]:
                    yield r.Accepted(job, news, files.hosts.get(node, ""))

    def read_unaccepted(self) -> None:
        """Show what the next manager will accept."""
        for record in self.unaccepted():
            self._has_read_unknown_job |= record.job not in self.state.jobs
            self.state.apply_manager(record)

    def client_lengths(self) -> dict[int, int]:
        return {number: reader.position for number, reader in self._clients.items()}

    def lengths(self) -> dict[str, int]:
        """How much has been read of each journal, by its path in the run."""
        readers: list[JournalReader[Any]] = [*self._clients.values(), *self._leases.values()]
        found = (each for each in readers if not each.is_missing)
        return {str(each.path.relative_to(self.directory.path)): each.position for each in found}

    # Damage and loss

    @property
    def is_damaged(self) -> bool:
        """Whether records are lost, so that nodes' journals may hold results that no other does."""
        return bool(self.unreadable() or self._missing_journals())

    def damage(self) -> list[str]:
        return [*self.unreadable(), *self._losses]

    def find_losses(self) -> None:
        """Look for files that are gone. A task whose result is among them counts as failed."""
        directory, table = self.directory, self.state.table
        results = {t: v.name for t in table if type(t.ending) is r.Outcome and (v := _file_of(t))}
        stored = (task.arguments for task in table if type(task.arguments) is tuple)
        parts = (part for args, kwargs in stored for part in (*args, *kwargs.values()))
        arguments = {part.name for part in parts if isinstance(part, r.Blob)}
        missing = directory.missing_blobs({*results.values(), *arguments})
        for task, name in results.items():
            if name in missing and task.outcome:
                self.lost_results[task.key] = task.outcome.attempt.round
                table.lose(task.key, task.outcome.attempt.round)
        files = [*self._missing_journals(), *(directory.blobs / name for name in sorted(missing))]
        if self._has_read_unknown_job and not self._missing_leases():
            files.append(directory.leases[directory.leases.last() + 1])
        if directory.marker.name not in list_names(directory.path):
            files.append(directory.marker)
        self._losses = [describe_loss(files)] if files else []

    def _missing_journals(self) -> list[Path]:
        """The newest of each kind may not show here yet, so it takes other signs to be missed."""
        clients = _missing(self._clients, self._has_orphans())
        return [*(self.directory.clients[n] / "journal" for n in clients), *self._missing_leases()]

    def _missing_leases(self) -> list[Path]:
        numbers = _missing(self._leases, self.has_unknown_jobs())
        leases = (Lease(self.directory, number) for number in numbers)
        return [lease.journal for lease in leases if lease.sealed_length() != 0]

    def _has_orphans(self) -> bool:
        """Whether there are results of tasks that no client is known to have added."""
        table = self.state.table
        orphans = (task.status is Status.UNKNOWN and task.ending for task in table)
        return len(table) > table.totals.total() and any(orphans)

    def has_unknown_jobs(self) -> bool:
        """Whether jobs have run of which no journal tells, as after a purge of the newest lease."""
        return any(self.directory.job(job).listing().nodes for job in self._unknown_jobs())

    def lost_code(self) -> set[r.CodeSeen]:
        """The code that the orphans may come from, or nothing unless all of that is known."""
        if not self._has_orphans() or self._missing_leases() or self.has_unknown_jobs():
            return set()
        # A submission that survives may have lost its tasks, if its journal is damaged.
        whole = {n for n, reader in self._clients.items() if not (reader.gaps or reader.tail)}
        known = {each.code_seen for each in self.state.submissions.values()}
        lost = (self.state.code_seen | known) - {each for each in known if each.client in whole}
        is_whole = {each.client for each in lost}.issuperset(_missing(self._clients, True))
        return lost if is_whole else set()

    def _unknown_jobs(self) -> list[str]:
        return sorted({*list_names(self.directory.jobs)} - self.state.jobs.keys())

    def unreadable(self) -> list[str]:
        """A sentence for each stretch of a journal that cannot be read."""
        readers: list[JournalReader[Any]] = [*self._clients.values(), *self._leases.values()]
        return [describe_damage(each, *gap) for each in readers for gap in self._unreadable(each)]

    def _unreadable(self, reader: JournalReader[Any]) -> Iterator[tuple[int, int]]:
        yield from reader.gaps
        if reader.tail and (reader in self._complete or self._writer_has_ended(reader)):
            yield reader.offset, reader.position

    def _writer_has_ended(self, reader: JournalReader[Any]) -> bool:
        number = int(reader.path.parent.name)
        if reader is self._clients.get(number):
            process = self.state.clients[number].process
            return process is not None and process.is_gone()
        lease = Lease(self.directory, number)
        holder = lease.holder()
        return lease.is_superseded() or bool(holder and not holder.is_alive())


def _file_of(task: Task) -> r.Blob | None:
    value = task.value if task.status is DONE else None
    return value if isinstance(value, r.Blob) and not value.span else None


def _missing(readers: Mapping[int, JournalReader[Any]], with_newest: bool) -> list[int]:
    numbers = range(1, max(readers, default=1) + with_newest)
    return [number for number in numbers if number not in readers or readers[number].is_missing]


def describe_loss(files: list[Path]) -> str:
    named = ", ".join(map(str, files[:_MAX_NAMED]))
    if len(files) > _MAX_NAMED:
        named += f" and {count_of(len(files) - _MAX_NAMED, 'more file')}"
    return (
        f"Missing, perhaps purged: {named}. Every other copy was read; submitting the same work "
        "again redoes only what is lost."
    )


def describe_damage(reader: JournalReader[Any], start: int, end: int) -> str:
    return (
        f"{reader.path} is damaged from byte {start} to {end}. Its other records were read; "
        "submitting the same work again restores what is missing."
    )
