"""What nodes' journals tell of attempts that have no accepted outcome."""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Protocol

from hpcdispatch.file_io import list_names
from hpcdispatch.journal import records as r
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.log import JournalReader
from hpcdispatch.journal.records import KEY_BYTES, Key, NodeRecord, Stored, Verdict
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import DONE, OPEN, Task, Tasks

_FRESH_FOR = 0.5
#: What each task that a node holds or has finished has read, or None if nothing shows yet.
Held = dict[Key, list[Stored] | None]
#: What the attempts that saved checkpoints have read.
CheckpointReads = Mapping[Key, list[Stored]]


class AttemptSource(Protocol):
    """See `AttemptFiles`."""

    def read_live(self) -> tuple[Held, CheckpointReads]: ...
    def read_all(self) -> CheckpointReads: ...
    def folders(self) -> set[str]: ...
    def is_saved(self, key: Key) -> bool: ...


class Attempts:
    """Answers questions about unfinished tasks. It reads a node's journal only when it must."""

    def __init__(self, state: RunState, source: AttemptSource) -> None:
        self._state, self._source = state, source
        self._held: Held = {}
        self._checkpoint_reads: CheckpointReads = {}
        self._read_at = -_FRESH_FOR
        self._has_read_all = False
        self._folders: set[str] | None = None

    def clear_cache(self) -> None:
        self._read_at, self._has_read_all, self._folders = -_FRESH_FOR, False, None

    def is_held(self, task: Task) -> bool:
        """Whether a node has it, and so would run it as it was submitted then."""
        self._read_live()
        return bool(self._held) and task.key in self._held

    def held(self) -> Tasks:
        self._read_live()
        return self._state.table.with_keys(self._held)

    def has_begun(self, task: Task) -> bool:
        if task.status is not OPEN:
            return False
        self._read_live()
        return task.key in self._state.table.running or self._held.get(task.key) is not None

    def has_checkpoint(self, task: Task) -> bool:
        """Whether it has a checkpoint, or anything else from which its next attempt would go on."""
        if self._has_folder(task):
            return self._source.is_saved(task.key)
        submission = self._state.submissions.get(task.submission)
        return bool(submission and submission.options.get("resumable") and task.facts.has_history)

    def _has_folder(self, task: Task) -> bool:
        if self._folders is None:
            self._folders = self._source.folders()
        return bool(self._folders) and task.key.hex() in self._folders

    def reads(self, task: Task) -> list[Stored]:
        """What its running attempt has read, and the attempts that saved checkpoints."""
        found: list[Stored] = []
        if task.status is OPEN:
            self._read_live()
            found += self._held.get(task.key) or ()
        # `clean` leaves the folder of a result that may rest on an earlier attempt's checkpoint.
        if (task.has_result and self._has_folder(task)) or self.has_checkpoint(task):
            if not self._has_read_all:
                self._checkpoint_reads, self._has_read_all = self._source.read_all(), True
            found += self._checkpoint_reads.get(task.key, ())
        return found

    def _read_live(self) -> None:
        if time.monotonic() - self._read_at > _FRESH_FOR:
            self._held, self._checkpoint_reads = self._source.read_live()
            self._read_at = time.monotonic()


class _Node:
    def __init__(self, reader: JournalReader[NodeRecord]) -> None:
        self.reader = reader
        self.held: Held = {}
        self.checkpointed: set[Key] = set()


class AttemptFiles:
    """Follows nodes' journals, and looks into tasks' folders."""

    def __init__(self, state: RunState, directory: RunDirectory) -> None:
        self._state, self._directory = state, directory
        self._nodes: defaultdict[str, dict[str, _Node]] = defaultdict(dict)
        self._checkpoint_reads: defaultdict[Key, list[Stored]] = defaultdict(list)

    def read_live(self) -> tuple[Held, CheckpointReads]:
        """Read the journals of the jobs that are not settled."""
        live = [job.name for job in self._state.jobs.values() if not job.settled]
        self._read(live)
        held: Held = {}
        for node in (node for job in live for node in self._nodes[job].values()):
            for key, reads in node.held.items():
                known = held.get(key := key[:KEY_BYTES])
                held[key] = reads if known is None else known + (reads or [])
        return held, self._checkpoint_reads

    def read_all(self) -> CheckpointReads:
        self._read(list(self._state.jobs))
        return self._checkpoint_reads

    def folders(self) -> set[str]:
        return set(list_names(self._directory.tasks))

    def is_saved(self, key: Key) -> bool:
        """Whether the task's folder has a checkpoint, or files."""
        names = list_names(folder := self._directory.task(key))
        is_saved = any(name.startswith("checkpoint-") for name in names)
        return is_saved or ("files" in names and bool(list_names(folder / "files")))

    def _read(self, jobs: list[str]) -> None:
        for job in jobs:
            folder, nodes = self._directory.job(job), self._nodes[job]
            for name in folder.listing().nodes:
                if name not in nodes:
                    nodes[name] = _Node(JournalReader(folder.journal(name), NodeRecord))
                for record in nodes[name].reader.read():
                    self._observe(nodes[name], record)

    def _observe(self, node: _Node, record: NodeRecord) -> None:
        match record:
            case r.Outcome(attempt, verdict):
                task = self._state.table.get(attempt.key[:KEY_BYTES])
                node.held.pop(attempt.key, None)
                if verdict is Verdict.DONE and task and task.status is not DONE:
                    node.held[attempt.key] = record.reads or []
            case r.Assigned(attempts):
                node.held |= dict.fromkeys(attempt.key for attempt in attempts)
                node.checkpointed.difference_update(attempt.key for attempt in attempts)
            case r.Returned(keys):
                for key in keys:
                    node.held.pop(key, None)
            case r.Observed(key, reads):
                node.held[key] = reads
                if key in node.checkpointed:
                    self._checkpoint_reads[key[:KEY_BYTES]] += reads
            case r.Checkpointed(key):
                node.checkpointed.add(key)
                self._checkpoint_reads[key[:KEY_BYTES]] += node.held.get(key) or ()
