"""Reading a run directory's journals into a `RunState`, and keeping up with them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

from msgspec.structs import replace

from hpcdispatch.errors import DispatchError
from hpcdispatch.file_io import list_names
from hpcdispatch.interrupts import deferred_interrupt
from hpcdispatch.journal import records as r
from hpcdispatch.journal.directory import BadBlobError, Blobs, RunDirectory
from hpcdispatch.journal.lease import Lease
from hpcdispatch.journal.log import FrameReader, JournalReader
from hpcdispatch.journal.pages import Frame, Page
from hpcdispatch.journal.snapshot import lengths_read, read_snapshot, write_snapshot
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import DONE, Status, Tasks
from hpcdispatch.units import count_of

_MAX_NAMED = 3
#: A reader who had to replay more additions and outcomes leaves a snapshot for the next.
_LONG_REPLAY = 50_000


class Cursor(NamedTuple):
    """How far a journal has been read, and which ranges before that were unreadable."""

    offset: int = 0
    gaps: tuple[tuple[int, int], ...] = ()


class StateKeeper:
    """Holds a `RunState`, and refuses its use once it can no longer be trusted."""

    state: RunState

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        #: The round of each result that is gone.
        self.lost_results: dict[r.Key, int] = {}
        #: Why the state is of no more use, if it is.
        self._failure: DispatchError | None = None

    @contextmanager
    def changing(self) -> Iterator[None]:
        """For a change that must be whole. If it is cut short, the state is of no more use."""
        self.check()
        with deferred_interrupt():
            try:
                yield
            except (OSError, DispatchError):
                raise  # These come between records.
            except BaseException as error:
                self._failure = DispatchError(
                    f"This process was interrupted by {error!r} while it recorded tasks of "
                    f"{self.directory}. Nothing stored is lost. Make a new Dispatcher to continue."
                )
                raise

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def _take(self, client: int, frames: Iterable[Frame]) -> None:
        """Apply the records of a client or, for zero, of a manager."""
        pager = self.state.table.additions if client else self.state.table.endings
        for frame in frames:
            self._apply(self.state, client, frame.record)
            pager.place(frame)

    def _apply(self, state: RunState, client: int, record: r.Record) -> None:
        if client:
            state.apply_client(client, cast(r.ClientRecord, record))
        else:
            state.apply_manager(cast(r.ManagerRecord, record))

    def _reader(self, name: str, offset: int) -> FrameReader:
        kind = r.ClientRecord if name.startswith("clients") else r.ManagerRecord
        return FrameReader(self.directory.path / name, kind, offset)

    def _records_in(self, page: Page, blobs: Blobs) -> list[r.Record]:
        try:
            data = bytes(blobs.fetch(page.blob, self.state.file_latency))
        except BadBlobError:
            self._failure = DispatchError(
                f"{self.directory.path / page.journal} was damaged or removed after it had been "
                f"read, between bytes {page.offset} and {page.end}. Run the same command again: "
                "it reads every other copy, and redoes only what is lost."
            )
            self._discard_snapshot()
            raise self._failure from None
        return [frame.record for frame in self._reader(page.journal, page.offset).feed(data)]

    def _discard_snapshot(self) -> None:
        raise NotImplementedError


class Replay(StateKeeper):
    """Keeps a `RunState` up to date. It starts from the snapshot, and a refresh reads only the
    journals that still grow."""

    def __init__(self, directory: RunDirectory) -> None:
        super().__init__(directory)
        self._complete: set[FrameReader] = set()
        self._is_foreign: dict[str, bool] = {}
        #: The jobs that `_here` shows as ended, which no journal does.
        self._foreign_jobs: set[str] = set()
        #: A sentence for each loss that `find_losses` has found.
        self._losses: list[str] = []
        #: The client whose journal this process writes, and hands to `take_own`.
        self.own_client = 0
        self._has_read_unknown_job = self._has_lost_results = False
        self._start_from(read_snapshot(directory, self._apply) or RunState())
        if self.has_passed_a_seal():
            self._start_from(RunState())

    def _start_from(self, state: RunState) -> None:
        self.state = state
        state.table.additions.read = state.table.endings.read = self._read_page
        self._clients: dict[int, FrameReader] = {}
        self._leases: dict[int, FrameReader] = {}
        for name, length in lengths_read(state.table).items():
            readers = self._clients if name.startswith("clients") else self._leases
            readers[int(name.split("/")[1])] = self._reader(name, length)
        self._client_numbers: list[int] = []
        self._lease_numbers: list[int] = []
        self._snapshot_entries = self._entries

    @classmethod
    def read(cls, directory: RunDirectory) -> Replay:
        """The run as it stands."""
        replay = cls(directory)
        replay.read_clients()
        replay.read_managers()
        if replay._entries - replay._snapshot_entries > _LONG_REPLAY:
            replay.save_readers_snapshot()
        return replay

    def refresh(
        self, *, new_clients: bool = True, new_managers: bool = True, of_slots: bool = True
    ) -> Replay:
        """Read the known journals, slots' too, and look for new ones, unless told not to."""
        with self.changing():
            self.read_clients(lists_folder=new_clients, of_slots=of_slots)
            self.read_managers(lists_folder=new_managers)
        return self

    def read_clients(self, *, lists_folder: bool = True, of_slots: bool = True) -> None:
        if lists_folder:
            self._client_numbers = self.directory.clients.numbers()
        for number in self._client_numbers:
            if self._clients.get(number) in self._complete:
                continue
            client = self.state.clients[number]
            if number not in self._clients:
                self.read_client(number)  # To learn its process.
            elif number == self.own_client or (client.job and not of_slots):
                continue
            # Checked before reading, so that nothing written in its last moments is missed.
            was_gone = lists_folder and client.process is not None and client.process.is_gone()
            reader = self.read_client(number)
            if was_gone and not client.disconnected:
                self.state.apply_client(number, r.Disconnected())
            if client.disconnected and not reader.gaps:
                self._complete.add(reader)

    def read_client(self, number: int) -> FrameReader:
        if number not in self._clients:
            path = self.directory.clients[number] / "journal"
            self._clients[number] = FrameReader(path, r.ClientRecord)
        self._take(number, self._clients[number].read())
        return self._clients[number]

    def take_own(
        self, number: int, records: Iterable[r.ClientRecord], written: list[bytes]
    ) -> None:
        """Records that this process has just written need not be read back."""
        if (reader := self._clients.get(number)) and not reader.tail:
            self._take(number, reader.skip(records, written))
        else:
            self.read_client(number)

    def read_managers(self, own: int | None = None, *, lists_folder: bool = True) -> None:
        """Read the managers' journals. A manager names its `own` lease, which it has applied."""
        if own:
            self._lease_numbers = [*range(1, own)]
        elif lists_folder:
            self._lease_numbers = self.directory.leases.numbers()
        latest = own or max(self._lease_numbers, default=0)
        for number in self._lease_numbers:
            if (reader := self._leases.get(number)) in self._complete:
                continue
            lease = Lease(self.directory, number)
            reader = self._leases[number] = reader or FrameReader(lease.journal, r.ManagerRecord)
            length = lease.sealed_length() if number < latest else None
            self._take(0, reader.read(length))
            is_whole = length is not None and reader.offset >= length and not reader.gaps
            if is_whole or (own and reader.is_missing):
                self._complete.add(reader)

    def is_reading_lease(self, number: int) -> bool:
        return self._lease_numbers[-1:] == [number]

    def _apply(self, state: RunState, client: int, record: r.Record) -> None:
        super()._apply(
            state, client, self._here(state, record) if type(record) is r.Job else record
        )

    def _here(self, state: RunState, job: r.Job) -> r.Job:
        """The job as this run has it. A copy of a live run must leave the original's jobs alone."""
        self._foreign_jobs.discard(job.name)
        if job.gone or not (pool := state.pools.get(job.pool)):
            return job
        if pool.id not in self._is_foreign:
            self._is_foreign[pool.id] = self.directory.is_elsewhere(pool.run_dir)
        if not self._is_foreign[pool.id]:
            return job
        self._foreign_jobs.add(job.name)
        reason = f"it belongs to {pool.run_dir}, of which this is a copy"
        return replace(job, state=r.JobState.ENDED, reason=reason, gone=True, end=r.JobEnd.OUTSIDE)

    # For a copy of the state

    def cursors(self) -> dict[str, Cursor]:
        readers = *self._clients.values(), *self._leases.values()
        return {each.name: Cursor(each.offset, tuple(each.gaps)) for each in readers}

    def records_after(
        self, cursors: dict[str, Cursor], skipped: Container[int]
    ) -> Iterator[tuple[int, list[r.Record]]]:
        """What it has applied beyond the cursors, read again: some records at a time, with their
        client or zero. The cursors move on with each."""
        clients = (item for item in self._clients.items() if item[0] not in skipped)
        for client, own in (*clients, *((0, each) for each in self._leases.values())):
            start, gaps = cursors.get(own.name, Cursor())
            if own.offset <= start and not gaps:
                continue
            (reader := self._reader(own.name, start)).gaps = [*gaps]
            for frames in reader.read_in_parts(own.offset):
                cursors[own.name] = Cursor(reader.offset, tuple(reader.gaps))
                records = (frame.record for frame in frames)
                yield (
                    client,
                    [self._here(self.state, e) if type(e) is r.Job else e for e in records],
                )

    # Pages and the snapshot

    def _read_page(self, page: Page) -> list[r.Record]:
        return self._records_in(page, self.directory)

    def _discard_snapshot(self) -> None:
        with suppress(OSError):
            self.directory.snapshot.unlink()

    def has_passed_a_seal(self) -> bool:
        """Whether the state has records that a manager wrote after it was superseded."""
        seals = (
            (Lease(self.directory, n).sealed_length(), each) for n, each in self._leases.items()
        )
        return any(seal is not None and reader.offset > seal for seal, reader in seals)

    @property
    def _entries(self) -> int:
        return self.state.table.additions.count + self.state.table.endings.count

    @property
    def is_snapshot_due(self) -> bool:
        """Due at each growth by an eighth, so that all snapshots cost a few times the last."""
        return 8 * self._entries > 9 * self._snapshot_entries

    def save_readers_snapshot(self) -> None:
        if all(reader in self._complete for _, reader in sorted(self._leases.items())[:-1]):
            self.save_snapshot()

    def save_snapshot(self) -> None:
        """Save the state, unless it is anything but what whole journals add up to."""
        table, readers = self.state.table, [*self._clients.values(), *self._leases.values()]
        is_placed = table.additions.is_all_placed and table.endings.is_all_placed
        is_whole = not (
            table.early_records or any(each.gaps or each.is_missing for each in readers)
        )
        if (
            is_placed
            and is_whole
            and not (self._has_lost_results or self._foreign_jobs or self._failure)
        ):
            self._snapshot_entries = self._entries
            with suppress(OSError):  # Readers can do without it.
                if self.directory.path.stat().st_uid == os.geteuid():
                    write_snapshot(self.directory, self.state)

    # Results that no manager has accepted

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
                while some := list(itertools.islice(outcomes, 2000)):
                    if news := self.state.table.first_successes(some):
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
        missing = directory.missing_blobs({*table.result_files.values(), *table.argument_files})
        if missing & table.argument_files and table.totals[Status.REPLACED]:
            table.recount_argument_files()
        numbers = (number for number, name in table.result_files.items() if name in missing)
        lost = Tasks(table, numbers).with_status(DONE)
        missing &= {*table.argument_files, *(table.result_files[task.number] for task in lost)}
        for task in lost:
            if outcome := task.outcome:
                self._has_lost_results = True
                self.lost_results[task.key] = outcome.attempt.round
                table.lose(task.key, outcome.attempt.round)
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
        return any(task.has_result or task.outcome for task in Tasks(table, table.unknown))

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
