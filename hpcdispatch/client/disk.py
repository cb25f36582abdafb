"""Getting disk space back: `clean` and `forget`.

A task is forgotten in the journal first, and files go only once nothing on record needs them. So a
kill leaves files behind at worst, and the next `clean` removes those.
"""

import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from hpcdispatch.client.client import Client
from hpcdispatch.client.connection import Connection
from hpcdispatch.client.local_connection import LocalConnection
from hpcdispatch.client.resume import without_given_up
from hpcdispatch.client.selection import Selection
from hpcdispatch.client.views.size import size_on_disk
from hpcdispatch.errors import UsageError
from hpcdispatch.file_io import fresh_stat, list_names, remove_tree
from hpcdispatch.journal import records as r
from hpcdispatch.journal.erase import erase
from hpcdispatch.journal.key_index import split_keys
from hpcdispatch.journal.lease import Lease
from hpcdispatch.journal.state import ClientState
from hpcdispatch.journal.summary import live_manager
from hpcdispatch.journal.task import DONE, OPEN, Status, Task, Tasks, TaskSet
from hpcdispatch.journal.task_table import argument_files_of
from hpcdispatch.tasks import checkpoints
from hpcdispatch.tasks.values import rank_files
from hpcdispatch.units import count_of

_DIGEST = re.compile("[0-9a-f]{32}")
#: What `replacing` leaves if it is killed.
_DRAFT = re.compile(r"\.[0-9a-f]{12}\..+")
_CHECKED_EVERY = 200
_LONGEST_SILENCE = 86400


class Freed(NamedTuple):
    size: int
    #: Why more cannot go yet, if there is more.
    held_back: str | None = None


def forget(
    client: Client, selection: Selection, confirm: Callable[[Tasks, int], None] | None = None
) -> tuple[Tasks, Freed]:
    """`confirm` is given the tasks and the bytes of their files, and raises to keep them."""
    if not selection:
        raise UsageError("`forget` takes chosen tasks. Add --name, --status, --failed or --task.")
    with (connection := client.connection).lock:
        tasks = selection.tasks(connection, old=True)
        tasks = tasks.table.with_descendants(tasks, *Status)
        tasks = tasks.with_facts(lambda facts: not facts.is_forgotten)
        _check_unneeded(connection, tasks)
        if not tasks:
            return tasks, Freed(0)
        if confirm:
            joined_keys = [b"".join(chunk.keys()) for chunk in tasks.chunks()]
            confirm(tasks, connection.call(_size_of_files, joined_keys))
            connection.refresh()
            _check_unneeded(connection, tasks)
        for chunk in tasks[::-1].chunks():  # Dependants first, or they would fail for want of it.
            connection.append(r.Replaced(chunk[::-1].keys(), is_forgotten=True))
        connection.close()
    client.watcher.wait_for_shutdown()
    return tasks, clean(client, is_thorough=False)


def _size_of_files(connection: LocalConnection, joined_keys: list[bytes]) -> int:
    """What forgetting these tasks would free. Their keys come in chunks, to save memory."""
    table = connection.state.table
    numbers = (n for chunk in joined_keys for n in table.index.find_all(split_keys(chunk)))
    unneeded = _Unneeded(connection, Tasks(table, numbers))
    return sum(map(size_on_disk, [*unneeded.of_forgotten_tasks(), *unneeded.blobs()]))


def _check_unneeded(connection: Connection, tasks: Tasks) -> None:
    state, table = connection.state, connection.state.table
    if not table.links.with_dependencies:
        return
    (chosen := TaskSet()).update(tasks.numbers)
    dependants = table.with_keys(sorted(table.links.direct_dependants(tasks.keys())))
    unfinished = dependants.with_status(OPEN, Status.FAILED, Status.CANCELLED)
    if others := [t for t in without_given_up(state, unfinished) if t.number not in chosen]:
        name, first = state.submissions[others[0].submission].name, others[0].key.hex()[:10]
        raise UsageError(
            f"Nothing was forgotten, since {count_of(len(others), 'unfinished task')} would lose "
            f"what it needs, such as task {first} of {name}. Let those finish, or forget them too."
        )


def clean(client: Client, *, is_thorough: bool = True, dry_run: bool = False) -> Freed:
    """Remove what forgotten tasks have left and, if `is_thorough`, all else that is not needed."""
    return client.connection.call(_clean, is_thorough, dry_run)


def _clean(connection: LocalConnection, is_thorough: bool, dry_run: bool) -> Freed:
    with connection.lock:
        directory, table = connection.directory, connection.state.table
        # Tasks with equal values share a file, which a live process may be about to use again.
        activity = _Activity(connection)
        obstacle, unneeded = activity.obstacle(), _Unneeded(connection)
        own = [*unneeded.of_forgotten_tasks(), *(unneeded.of_tasks() if is_thorough else ())]
        shared = unneeded.blobs() + (unneeded.leftovers() if is_thorough and not obstacle else [])
        if dry_run:
            size = sum(map(size_on_disk, own if obstacle else own + shared))
            return Freed(size, obstacle if shared else None)
        size = sum(map(_remove, own))
        for start in range(0, len(shared), _CHECKED_EVERY):
            if not (obstacle := obstacle or activity.obstacle()):
                size += sum(map(_remove, shared[start : start + _CHECKED_EVERY]))
        has_forgotten = any(facts.is_forgotten for facts in table.facts)
        if has_forgotten and not (obstacle := obstacle or activity.obstacle()):
            size += _erase_forgotten(connection)
        if table.totals[Status.REPLACED] and (has_forgotten or shared):
            table.recount_argument_files()
            connection.save_snapshot()
        directory.size_seen.unlink(missing_ok=True)
        return Freed(size, obstacle if shared or has_forgotten or unneeded.has_held else None)


class _Activity:
    """Whether any other process may be storing values in the run, or has since the first look."""

    def __init__(self, connection: LocalConnection) -> None:
        self._connection, self._directory = connection, connection.directory
        self._first_seen: object = None

    def obstacle(self) -> str | None:
        connection, state = self._connection, self._connection.refresh()
        seen = connection.lengths(), [*state.clients]
        self._first_seen = self._first_seen or seen
        later = f"The rest may be in use. `hpcdispatch clean {connection}` frees it once"
        if connection.is_damaged or state.table.unknown:
            return "Stored values are kept, since journals are damaged and may need them."
        if live_manager(self._directory) or not all(job.settled for job in state.jobs.values()):
            return f"{later} the run has ended or is paused."
        for number, client in state.clients.items():
            if number != connection.number and self._may_store(number, client):
                who = client.process and f"process {client.process.pid} on {client.process.host}"
                return f"{later} {who or 'a new client'} has left the run."
        return f"{later} the run is quiet." if seen != self._first_seen else None

    def _may_store(self, number: int, client: ClientState) -> bool:
        is_closed = self._connection.state.is_closed(client)
        if is_closed or (client.process and client.process.is_local):
            return not is_closed
        # One that was killed on another host, or before its first record, never closes.
        written_at = _changed_at(self._directory.clients[number] / "journal", 0)
        return time.time() - written_at < _LONGEST_SILENCE


class _Unneeded:
    """The files that the run does not need, if it had forgotten `to_forget` too."""

    def __init__(self, connection: Connection, to_forget: Tasks | None = None) -> None:
        self._connection, self._state, self._table = (
            connection,
            connection.state,
            connection.state.table,
        )
        self._directory, self._attempts = connection.directory, connection.attempts()
        self._to_forget = TaskSet()
        self._to_forget.update(to_forget.numbers if to_forget else ())
        #: Whether any folder stays only because a node still holds its task.
        self.has_held = False
        names = filter(_DIGEST.fullmatch, list_names(self._directory.tasks))
        self._with_folders = [t for name in names if (t := self._table.get(bytes.fromhex(name)))]

    def _is_gone(self, task: Task) -> bool:
        return task.facts.is_forgotten or task.number in self._to_forget

    def _is_free(self, task: Task) -> bool:
        is_held = task.number not in self._to_forget and self._attempts.is_held(task)
        self.has_held |= is_held
        return not is_held

    def of_forgotten_tasks(self) -> list[Path]:
        gone = filter(self._is_free, filter(self._is_gone, self._with_folders))
        return [self._directory.task(task.key) for task in gone]

    def of_tasks(self) -> Iterator[Path]:
        """A row may name what its task has put into its `dir`, so that stays."""
        for task in self._with_folders:
            folder = self._directory.task(task.key)
            if self._is_gone(task) or not (task.status is DONE or task.is_replaced):
                continue
            if not (task.has_result or self._is_free(task)):
                continue
            # See `Attempts.reads` for why the folder of a task with earlier attempts stays.
            is_marker = task.status is DONE and (task.facts.has_history or task.round)
            has_row = task.has_result or task.facts.failed_round >= 0
            if is_marker or (has_row and "files" in list_names(folder)):
                yield from checkpoints.found_in(folder)
            else:
                yield folder

    def blobs(self) -> list[Path]:
        names = set(filter(_DIGEST.fullmatch, list_names(self._directory.blobs)))
        paths = [self._directory.blobs / name for name in sorted(names - self._needed_blobs())]
        # One that is newer than the last manager may be for a client that does not show here yet.
        last = self._directory.leases[self._directory.leases.last()] / "journal"
        known_until = max(_changed_at(last, 0), time.time() - 2 * self._state.settings.file_latency)
        return [path for path in paths if _changed_at(path, math.inf) <= known_until]

    def _needed_blobs(self) -> set[str]:
        state, table = self._state, self._table
        kept = table.named(None, old=True)
        if self._to_forget:
            kept = Tasks(table, (n for n in kept.numbers if n not in self._to_forget))
        needed = {name for n, name in table.result_files.items() if n not in self._to_forget}
        needed |= argument_files_of(kept) if table.argument_files else set()
        used, gangs = kept.submissions(), table.gangs()
        values: list[object] = []
        for id_, each in state.submissions.items():
            # A client that is open may use it again. A call of format 1 is known by its function.
            if id_ in used or not state.clients[id_[0]].closed or not each.versions:
                values += msgspec.structs.astuple(each.code)
        for task in kept.with_facts(lambda facts: facts.has_reads):
            needed.update(part.name for part in task.reads or () if isinstance(part, r.Blob))
        # A gang's result may have been kept for a task that is none.
        may_be_gang = kept.with_facts(lambda f: gangs and (f.submission in gangs or state.kept))
        for value in (task.value for task in may_be_gang):
            if value and not (isinstance(value, r.Blob) and not value.span):
                needed |= rank_files(bytes(self._connection.blobs.fetch(value)))
        for task in self._with_earlier_reads():
            values += self._attempts.reads(task)
        for pool in state.pools.values():
            needed.update(_DIGEST.findall(repr(pool.options)))
        return needed | {value.name for value in values if isinstance(value, r.Blob)}

    def _with_earlier_reads(self) -> set[Task]:
        retried = self._table.select(where=lambda facts: facts.has_history)
        return {task for task in (*self._with_folders, *retried) if not self._is_gone(task)}

    def leftovers(self) -> list[Path]:
        """Compiled code, and the drafts of processes that were killed."""
        run = self._directory
        folders = [run.path, run.blobs, *(run.task(task.key) for task in self._with_folders)]
        for parent in (run.clients.path, run.leases.path, run.jobs):
            folders += (parent / name for name in list_names(parent))
        drafts = (
            each / name for each in folders for name in list_names(each) if _DRAFT.fullmatch(name)
        )
        return [*drafts, *(run.cache / name for name in list_names(run.cache))]


def _changed_at(path: Path, default: float) -> float:
    with suppress(FileNotFoundError):
        return fresh_stat(path).st_mtime
    return default


def _remove(path: Path) -> int:
    size = size_on_disk(path)
    if path.is_dir() and not path.is_symlink():
        remove_tree(str(path))
    else:
        path.unlink(missing_ok=True)
    return size - size_on_disk(path)


def _erase_forgotten(connection: Connection) -> int:
    """Values under 64 kB lie in the journals, results in two of them."""
    state, directory = connection.state, connection.directory

    def is_forgotten(key: r.Key) -> bool:
        return bool((task := state.table.get(key)) and task.facts.is_forgotten)

    journals: list[tuple[Path, object]] = [
        (directory.clients[number] / "journal", r.ClientRecord)
        for number, client in state.clients.items()
        if client.disconnected
    ]
    for lease in (Lease(directory, number) for number in directory.leases.numbers()):
        if lease.sealed_length() is not None or (
            (holder := lease.holder()) and not holder.is_alive()
        ):
            journals.append((lease.journal, r.ManagerRecord))
    for folder in map(directory.job, state.jobs):
        journals += ((folder.journal(node), r.NodeRecord) for node in folder.listing().nodes)
    return sum(erase(path, kind, is_forgotten) for path, kind in journals)
